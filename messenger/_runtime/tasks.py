"""Small tools for running and parking trio tasks."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from trio.lowlevel import Abort, Task


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks serve the body, and are cancelled when it ends and no sooner.

    So cleanup under a shield still has them. The body's exception comes out as it is, in no group.
    """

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
    except* KeyboardInterrupt:  # it happened to land in one of our tasks
        failure = KeyboardInterrupt()
    if failure is not None:
        try:
            raise failure
        finally:
            del failure  # or the traceback would hold itself


class WaitQueue:
    """Tasks that wait their turn. Only the first may act, and only it is woken."""

    __slots__ = ("_asleep", "tasks")

    def __init__(self) -> None:
        self.tasks: deque[Task] = deque()
        self._asleep: set[Task] = set()

    def join(self) -> Task:
        task = trio.lowlevel.current_task()
        self.tasks.append(task)
        return task

    def leave(self, task: Task) -> None:
        self.tasks.remove(task)
        self.wake()

    async def wait_turn(self, task: Task) -> bool:
        """Sleep until it is first, and say whether that meant sleeping."""
        slept = False
        while self.tasks[0] is not task:
            await self.sleep(task)
            slept = True
        return slept

    async def sleep(self, task: Task) -> None:
        def abort(_: object) -> Abort:
            self._asleep.remove(task)
            return Abort.SUCCEEDED

        self._asleep.add(task)
        await trio.lowlevel.wait_task_rescheduled(abort)

    def wake(self) -> None:
        if self._asleep and (first := self.tasks[0]) in self._asleep:
            self._asleep.remove(first)
            trio.lowlevel.reschedule(first)
