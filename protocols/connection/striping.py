"""Which of the rails that carry payload takes the next record.

Messages are delivered in order, from a window of a fixed size, so one late piece idles every rail.
A piece therefore goes to the free rail that would deliver it first, but only if it would arrive by
the *horizon*: before the rails together could send half of what waits behind it. If not, it waits
for a faster rail. A chunk is cut to fit, so a slow rail adds its share and delays nothing.

A rail that is too slow for any payload is timed with padding, for which nothing waits.
"""

from __future__ import annotations

from ..frames import UNIT
from .rail import Rail

_NEVER = float("inf")
_SCHEDULING_DELAY = 0.1  # a busy host can make any rail look this late, which is no cause to copy
_FIRST_CHUNK = 256 << 10  # all that is risked on a rail that may turn out to be slow
_NEAR = 0.001  # beyond this, a round trip spent in finding out costs more than it can save
_WORTH_WAITING = 8
_EVIDENCE = 4
_STALE = 1.0
_PADDING_TIME, _MAX_PADDING = 0.01, 256 << 10
_PAYLOAD_PER_PADDING = 64


class Striper:
    """Shares payload among a connection's carriers. It belongs to the `ConnectionCore`."""

    def __init__(self) -> None:
        self.carriers: list[Rail] = []
        self.chunk_size = 0
        """For the rail that `for_chunk` last gave."""
        self.is_waiting = False
        """Set when a free rail was passed over. Ask again soon, for the other may have stopped."""
        self._padded = 0  # the bytes of payload that padding so far has been charged to

    def for_segment(self, size: int, slack: int, backlog: int, now: float) -> Rail | None:
        """`slack` is how far it may overfill a window, and `backlog` what waits behind it."""
        rail = _quickest_free(self.carriers, size, slack, now)
        if rail is not None and rail.delay(size, now) > self._horizon(rail, size, backlog, now):
            self.is_waiting = True
            return None
        return rail

    def for_chunk(self, size: int, slack: int, backlog: int, now: float) -> Rail | None:
        """Likewise, for up to `size` bytes."""
        largest = 0
        for each in self.carriers:
            largest = max(largest, each.chunk_size)
        size = min(size, largest)
        if (rail := _quickest_free(self.carriers, size, slack, now)) is None:
            return None
        self.chunk_size = rail.chunk_size
        if len(self.carriers) == 1:
            return rail
        if not rail.timed_at and rail.rtt < _NEAR:
            self.chunk_size = min(self.chunk_size, _FIRST_CHUNK)
        horizon = self._horizon(rail, size, backlog, now)
        if rail.delay(min(size, self.chunk_size), now) > horizon:
            self.chunk_size = int((horizon - rail.delay(0, now)) * rail.rate) & -UNIT
        if self.chunk_size <= 0:
            self.is_waiting = True
            return None
        return rail

    def writers(self, loans: dict[int, bytes]) -> list[Rail]:
        """The carriers on which a block is lent, but for those so slow that a copy is better."""
        bound = _NEVER
        for rail in self.carriers:
            bound = min(bound, 4 * rail.delay(rail.traits.min_chunk, 0.0) + _SCHEDULING_DELAY)
        lent = []
        for rail in self.carriers:
            # One late answer to a small chunk gives a low rate, but is little evidence.
            crossing = min(rail.traits.min_chunk / rail.rate, rail.timed_seconds / _EVIDENCE)
            if rail.number in loans and rail.rtt + crossing <= bound:
                lent.append(rail)
        return lent

    def for_write(self, writers: list[Rail], now: float) -> Rail | None:
        """The receiver has chosen the rail, by its own timing, so there is no horizon."""
        return _quickest_free(writers, UNIT, 0, now)

    def _horizon(self, rail: Rail, size: int, backlog: int, now: float) -> float:
        soonest, total, fastest = _NEVER, 0.0, 0.0
        for each in self.carriers:
            soonest = min(soonest, each.delay(size, now))
            total, fastest = total + each.rate, max(fastest, each.rate)
        # A rail that could add little is not worth much waiting.
        return soonest + backlog / (2 * total) * min(_WORTH_WAITING * rail.rate / fastest, 1.0)

    def padding_due(self, now: float) -> tuple[Rail, int] | None:
        """An idle rail whose rate is out of date while others carry bulk, and what to send it."""
        carriers = self.carriers
        if len(carriers) < 2 or max([rail.timed_at for rail in carriers]) < now - _STALE:
            return None
        rail = min(carriers, key=_timed_at)
        if rail.blocked or rail.in_flight >= UNIT or rail.timed_at > now - _STALE:
            return None
        size = min(max(int(rail.rate * _PADDING_TIME), UNIT), _MAX_PADDING)
        payload = sum([each.bytes_sent for each in carriers])
        self._padded = min(self._padded, payload)  # a rail may have gone
        if payload - self._padded < _PAYLOAD_PER_PADDING * size:
            return None
        self._padded += _PAYLOAD_PER_PADDING * size
        return rail, size


def _timed_at(rail: Rail) -> float:
    return rail.timed_at


def _quickest_free(rails: list[Rail], size: int, slack: int, now: float) -> Rail | None:
    best, best_delay = None, _NEVER
    for rail in rails:
        window = rail.window + slack
        if not rail.timed_at and rail.rtt < _NEAR and len(rails) > 1:
            window = min(window, _FIRST_CHUNK)
        is_free = not rail.blocked and rail.in_flight < window
        if is_free and (delay := rail.delay(size, now)) < best_delay:
            best, best_delay = rail, delay
    return best
