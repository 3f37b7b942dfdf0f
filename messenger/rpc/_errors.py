"""How a call can fail."""

from __future__ import annotations

from typing import Any, Final

import trio

from .._errors import ChannelBroken, ConfigError, ConnectionLost, PeerRestarted
from ..protocols.errors import MessengerError, Reason, printable

# The codes that the library gives. They are gRPC's, where they mean the same.
UNKNOWN: Final = "unknown"
INVALID_ARGUMENT: Final = "invalid_argument"
UNIMPLEMENTED: Final = "unimplemented"
DEADLINE_EXCEEDED: Final = "deadline_exceeded"
CANCELLED: Final = "cancelled"
UNAVAILABLE: Final = "unavailable"
MAX_CODE: Final = 64

NOT_SERVING = Reason("rpc_stopped", "the peer has stopped serving calls")


class Error(MessengerError):
    """A handler raises this to fail on purpose. Its caller gets a `RemoteError` with the same code.

    `details` is any value that a channel carries.
    """

    code: str = UNKNOWN
    message: str = ""
    details: Any = None

    def __init__(self, code: str, message: str = "", details: Any = None) -> None:
        if not (isinstance(code, str) and 0 < len(code) <= MAX_CODE and code.isprintable()):
            raise ConfigError(
                f"an error's code is up to {MAX_CODE} printable characters, such as 'not_found', "
                f"not {code!r}"
            )
        super().__init__(code, message, details)
        self.code, self.message, self.details = code, str(message), details

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class BadCall(MessengerError):
    """The call is at fault, and not its handler. The caller sees this type and code."""

    def __init__(self, type: str, message: object, code: str = INVALID_ARGUMENT) -> None:
        super().__init__(str(message))
        self.type, self.code = type, code


class RemoteError(MessengerError):
    """The server could not run the call, or its handler raised. `type` names the exception.

    `code` and `details` are those of an `Error`. For any other exception the code is "unknown".
    """

    def __init__(self, type: str, message: str, code: str = UNKNOWN, details: Any = None) -> None:
        super().__init__(type, message)
        self.type, self.message, self.code, self.details = type, message, code, details

    def __str__(self) -> str:
        return printable(f"{self.code if is_deliberate(self) else self.type}: {self.message}")


def is_deliberate(error: RemoteError) -> bool:
    """Whether a handler raised it as an `Error`."""
    return error.type == Error.__name__ and error.code != UNKNOWN


class CallLost(ConnectionLost):
    """No answer will come: the connection has ended, or the peer has stopped serving it."""

    @property
    def may_have_run(self) -> bool:
        """If not, the call never started and never will, so it is safe to make it again."""
        return bool(self.in_doubt)

    def __str__(self) -> str:
        fate = "may have run" if self.may_have_run else "was never sent, or never started"
        return f"the call {fate}: {self.reason}"


class CallLostToRestart(CallLost, PeerRestarted):
    """So that `except PeerRestarted` works for calls as it does for channels."""


class NoCall(MessengerError, RuntimeError):
    """`current_call` was used outside a handler."""


def lost(cause: Exception, *, may_have_run: bool) -> CallLost:
    kind = CallLostToRestart if isinstance(cause, PeerRestarted) else CallLost
    return kind(reason_of(cause), 0, int(may_have_run))


def refused() -> CallLost:
    return CallLost(NOT_SERVING)


def is_orderly(cause: Exception) -> bool:
    """Whether the peer chose to end the channel, so that all it sent before has been read."""
    is_ended = isinstance(cause, trio.EndOfChannel | ChannelBroken)
    return is_ended and not isinstance(cause, ConnectionLost)


def reason_of(cause: Exception) -> Reason:
    if isinstance(cause, ChannelBroken):
        return cause.reason
    if isinstance(cause, trio.EndOfChannel):
        return Reason("closed", "the peer closed the connection")
    if isinstance(cause, trio.ClosedResourceError):
        return Reason("closed", "this end closed the client or its connection")
    return Reason("protocol_error", str(cause), "Check that both ends are up to date.")
