"""When a path is next probed: back-off after failures, and damping of a rail that flaps."""

from __future__ import annotations

import math
from dataclasses import dataclass

SHORTAGES = ("memlock", "registered_limit")
"""The codes of a link that had no memory, which says nothing of its path."""
MAX_WAIT = 30.0
_MAX_IDLE_WAIT, _MAX_BUSY_WAIT = 600.0, 16.0
_WAIT_PER_RAIL = 0.5
_STEADY = 10.0  # a rail that lives this long is not flapping


@dataclass(slots=True)
class RetryState:
    """How the dialler's attempts on one path have gone. It belongs to a `PathMachine`."""

    probing_since: float | None = None
    retry_at: float = 0.0
    held_until: float = 0.0
    """Until when it is held back for flapping, as long as another rail serves."""
    joined_at: float | None = None
    failures: int = 0
    flaps: int = 0
    mtu: int | None = None
    """Set once full-size packets have vanished."""

    def preferred_until(self, step_time: float) -> float:
        """Until when lesser alternatives to this path should wait for it."""
        if self.joined_at is not None and self.failures < 3:
            return math.inf  # it has worked, so it is the likeliest to work again
        if self.probing_since is not None and not self.failures:
            return self.probing_since + step_time
        return math.inf if self.mtu else 0.0

    def on_joined(self, now: float) -> None:
        self.joined_at, self.failures = now, 0

    def on_failed(
        self, now: float, max_wait: float, smaller_mtu: int | None, chance: float
    ) -> None:
        """A probe has failed. One with a smaller MTU is worth making at once.

        `chance`, from 0 to 1, takes up to half off the wait, so that diallers do not keep in step.
        """
        self.failures += 1
        wait = 0 if smaller_mtu else min(0.05 * 2.0 ** min(self.failures, 16), max_wait)
        self.retry_at, self.mtu = now + wait * (1 - chance / 2), smaller_mtu

    def on_lost(self, now: float) -> None:
        steady = self.joined_at is None or now - self.joined_at > _STEADY
        self.flaps = 0 if steady else min(self.flaps + 1, 16)
        self.retry_at, self.mtu = now + 0.002 * self.flaps, None
        if self.flaps > 2:
            self.held_until = now + min(2.0 ** (self.flaps - 3), MAX_WAIT)

    def on_host_changed(self) -> None:
        self.retry_at, self.failures = 0.0, min(self.failures, 3)


class Shortage:
    """When to ask again for links that either end had no memory for.

    The busiest connections get that memory. So a busy one asks again soon, and an idle one so
    seldom that thousands cost their listener little.
    """

    def __init__(self) -> None:
        self.retry_at = 0.0
        self._refusals = self._busy_tries = 0
        self._refused_at = self._busy_at = -math.inf

    def on_refused(self, now: float, chance: float, all_rails: int = 0) -> None:
        """`all_rails` counts the whole messenger's, since each question costs it a queue pair."""
        if now >= self.retry_at:  # probes that were made side by side count once
            wait = max(2.0 * 4 ** min(self._refusals, 8), all_rails * _WAIT_PER_RAIL)
            wait = min(wait, _MAX_IDLE_WAIT)
            self.retry_at, self._refused_at = now + wait * (1 - chance / 2), now
            self._refusals += 1

    def on_granted(self) -> None:
        self.retry_at, self._refusals = 0.0, 0

    def on_busy(self, now: float) -> bool:
        """Return whether the wait has ended."""
        if now - self._busy_at > _STEADY:
            self._busy_tries = 0
        self._busy_at = now
        due = self._refused_at + min(0.5 * 2 ** min(self._busy_tries, 8), _MAX_BUSY_WAIT)
        if not due <= now < self.retry_at:
            return False
        self.retry_at = now
        self._busy_tries += 1
        return True
