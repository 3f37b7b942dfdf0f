"""Small tools for running and parking trio tasks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import AsyncIterator

import trio
from trio.lowlevel import Abort, Task, enable_ki_protection

from .interrupts import protected_context


@protected_context
async def open_background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks serve the body, and are cancelled when it ends and no sooner.

    So cleanup under a shield still has them. The body's exception comes out as it is, in no group.
    """

    @enable_ki_protection
    async def keep(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        async with trio.open_nursery() as inner:
            inner.cancel_scope.shield = True
            task_status.started(inner)
            await trio.sleep_forever()

    failure = None
    try:
        async with trio.open_nursery() as outer:
            with trio.CancelScope(shield=True):
                nursery = await outer.start(keep)
            assert isinstance(nursery, trio.Nursery)
            try:
                yield nursery
            except BaseException as error:
                failure = error
            finally:
                nursery.cancel_scope.cancel()
    except* trio.Cancelled:
        if failure is None:
            raise
    except* KeyboardInterrupt:  # it came as we waited for the tasks to end
        failure = KeyboardInterrupt()
    if failure is not None:
        try:
            raise failure
        finally:
            del failure  # or the traceback would hold itself


class WaitQueue:
    """Tasks that wait their turn. Only the first may act, and only it is woken."""

    __slots__ = ("first", "tasks")

    def __init__(self) -> None:
        self.tasks: OrderedDict[Task, bool] = OrderedDict()
        """Each with whether it is asleep."""
        self.first: Task | None = None

    def join(self) -> Task:
        task = trio.lowlevel.current_task()
        self.tasks[task] = False
        if self.first is None:
            self.first = task
        return task

    def leave(self, task: Task) -> None:
        """Safe twice."""
        tasks = self.tasks
        tasks.pop(task, None)
        self.first = next(iter(tasks)) if tasks else None
        if tasks:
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
            self.tasks[task] = False
            return Abort.SUCCEEDED

        self.tasks[task] = True
        try:
            await trio.lowlevel.wait_task_rescheduled(abort)
        except MemoryError:
            self.tasks[task] = False
            raise

    def wake(self) -> None:
        if (first := self.first) and self.tasks.get(first):
            trio.lowlevel.reschedule(first)
            self.tasks[first] = False
