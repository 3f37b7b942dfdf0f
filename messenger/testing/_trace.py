"""What happened in a run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar

import trio

from ..protocols.errors import printable

_KEPT = 100_000
_MAX_LINE = 400
_RECENT, _EARLIER_EVENTS, _EARLIER_FAULTS = 30, 60, 100  # lines in a timeline

copy_to: ContextVar[list[str] | None] = ContextVar("messenger.testing.copy", default=None)
"""Also gets every line of the fabrics that are made while it is set."""


class Trace(list[str]):
    """Lines, which print as one text."""

    def __str__(self) -> str:
        return "\n".join(self)


def time_if_running() -> float:
    return trio.current_time() if trio.lowlevel.in_trio_run() else 0.0


def format_line(now: float, who: str, text: str) -> str:
    line = f"{now:11.6f}  {who} {text}"
    return line if len(line) <= _MAX_LINE and line.isprintable() else printable(line, _MAX_LINE)


class Recorder:
    """Keeps a fabric's trace, and apart from it the lines that a timeline never leaves out."""

    def __init__(self) -> None:
        self.trace, self.copy = Trace(), copy_to.get()
        self.is_muted = False
        self.now: Callable[[], float] = time_if_running
        self.busy_until = 0.0
        """When the last message was sent or handled, or will expire."""
        self.count = 0
        self._events: deque[tuple[int, str]] = deque(maxlen=_EARLIER_EVENTS)
        self._faults: deque[tuple[int, str]] = deque(maxlen=_EARLIER_FAULTS)

    def add(self, who: str, text: str, also: deque[tuple[int, str]] | None = None) -> None:
        if self.is_muted:
            return
        self.trace.append(line := format_line(now := self.now(), who, text))
        if also is not None:
            also.append((self.count, line))
        elif now > self.busy_until:
            self.busy_until = now
        if self.copy is not None:
            self.copy.append(line)
        self.count += 1
        if len(self.trace) > 2 * _KEPT:
            self.trace[:-_KEPT] = [_gap(self.count - _KEPT)]

    def add_event(self, who: str, text: str) -> None:
        self.add(who, text, self._events)

    def add_fault(self, who: str, text: str) -> None:
        self.add(who, text, self._faults)

    def timeline(self) -> str:
        """The last lines, after the faults and events that came before them."""
        recent = self.trace[-_RECENT:]
        lines = dict([*self._events, *self._faults, *enumerate(recent, self.count - len(recent))])
        text = "\n".join(lines[number] for number in sorted(lines))
        if left_out := self.count - len(lines):
            return f"{text}\n{left_out} earlier lines are only in fabric.trace."
        return text


def _gap(count: int) -> str:
    return f"({count} earlier lines were dropped)"
