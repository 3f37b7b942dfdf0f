"""The sending half of a channel.

A message commits in `push` or `offer`, which take its cost from the window. Small ones gather in
a batch that becomes one frame. A large one is only offered; the receiver then grants it block by
block, and a block that was granted is always sent, whatever becomes of the channel.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import frames
from .errors import ProtocolError, Reason
from .frames import BATCH, FRAME, MAX_INLINE, OVERHEAD, frame
from .rail import Parcel, Rail, Region
from .records import Body

if TYPE_CHECKING:
    from .scheduler import Scheduler

Pin = Callable[[Rail, int], Region | None]
"""Gives a lasting registration of the block that starts at an offset."""


class Outgoing:
    """A large message, held until the peer has every block."""

    def __init__(
        self, parts: list[memoryview], pin: Pin | None, released: Callable[[], object] | None
    ) -> None:
        self.parts = parts
        self.pin = pin
        self.released = released
        self.ungranted = frames.blocks_of([len(part) for part in parts])
        self.open_grants = 0
        self.oversize = False

    def release(self) -> None:
        self.parts = []
        if self.released:
            self.released()


class Grant:
    """One block that the peer is ready for."""

    def __init__(
        self, number: int, message: int, outgoing: Outgoing, loans: dict[int, tuple[int, int]]
    ) -> None:
        part, self._start, end = outgoing.ungranted.pop()
        self.number, self.message, self.outgoing, self.loans = number, message, outgoing, loans
        self.view: memoryview | None = outgoing.parts[part][self._start : end]
        """None once the peer has it all."""
        self.size = end - self._start
        self.cut = 0
        self._sources: dict[Rail, Region | None] = {}

    def source(self, rail: Rail) -> Region | None:
        """The block, registered for RDMA WRITE on that rail, if that can be."""
        if rail.number not in self.loans or rail.register is None or self.view is None:
            return None
        if self.outgoing.pin:
            return self.outgoing.pin(rail, self._start)
        if rail not in self._sources:
            self._sources[rail] = rail.register(self.view, lend=False)
        return self._sources[rail]

    def close(self) -> None:
        self.view = None
        for region in self._sources.values():
            if region:
                region.close()
        self._sources.clear()


class Chunk(Parcel):
    __slots__ = ("grant", "offset")

    def __init__(self, grant: Grant, size: int) -> None:
        self.grant, self.offset, self.arrived = grant, grant.cut, False
        self.size = min(size, grant.size - grant.cut)
        grant.cut += self.size


class Outbound:
    def __init__(self, channel: int, priority: int, window: int, scheduler: Scheduler) -> None:
        self.channel = channel
        self.rank = -priority
        self._window = window
        self._scheduler = scheduler
        self.credit = window
        self._consumed = 0
        self._wanted = 0

        self.batch: list[bytes] = []
        self.room = 0
        """Credit set aside by `reserve`. A raw message whose cost fits may be taken from it and
        appended to `batch`, with no call at all."""
        self._batch_kind = frames.RAW
        self._batch_cost = 0
        self._frames: deque[tuple[bytes, int]] = deque()  # each with `_framed` as it then stood
        self._framed = 0  # messages, and then one more for the end
        self.talking = False
        """Whether the scheduler knows that there are frames."""
        self.delivered = 0
        """As `_framed`, but of the frames that the peer has acknowledged."""

        self._outgoing: dict[int, Outgoing] = {}
        self._grants: dict[int, Grant] = {}
        self.uncut: deque[Grant] = deque()

        self.ended = self.was_reset = False
        self.stopped: Reason | None = None
        self._final_acknowledged = 0
        self.watched = False
        """Whether anything waits on acknowledgements."""

    @property
    def sent(self) -> int:
        return self._framed + len(self.batch) - self.ended

    @property
    def acknowledged(self) -> int:
        """How many messages, from the first on, the peer holds whole."""
        if self.stopped:
            return self._final_acknowledged
        return min(self.delivered, next(iter(self._outgoing), self.sent))

    @property
    def finished(self) -> bool:
        if self._outgoing:
            return False
        return self.stopped is not None or (self.ended and self.delivered == self._framed)

    def push(self, data: bytes, kind: int) -> bool:
        """Commit a small message, unless the window lacks room or the channel has ended."""
        if self.room:
            self._unreserve()
        cost = len(data) + OVERHEAD
        if cost > self.credit or self.ended or self.stopped:
            return False
        if kind != self._batch_kind or self._batch_cost + cost > MAX_INLINE:
            self._close_batch()
            self._batch_kind = kind
        self.credit -= cost
        self._batch_cost += cost
        self.batch.append(data)
        if not self.talking:
            self._scheduler.add_talker(self)
        return True

    def frame_alone(self, data: bytes, kind: int) -> tuple[bytes, int] | None:
        """`push` and `take_frame` in one, for when nothing at all is queued."""
        cost = len(data) + OVERHEAD
        if cost > self.credit or self.ended or self.stopped:
            return None
        self.credit -= cost
        self._framed += 1
        return FRAME.pack(kind, self.channel, len(data)) + data, self._framed

    def reserve(self, most: int) -> None:
        """Open `room`, if a raw batch is waiting to be sent. Any other change closes it."""
        if self.batch and self._batch_kind == frames.RAW:
            self.room = max(0, min(self.credit, most - self._batch_cost))
            self.credit -= self.room
            self._batch_cost += self.room

    def _unreserve(self) -> None:
        self.credit += self.room
        self._batch_cost -= self.room
        self.room = 0

    def has_room(self, size: int) -> bool:
        """If not, ask the peer to say when there is."""
        self._unreserve()
        cost = frames.cost_of(size, self._window)
        if cost < size + OVERHEAD and any(held.oversize for held in self._outgoing.values()):
            return False
        if cost <= self.credit:
            return True
        if (needed := self._consumed + cost - self.credit) != self._wanted:
            self._wanted = needed
            self._scheduler.urgent.append(frame(frames.WANT, self.channel, needed))
        return False

    def offer(self, outgoing: Outgoing, kind: int) -> None:
        """Commit a large message, for which there must be room."""
        sizes = [len(part) for part in outgoing.parts]
        cost = frames.cost_of(sum(sizes), self._window)
        self.credit -= cost
        outgoing.oversize = cost == OVERHEAD
        number = self.sent
        self._outgoing[number] = outgoing
        self._queue(frame(frames.OFFER, self.channel, number, kind, sizes))

    def end(self) -> None:
        if not self.ended and not self.stopped:
            self._queue(frame(frames.EOF, self.channel))
            self.ended = self.watched = True

    def reset(self, reason: Reason) -> None:
        """End in a way that the peer will not take for the whole story."""
        if self.finished or self.stopped:
            return
        data = frame(frames.RESET, self.channel, reason.to_wire())
        self._queue(data, count=not self.ended)
        self.was_reset = not self.ended or self.acknowledged < self.sent
        self.ended = self.watched = True

    def _queue(self, data: bytes, count: int = 1) -> None:
        self._close_batch()
        self._framed += count
        self._frames.append((data, self._framed))
        if not self.talking:
            self._scheduler.add_talker(self)

    def _close_batch(self) -> None:
        if self.batch:
            self._frames.append(self._frame_batch())

    def _frame_batch(self) -> tuple[bytes, int]:
        self._unreserve()
        batch = self.batch
        if len(batch) == 1:
            kind, payload = self._batch_kind, batch[0]
        else:
            kind, payload = self._batch_kind + BATCH, frames.pack(batch)
        self._framed += len(batch)
        self._batch_cost = 0
        batch.clear()
        return FRAME.pack(kind, self.channel, len(payload)) + payload, self._framed

    def next_size(self) -> int:
        return len(self._frames[0][0]) if self._frames else self._batch_cost - self.room

    def take_frame(self) -> tuple[Body, int]:
        """The next frame, and what `delivered` becomes when it is acknowledged."""
        if not self._frames:
            self.talking = False
            return self._frame_batch() if self.batch else (b"", self.delivered)
        taken = self._frames.popleft()
        self.talking = bool(self._frames or self.batch)
        return taken

    def on_credit(self, consumed: int) -> None:
        if not 0 <= consumed - self._consumed <= self._window - self.credit - self.room:
            raise ProtocolError("the peer returned credit that was never spent")
        self.credit += consumed - self._consumed
        self._consumed = consumed

    def on_grant(self, number: int, message: int, loans: dict[int, tuple[int, int]]) -> None:
        outgoing = self._outgoing.get(message)
        if outgoing is None or not outgoing.ungranted or number in self._grants:
            raise ProtocolError("the peer granted a block that was not offered")
        grant = self._grants[number] = Grant(number, message, outgoing, loans)
        outgoing.open_grants += 1
        self.uncut.append(grant)
        if len(self.uncut) == 1:
            self._scheduler.add_bulk(self)

    def on_done(self, number: int) -> None:
        grant = self._grants.get(number)
        if grant is None or grant.cut < grant.size:
            raise ProtocolError("the peer claims a block that was not sent")
        del self._grants[number]
        grant.close()
        grant.outgoing.open_grants -= 1
        self._release_if_idle(grant.message)

    def on_stop(self, reason: Reason) -> None:
        """The peer reads no more, so forget all but the blocks that it has granted."""
        if self.stopped:
            return
        self._final_acknowledged, self.stopped = self.acknowledged, reason
        self._close_batch()
        self._frames.clear()
        for message, outgoing in list(self._outgoing.items()):
            outgoing.ungranted.clear()
            self._release_if_idle(message)

    def abandon(self, reason: Reason) -> None:
        """The connection has ended."""
        for grant in self._grants.values():
            grant.close()
            grant.outgoing.open_grants = 0
        self._grants.clear()
        self.uncut.clear()
        self.on_stop(reason)
        for message in list(self._outgoing):
            self._release_if_idle(message)

    def _release_if_idle(self, message: int) -> None:
        outgoing = self._outgoing[message]
        if not outgoing.ungranted and not outgoing.open_grants:
            self._outgoing.pop(message).release()
