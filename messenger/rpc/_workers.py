"""A bounded set of tasks that run jobs in the order given.

Starting a task costs about as much as the rest of a small call, so tasks are kept and used again.
"""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio
from trio.lowlevel import Abort, Task

J = TypeVar("J")
_MOST_IDLE = 128


class Workers(Generic[J]):
    def __init__(
        self, nursery: trio.Nursery, limit: int, run: Callable[[J], Awaitable[None]]
    ) -> None:
        self._nursery, self._run = nursery, run
        self._unstarted = limit
        self._context = contextvars.copy_context()
        self.queue: OrderedDict[J, None] = OrderedDict()
        self._idle: dict[Task, None] = {}
        self._coming = 0  # tasks that are about to look at the queue
        self._most_idle = _MOST_IDLE

    def submit(self, job: J) -> None:
        self.queue[job] = None
        if len(self.queue) <= self._coming:
            return
        if self._idle:
            self._wake()
        elif self._unstarted:
            self._unstarted -= 1
            self._coming += 1
            self._context.run(self._nursery.start_soon, self._work)

    def retire(self) -> None:
        """From now on, a task ends when it finds nothing to do."""
        self._most_idle = 0
        while self._idle:
            self._wake()

    def _wake(self) -> None:
        self._coming += 1
        trio.lowlevel.reschedule(self._idle.popitem()[0])

    async def _work(self) -> None:
        task, queue = trio.lowlevel.current_task(), self.queue

        def abort(_: object) -> Abort:
            del self._idle[task]
            return Abort.SUCCEEDED

        while True:
            self._coming -= 1
            await trio.lowlevel.checkpoint_if_cancelled()
            if queue:
                await self._run(queue.popitem(last=False)[0])
            # No job sees another's context variables. This takes effect once the task has yielded.
            task.context = self._context.copy()
            if len(queue) > self._coming:
                self._coming += 1
                await trio.lowlevel.cancel_shielded_checkpoint()
            elif len(self._idle) < self._most_idle:
                self._idle[task] = None
                await trio.lowlevel.wait_task_rescheduled(abort)
            else:
                self._unstarted += 1
                return
