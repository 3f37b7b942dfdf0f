"""The sending half of a channel.

A message commits in `push`, which takes its cost from the window. Small ones gather in a batch that
becomes one frame. A large one is only announced; the receiver then grants it block by block, and a
block that was granted is always sent, whatever becomes of the channel. On a long path the wait for
a grant would halve the rate, so there one that fits the window follows at once, in fragments.
"""

from __future__ import annotations

from collections import deque
from typing import Final

from .. import frames
from ..errors import ProtocolError, Reason
from ..frames import BATCH, FRAME, MAX_INLINE, MAX_PARTS, OVERHEAD, frame
from ..records import Body
from .events import Event, MessageReleased, SourceReleased
from .rail import Retransmittable
from .states import SENDING, SendState, Trigger, advance

_OPEN: Final = SendState.OPEN
_pack_frame = FRAME.pack


class Outgoing:
    """A large message, held until the peer has every block."""

    def __init__(self, parts: list[memoryview], tag: int, *, oversize: bool) -> None:
        self.parts, self.tag, self.oversize = parts, tag, oversize
        self.ungranted = frames.blocks_of([len(part) for part in parts])
        self.open_grants = 0


class Grant:
    """One block that the peer is ready for."""

    def __init__(
        self, number: int, message: int, outgoing: Outgoing, loans: dict[int, tuple[int, int]]
    ) -> None:
        part, self.start, end = outgoing.ungranted.pop()
        self.number, self.message, self.outgoing = number, message, outgoing
        self.loans = loans
        """The address and key to write to, for each rail that has them."""
        self.view: memoryview | None = outgoing.parts[part][self.start : end]
        """None once the peer has it all."""
        self.size = end - self.start
        self.cut = 0
        self.source = 0
        """The number by which the driver knows it, once it has been given a `Write`."""


class Chunk(Retransmittable):
    """A piece of a granted block."""

    __slots__ = ("grant", "offset")

    def __init__(self, grant: Grant, offset: int, size: int) -> None:
        self.grant, self.offset, self.size, self.arrived = grant, offset, size, False

    def split(self, size: int) -> tuple[Chunk, Chunk]:
        grant, offset = self.grant, self.offset
        return Chunk(grant, offset, size), Chunk(grant, offset + size, self.size - size)


class Outbound:
    """A channel's window and unsent frames. The core fills it, and the `Scheduler` empties it."""

    def __init__(
        self,
        channel: int,
        priority: int,
        limits: frames.Sizes,
        urgent: deque[frames.Frame],
        events: deque[Event],
    ) -> None:
        self.channel = channel
        self.rank = -priority
        self._urgent, self._events = urgent, events
        self.state = _OPEN
        self.stop_reason: Reason | None = None

        self._window, self._max_inline, self._max_size = limits
        self._credit = self._window  # before what has been taken from `room`
        self._consumed = 0
        self._wanted = 0  # the peer owes credit for as long as this is above `_consumed`

        self.batch: list[bytes] = []
        self.batch_kind = frames.RAW
        self.room = 0
        """A message of the batch's kind may join it by taking its cost from this."""
        self._first_room = 0  # `room`, as it was when the batch began
        self._batch_limit = min(self._max_inline + OVERHEAD, MAX_INLINE)
        self.frames: deque[tuple[Body, int]] = deque()
        """Each with `_framed` as it then stood. A view is the payload of a FRAGMENT."""
        self._framed = 0  # messages, and then one more for the end
        self.scheduled = False
        """Whether the scheduler knows that there are frames."""
        self.delivered = 0
        """As `_framed`, but of the frames that the peer has acknowledged."""
        self._final_acknowledged = 0
        self.watched = False
        """Whether anything waits on acknowledgements."""

        self._outgoing: dict[int, Outgoing] = {}
        self._grants: dict[int, Grant] = {}
        self._tags: dict[
            int, int
        ] = {}  # of messages in fragments, by the `delivered` that ends each
        self.uncut: deque[Grant] = deque()

    @property
    def credit(self) -> int:
        return self._credit - self._first_room + self.room

    @property
    def sent(self) -> int:
        return self._framed + len(self.batch) - self.state.has_sent_end

    @property
    def acknowledged(self) -> int:
        """How many messages, from the first on, the peer holds whole."""
        if self.stop_reason:
            return self._final_acknowledged
        return min(self.delivered, next(iter(self._outgoing), self.sent))

    @property
    def finished(self) -> bool:
        if self.state is _OPEN or self._outgoing:
            return False
        return self.stop_reason is not None or self.delivered == self._framed

    @property
    def has_frames(self) -> bool:
        return bool(self.frames or self.batch)

    # From the user

    def push(self, message: bytes | list[memoryview], kind: int, tag: int, eager: bool) -> bool:
        """Commit a message that does not join the batch, if there is room and it has not ended."""
        if type(message) is not bytes or (size := len(message)) > self._max_inline:
            parts = message if isinstance(message, list) else [memoryview(message)]
            return self._announce(parts, kind, tag, eager)
        cost = size + OVERHEAD
        if self.batch:
            if not self.has_room(size):
                return False
            self._close_batch()
        elif cost > self._credit or self.state is not _OPEN:
            return self.has_room(size)
        self.batch.append(message)
        self.batch_kind = kind
        credit, limit = self._credit, self._batch_limit
        self._credit = credit - cost
        self.room = self._first_room = (credit if credit < limit else limit) - cost
        return True

    def _announce(self, parts: list[memoryview], kind: int, tag: int, eager: bool) -> bool:
        sizes = [len(part) for part in parts]
        if not self.has_room(size := sum(sizes)):
            return False
        assert size > self._max_inline
        cost, number = frames.cost_of(size, self._window), self.sent
        self._credit -= cost
        last = (len(sizes) - 1) // MAX_PARTS * MAX_PARTS
        for first in range(0, last, MAX_PARTS):
            self._queue(frame(frames.SIZES, self.channel, *sizes[first : first + MAX_PARTS]), 0)
        fields = number, kind, sizes[last:]
        if eager and cost > OVERHEAD:
            self._queue(frame(frames.ANNOUNCE, self.channel, *fields, True), 0)
            fragments = frames.blocks_of(sizes, MAX_INLINE)
            while fragments:
                part, start, end = fragments.pop()
                self._queue(parts[part][start:end], count=int(not fragments))
            if tag:
                self._tags[self._framed], self.watched = tag, True
        else:
            self._outgoing[number] = Outgoing(parts, tag, oversize=cost == OVERHEAD)
            self._queue(frame(frames.ANNOUNCE, self.channel, *fields))
        return True

    def has_room(self, size: int) -> bool:
        """Whether a message of that size would commit. If only credit lacks, ask for it."""
        if self.state is not _OPEN or size > self._max_size:
            return False
        cost = frames.cost_of(size, self._window)
        if cost < size + OVERHEAD and any(held.oversize for held in self._outgoing.values()):
            return False
        if cost <= self.credit:
            return True
        self._want(self._consumed + cost - self.credit)
        return False

    def _want(self, needed: int) -> None:
        """However many sends give up, at most two WANTs go between one CREDIT and the next."""
        if self._wanted > self._consumed:
            if needed >= self._wanted:
                return
            needed = self._consumed + 1
        self._wanted = needed
        self._urgent.append(frame(frames.WANT, self.channel, needed))

    def end(self) -> None:
        self._send_end(Trigger.EOF, frame(frames.EOF, self.channel))

    def reset(self, reason: Reason) -> None:
        """End in a way that the peer will not take for everything, unless it has everything."""
        if self.state is _OPEN or self.acknowledged < self.sent:
            self._send_end(Trigger.ABORT, frame(frames.RESET, self.channel, reason.to_wire()))

    def _send_end(self, trigger: Trigger, data: bytes) -> None:
        former, self.state = self.state, advance(SENDING, self.state, trigger)
        if self.state is not former:
            self._queue(data, count=int(former is _OPEN))
            self.watched = True

    def _queue(self, data: Body, count: int = 1) -> None:
        self._close_batch()
        self._framed += count
        self.frames.append((data, self._framed))

    def _close_batch(self) -> None:
        if self.batch:
            self.frames.append(self._frame_batch())

    # For the scheduler

    def next_size(self) -> int:
        if self.frames:
            return len(self.frames[0][0])
        return len(self.batch[0]) + OVERHEAD + self._first_room - self.room if self.batch else 0

    def take_frame(self) -> tuple[bytes, int]:
        """Take the next frame, with what `delivered` becomes when it is acknowledged."""
        if self.frames:
            data, framed = self.frames.popleft()
            self.scheduled = self.has_frames
            if isinstance(data, memoryview):
                data = _pack_frame(frames.FRAGMENT, self.channel, len(data)) + data
            return data, framed
        self.scheduled = False
        return self._frame_batch() if self.batch else (b"", self.delivered)

    def _frame_batch(self) -> tuple[bytes, int]:
        batch = self.batch
        if len(batch) == 1:
            kind, payload = self.batch_kind, batch.pop()
            self._framed += 1
        else:
            kind, payload = self.batch_kind + BATCH, frames.pack(batch)
            self._framed += len(batch)
            self._credit -= self._first_room - self.room
            batch.clear()
        self.room = self._first_room = 0
        return _pack_frame(kind, self.channel, len(payload)) + payload, self._framed

    # From the peer

    def on_credit(self, consumed: int) -> None:
        if not 0 <= consumed - self._consumed <= self._window - self.credit:
            raise ProtocolError("the peer returned credit that was never spent")
        self._credit += consumed - self._consumed
        self._consumed = consumed

    def on_grant(self, number: int, message: int, loans: dict[int, tuple[int, int]]) -> None:
        outgoing = self._outgoing.get(message)
        if outgoing is None or not outgoing.ungranted or number in self._grants:
            raise ProtocolError("the peer granted a block that was not announced")
        grant = self._grants[number] = Grant(number, message, outgoing, loans)
        outgoing.open_grants += 1
        self.uncut.append(grant)

    def on_done(self, number: int) -> None:
        grant = self._grants.get(number)
        if grant is None or grant.cut < grant.size:
            raise ProtocolError("the peer claims a block that was not sent")
        self._close_grant(grant)

    def on_stop(self, reason: Reason) -> None:
        """The peer reads no more, so forget all but the blocks that it has granted."""
        if self.stop_reason:
            return
        self._stop(reason)
        self.release_delivered()
        for message, outgoing in list(self._outgoing.items()):
            outgoing.ungranted.clear()
            self._release_if_idle(message)

    def release_delivered(self) -> None:
        """Of messages in fragments: those that the peer holds, or will never read."""
        while self._tags and (
            (end := next(iter(self._tags))) <= self.delivered or self.stop_reason
        ):
            self._events.append(MessageReleased(self._tags.pop(end)))

    def _stop(self, reason: Reason) -> None:
        self._final_acknowledged = self.acknowledged
        self._framed += len(self.batch)
        self._credit, self.batch, self.room, self._first_room = self.credit, [], 0, 0
        self.frames.clear()
        self.state, self.stop_reason = advance(SENDING, self.state, Trigger.STOP), reason

    def abandon(self, reason: Reason) -> None:
        """The connection has ended. This gives no event, and may follow a call that failed."""
        if not self.stop_reason:
            self._stop(reason)
        for grant in self._grants.values():
            grant.view = None
        for outgoing in self._outgoing.values():
            outgoing.parts = []
        for held in self.uncut, self._grants, self._outgoing, self._tags:
            held.clear()

    def _close_grant(self, grant: Grant) -> None:
        del self._grants[grant.number]
        grant.view = None
        if grant.source:
            self._events.append(SourceReleased(grant.source))
        grant.outgoing.open_grants -= 1
        self._release_if_idle(grant.message)

    def _release_if_idle(self, message: int) -> None:
        outgoing = self._outgoing[message]
        if not outgoing.ungranted and not outgoing.open_grants:
            del self._outgoing[message]
            outgoing.parts = []
            if outgoing.tag:
                self._events.append(MessageReleased(outgoing.tag))
