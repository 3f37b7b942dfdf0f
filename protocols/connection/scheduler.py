"""Which channel sends next.

Frames that keep channels moving (credit, grants) go first and need no credit. Then the highest
priority goes; equals take turns. Among equals, frames overtake chunks, though not for ever.
"""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush
from typing import TypeAlias

from ..frames import MAX_INLINE, Frame
from .outbound import Chunk, Outbound
from .rail import Retransmittable

_FRAMES_PER_CHUNK = 256 << 10

Receipts: TypeAlias = list[tuple[Outbound, int]]
"""What each channel's `delivered` becomes once a segment is acknowledged."""


class Segment(Retransmittable):
    """Frames of any channels, under one number."""

    __slots__ = ("body", "number", "receipts")

    def __init__(self, number: int, body: bytes, receipts: Receipts) -> None:
        self.number, self.body, self.receipts = number, body, receipts
        self.size, self.arrived = len(body), False


class Scheduler:
    """The channels that have something to send, in order. The core takes records from it."""

    def __init__(self) -> None:
        self.urgent: deque[Frame] = deque()
        self.with_frames: list[tuple[int, int, Outbound]] = []
        self.with_chunks: list[tuple[int, int, Outbound]] = []
        self._turn = 0
        self._overtaken = 0

    def add_frames(self, outbound: Outbound) -> None:
        outbound.scheduled = True
        self._turn += 1
        heappush(self.with_frames, (outbound.rank, self._turn, outbound))

    def add_chunks(self, outbound: Outbound) -> None:
        self._turn += 1
        heappush(self.with_chunks, (outbound.rank, self._turn, outbound))

    def chunk_is_next(self) -> bool:
        """Given that some channel has a chunk."""
        if not self.with_frames:
            return True
        chunk, frames = self.with_chunks[0][0], self.with_frames[0][0]
        return chunk < frames or (chunk == frames and self._overtaken >= _FRAMES_PER_CHUNK)

    def next_size(self) -> int:
        """About how large the next segment will be."""
        return 1 + (self.with_frames[0][2].next_size() if self.with_frames else 0)

    def take_segment(self, number: int, urgent_only: bool) -> Segment:
        urgent, waiting = self.urgent, self.with_frames
        if len(waiting) == 1 and not (urgent or self.with_chunks or waiting[0][2].frames):
            outbound = waiting.pop()[2]  # one channel's batch, with nothing to gather
            data, delivered = outbound.take_frame()
            return Segment(number, data, [(outbound, delivered)])
        frames: list[Frame] = []
        receipts, size = [], 0
        while urgent and size < MAX_INLINE:
            frames.append(urgent.popleft())
            size += len(frames[-1])
        while waiting and size < MAX_INLINE and not urgent_only:
            outbound = heappop(waiting)[2]
            data, delivered = outbound.take_frame()
            if data:
                frames.append(data)
                receipts.append((outbound, delivered))
                size += len(data)
            if outbound.scheduled:
                self.add_frames(outbound)
        if self.with_chunks:
            self._overtaken += size
        return Segment(number, b"".join(frames), receipts)

    def take_chunk(self, size: int) -> Chunk:
        outbound = heappop(self.with_chunks)[2]
        grant = outbound.uncut[0]
        chunk = Chunk(grant, grant.cut, min(size, grant.size - grant.cut))
        grant.cut += chunk.size
        if grant.cut == grant.size:
            outbound.uncut.popleft()
        if outbound.uncut:
            self.add_chunks(outbound)
        self._overtaken = 0
        return chunk

    def clear(self) -> None:
        self.urgent.clear()
        self.with_frames.clear()
        self.with_chunks.clear()
