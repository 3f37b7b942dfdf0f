"""A bounded set of tasks that start jobs in the order given.

A new task, a new cancel scope and a trip through the scheduler each cost about as much as the rest
of a small call. So a worker keeps its scope until that is cancelled, and goes straight from one job
to the next. Before it starts one, it makes sure that another worker is on its way, in case this job
blocks.
"""

from __future__ import annotations

import contextvars
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from trio.lowlevel import Abort, Task, checkpoint_if_cancelled

from .._api.layer import CurrentTask, run_protected

_MAX_IDLE = 128
_JOBS_PER_TURN = 64


class Workers:
    """The tasks of one `Runner`."""

    def __init__(
        self,
        nursery: trio.Nursery,
        limit: int,
        run: Callable[[Any, trio.CancelScope], Awaitable[None]],
        stopped: Callable[[Any], None],
    ) -> None:
        """`run` may cancel the scope or set its deadline. If that ends it, `stopped` is called."""
        self._nursery, self._run, self._stopped = nursery, run, stopped
        self._unstarted, self._task = limit, CurrentTask()
        self._context = contextvars.copy_context()
        self._variables = tuple(self._context.items())
        self.queue: OrderedDict[Any, None] = OrderedDict()
        self._idle: dict[Task, None] = {}
        self._coming = 0  # workers that are about to look at the queue
        self._most_idle = _MAX_IDLE

    def submit(self, job: object) -> None:
        self.queue[job] = None
        if not self._coming:
            self._wake_worker()

    def retire(self) -> None:
        """From now on, a worker ends when it finds nothing to do."""
        self._most_idle = 0
        while self._idle:
            self._wake_worker()

    def _wake_worker(self) -> None:
        if self._idle:
            self._coming += 1
            trio.lowlevel.reschedule(self._idle.popitem()[0])
        elif self._unstarted:
            self._unstarted -= 1
            self._coming += 1
            self._context.run(self._start_worker)

    def _start_worker(self) -> None:
        self._nursery.start_soon(run_protected, self._work(), name=self._work)

    async def _work(self) -> None:
        task, queue, job = trio.lowlevel.current_task(), self.queue, None
        self._coming -= 1
        while True:
            with trio.CancelScope() as scope:
                streak = 0
                while not scope.cancel_called:
                    spent = streak and (
                        streak == _JOBS_PER_TURN or not self._is_clean(task.context)
                    )
                    if spent or not queue:
                        scope.deadline = math.inf
                        if scope.cancel_called:
                            break
                        if not await self._pause(task):
                            return
                        streak = 0
                        continue
                    if self._task.may_be_cancelled():
                        await checkpoint_if_cancelled()
                    job = queue.popitem(last=False)[0]
                    if not streak and len(queue) > self._coming:
                        self._wake_worker()  # two, so that workers multiply while jobs block
                        self._wake_worker()
                    elif queue and not self._coming:
                        self._wake_worker()
                    streak += 1
                    await self._run(job, scope)
                    job = None
            if job is not None:
                self._stopped(job)
                job = None

    def _is_clean(self, context: contextvars.Context) -> bool:
        """Whether the last job left no context variable for the next to see."""
        return len(context) == len(self._variables) and (
            not self._variables or all(context.get(key) is value for key, value in self._variables)
        )

    async def _pause(self, task: Task) -> bool:
        """Yield, or sleep until there is work. False means that this worker is not needed."""

        def abort(_: object) -> Abort:
            del self._idle[task]
            return Abort.SUCCEEDED

        task.context = self._context.copy()  # which takes effect once the task has yielded
        if self.queue:
            self._coming += 1
            await trio.lowlevel.cancel_shielded_checkpoint()
        elif len(self._idle) < self._most_idle:
            self._idle[task] = None
            await trio.lowlevel.wait_task_rescheduled(abort)
        else:
            self._unstarted += 1
            return False
        self._coming -= 1
        return True
