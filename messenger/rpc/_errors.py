"""How a call can fail."""

from __future__ import annotations

import trio

from .._errors import ChannelBroken, ConnectionLost, PeerRestarted
from ..protocols.errors import MessengerError, Reason, printable


class RemoteError(MessengerError):
    """The server could not run the call, or its handler raised. `type` names the exception."""

    def __init__(self, type: str, message: str) -> None:
        super().__init__(type, message)
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return printable(f"{self.type}: {self.message}")


class CallLost(ConnectionLost):
    """No answer will come: the connection has ended, or the peer has stopped serving it."""

    @property
    def may_have_run(self) -> bool:
        """If not, the call was never sent, and it is safe to make it again."""
        return bool(self.in_doubt)

    def __str__(self) -> str:
        fate = "may have run" if self.may_have_run else "was never sent"
        return f"the call {fate}: {self.reason}"


class CallLostToRestart(CallLost, PeerRestarted):
    """So that `except PeerRestarted` works for calls as it does for channels."""


class UnknownMethod(MessengerError):
    """The caller sees this as the `type` of a `RemoteError`."""


class NoCall(MessengerError, RuntimeError):
    """`current_call` was used outside a handler."""


def lost(cause: Exception, *, may_have_run: bool) -> CallLost:
    kind = CallLostToRestart if isinstance(cause, PeerRestarted) else CallLost
    return kind(reason_of(cause), 0, int(may_have_run))


def reason_of(cause: Exception) -> Reason:
    if isinstance(cause, ChannelBroken):
        return cause.reason
    if isinstance(cause, trio.EndOfChannel):
        return Reason("closed", "the peer closed the connection")
    if isinstance(cause, trio.ClosedResourceError):
        return Reason("closed", "this end closed the client or its connection")
    return Reason("protocol_error", str(cause), "Check that both ends are up to date.")
