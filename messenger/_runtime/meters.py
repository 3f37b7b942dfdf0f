"""What a messenger's RPC calls came to, for the metrics and the status socket."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

BUCKETS: Final = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
OTHER: Final = "(other)"
"""Stands for the names and codes beyond the limits, which bound the labels of the metrics."""
_MAX_METHODS = 256
_MAX_CODES = 32


class MethodMeter:
    """The outcomes and durations of one method's calls."""

    def __init__(self) -> None:
        self.errors: dict[str, int] = {}
        """By code."""
        self.buckets = [0] * (len(BUCKETS) + 1)
        """How many took at most each of `BUCKETS` and more than the one before, and the rest."""
        self.seconds = 0.0

    def record(self, seconds: float, error: str | None) -> None:
        index = 0
        for bound in BUCKETS:
            if seconds <= bound:
                break
            index += 1
        self.buckets[index] += 1
        self.seconds += seconds
        if error is not None:
            if error not in self.errors and len(self.errors) >= _MAX_CODES:
                error = OTHER
            self.errors[error] = self.errors.get(error, 0) + 1


class MeterTable:
    """A meter for each method, at one side of the calls."""

    def __init__(self) -> None:
        self.meters: dict[str, MethodMeter] = {}

    def find(self, method: str) -> MethodMeter:
        meter = self.meters.get(method)
        if meter is None:
            if len(self.meters) >= _MAX_METHODS:
                method = OTHER
            meter = self.meters.setdefault(method, MethodMeter())
        return meter


class RunningCall(NamedTuple):
    peer: str
    method: str
    arrived: float
    deadline: float


class CallMeters:
    """The calls that a messenger has served and made, and those that it is serving."""

    def __init__(self) -> None:
        self.served, self.made = MeterTable(), MeterTable()
        self.sources: dict[Callable[[], tuple[Iterable[RunningCall], int]], None] = {}
        """Each gives the calls that one connection is running, and how many wait there."""

    def open_calls(self) -> tuple[list[RunningCall], int]:
        """Those that are running, and how many wait."""
        running: list[RunningCall] = []
        waiting = 0
        for source in self.sources:
            calls, count = source()
            running += calls
            waiting += count
        return running, waiting
