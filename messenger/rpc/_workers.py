"""The tasks that run a server's jobs, taking each connection's in turn.

A new task, a new cancel scope and a trip through the scheduler each cost about as much as the rest
of a small call. So a worker keeps its scope until that is cancelled, and goes straight from one job
to the next. Before it starts one that may block, it makes sure that another worker is on its way.

The workers share one time slice. When it is over, one yields and the rest go idle. So however many
connections are busy, requests and cancellations are read between one slow handler and the next.
"""

from __future__ import annotations

import contextvars
from collections import deque
from math import inf

import trio
from trio.lowlevel import Task, cancel_shielded_checkpoint, checkpoint_if_cancelled

from .._api.layer import CurrentTask, LayerChannel, Sleep, end_sleep, fail, run_protected
from ._jobs import STOPPED, Answer, Job, JobQueue
from ._runner import Runner

_MAX_IDLE = 128


class Worker:
    """What one of the `Workers` keeps from job to job, for as long as its scope lasts."""

    def __init__(self, task: Task, scope: trio.CancelScope) -> None:
        self.task, self._scope, self._deadline = task, scope, inf
        self.channel: LayerChannel | None = None
        """That of its last job."""

    def set_deadline(self, deadline: float) -> None:
        if deadline != self._deadline:
            self._scope.deadline = self._deadline = deadline


class Workers:
    """The tasks of one server. A `JobQueue` calls `on_ready` when it may have a job for them."""

    def __init__(self, nursery: trio.Nursery, runner: Runner) -> None:
        self._nursery, self._runner, self._task = nursery, runner, CurrentTask()
        self._variables = tuple(runner.context.items())
        self._ready: deque[JobQueue] = deque()
        self._late: dict[JobQueue, None] = {}  # those with jobs that wait for spare time
        self._idle: dict[Task, None] = {}
        self._coming = 0  # workers that will look for a job without being woken
        self._is_yielding = False
        self._has_yielded = False

    def on_ready(self, queue: JobQueue) -> None:
        self._ready.append(queue)
        queue.is_listed = True
        if not self._coming:
            self._has_yielded = True
            self._wake_worker()

    def _wake_worker(self) -> None:
        while self._idle:
            if end_sleep(self._idle.popitem()[0], self):
                break
        else:
            self._runner.context.run(self._start_worker)
        self._coming += 1

    def _start_worker(self) -> None:
        self._nursery.start_soon(run_protected, self._work(), name=self._work)

    def _take(self) -> Job | None:
        while self._ready:
            queue = self._ready[0]
            job = _take_from(queue, False)
            if job is None or not queue.count:
                self._ready.popleft()
                queue.is_listed = False
                if queue.late:
                    self._late[queue] = None
            elif len(self._ready) > 1:
                self._ready.rotate(-1)
            if job is not None:
                return job
        while self._late:
            queue = next(iter(self._late))
            del self._late[queue]
            if (job := _take_from(queue, True)) is not None:
                if queue.late:
                    self._late[queue] = None
                return job
        return None

    async def _work(self) -> None:
        while True:
            with trio.CancelScope() as scope:
                await self._work_in(scope)
                return

    async def _work_in(self, scope: trio.CancelScope) -> None:
        """Until this worker is not needed, or the scope is cancelled."""
        worker, is_first = Worker(self._task.get(), scope), True
        while True:
            if self._task.may_be_cancelled():
                await checkpoint_if_cancelled()
            if (job := self._run_inline_jobs(worker)) is not None:
                await self._run(job, scope, is_first)
                job, is_first = None, False
            elif worker.channel is None:
                is_first = True
                if not await self._pause(worker.task):
                    return

    def _run_inline_jobs(self, worker: Worker) -> Job | None:
        """Return a job that may block, if one comes. Leave `worker.channel` None to pause."""
        is_clean = self._is_clean(worker.task.context)
        while True:
            channel = worker.channel
            is_due = channel is not None and channel.must_yield()
            may_go_on = is_clean and not is_due and not self._is_yielding
            job = self._take() if may_go_on else None
            worker.set_deadline(inf if job is None or job.is_inline else job.deadline)
            if job is not None:
                worker.channel = job.channel
                if self._has_yielded:
                    self._has_yielded = False
                    job.channel.on_woken()
                if not job.is_inline:
                    return job
                self._run_inline(job)
            # Its client is likely to call again at once.
            elif not (may_go_on and channel is not None and channel.poll()):
                if is_due and channel is not None:
                    channel.write_now()  # or its answers would wait for the next slow handler
                worker.channel = None
                return None
            if self._task.may_be_cancelled():
                return None

    def _run_inline(self, job: Job) -> None:
        answer = STOPPED
        try:
            answer = self._runner.run_inline(job)
        except Exception as error:
            fail(job.queue.connection, error)
        _finish(job, answer)

    async def _run(self, job: Job, scope: trio.CancelScope, is_first: bool) -> None:
        job.scope, answer = scope, STOPPED
        self._coming -= 1
        try:
            self._hand_over(job.queue, is_first)
            answer = await self._runner.run(job)
        except Exception as error:
            fail(job.queue.connection, error)
        except BaseException:
            self._coming += 1
            if scope.cancel_called:  # or else the server is ending, and leaves it in doubt
                _finish(job, STOPPED)
            raise
        self._coming += 1
        _finish(job, answer)

    def _hand_over(self, queue: JobQueue, is_first: bool) -> None:
        """This worker may be about to block."""
        if is_first and queue.count > self._coming:
            self._wake_worker()  # two, so that workers multiply while jobs block
            self._wake_worker()
        elif not self._coming and (self._ready or self._late):
            self._wake_worker()

    def _is_clean(self, context: contextvars.Context) -> bool:
        """Whether the last job left no context variable for the next to see."""
        if len(context) != len(self._variables):
            return False
        return not [key for key, kept in self._variables if context.get(key) is not kept]

    async def _pause(self, task: Task) -> bool:
        """Yield, or sleep until there is work. False means that this worker is not needed."""
        if not self._is_clean(task.context):
            task.context = self._runner.context.copy()  # which takes effect once it has yielded
        if (self._ready or self._late) and not self._is_yielding:
            self._is_yielding = True
            await cancel_shielded_checkpoint()
            self._is_yielding, self._has_yielded = False, True
            return True
        self._coming -= 1
        if len(self._idle) >= _MAX_IDLE:
            return False
        self._idle[task] = None
        try:
            await Sleep(task, self)
        except BaseException:
            self._coming += 1
            self._idle.pop(task, None)
            raise
        return True


# The workers serve every connection, so an exception of ours ends only its own.


def _take_from(queue: JobQueue, has_spare_time: bool) -> Job | None:
    try:
        return queue.take(has_spare_time)
    except Exception as error:
        fail(queue.connection, error)
        return None


def _finish(job: Job, answer: Answer) -> None:
    try:
        job.queue.finish(job, answer)
    except Exception as error:
        fail(job.queue.connection, error)
