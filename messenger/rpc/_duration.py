"""Which calls have waited too long to finish in time.

A long queue that is served in order starts each call just before its deadline, so the server is
always busy and finishes nothing. A call that is *late* therefore gives way to those that are not.
It is not dropped, since the estimate may be wrong, and order is kept for as long as order works.
"""

from __future__ import annotations

# Shares of a call's time.
_MIN_MARGIN, _MAX_MARGIN = 1 / 8, 7 / 8
_RISE, _FALL = 1 / 8, 1 / 1024  # so about one answer in 128 comes too late


class Duration:
    """How long some calls take once they start, smoothed as TCP smooths a round trip."""

    def __init__(self) -> None:
        self._mean = self._deviation = 0.0
        self._margin = _MIN_MARGIN  # for the way back, which this end cannot time

    def add(self, seconds: float, is_whole: bool) -> None:
        """A call that was cut short shows only that it needed longer."""
        if is_whole:
            self._margin = max(self._margin - _FALL, _MIN_MARGIN)
        if not self._mean:
            self._mean = seconds
        elif is_whole or seconds > self._mean:
            error = seconds - self._mean
            self._mean += error / 8
            self._deviation += (abs(error) - self._deviation) / 4

    def on_late_answer(self) -> None:
        self._margin = min(self._margin + _RISE, _MAX_MARGIN)

    def is_late(self, began: float, deadline: float, now: float) -> bool:
        whole, needed = deadline - began, self._mean + 2 * self._deviation
        return now - began > whole * _MIN_MARGIN and deadline - now < needed + whole * self._margin
