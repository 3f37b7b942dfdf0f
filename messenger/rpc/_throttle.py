"""Limits how many calls of one method run at once, while too many make them miss their deadlines.

Handlers that share a pool, a thread or the processor queue for it after they have started, where
nothing can tell which are late. Under overload they then all fail. A limit moves that queue back
into the server's.

The limit begins when a call misses its deadline with far more running than ran beside those that
succeeded. A method whose calls time out however few are running, as long polls do, is left alone.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

_WEIGHT = 1 / 8  # of each success in the means
_RISE, _FALL = 0.25, 0.5  # of the limit, for each call
_LINGER = 4  # deadlines for which the limit outlasts the last call that it held back


class Throttle:
    """That of one method, for all of a server's connections."""

    def __init__(self) -> None:
        self.running = 0
        self.limit = inf
        self._load = self._seconds = 0.0  # means of the successes: how many ran, and how long for
        self._least_seconds = inf
        self._began = self._ends = self._span = 0.0
        self._failures = 0  # in a row, of calls that the limit let in
        self._waiting: dict[Callable[[], None], None] = {}

    def has_room(self, on_room: Callable[[], None], now: float) -> bool:
        """If not, `on_room` is called when there may be."""
        if self.running + 1 <= self.limit:
            return True
        if now > self._ends and not self._waiting:
            self.limit = inf
            return True
        self._waiting[on_room] = None
        self._ends = now + _LINGER * self._span
        return False

    def leave(self) -> None:
        """A call has ended, after any `on_success` or `on_miss`."""
        self.running -= 1
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            for on_room in waiting:
                on_room()

    def on_success(self, load: int, seconds: float, span: float) -> None:
        """`load` is how many were running when it started, and `span` its whole deadline."""
        weight = _WEIGHT if self._load else 1.0
        self._load += (min(load, self.running) - self._load) * weight
        self._seconds += (seconds - self._seconds) * weight
        self._least_seconds, self._failures = min(self._least_seconds, self._seconds), 0
        if self._waiting and self._seconds < max(span / 3, 1.2 * self._least_seconds):
            self.limit += _RISE

    def on_miss(self, load: int, started: float, span: float, now: float) -> None:
        if self.limit == inf:
            self._begin(max(load, self.running), span, now)
        elif started >= self._began:
            self.limit = max(self.limit - _FALL, 1.0)
            self._failures += 1
            if self._failures > 2 * self.limit + 2:  # so their number was not the cause
                self.limit, self._load = inf, 0.0

    def on_late_answer(self, now: float) -> None:
        if now > self._began + 2 * self._span:  # or else it may have started before the limit
            self.limit = max(self.limit - _FALL, 1.0)

    def _begin(self, load: int, span: float, now: float) -> None:
        if not self._load or not self._seconds:
            return
        limit = max(self._load / self._seconds * span / 3, 1.0)  # by Little's law
        if load > 1.5 * limit and load > 1.25 * self._load:
            self.limit, self._least_seconds, self._failures = limit, self._seconds, 0
            self._began, self._ends, self._span = now, now + _LINGER * span, span
