"""Where tasks wait."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled


class WaitQueue:
    """Tasks that wait their turn. Only the first may act, and only it is woken."""

    def __init__(self) -> None:
        self.first: Task | None = None
        self._first_sleeps = False
        self.interrupt: Callable[[], None] | None = None
        """What wakes the first, while it waits somewhere else."""
        self._others: OrderedDict[Task, bool] = OrderedDict()  # with whether each sleeps

    def join(self) -> Task:
        return self.add(current_task())

    def add(self, task: Task) -> Task:
        """As `join`, given the current task."""
        if self.first is None:
            self.first, self._first_sleeps = task, False
        elif self.first is not task:
            self._others[task] = False
        return task

    def leave(self, task: Task) -> None:
        """Safe twice."""
        if task is not self.first:
            self._others.pop(task, None)
        elif self._others:
            following = next(iter(self._others))
            self.first, self._first_sleeps = following, self._others.pop(following)
        else:
            self.first, self._first_sleeps = None, False
        self.wake()

    async def wait_turn(self, task: Task) -> bool:
        """Sleep until it is first, and say whether that meant sleeping."""
        slept = False
        while self.first is not task:
            await self.sleep(task)
            slept = True
        return slept

    async def sleep(self, task: Task) -> None:
        def abort(_: object) -> Abort:
            self._set_sleeping(task, False)
            return Abort.SUCCEEDED

        self._set_sleeping(task, True)
        try:
            await wait_task_rescheduled(abort)
        except MemoryError:
            self._set_sleeping(task, False)
            raise

    def _set_sleeping(self, task: Task, sleeps: bool) -> None:
        if task is self.first:
            self._first_sleeps = sleeps
        else:
            self._others[task] = sleeps

    def wake(self) -> None:
        if self._first_sleeps and self.first is not None:
            reschedule(self.first)
            self._first_sleeps = False
        elif self.interrupt is not None:
            self.interrupt()
