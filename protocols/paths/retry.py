"""When a path is next probed: back-off after failures, and damping of a rail that flaps."""

from __future__ import annotations

import math
from dataclasses import dataclass

MAX_WAIT = 30.0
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
