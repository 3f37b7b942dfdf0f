"""A run that goes on only while its owner waits for a call.

trio runs as the guest of a loop of ours, in the caller's thread. So between calls the clock stands
still, and plain code may touch hosts and messengers.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import outcome
import trio
import trio.testing

from .._errors import ClosedError
from .._runtime.trio_internals import seeded_scheduling
from ._determinism import step_recorders
from ._supervisor import Supervisor

T = TypeVar("T")
_current: trio.lowlevel.RunVar[SteppedRun | None] = trio.lowlevel.RunVar("stepped run", None)


def close_abandoned() -> None:
    """A thread has room for one run, and a machine that is driven by hand may not be torn down."""
    is_between_calls = trio.lowlevel.in_trio_run() and not trio.lowlevel.in_trio_task()
    if is_between_calls and (run := _current.get()):
        with suppress(Exception):
            run.close()


class SteppedRun:
    """Begins at once, and lasts until `close` or a failure."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._ticks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._job: tuple[Callable[[], Awaitable[Any]], float] | None = None
        self._result: outcome.Outcome[Any] | None = None
        self._end: outcome.Outcome[None] | None = None
        self._is_closing = self.is_over = False
        ordinary = signal.getsignal(signal.SIGINT)
        with ExitStack() as stack:
            stack.enter_context(seeded_scheduling(supervisor.seed))
            trio.lowlevel.start_guest_run(
                partial(supervisor.run, self._serve, math.inf, is_strict=True),
                run_sync_soon_threadsafe=self._ticks.put,
                done_callback=self._on_done,
                host_uses_signal_set_wakeup_fd=True,
                clock=trio.testing.MockClock(autojump_threshold=0),
                instruments=step_recorders(supervisor.recorder),
            )
            self._stack = stack.pop_all()
        _current.set(self)
        # trio's handler would hold Ctrl-C back until the next call.
        self._handlers = signal.getsignal(signal.SIGINT), ordinary
        self._use_handler(ordinary)

    def call(self, function: Callable[[], Awaitable[T]], limit: float) -> T:
        """Raises the function's exception, or one that ends the run."""
        if self.is_over:
            raise ClosedError("the run has ended")
        self._job, self._result = (function, limit), None
        self._run_until(lambda: self._result is not None and not self._supervisor.has_failed)
        assert self._result is not None
        value: T = self._result.unwrap()
        return value

    def close(self) -> None:
        self._is_closing = True
        self._run_until(lambda: False)

    def _use_handler(self, handler: Any) -> None:
        if self._handlers[0] is not self._handlers[1] and not self.is_over:
            signal.signal(signal.SIGINT, handler)

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        self._use_handler(self._handlers[0])
        try:
            while not (self.is_over or is_done()):
                self._ticks.get()()
        finally:
            self._use_handler(self._handlers[1])
        end, self._end = self._end, None
        if end is not None:
            end.unwrap()

    def _on_done(self, end: outcome.Outcome[None]) -> None:
        self._end, self.is_over = end, True
        self._stack.close()

    async def _serve(self) -> None:
        while not self._is_closing:
            await trio.lowlevel.checkpoint()  # to sleep would let the clock jump
            if job := self._job:
                self._job = None
                self._supervisor.set_limit(job[1])
                self._result = await outcome.acapture(job[0])
                self._supervisor.set_limit(math.inf)
