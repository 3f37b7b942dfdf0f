"""When to yield to other tasks, when to spin, and when to write.

A trip through trio's scheduler costs several times what a small message does. So every call checks
for cancellation, but yields only once a time slice is used up; and a task that must wait first
polls for a moment, as long as that keeps paying.
"""

from __future__ import annotations

from collections.abc import Callable

import trio

from ._tasks import Line

_SLICE = 500e-6
_FORGIVEN = 6  # a peer that was asleep is slow once or twice, and then spins too
_MOST_MISSES = _FORGIVEN + 12
_WAKING = 20e-6  # about what a spin saves when it finds something
_MOST_SAVED = 0.01
_PENANCE = 100  # times as long as the core was lost for


class Pace:
    __slots__ = (
        "_chores",
        "_line",
        "_misses",
        "_resume",
        "_runnable",
        "_saved",
        "_skips",
        "_spin",
        "clock",
        "due",
    )

    def __init__(self, clock: Callable[[], float], spin: float) -> None:
        self.clock = clock
        self.due = 0.0
        """Call `rest` once `clock()` has passed this."""
        self._spin = spin
        self._skips = self._misses = 0
        self._saved, self._resume = _MOST_SAVED, 0.0
        # `current_statistics` would tell us, but takes time in proportion to open descriptors.
        runner = getattr(trio.lowlevel.current_task(), "_runner", None)
        self._runnable = getattr(runner, "runq", ())
        self._chores: list[Callable[[], None]] = []
        self._line = Line()

    async def rest(self) -> None:
        await trio.lowlevel.cancel_shielded_checkpoint()
        self.renew()

    def renew(self) -> None:
        """The caller has just been through the scheduler."""
        self.due = self.clock() + _SLICE

    def spin(self, poll: Callable[[], bool]) -> bool:
        """Call `poll` until it finds something, or for as long as is worth it."""
        if self._skips or self._runnable or not self._spin:
            self._skips -= self._skips > 0
            return False
        clock, found = self.clock, False
        if (now := clock()) < self._resume:
            return False
        give_up = now + self._spin
        while not found and now < give_up:  # no sched_yield: a busy process would keep the core
            found, now = poll(), clock()
        if now < give_up:
            self._misses -= self._misses > 0
            self._saved += _WAKING
        else:
            self._back_off(now, now - give_up)
        return found

    def _back_off(self, now: float, overrun: float) -> None:
        self._misses = min(self._misses + 2, _MOST_MISSES)
        self._skips = 1 << self._misses >> _FORGIVEN
        # A spinner loses its core to a busy process for milliseconds, where a sleeper would
        # preempt that process. So a few misses can cost more than many finds save.
        self._saved = min(self._saved, _MOST_SAVED) - overrun
        if self._saved < 0:
            self._saved, self._resume = 0.0, now + min(_PENANCE * overrun, 1.0)

    def soon(self, chore: Callable[[], None]) -> None:
        """Call it once the tasks that are now runnable have run."""
        self._chores.append(chore)
        self._line.wake()

    async def run(self) -> None:
        task = self._line.join()
        while True:
            if self._chores:
                await trio.lowlevel.checkpoint()
            else:
                await self._line.sleep(task)
            chores, self._chores = self._chores, []
            while chores:
                chores.pop()()
