"""All of a messenger's deadlines, on one task."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Protocol

import trio

from .primitives import Clock

Callback = Callable[[], None]
Failed = Callable[[Exception], None]
"""Ends whatever a callback belongs to, and nothing else."""
_CALLS_PER_TURN = 100
_LATE = 0.05


class Alarm(Protocol):
    """What wakes a `Timer`."""

    def bring_forward(self, deadline: float) -> None: ...

    async def run(self, ring: Callable[[], float]) -> None:
        """Call `ring` now, and again at each time that it returns or after a MemoryError."""


class TrioAlarm:
    """An `Alarm` that sleeps in trio."""

    def __init__(self) -> None:
        self._scope = trio.CancelScope()

    def bring_forward(self, deadline: float) -> None:
        self._scope.deadline = deadline

    async def run(self, ring: Callable[[], float]) -> None:
        while True:
            try:
                with trio.CancelScope(deadline=ring()) as self._scope:
                    await trio.sleep_forever()
            except MemoryError:
                await trio.lowlevel.checkpoint()  # no callback was lost


class Timer:
    """Calls each callback at its deadline. The `Runtime` runs it, and any task may set one."""

    def __init__(self, alarm: Alarm, clock: Clock) -> None:
        self._alarm, self._clock = alarm, clock
        self._deadlines: dict[Callback, float] = {}
        self._heap: list[tuple[float, int, Callback, Failed]] = []  # stale entries are skipped
        self._order = itertools.count()
        self._wakes_at = -math.inf

    def set(self, callback: Callback, deadline: float, failed: Failed) -> None:
        """Call it once, at this deadline and no former one. Infinity is never."""
        if deadline == math.inf:
            self._deadlines.pop(callback, None)
        elif self._deadlines.get(callback) != deadline:
            self._deadlines[callback] = deadline
            heapq.heappush(self._heap, (deadline, next(self._order), callback, failed))
            if deadline < self._wakes_at:
                self._alarm.bring_forward(deadline)
                self._wakes_at = deadline
        if len(self._heap) > 2 * len(self._deadlines) + 16:  # stale entries keep their owners alive
            self._heap[:] = sorted([e for e in self._heap if self._deadlines.get(e[2]) == e[0]])

    async def run(self) -> None:
        await self._alarm.run(self._ring)

    def _ring(self) -> float:
        self._wakes_at = -math.inf
        self._call_due(self._clock.now())
        heap = self._heap
        while heap and self._deadlines.get(heap[0][2]) != heap[0][0]:  # not worth waking for
            heapq.heappop(heap)
        self._wakes_at = heap[0][0] if heap else math.inf
        return self._wakes_at

    def _call_due(self, now: float) -> None:
        """Let other tasks run between batches, unless they have made us late already."""
        heap, calls = self._heap, 0
        while heap and heap[0][0] <= (now if calls < _CALLS_PER_TURN else now - _LATE):
            calls += 1
            deadline, _, callback, failed = heapq.heappop(heap)
            try:
                if self._deadlines.get(callback) == deadline:
                    del self._deadlines[callback]
                    callback()
            except Exception as error:
                failed(error)
