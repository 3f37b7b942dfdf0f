"""How busy a connection or a link is. RDMA memory goes to the busiest."""

from __future__ import annotations

import math

_TIME_CONSTANT = 1.0


class TrafficMeter:
    """Turns a rising count of bytes into a recent rate."""

    def __init__(self) -> None:
        self._total = 0
        self._rate = self._measured_at = 0.0

    def rate(self, total: int, now: float) -> float:
        """In bytes a second. Those that are new since the last call count as of now."""
        decay = math.exp(min(self._measured_at - now, 0.0) / _TIME_CONSTANT)
        self._rate = self._rate * decay + (total - self._total) / _TIME_CONSTANT
        self._total, self._measured_at = total, now
        return self._rate
