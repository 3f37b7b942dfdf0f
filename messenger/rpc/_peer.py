"""Serves one connection. Only clients open channels."""

from __future__ import annotations

from enum import IntEnum

import trio

from .._api.layer import FAILURES, LayerChannel, protected, refuse
from .._errors import DecodeError
from .._log import Repeats, log
from ..protocols import rpc
from ..protocols.errors import ProtocolError, Reason, printable
from ._errors import NOT_SERVING, reason_of
from ._held import HeldResults
from ._jobs import JobQueue
from ._runner import Runner
from ._shared import SharedServer
from ._single import serve_single

_MAX_NOTIFICATIONS = 4 * rpc.MAX_UNANSWERED
_OVERLOADED = Reason(
    "rpc_overloaded",
    "the peer has too many notifications waiting, from clients that have left, to take another",
    "Keep one client open on the connection, or raise max_concurrency there.",
)


class Phase(IntEnum):
    SERVING = 0
    DRAINING = 1
    """Clients are told to go, and what they had already sent is served."""
    REFUSING = 2
    """They have had time to hear."""


@protected
class PeerServer:
    """Accepts the channels of one connection, and serves each in a task."""

    def __init__(self, runner: Runner, queue: JobQueue, idempotent: list[str]) -> None:
        self._runner, self._queue, self._idempotent = runner, queue, idempotent
        self._held = HeldResults(queue.results)
        self._shared: dict[SharedServer, None] = {}
        self._channels = 0
        self._phase = Phase.SERVING
        self._accepting = trio.CancelScope()
        self._repeats = Repeats()

    async def run(self) -> None:
        """Return once the connection has ended or drained, and its last handler has returned."""
        connection = self._queue.connection
        async with trio.open_nursery() as nursery:
            with self._accepting:
                try:
                    while True:
                        first = await LayerChannel.accept(connection, "rpc")
                        for channel in first, *LayerChannel.accept_waiting(connection, "rpc"):
                            nursery.start_soon(self._serve, channel)
                            self._channels += 1
                except FAILURES:
                    pass
                finally:
                    if self._phase > Phase.SERVING:
                        self._refuse_the_rest()
        await self._queue.wait_empty()

    def _refuse_the_rest(self) -> None:
        """A call that was held up on its way would otherwise wait for ever."""
        connection = self._queue.connection
        refuse(connection, "rpc", rpc.SINGLE, NOT_SERVING)
        for channel in LayerChannel.accept_waiting(connection, "rpc"):
            channel.close(NOT_SERVING)

    def advance(self, phase: Phase) -> None:
        self._phase = phase
        for shared in self._shared:
            shared.drain(phase is Phase.REFUSING)
        self._stop_if_drained()

    def _stop_if_drained(self) -> None:
        if self._phase > Phase.SERVING and not self._channels:
            self._accepting.cancel()

    async def _serve(self, channel: LayerChannel) -> None:
        failure: Reason | None = NOT_SERVING
        name, is_refusing = channel.public.name, self._phase is Phase.REFUSING
        try:
            if name == rpc.SINGLE:
                runner, queue = self._runner, self._queue
                await serve_single(channel, runner, queue, self._held, is_refusing=is_refusing)
                failure = None
            elif name != rpc.SHARED:
                raise ProtocolError(f"the peer opened {name!r}, which is unknown here")
            elif self._is_overloaded():
                failure = _OVERLOADED
                self._log_drop(failure)
            elif not is_refusing:
                await self._serve_shared(channel)
        except (ProtocolError, DecodeError) as error:
            failure = reason_of(error)
            self._log_drop(failure)
        except FAILURES:
            failure = None
        finally:
            channel.close(failure)
            self._channels -= 1
            self._stop_if_drained()

    def _is_overloaded(self) -> bool:
        """Notifications outlive their clients, so counting channels would not bound them."""
        allowed = _MAX_NOTIFICATIONS + len(self._shared) * rpc.MAX_UNANSWERED
        return self._queue.notifications > allowed

    async def _serve_shared(self, channel: LayerChannel) -> None:
        shared = SharedServer(channel, self._runner, self._queue, self._held)
        self._shared[shared] = None
        try:
            if self._phase is Phase.DRAINING:
                shared.drain(False)
            await shared.run(self._idempotent)
        finally:
            del self._shared[shared]

    def _log_drop(self, reason: Reason) -> None:
        peer, level = self._queue.connection.peer.name, self._repeats.level(reason.code)
        log.log(level, "dropped an RPC channel from %s: %s", printable(peer), reason)
