"""Carries a session over one connection."""

from __future__ import annotations

from functools import partial

import trio

from .._api.layer import FAILURES, abort, call_later, close_soon, fail, protected
from .._errors import DecodeError, EncodeError
from ..protocols.dispatch import TAKEN, parse_taken
from ._channels import DispatchChannels
from ._handlers import Handlers
from ._outbox import Outbox

_ACKNOWLEDGE_AFTER = 0.001  # so that one covers many messages


@protected
class SessionConnection:
    """Writes a session's outboxes to one connection, and reads it. Its `Session` starts it."""

    def __init__(
        self,
        channels: DispatchChannels,
        outboxes: list[Outbox],
        taken: list[int],
        handlers: Handlers,
    ) -> None:
        self.channels, self._outboxes, self._handlers = channels, outboxes, handlers
        self._taken = taken  # shared with the session's other connections
        self._owes = False
        self._undrained = len(outboxes)
        self._scope = trio.CancelScope()

    def start_reading(self, nursery: trio.Nursery) -> None:
        """Readers run handlers, so they are never cancelled: they end when their channels do."""
        self._acknowledge()
        for lane in range(len(self._outboxes)):
            self._handlers.in_turn(
                nursery, self.channels.peer.name, lane, partial(self._read, lane)
            )

    async def run(self) -> Exception | None:
        """Send until the connection fails, and say why; or until `stop`."""
        failure = None
        with self._scope:
            async with trio.open_nursery() as nursery:
                for lane in range(len(self._outboxes)):
                    nursery.start_soon(self._write, lane)
                try:
                    while True:
                        numbers = parse_taken(await self.channels.receive_control())
                        for outbox, number in zip(self._outboxes, numbers, strict=True):
                            outbox.on_taken(number)
                except FAILURES as error:
                    failure = error
                except Exception as error:
                    failure = fail(self.channels.connection, error)
                nursery.cancel_scope.cancel()
        return failure

    def stop(self, why: str) -> None:
        """End the connection, and handle no more of what came by it."""
        self._scope.cancel()
        abort(self.channels.connection, why)
        for lane in self.channels.lanes:
            lane.close()

    def close(self) -> None:
        self._acknowledge()
        close_soon(self.channels.connection)

    async def _write(self, lane: int) -> None:
        outbox, channel, expected = self._outboxes[lane], self.channels.lanes[lane], 0
        try:
            while True:
                number, parts = await outbox.next_from(expected)
                if number != expected:
                    await channel.public.send(number)
                expected = number + 1
                try:
                    await channel.send_encoded(parts)
                except EncodeError as error:  # the peer's limit is below ours
                    self._handlers.dropped(f"for {self.channels.peer.name}", error)
                    await channel.public.send(expected)
                del parts
        except FAILURES:
            pass  # `run` meets it too
        except Exception as error:
            fail(self.channels.connection, error)

    async def _read(self, lane: int) -> None:
        try:
            await self._keep_reading(lane)
        except Exception as error:
            fail(self.channels.connection, error)

    async def _keep_reading(self, lane: int) -> None:
        channel, peer, taken, number = self.channels.lanes[lane], self.channels.peer, self._taken, 0
        while True:
            try:
                message = await channel.public.receive()
            except DecodeError as error:
                message = error
            except FAILURES:
                return self._on_drained()
            if type(message) is int:
                number = max(message, 0)
            else:
                number += 1
            if number >= 1 << 63:
                return self.stop("the peer's numbers are out of range")
            if number <= taken[lane]:
                continue
            taken[lane] = number
            if not self._owes:
                self._owes = True
                call_later(self.channels.connection, self._acknowledge, _ACKNOWLEDGE_AFTER)
            if isinstance(message, DecodeError):
                self._handlers.dropped(f"from {peer.name}", message)
            elif type(message) is not int:
                await self._handlers.deliver(peer, message)
            del message

    def _on_drained(self) -> None:
        """To close any sooner would discard the last messages of a peer that is leaving."""
        self._undrained -= 1
        if not self._undrained:
            close_soon(self.channels.connection)

    def _acknowledge(self) -> None:
        self._owes = not self.channels.send_control(TAKEN.pack(*self._taken))
        if self._owes:
            call_later(self.channels.connection, self._acknowledge, 1.0)
