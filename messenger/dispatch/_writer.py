"""Writes one lane's outbox to its channel."""

from __future__ import annotations

import math
from collections.abc import Callable

import trio

from .._api.layer import (
    FAILURES,
    Connection,
    LayerChannel,
    fail,
    max_message_size,
    protected,
    silence,
    wait_for_room,
)
from .._errors import EncodeError
from ..protocols.dispatch import Envelope
from ._outbox import Outbox

_MAX_SILENCE = 0.1  # an acknowledgement may be put off for half as long
_FIRST_PAUSE, _MAX_PAUSE = 0.001, 0.05


@protected
class LaneWriter:
    """Numbers are implied on the channel, and are written only where some are skipped."""

    def __init__(
        self,
        connection: Connection,
        channel: LayerChannel,
        outbox: Outbox,
        on_dropped: Callable[[EncodeError], None],
    ) -> None:
        self._connection, self._channel = connection, channel
        self._outbox, self._on_dropped = outbox, on_dropped
        self._next = self._expected = 0  # the number to look for, and the one that is implied
        self._sent = 0
        self._expired_at = -1  # `_sent` when a message last could not leave
        self._resumed: trio.Event | None = None
        self._max_at_once = min(channel.max_inline, max_message_size(connection))
        self._is_finished = False

    def pause(self) -> None:
        if self._resumed is None:
            self._resumed = trio.Event()

    def resume(self) -> None:
        if self._resumed is not None:
            self._resumed.set()
            self._resumed = None

    def finish(self) -> None:
        """Note which messages have left this host, once `run` can write no more."""
        self._is_finished = True
        self._outbox.backlog.on_disconnected(self._channel.count_transmitted())

    async def run(self) -> None:
        outbox = self._outbox
        while True:
            if (number := outbox.backlog.next_from(self._next)) is not None:
                await self._write(number, outbox.backlog.messages[number])
            else:
                self._next, outbox.write_at_once = outbox.backlog.end, self._write_at_once
                try:
                    await outbox.wait_grown()
                finally:
                    outbox.write_at_once = None

    def _write_at_once(self, number: int, envelope: Envelope) -> bool:
        """The usual case, in the sender's own task. False leaves it to `run`."""
        if self._is_finished or self._resumed is not None or number != self._expected:
            return False
        if len(envelope.parts) > 1 or envelope.size > self._max_at_once:
            return False
        try:
            has_ttl = envelope.deadline < math.inf
            if has_ttl and not (
                self._channel.clock.now() < envelope.deadline and self._can_leave()
            ):
                return False
            self._outbox.backlog.on_writing(number, self._sent)
            if not self._channel.try_queue_packed(envelope.parts[0].tobytes()):
                return False
            self._sent, self._next, self._expected = self._sent + 1, number + 1, number + 1
            if has_ttl:
                self._channel.write_now()  # the sender may not yield before its deadline
        except FAILURES:
            return False
        except Exception as error:
            fail(self._connection, error)
            return False
        return True

    async def _write(self, number: int, envelope: Envelope) -> None:
        outbox = self._outbox
        if self._resumed is not None:
            return await self._resumed.wait()
        self._next = number + 1
        if envelope.deadline < math.inf and not await self._wait_to_leave(envelope):
            return outbox.drop(number)
        await trio.lowlevel.checkpoint_if_cancelled()  # another connection may have it by now
        is_skip = number != self._expected
        outbox.backlog.on_writing(number, self._sent + is_skip)
        if is_skip:
            await self._channel.public.send(number)
            self._sent, self._expected = self._sent + 1, number
        try:
            await self._channel.send_encoded(envelope.parts)
        except EncodeError as error:  # the peer's limit is below ours
            self._on_dropped(error)
            return outbox.drop(number)
        self._sent, self._expected = self._sent + 1, number + 1
        return None

    def _can_leave(self) -> bool:
        return self._channel.has_caught_up() and silence(self._connection) < _MAX_SILENCE

    async def _wait_to_leave(self, envelope: Envelope) -> bool:
        """A channel cannot give a message back, so wait until this one would leave at once.

        False means that its deadline has come first.
        """
        channel, pause = self._channel, _FIRST_PAUSE
        if self._expired_at == self._sent:  # an outage needs no close watch
            pause = min(max((envelope.deadline - channel.clock.now()) / 3, pause), _MAX_PAUSE)
        with trio.move_on_at(envelope.deadline):
            while True:
                await trio.lowlevel.checkpoint_if_cancelled()
                await wait_for_room(channel.public, envelope.size)
                if self._can_leave():
                    return True
                await trio.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE)
        self._expired_at = self._sent
        return False
