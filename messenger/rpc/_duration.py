"""Which calls have waited too long to finish in time.

A long queue that is served in order starts each call just before its deadline, so the server is
always busy and finishes nothing. A call that is *late* therefore gives way to those that are not.
It is not dropped, since the estimate may be wrong, and order is kept for as long as order works.
"""

from __future__ import annotations

_MARGIN = 1 / 8  # of a call's time, for the network and for the event loops at both ends


class Duration:
    """How long some calls take once they start, smoothed as TCP smooths a round trip."""

    def __init__(self) -> None:
        self._mean = self._deviation = 0.0

    def add(self, seconds: float, is_whole: bool) -> None:
        """A call that was cut short shows only that it needed longer."""
        if not self._mean:
            self._mean = seconds
        elif is_whole or seconds > self._mean:
            error = seconds - self._mean
            self._mean += error / 8
            self._deviation += (abs(error) - self._deviation) / 4

    def is_late(self, began: float, deadline: float, now: float) -> bool:
        margin = (deadline - began) * _MARGIN
        return now - began > margin and deadline - now < self._mean + 2 * self._deviation + margin
