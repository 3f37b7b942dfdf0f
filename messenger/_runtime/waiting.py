"""Where tasks wait."""

from __future__ import annotations

from collections import OrderedDict

from trio.lowlevel import Task, current_task

from .trio_internals import Sleep, end_sleep


class WaitQueue:
    """Tasks that wait their turn. Only the first may act, and only it is woken."""

    def __init__(self) -> None:
        self.first: Task | None = None
        self._others: OrderedDict[Task, None] = OrderedDict()

    def join(self) -> Task:
        return self.add(current_task())

    def add(self, task: Task) -> Task:
        """As `join`, given the current task."""
        if self.first is None:
            self.first = task
        elif self.first is not task:
            self._others[task] = None
        return task

    def leave(self, task: Task) -> None:
        """Safe twice."""
        if task is not self.first:
            self._others.pop(task, None)
        elif self._others:
            self.first = next(iter(self._others))
            del self._others[self.first]
        else:
            self.first = None
        self.wake()

    async def wait_turn(self, task: Task) -> None:
        while self.first is not task:
            await self.sleep(task)

    def sleep(self, task: Task) -> Sleep:
        return Sleep(task, self)

    def wake(self) -> None:
        if self.first is not None:
            end_sleep(self.first, self)
