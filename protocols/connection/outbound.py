"""The sending half of a channel.

A message commits in `commit`, which takes its cost from the window. Small ones gather in a batch
that becomes one frame. A large one is announced, and crosses in blocks. If it fits the window they
may be *pushed*, straight after the announcement. Otherwise the receiver grants them one by one, and
a block that was granted is always sent, whatever becomes of the channel.
"""

from __future__ import annotations

from collections import deque
from typing import Final

from ..._bytes import batch_frame, frame_head
from ..._pieces import Pieces
from .. import frames
from ..errors import ProtocolError, Reason
from ..frames import (
    BATCH,
    MAX_COUNT,
    MAX_INLINE,
    MAX_PARTS,
    MAX_WHOLE,
    MIN_PIN,
    MIN_PULL,
    OVERHEAD,
    OWN_WINDOW,
    PUSHED,
    blocks_of,
    cost_of,
    frame,
)
from ..records import Body
from .events import Event, MessageReleased, SourceReleased
from .outputs import TARGET
from .rail import Rail, Retransmittable
from .states import SENDING, SendState, Trigger, advance

_OPEN: Final = SendState.OPEN
_LONG_PATH = 0.005  # a round trip that costs a large message more than a copy does
_BACKLOG_BLOCKS = 16
_UNIT_CHANNELS = 1 << 15  # how many a record's header can name
_WORTH_COPYING = 8 << 10  # a batch of larger messages is sent from their own memory


class PushPolicy:
    """Which of the large messages that fit the window go with no grant, on the present rails."""

    def __init__(self) -> None:
        self.always = self.unless_pulled = 0
        """Sizes below these. The second holds unless the receiver has buffers of its own."""
        self.whole = 0
        """One of these that is no larger would not be cut anyway, and is a segment by itself."""

    def choose(self, rails: list[Rail]) -> None:
        is_long, is_writable, self.whole = True, False, MAX_WHOLE
        for rail in rails:
            is_long &= rail.path_rtt >= _LONG_PATH
            is_writable |= rail.writable  # and a write needs the key that a grant brings
            self.whole = min(self.whole, rail.chunk_size)
        self.always = MAX_COUNT if is_long and not is_writable else MIN_PULL
        self.unless_pulled = MIN_PIN if is_writable else MAX_COUNT
        if not rails:
            self.always = self.unless_pulled = 0

    def allows(self, size: int, pulled: bool) -> bool:
        return size < (self.always if pulled else self.unless_pulled)


class Segment(Retransmittable):
    """Frames of any channels, or one whole message, under one number."""

    def __init__(self, number: int, last_pushed: int) -> None:
        self.number, self.size, self.arrived = number, 0, False
        self.unit = 0
        """For a whole message, twice its channel's number, plus its kind."""
        self.body: list[Body] = []
        self.receipts: list[tuple[Outbound, int]] = []
        """What each channel's `delivered` becomes once it is acknowledged."""
        self.last_pushed = last_pushed
        """The last pushed block that it, or one before it, announces."""
        self.cost = 0
        """What the peer may have to hold until it arrives."""

    def add(self, part: Body) -> None:
        self.body.append(part)
        self.size += len(part)


class Outgoing:
    """A large message, held until the peer has every block."""

    def __init__(
        self, number: int, kind: int, parts: list[memoryview], tag: int, oversize: bool
    ) -> None:
        self.number, self.kind, self.parts = number, kind, parts
        self.tag, self.oversize = tag, oversize
        self.sizes = [len(part) for part in parts]
        self.ungranted = blocks_of(self.sizes)
        self.open_grants, self.pushed = 0, False

    def announcement(self) -> tuple[object, ...]:
        """The fields of its ANNOUNCE, which has the sizes that SIZES frames leave over."""
        return self.number, self.kind, self.sizes[(len(self.sizes) - 1) // MAX_PARTS * MAX_PARTS :]


class Grant:
    """One block that may be sent, since the peer has granted it or it is pushed."""

    def __init__(
        self,
        number: int,
        outgoing: Outgoing | None,
        view: memoryview | Pieces,
        loans: dict[int, bytes],
        announced: int,
    ) -> None:
        self.number = number
        self.outgoing = outgoing
        """None for part of a transfer."""
        self.announced = announced
        """If it is pushed, the segment that says so."""
        self.loans = loans
        """Where to write it, on each rail that has a loan. With a `source`, there is one."""
        self.view: memoryview | Pieces | None = view
        """None once no more of it is to be sent."""
        self.size = len(view)
        self.cut = 0
        self.source = 0
        """The number by which the driver knows it, once it has been given a `Write`."""


def parse_loans(loans: list[object], size: int) -> dict[int, bytes]:
    """The targets on each rail, from what the peer sent for a block of that size."""
    parsed = {}
    for loan in loans:
        match loan:
            case [int(rail), int(address), int(key), *_] if (
                0 <= address < 1 << 63 and 0 <= key < 1 << 32
            ):
                parsed[rail] = TARGET.pack(address, key, size)
            case [int(rail), bytes(targets), *_] if _size_of_targets(targets) == size:
                parsed[rail] = targets
            case _:
                raise ProtocolError("the peer sent a malformed loan")
    return parsed


def _size_of_targets(targets: bytes) -> int:
    if len(targets) % TARGET.size:
        return 0
    return sum([target[2] for target in TARGET.iter_unpack(targets)])


class Chunk(Retransmittable):
    """A piece of a granted block."""

    def __init__(self, grant: Grant, offset: int, size: int) -> None:
        self.grant, self.offset, self.size, self.arrived = grant, offset, size, False

    def split(self, size: int) -> tuple[Chunk, Chunk]:
        grant, offset = self.grant, self.offset
        return Chunk(grant, offset, size), Chunk(grant, offset + size, self.size - size)


class _Queued:
    """Frames, a whole message, or with no parts a message to be pushed.

    It holds only numbers, so the garbage collector does not track it. A window of tracked objects
    would bring on full collections, which visit every connection.
    """

    def __init__(self, parts: int, size: int, unit: int, framed: int) -> None:
        self.parts, self.size = parts, size
        """How many of the channel's `_parts` are its own, and their bytes."""
        self.unit = unit
        """As a segment's."""
        self.framed = framed
        """The channel's `_framed` as it then stood."""


class SharedWindow:
    """Bounds what several channels have sent and is unread. Beyond it, each has only a little."""

    def __init__(self, size: int) -> None:
        self.free = size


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
        self.gives_way = False
        """Whether it leaves half of a busy connection to channels of a lower priority."""
        self._urgent, self._events = urgent, events
        self.state = _OPEN
        self.stop_reason: Reason | None = None

        self._window, self._max_inline, self._max_size = limits
        self.credit = self._window
        self.shared: SharedWindow | None = None
        self._consumed = 0
        self._wanted = 0  # the peer owes credit for as long as this is above `_consumed`

        self.pulled = False
        """Whether the receiver has buffers of its own for large messages."""

        self._batch: list[bytes] = []
        self._batch_kind = self._batch_cost = 0
        self._frames: deque[_Queued] = deque()
        self._parts: deque[bytes] = deque()
        self._framed = 0  # messages, and then one more for the end
        self._framed_size = 0  # of the `_frames`
        self._taken = 0  # as `_framed`, but of those that are in segments
        self.scheduled = False
        """Whether the scheduler knows that there are frames."""
        self.chunks_scheduled = False
        self.delivered = 0
        """As `_framed`, but of the frames that the peer has acknowledged."""
        self._final_acknowledged = 0
        self.watched = False
        """Whether anything waits on acknowledgements."""

        self._outgoing: dict[int, Outgoing] = {}
        self._grants: dict[int, Grant] = {}
        self.uncut: deque[Grant] = deque()

    @property
    def sent(self) -> int:
        return self._framed + len(self._batch) - self.state.has_sent_end

    @property
    def acknowledged(self) -> int:
        """How many messages, from the first on, the peer holds whole."""
        if self.stop_reason:
            return self._final_acknowledged
        return min(self.delivered, min(self._outgoing, default=self.sent))

    @property
    def transmitted(self) -> int:
        """How many messages, from the first on, have been given whole to rails."""
        unsent = [number for number, each in self._outgoing.items() if each.ungranted]
        unsent += [grant.outgoing.number for grant in self.uncut if grant.outgoing]
        return min(self._taken, self.sent, *unsent)

    def unread(self) -> int:
        """The cost of what it has sent, and the peer has not returned as credit."""
        return self._window - self.credit

    def unsent_size(self) -> int:
        """Of the frames that wait for a rail."""
        return self._framed_size + self._batch_cost

    @property
    def finished(self) -> bool:
        if self.state is _OPEN or self._outgoing:
            return False
        return self.stop_reason is not None or self.delivered == self._framed

    def is_open(self) -> bool:
        return self.state is _OPEN

    def has_frames(self) -> bool:
        """Whether any may go now."""
        if not self._frames:
            return bool(self._batch)
        # The peer finds memory for a message when it is announced, and is quickest if it can reuse
        # that of the last.
        first = self._frames[0]
        return not self.uncut or (first.parts > 0 and not first.unit)

    # From the user

    def commit(
        self, message: bytes | list[memoryview], kind: int, tag: int, push: PushPolicy
    ) -> bool:
        """Take a message, if there is room and the channel has not ended."""
        size = len(message)
        if type(message) is not bytes or not (
            size <= self._max_inline or self._goes_whole(size, push)
        ):
            parts = message if isinstance(message, list) else [memoryview(message)]
            return self._announce(parts, kind, tag, push)
        cost = size + OVERHEAD
        if self._lacking(cost) > 0 or self.state is not _OPEN:
            return self.has_room(size)
        if size > self._max_inline:
            self._queue([message], 1, self.channel << 1 | kind)
        else:
            if kind != self._batch_kind or self._batch_cost + cost > MAX_INLINE:
                self._close_batch()
            self._batch.append(message)
            self._batch_kind = kind
            self._batch_cost += cost
        self._spend(cost)
        return True

    def _lacking(self, cost: int) -> int:
        """How much more the peer must consume before a message of that cost can commit."""
        lacking = cost - self.credit
        if self.shared is None or self.shared.free > 0:
            return lacking
        unread = self.unread()
        return max(lacking, min(unread, unread + cost - OWN_WINDOW))

    def _spend(self, cost: int) -> None:
        self.credit -= cost
        if self.shared is not None:
            self.shared.free -= cost

    def share_window(self, shared: SharedWindow | None) -> None:
        """With None, it no longer counts there."""
        unread = self.unread()
        if self.shared is not None:
            self.shared.free += unread
        if shared is not None:
            shared.free -= unread
        self.shared = shared

    def _goes_whole(self, size: int, push: PushPolicy) -> bool:
        largest = min(push.whole, self._max_size, self._window - OVERHEAD)
        return size <= largest and self.channel < _UNIT_CHANNELS and push.allows(size, self.pulled)

    def _announce(self, parts: list[memoryview], kind: int, tag: int, push: PushPolicy) -> bool:
        size = sum([len(part) for part in parts])
        if not self.has_room(size):
            return False
        assert size > self._max_inline
        cost, number = cost_of(size, self._window), self._framed + len(self._batch)
        self._spend(cost)
        outgoing = self._outgoing[number] = Outgoing(number, kind, parts, tag, cost == OVERHEAD)
        for end in range(MAX_PARTS, len(parts), MAX_PARTS):
            sizes = outgoing.sizes[end - MAX_PARTS : end]
            self._queue([frame(frames.SIZES, self.channel, *sizes)], 0, 0)
        outgoing.pushed = not outgoing.oversize and push.allows(size, self.pulled)
        if outgoing.pushed:
            self._queue([], 1, 0)
        else:
            self._queue([frame(frames.ANNOUNCE, self.channel, *outgoing.announcement())], 1, 0)
        self.has_room(size)  # another like it is likely, and any WANT can go with this one
        return True

    def has_room(self, size: int) -> bool:
        """Whether a message of that size would commit. If only credit lacks, ask for it."""
        if self.state is not _OPEN or size > self._max_size:
            return False
        cost = cost_of(size, self._window)
        if cost < size + OVERHEAD and self._holds_oversize():
            return False
        if (lacking := self._lacking(cost)) <= 0:
            return True
        self._want(self._consumed + lacking)
        return False

    def _holds_oversize(self) -> bool:
        return any(held.oversize for held in self._outgoing.values())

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
            self._queue([data], int(former is _OPEN), 0)
            self.watched = True

    def _queue(self, parts: list[bytes], count: int, unit: int) -> None:
        self._close_batch()
        self._framed += count
        size = 0
        for part in parts:
            self._parts.append(part)
            size += len(part)
        self._frames.append(_Queued(len(parts), size, unit, self._framed))
        self._framed_size += size

    def _close_batch(self) -> None:
        if self._batch:
            self._queue(self._frame_batch(), 0, 0)

    def _frame_batch(self) -> list[bytes]:
        batch = self._batch
        parts: list[bytes] = []
        if len(batch) > 1 and self._batch_cost < len(batch) * _WORTH_COPYING:
            parts.append(batch_frame(self._batch_kind + BATCH, self.channel, batch))
        else:
            for message in batch:
                parts.append(frame_head(self._batch_kind, self.channel, len(message)))
                parts.append(message)
        self._framed += len(batch)
        self._batch, self._batch_cost = [], 0
        return parts

    # For the scheduler

    def next_size(self) -> int:
        """About how much `take_frames` will add."""
        if not self._frames:
            return self._batch_cost
        first = self._frames[0]
        return first.size if first.parts else OVERHEAD

    def backlog(self) -> int:
        """About how many bytes could be sent now, if the rails had room."""
        total = self._batch_cost
        for index in range(min(len(self.uncut), _BACKLOG_BLOCKS)):
            grant = self.uncut[index]
            total += grant.size - grant.cut
        if self._frames:
            first = self._frames[0]
            size = first.size if first.parts else sum(self._outgoing[first.framed - 1].sizes)
            total += min(size * len(self._frames), self.unread())
        return total

    def needs_own_segment(self) -> bool:
        return bool(self._frames) and self._frames[0].unit != 0

    def take_frames(self, segment: Segment, push: PushPolicy) -> None:
        """Add the next frame or batch, given that there is one."""
        if not self._frames:
            for part in self._frame_batch():
                segment.add(part)
            segment.receipts.append((self, self._framed))
            self._taken = self._framed
            return
        first = self._frames.popleft()
        self._taken, self._framed_size = first.framed, self._framed_size - first.size
        number = first.framed - 1
        if not first.parts:
            segment.add(self._push(self._outgoing[number], segment))
        elif first.unit and first.size > push.whole:  # the rails have slowed since
            view = memoryview(self._parts.popleft())
            outgoing = Outgoing(number, first.unit & 1, [view], 0, False)
            self._outgoing[number], outgoing.pushed = outgoing, True
            segment.add(self._push(outgoing, segment))
        else:
            segment.unit = first.unit
            for _ in range(first.parts):
                segment.add(self._parts.popleft())
        segment.receipts.append((self, first.framed))

    def _push(self, outgoing: Outgoing, segment: Segment) -> bytes:
        """Blocks are numbered only now, so that the peer hears of them in order."""
        while outgoing.ungranted:
            segment.last_pushed += 1
            self._open_grant(segment.last_pushed, outgoing, [], segment.number)
        return frame(frames.ANNOUNCE, self.channel, *outgoing.announcement(), segment.last_pushed)

    # From the peer

    def on_credit(self, consumed: int) -> None:
        if not 0 <= consumed - self._consumed <= self.unread():
            raise ProtocolError("the peer returned credit that was never spent")
        self._spend(self._consumed - consumed)
        self._consumed = consumed

    def on_grant(self, number: int, message: int, loans: list[object]) -> None:
        outgoing = self._outgoing.get(message)
        if not outgoing or outgoing.pushed or not outgoing.ungranted or number in self._grants:
            raise ProtocolError("the peer granted a block that was not announced")
        self._open_grant(number, outgoing, loans, 0)

    def _open_grant(
        self, number: int, outgoing: Outgoing, loans: list[object], announced: int
    ) -> None:
        part, start, end = outgoing.ungranted.pop()
        view, targets = outgoing.parts[part][start:end], parse_loans(loans, end - start)
        grant = self._grants[number] = Grant(number, outgoing, view, targets, announced)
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
        self.uncut = deque([grant for grant in self.uncut if grant.number < PUSHED])
        for grant in [each for each in self._grants.values() if each.number > PUSHED]:
            self._close_grant(grant)
        for outgoing in list(self._outgoing.values()):
            outgoing.ungranted.clear()
            self._release_if_idle(outgoing)

    def _stop(self, reason: Reason) -> None:
        self._final_acknowledged, self._taken = self.acknowledged, self.transmitted
        self._framed += len(self._batch)
        self._batch, self._batch_cost, self._framed_size = [], 0, 0
        self._frames.clear()
        self._parts.clear()
        self.state, self.stop_reason = advance(SENDING, self.state, Trigger.STOP), reason

    def abandon(self, reason: Reason) -> None:
        """The connection has ended. This gives no event, and may follow a call that failed."""
        if not self.stop_reason:
            self._stop(reason)
        for grant in self._grants.values():
            grant.view = None
        for outgoing in self._outgoing.values():
            outgoing.parts = []
        for held in self.uncut, self._grants, self._outgoing:
            held.clear()

    def _close_grant(self, grant: Grant) -> None:
        del self._grants[grant.number]
        grant.view = None
        if grant.source:
            self._events.append(SourceReleased(grant.source, True))
        assert grant.outgoing is not None
        grant.outgoing.open_grants -= 1
        self._release_if_idle(grant.outgoing)

    def _release_if_idle(self, outgoing: Outgoing) -> None:
        if not outgoing.ungranted and not outgoing.open_grants:
            del self._outgoing[outgoing.number]
            outgoing.parts = []
            if outgoing.tag:
                self._events.append(MessageReleased(outgoing.tag))
