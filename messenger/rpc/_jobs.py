"""One connection's calls at the server, from their arrival until they are answered.

Each job says what it *needs* in order to start, and waits behind those that need the same. The next
to start is the oldest whose needs can be met. So jobs start in order, except that none waits for
something that it does not need itself.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Final, TypeAlias

import trio

from .._api.layer import Connection, Encoded, LayerChannel, MethodMeter, RunningCall, trio_clock
from ..protocols import rpc
from ..protocols.rpc import CALL, NOTIFY, STREAM
from ._duration import Duration
from ._errors import CANCELLED, DEADLINE_EXCEEDED
from ._memory import MemoryAccount, MemoryLimit
from ._service import Method
from ._throttle import Throttle

Answer: TypeAlias = tuple[int, Encoded]
END: Answer = rpc.END, b""
STOPPED: Answer = rpc.STOPPED, b""

# What a job may need.
_PLACE: Final = 1  # among the calls that are running
_STREAM_PLACE: Final = 2
_ARGUMENTS: Final = 4  # memory for them
_RESULTS: Final = 8
_SPARE_TIME: Final = 16  # it is late, so it runs only if no other can
_TURN: Final = 32  # and each multiple of it: room under the throttle of the method of that number
_SKEW = 0.02  # a caller's deadline passes this much before ours, or less


class ServedMethod:
    """A method, and what one server has seen of it."""

    def __init__(self, number: int, name: str, method: Method, meter: MethodMeter) -> None:
        self.number, self.name, self.method, self.meter = number, name, method, meter
        self.function, self.typed, self.needs_stream = (
            method.function,
            method.typed,
            method.needs_stream,
        )
        self.is_inline = True
        """Whether it never waits, and so needs no place."""
        self.duration, self.throttle = Duration(), Throttle()
        self.result_size = 0
        """Of its last result, if that had to be held."""

    def on_late_answer(self) -> None:
        """A call was answered, but its caller had left before the answer came."""
        self.duration.on_late_answer()
        self.throttle.on_late_answer(trio.current_time())


class Job:
    """A call, notification or stream. `on_answer` is given its answer, once."""

    def __init__(
        self,
        queue: JobQueue,
        kind: int,
        number: int,
        served: ServedMethod,
        body: bytes | None,
        channel: LayerChannel,
        on_answer: Callable[[Job, Answer], None] | None,
    ) -> None:
        """With no body, its arguments are the channel's next message."""
        self.kind, self.number, self.served, self.body = kind, number, served, body
        self.queue, self.channel, self.on_answer = queue, channel, on_answer
        self.is_inline = served.is_inline and body is not None
        self.size = 0
        """Of the arguments that have yet to come."""
        self.reserved = 0
        """For its result."""
        self.throttle: Throttle | None = None
        """A call that may wait and has a deadline counts in one."""
        self.load = 0
        """How many were running there when it started."""
        self.arrived = self.started = self.deadline = 0.0
        self.order = self.needs = 0
        self.ahead: Job | None = None
        self.behind: Job | None = None
        self.has_started = self.is_cancelled = False
        self.scope: trio.CancelScope | None = None
        self.error: str | None = None
        """The code with which it failed."""

    def is_late(self) -> bool:
        """Whether it was thought unlikely to finish in time."""
        return bool(self.needs & _SPARE_TIME)

    def answer(self, answer: Answer) -> None:
        """Only the first counts."""
        on_answer, self.on_answer = self.on_answer, None
        if on_answer is not None:
            on_answer(self, answer)


class JobList:
    """The jobs that wait with the same needs. They are linked, since any may be cancelled."""

    def __init__(self, needs: int) -> None:
        self.needs = needs
        self.first: Job | None = None
        self._last: Job | None = None

    def append(self, job: Job) -> None:
        if self._last is None:
            self.first = job
        else:
            self._last.behind, job.ahead = job, self._last
        self._last = job

    def remove(self, job: Job) -> None:
        if job.ahead is None:
            self.first = job.behind
        else:
            job.ahead.behind = job.behind
        if job.behind is None:
            self._last = job.ahead
        else:
            job.behind.ahead = job.ahead
        job.ahead = job.behind = None


class JobQueue:
    """The jobs of one connection. Its channels `add` them, and the `Workers` `take` them."""

    def __init__(
        self,
        connection: Connection,
        limit: int,
        arguments: MemoryLimit,
        results: MemoryLimit,
        on_ready: Callable[[JobQueue], None],
    ) -> None:
        """`on_ready` is called when a job may be able to start, unless `is_listed`."""
        self.connection, self._on_ready, self._clock = connection, on_ready, trio_clock()
        self._places = self._stream_places = limit
        self._on_room = self._wake
        self._arguments = MemoryAccount(arguments, self._on_room)
        self.results = MemoryAccount(results, self._on_room)
        """Whoever holds a result charges this."""
        self._waiting: list[JobList] = []
        self._running: dict[Job, None] = {}  # but for those that run inline
        self._added = 0
        self.count = self.notifications = self.late = 0
        """Of the jobs that wait."""
        self.is_listed = False
        self._emptied: trio.Event | None = None

    def add(self, job: Job, now: float, seconds: float) -> None:
        self._added += 1
        job.order, job.arrived, job.deadline = self._added, now, now + seconds
        needs = _STREAM_PLACE if job.kind == STREAM else _PLACE
        if job.is_inline and not (job.kind == NOTIFY and self._list_for(_PLACE).first is not None):
            needs = 0  # or else it would overtake another notification
        elif job.kind == CALL and seconds < inf:
            job.throttle = job.served.throttle
        self._join(job, needs | _ARGUMENTS if job.size else needs)
        self._wake()

    def _list_for(self, needs: int) -> JobList:
        for jobs in self._waiting:
            if jobs.needs == needs:
                return jobs
        self._waiting.append(JobList(needs))
        return self._waiting[-1]

    def _join(self, job: Job, needs: int) -> None:
        job.needs = needs
        self._list_for(needs).append(job)
        self._count(job, 1)

    def _leave(self, job: Job) -> None:
        self._list_for(job.needs).remove(job)
        self._count(job, -1)

    def _count(self, job: Job, change: int) -> None:
        self.count += change
        if job.kind == NOTIFY:
            self.notifications += change
        elif job.is_late():
            self.late += change

    def _wake(self) -> None:
        if self.count and not self.is_listed:
            self._on_ready(self)

    def take(self, has_spare_time: bool) -> Job | None:
        """Start the next job that can. Those that have expired are answered on the way."""
        now = self._clock.now()
        while (job := self._oldest(has_spare_time, now)) is not None:
            self._leave(job)
            if job.deadline <= now:
                self.finish(job, STOPPED)
                continue
            former = job.needs
            if job.kind == CALL:
                job.needs |= _present_needs(job, now)
            if job.needs == former or self._can_start(job, has_spare_time, now):
                self._start(job, now)
                return job
            self._join(job, job.needs)
        return None

    def _oldest(self, has_spare_time: bool, now: float) -> Job | None:
        oldest = None
        for jobs in self._waiting:
            if (job := jobs.first) is not None:
                is_due = job.deadline <= now or self._can_start(job, has_spare_time, now)
                if is_due and (oldest is None or job.order < oldest.order):
                    oldest = job
        return oldest

    def _can_start(self, job: Job, has_spare_time: bool, now: float) -> bool:
        needs = job.needs
        if (
            (needs & _PLACE and not self._places)
            or (needs & _STREAM_PLACE and not self._stream_places)
            or (needs & _SPARE_TIME and not has_spare_time)
            or (needs & _ARGUMENTS and not self._arguments.has_room())
            or (needs & _RESULTS and not self.results.has_room())
        ):
            return False
        return needs < _TURN or job.throttle is None or job.throttle.has_room(self._on_room, now)

    def _start(self, job: Job, now: float) -> None:
        job.has_started, job.started = True, now
        if job.needs & _PLACE:
            self._places -= 1
        elif job.needs & _STREAM_PLACE:
            self._stream_places -= 1
        if job.size:
            self._arguments.charge(job.size)
        if not job.is_inline:
            self._running[job] = None
            if job.needs & _RESULTS:
                job.reserved = job.served.result_size
                self.results.charge(job.reserved)
        if job.throttle is not None:
            job.throttle.running += 1
            job.load = job.throttle.running

    def cancel(self, job: Job) -> None:
        """Nobody waits for its answer any more."""
        if job.on_answer is None or job.is_cancelled:
            return
        job.is_cancelled = True
        if not job.has_started:
            self._leave(job)
            self.finish(job, STOPPED)
        elif job.scope is not None:
            job.scope.cancel()

    def finish(self, job: Job, answer: Answer) -> None:
        now, is_stopped = self._clock.now(), answer is STOPPED
        job.scope = job.body = None
        is_overdue = job.deadline - now < (_SKEW if is_stopped else 0.0)
        if is_stopped and job.error is None:
            job.error = DEADLINE_EXCEEDED if is_overdue else CANCELLED
        if job.has_started:
            self._end(job)
            job.served.duration.add(now - job.started, not is_stopped)
            _leave_throttle(job, is_overdue, now)
        job.served.meter.record(now - job.arrived, job.error)
        job.answer(answer)
        if self._emptied is not None and not self.count and not self._running:
            self._emptied.set()

    def _end(self, job: Job) -> None:
        if job.needs & _PLACE:
            self._places += 1
        elif job.needs & _STREAM_PLACE:
            self._stream_places += 1
        if job.size:
            self._arguments.refund(job.size)
        if job.reserved:
            self.results.refund(job.reserved)
        if not job.is_inline:
            del self._running[job]
        self._wake()

    async def wait_empty(self) -> None:
        """For when no more are added."""
        if self.count or self._running:
            self._emptied = trio.Event()
            await self._emptied.wait()

    def describe(self) -> tuple[list[RunningCall], int]:
        peer = self.connection.peer.name
        running = [
            RunningCall(peer, job.served.name, job.arrived, job.deadline) for job in self._running
        ]
        return running, self.count


def _present_needs(job: Job, now: float) -> int:
    """What a call turns out to need, going by the others of its method."""
    served, needs = job.served, 0
    if served.result_size:
        needs |= _RESULTS
    if served.duration.is_late(job.arrived, job.deadline, now):
        needs |= _SPARE_TIME
    if job.throttle is not None and job.throttle.limit < inf:
        needs |= _TURN * served.number
    return needs


def _leave_throttle(job: Job, is_overdue: bool, now: float) -> None:
    if job.throttle is None:
        return
    span = job.deadline - job.arrived
    if is_overdue:
        if not job.is_late():
            job.throttle.on_miss(job.load, job.started, span, now)
    elif job.error is None:
        job.throttle.on_success(job.load, job.started, span, now)
    job.throttle.leave()
