"""Which channel sends next, and how far all may run ahead of the peer.

Frames that keep channels moving (credit, grants) go first and need no credit. Then the highest
priority goes; equals take turns. Among equals, frames overtake chunks, though not for ever. Nor do
channels that *give way*: once those are `_MAX_LEAD` ahead, they pause until others have caught up.
"""

from __future__ import annotations

from collections import deque
from heapq import heapify, heappop, heappush

from ..errors import ProtocolError
from ..frames import MAX_INLINE, PUSHED, Frame
from .outbound import Chunk, Grant, Outbound, PushPolicy, Segment
from .sequence import HOLDING_COST, SEND_AHEAD

_FRAMES_PER_CHUNK = 256 << 10
_MAX_LEAD = 128 << 10
_MAX_PIECES = 64  # of a segment. More are small, and cheaper to copy than to list


class Scheduler:
    """The channels that have something to send, in order. The core takes records from it."""

    def __init__(self) -> None:
        self.urgent: deque[Frame] = deque()
        self.with_frames: list[tuple[int, int, Outbound]] = []
        self.with_chunks: list[tuple[int, int, Outbound]] = []
        self._paused: list[Outbound] = []  # only while others wait
        self._others = 0  # of `with_frames`, those that do not give way
        self._turn = self._overtaken = self._lead = 0
        self._last_pushed = PUSHED
        self.first_rank = 0
        """Of the most urgent channel that there has been."""

    def add(self, outbound: Outbound) -> None:
        """Give it a turn for its frames, and one for its chunks, where it lacks one."""
        if not outbound.scheduled and outbound.has_frames():
            outbound.scheduled = True
            if outbound.gives_way and self._lead == _MAX_LEAD and self._others_wait():
                self._paused.append(outbound)
            else:
                self._add_frames(outbound)
        if not outbound.chunks_scheduled and outbound.uncut:
            outbound.chunks_scheduled = True
            self._turn += 1
            heappush(self.with_chunks, (outbound.rank, self._turn, outbound))

    def _add_frames(self, outbound: Outbound) -> None:
        self._turn += 1
        self._others += not outbound.gives_way
        heappush(self.with_frames, (outbound.rank, self._turn, outbound))

    def _others_wait(self) -> bool:
        return self._others > 0 or bool(self.with_chunks)

    def _end_turn(self, outbound: Outbound, size: int) -> None:
        """It has sent so much."""
        lead = self._lead + size if outbound.gives_way else self._lead - size
        self._lead = max(0, min(lead, _MAX_LEAD))
        self.add(outbound)
        if self._paused and not (self._lead and self._others_wait()):
            for paused in self._paused:
                self._add_frames(paused)
            self._paused.clear()

    def on_stop(self, outbound: Outbound) -> None:
        """It has dropped some blocks that it had yet to send."""
        if outbound.chunks_scheduled and not outbound.uncut:
            outbound.chunks_scheduled = False
            self.with_chunks = [each for each in self.with_chunks if each[2] is not outbound]
            heapify(self.with_chunks)
            self._end_turn(outbound, 0)

    def chunk_is_next(self) -> bool:
        if not self.with_chunks or not self.with_frames:
            return bool(self.with_chunks)
        chunk, frames = self.with_chunks[0][0], self.with_frames[0][0]
        return chunk < frames or (chunk == frames and self._overtaken >= _FRAMES_PER_CHUNK)

    def next_size(self) -> int:
        """About how large the next segment will be."""
        if not self.with_frames:
            return 1
        outbound = self.with_frames[0][2]
        return 1 + outbound.next_size()

    def backlog(self, of_chunks: bool) -> int:
        """Of the channel whose turn it is for a chunk, or else for frames."""
        turns = self.with_chunks if of_chunks else self.with_frames
        if not turns:
            return 0
        outbound = turns[0][2]
        return outbound.backlog()

    def take_segment(self, number: int, urgent_only: bool, push: PushPolicy) -> Segment:
        segment = Segment(number, self._last_pushed)
        while self.urgent and segment.size < MAX_INLINE:
            segment.add(bytes(self.urgent.popleft()))
        while self.with_frames and segment.size < MAX_INLINE and not urgent_only:
            outbound = self.with_frames[0][2]
            if segment.size and outbound.needs_own_segment():
                break
            heappop(self.with_frames)
            self._others -= not outbound.gives_way
            outbound.scheduled, start = False, segment.size
            if outbound.has_frames():
                outbound.take_frames(segment, push)
            self._end_turn(outbound, segment.size - start)
        if len(segment.body) > _MAX_PIECES:
            segment.body = [b"".join(segment.body)]
        self._last_pushed = segment.last_pushed
        if self.with_chunks:
            self._overtaken += segment.size
        return segment

    def next_grants(self) -> deque[Grant]:
        """Those of the channel whose turn it is for a chunk."""
        outbound = self.with_chunks[0][2]
        return outbound.uncut

    def may_be_overtaken(self) -> bool:
        """Whether a channel is more urgent than that one."""
        return self.with_chunks[0][0] > self.first_rank

    def take_chunk(self, index: int, size: int) -> Chunk:
        """Cut it from that one of the `next_grants`."""
        outbound = heappop(self.with_chunks)[2]
        grant = outbound.uncut[index]
        chunk = Chunk(grant, grant.cut, min(size, grant.size - grant.cut))
        grant.cut += chunk.size
        if grant.cut == grant.size:
            del outbound.uncut[index]
        outbound.chunks_scheduled = False
        self._end_turn(outbound, chunk.size)
        self._overtaken = 0
        return chunk

    def clear(self) -> None:
        self.urgent.clear()
        self.with_frames.clear()
        self.with_chunks.clear()
        self._others = 0
        self._paused.clear()


class SentSegments:
    """Those that the peer has yet to acknowledge, and what it may have to hold for them."""

    def __init__(self) -> None:
        self._waiting: deque[Segment] = deque()
        self.numbered = self.acknowledged = self._ahead = 0

    def has_room(self) -> bool:
        return self._ahead < SEND_AHEAD

    def add(self, segment: Segment) -> None:
        self._waiting.append(segment)
        self.numbered += 1
        self.charge(self.numbered, segment.size)

    def charge(self, number: int, size: int) -> None:
        """The peer may have to hold so much more until this segment arrives."""
        if number > self.acknowledged:
            segment = self._waiting[number - self.acknowledged - 1]
            segment.cost += size + HOLDING_COST
            self._ahead += size + HOLDING_COST

    def acknowledge_next(self) -> Segment:
        if not self._waiting:
            raise ProtocolError("the peer acknowledged segments that were not sent")
        segment = self._waiting.popleft()
        segment.arrived = True
        self.acknowledged += 1
        self._ahead -= segment.cost
        return segment

    def clear(self) -> None:
        self._waiting.clear()
