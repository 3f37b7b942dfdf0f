"""Runs `main` beside the hosts' programs, and ends the run at the first failure."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, final

import trio
from trio.lowlevel import Task

from .._api.layer import Messenger, open_background
from .._errors import ConfigError
from .._runtime.trio_internals import scopes_around, trio_clock
from ..protocols.errors import MessengerError
from ._loop import Loop
from ._observer import brief, unwrap
from ._stacks import descendants, describe
from ._trace import Recorder, time_if_running
from ._watchdog import Watchdog

T = TypeVar("T")
Job = Callable[[], Awaitable[None]]
_CLEANUP_TIME = 60.0
_NEEDS_RUN = "a host's programs need fabric.run. Use it in place of trio.run."


@final
class Stuck(MessengerError):
    """A run has passed its limit, or would never end. The message says where each task waits."""


class Supervisor:
    """Does so for one fabric, one run at a time."""

    def __init__(self, seed: int) -> None:
        self.seed, self.recorder = seed, Recorder()
        self._hosts: dict[str, tuple[Loop, Callable[[], None]]] = {}
        self._messengers: dict[Messenger, None] = {}
        self.down: set[str] = set()
        """The hosts that have crashed, and not booted."""
        self._pending: list[tuple[Job, object]] = []
        self._nursery: trio.Nursery | None = None
        self._failure: BaseException | None = None

    @property
    def is_running(self) -> bool:
        return self._nursery is not None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def add_host(self, name: str, loop: Loop, on_run_ended: Callable[[], None]) -> None:
        self._hosts[name] = loop, on_run_ended

    @contextmanager
    def watching(self, messenger: Messenger) -> Iterator[None]:
        if self._pending:
            raise ConfigError(_NEEDS_RUN)
        self._messengers[messenger] = None
        try:
            yield
        finally:
            del self._messengers[messenger]

    def start_soon(self, job: Job, name: object) -> None:
        """Run it until the run ends, from now or else from when one begins."""
        if self._nursery is not None:
            self._nursery.start_soon(job, name=name)
        elif trio.lowlevel.in_trio_run():
            raise ConfigError(_NEEDS_RUN)
        else:
            self._pending.append((job, name))

    # The run

    async def run(self, main: Callable[[], Awaitable[T]], limit: float, *, is_strict: bool) -> T:
        """As trio's main task. With `is_strict`, a livelock is declared sooner."""
        self._root, self._scope = trio.lowlevel.current_task(), trio.CancelScope()
        self._timeout, self._failure = trio.CancelScope(), None
        self.recorder.now, self.recorder.busy_until = trio_clock().now, 0.0
        self.set_limit(limit)
        watchdog = Watchdog(self._messengers, self.recorder, self._on_stuck, has_limit=is_strict)
        trio.lowlevel.add_instrument(watchdog)
        trio.lowlevel.spawn_system_task(self._keep_time)
        try:
            async with open_background() as self._nursery:
                self._begin()
                with self._scope:
                    try:
                        result = await main()
                    except Exception as error:
                        self._note_failure(error)
                        raise
                    else:
                        self.recorder.add("main", f"returns {brief(result)}")
                    finally:
                        self._end()
        except Exception:
            if self._failure is None:
                raise
        finally:
            self._nursery, self.recorder.is_muted = None, False
            self.recorder.now = time_if_running
        if self._failure is not None:
            raise self._failure
        return result

    def set_limit(self, seconds: float) -> None:
        """Fail the run once more than that long has passed from now."""
        self._limit = seconds
        self._timeout.deadline = math.nextafter(trio.current_time() + seconds, math.inf)

    def _begin(self) -> None:
        for loop, _ in self._hosts.values():
            loop.begin_holding()
        while self._pending:
            self.start_soon(*self._pending.pop(0))

    def _end(self) -> None:
        self.recorder.is_muted = True
        for _, on_run_ended in self._hosts.values():
            on_run_ended()

    # Failures

    def fail(self, error: BaseException) -> None:
        """End the run with this exception, unless it has one already."""
        self._note_failure(unwrap(error))
        assert self._nursery is not None
        self._scope.cancel()
        self._nursery.cancel_scope.cancel()
        self._end()

    def _note_failure(self, error: BaseException) -> None:
        if self._failure is None:
            self._failure = error
            self.recorder.add("the run", f"fails with {type(error).__name__}")
            self._timeout.cancel()

    async def _keep_time(self) -> None:
        with self._timeout:
            await trio.sleep_forever()
        if self._failure is None:
            self._on_stuck(f"past its limit of {self._limit:g} s")
        while True:
            await trio.sleep(_CLEANUP_TIME)
            self._break_shields()

    def _on_stuck(self, finding: str) -> None:
        if self._failure is not None:
            self._break_shields()
        elif self.is_running:
            stacks = describe(self._root, self._whose)
            down = "".join(f"\nHost {name} is down." for name in sorted(self.down))
            self.fail(Stuck(f"at {trio.current_time():g} s the run is {finding}{down}\n{stacks}"))

    def _break_shields(self) -> None:
        """Cleanup that never ends would hide the failure."""
        self._end()
        for task in descendants(self._root):
            for scope in scopes_around(task):
                scope.shield = False

    def _whose(self, task: Task) -> str:
        for name, (loop, _) in self._hosts.items():
            if loop.owns(task):
                return f"on {name}, which is paused" if loop.is_paused else f"on {name}"
        return "in main"
