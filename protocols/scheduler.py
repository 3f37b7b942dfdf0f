"""Which channel speaks next.

Frames that keep channels moving (credit, grants) go first and need no credit. Then the highest
priority goes; equals take turns. Among equals, frames overtake chunks, though not for ever.
"""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush

from .frames import MAX_INLINE
from .outbound import Chunk, Outbound
from .rail import Parcel
from .records import Body

_FRAMES_PER_CHUNK = 256 << 10

Tallies = list[tuple[Outbound, int]]
"""What each channel's `delivered` becomes once a segment is acknowledged."""


class Segment(Parcel):
    __slots__ = ("body", "number", "tallies")

    def __init__(self, number: int, body: bytes, tallies: Tallies) -> None:
        self.number, self.body, self.tallies = number, body, tallies
        self.size, self.arrived = len(body), False


class Scheduler:
    def __init__(self) -> None:
        self.urgent: deque[bytes] = deque()
        self.talkers: list[tuple[int, int, Outbound]] = []
        self.bulk: list[tuple[int, int, Outbound]] = []
        self._turn = 0
        self._overtaken = 0

    def add_talker(self, outbound: Outbound) -> None:
        outbound.talking = True
        self._turn += 1
        heappush(self.talkers, (outbound.rank, self._turn, outbound))

    def add_bulk(self, outbound: Outbound) -> None:
        self._turn += 1
        heappush(self.bulk, (outbound.rank, self._turn, outbound))

    def chunk_is_next(self) -> bool:
        """Given that some channel has a chunk."""
        if not self.talkers:
            return True
        chunk, frames = self.bulk[0][0], self.talkers[0][0]
        return chunk < frames or (chunk == frames and self._overtaken >= _FRAMES_PER_CHUNK)

    def next_size(self) -> int:
        """About how large the next segment will be."""
        return 1 + (self.talkers[0][2].next_size() if self.talkers else 0)

    def take_frames(self, urgent_only: bool) -> tuple[bytes, Tallies]:
        frames: list[Body] = []
        tallies = []
        size, urgent, talkers = 0, self.urgent, self.talkers
        while urgent and size < MAX_INLINE:
            frames.append(urgent.popleft())
            size += len(frames[-1])
        while talkers and size < MAX_INLINE and not urgent_only:
            outbound = heappop(talkers)[2]
            data, delivered = outbound.take_frame()
            if data:
                frames.append(data)
                tallies.append((outbound, delivered))
                size += len(data)
            if outbound.talking:
                self.add_talker(outbound)
        if self.bulk:
            self._overtaken += size
        return b"".join(frames), tallies

    def take_chunk(self, size: int) -> Chunk:
        outbound = heappop(self.bulk)[2]
        grant = outbound.uncut[0]
        chunk = Chunk(grant, size)
        if grant.cut == grant.size:
            outbound.uncut.popleft()
        if outbound.uncut:
            self.add_bulk(outbound)
        self._overtaken = 0
        return chunk

    def clear(self) -> None:
        self.urgent.clear()
        self.talkers.clear()
        self.bulk.clear()
