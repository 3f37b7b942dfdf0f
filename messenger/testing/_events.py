"""Calls back at simulated times.

A trip through trio's scheduler costs many times what a heartbeat does. So packets and the timers of
all messengers are callbacks on one task, which moves the clock by itself for as long as no other
task has anything to do.
"""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush
from math import inf
from typing import Any, cast

import trio

from .._runtime.timer import Callback
from .._runtime.trio_internals import IdleTime, RunQueue, Sleep, end_sleep, trio_clock

_MAX_ROUNDS = 1000  # before trio gets a pass, for Ctrl-C and real I/O

_current: trio.lowlevel.RunVar[EventQueue | None] = trio.lowlevel.RunVar("events", None)


def current_events() -> EventQueue:
    """That of this `trio.run`."""
    if (events := _current.get()) is None:
        _current.set(events := EventQueue())
        trio.lowlevel.add_instrument(cast(trio.abc.Instrument, events))
        trio.lowlevel.spawn_system_task(events.run)
    return events


class EventQueue:
    """Callbacks by time, and at one time in the order in which they came. None may raise."""

    def __init__(self) -> None:
        self.clock = trio_clock()
        self._mock_clock: Any = trio.lowlevel.current_clock()
        self._heap: list[tuple[float, int, Callback]] = []
        self._ready: deque[Callback] = deque()
        self._count = 0
        self._idle, self._run_queue = IdleTime(), RunQueue()
        self._task: trio.lowlevel.Task | None = None
        self._scope = trio.CancelScope()

    def call_at(self, when: float, callback: Callback) -> None:
        self._count += 1
        heappush(self._heap, (when, self._count, callback))

    def call_soon(self, callback: Callback) -> None:
        self._ready.append(callback)

    def _next(self) -> float:
        return -inf if self._ready else self._heap[0][0] if self._heap else inf

    def _skip_ahead(self, may_have_io: bool) -> bool:
        """Move the clock as far as trio would, but not past the next event. Say if that is due."""
        due, now = self._next(), self.clock.now()
        end = min(due, self._idle.end())
        if now < end and may_have_io and self._run_queue.has_io():
            return False
        while now < end < inf:  # a sum may be rounded down
            self._mock_clock.jump(end - now)
            now = self.clock.now()
        return due <= now

    def before_io_wait(self, timeout: float) -> None:
        """As an instrument: trio is about to wait for up to that long, and then run its tasks."""
        if self._task is None:
            return
        if self._idle.is_known and not timeout:
            if self._skip_ahead(True):
                end_sleep(self._task, self)
        elif self._scope.deadline != (due := self._next()):
            self._scope.deadline = due
            trio.lowlevel.current_trio_token().run_sync_soon(_do_nothing)  # to end that wait

    async def run(self) -> None:
        self._task = trio.lowlevel.current_task()
        while True:
            with trio.CancelScope() as self._scope:
                while True:
                    self._call_while_alone()
                    await Sleep(self._task, self)

    def _call_while_alone(self) -> None:
        may_have_io = True  # only other tasks can have made any ready
        for _ in range(_MAX_ROUNDS):
            self._call_due()
            if self._next() >= self._idle.end() or not self._run_queue.is_empty():
                return
            if self._next() > self.clock.now():
                if not self._skip_ahead(may_have_io):
                    return
                may_have_io = False

    def _call_due(self) -> None:
        heap, ready, now = self._heap, self._ready, self.clock.now()
        while heap and heap[0][0] <= now:
            heappop(heap)[2]()
        for _ in range(len(ready)):
            ready.popleft()()


def _do_nothing() -> None:
    pass
