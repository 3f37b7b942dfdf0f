"""Limits how many calls of one method run at once, while too many make them miss their deadlines.

Handlers that share a pool, a thread or the processor queue for it after they have started, where
nothing can tell which are late. Under overload they then all fail. A limit moves that queue back
into the server's.

Long polls time out too, however few are running, and a limit would only harm them. So one begins
only when a call misses its deadline among more calls than any lately succeeded among, and it ends
if the calls that it lets in go on missing theirs.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

_TARGET = 1 / 3  # of its deadline, for a call to run
_RISE, _FALL = 0.25, 0.5  # of the limit, for each call. So it holds while one in three misses
_TRIAL_CALLS, _TRIAL_SPANS = 64, 2  # a limit is judged after so many calls, or deadlines
_LINGER = 4  # deadlines for which a limit outlasts the last call that it held back
_FIRST_PAUSE = 8.0  # deadlines with no limit, after one that did not help


class Throttle:
    """That of one method, for all of a server's connections. A *load* is how many are running."""

    def __init__(self) -> None:
        self.running = 0
        self.limit = inf
        self._load = self._seconds = self._peak = 0.0  # of recent successes: two means, and a most
        self._least_seconds = 0.0
        self._began = self._judged = self._ends = self._span = 0.0
        self._tried = self._missed = 0
        self._pause, self._paused_until = _FIRST_PAUSE, -inf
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

    def on_success(self, load: int, started: float, span: float, now: float) -> None:
        """`load` is that when it started, and `span` its whole deadline."""
        weight = 1 / 8 if self._load else 1.0
        self._load += (min(load, self.running) - self._load) * weight
        self._seconds += (now - started - self._seconds) * weight
        self._peak = max(load, self._peak + (load - self._peak) / 128)
        if self.limit < inf and started >= self._began:
            self._least_seconds = min(self._least_seconds, self._seconds)
            if self._waiting and self._seconds < max(span * _TARGET, 1.2 * self._least_seconds):
                self.limit += _RISE
            self._judge(now)

    def on_miss(self, load: int, started: float, span: float, now: float) -> None:
        if self.limit == inf:
            self._begin(max(load, self.running), span, now)
        elif started >= self._began:
            self.limit = max(self.limit - _FALL, 1.0)
            self._missed += now - started > span * (1 - _TARGET)  # and not for a late start
            self._judge(now)

    def on_late_answer(self, now: float) -> None:
        if now > self._began + 2 * self._span:  # or else it may have started before the limit
            self.limit = max(self.limit - _FALL, 1.0)

    def _begin(self, load: int, span: float, now: float) -> None:
        if not self._seconds or now < self._paused_until:
            return
        limit = max(self._load / self._seconds * span * _TARGET, 1.0)  # by Little's law
        if load > 1.5 * limit and load > 1.15 * self._peak:
            self.limit, self._least_seconds = limit, self._seconds
            self._began, self._ends, self._span = now, now + _LINGER * span, span
            self._tried, self._missed, self._judged = 0, 0, now

    def _judge(self, now: float) -> None:
        self._tried += 1
        if self._tried < _TRIAL_CALLS and now < self._judged + _TRIAL_SPANS * self._span:
            return
        if 3 * self._missed > self._tried:
            self.limit, self._paused_until = inf, now + self._pause * self._span
            self._pause *= 2
        else:
            self._pause = _FIRST_PAUSE
        self._tried, self._missed, self._judged = 0, 0, now
