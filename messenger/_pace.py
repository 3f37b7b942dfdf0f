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
_MOST_SKIPPED = 1024


class Pace:
    __slots__ = ("_chores", "_line", "_penalty", "_skips", "_spin", "clock", "due")

    def __init__(self, clock: Callable[[], float], spin: float) -> None:
        self.clock = clock
        self.due = 0.0
        """Call `rest` once `clock()` has passed this."""
        self._spin = spin
        self._skips = self._penalty = 0
        self._chores: list[Callable[[], None]] = []
        self._line = Line()

    async def rest(self) -> None:
        await trio.lowlevel.cancel_shielded_checkpoint()
        self.renew()

    def renew(self) -> None:
        """The caller has just been through the scheduler."""
        self.due = self.clock() + _SLICE

    def spin(self, poll: Callable[[], bool]) -> None:
        """Call `poll` until it finds something, or for as long as is worth it."""
        if self._skips:
            self._skips -= 1
        elif self._spin and not trio.lowlevel.current_statistics().tasks_runnable:
            clock = self.clock
            give_up = clock() + self._spin
            while not poll():
                if clock() > give_up:
                    self._skips = self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
                    return
            self._penalty -= (self._penalty + 7) // 8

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
