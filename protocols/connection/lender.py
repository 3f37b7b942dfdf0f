"""Which rail each block is lent to.

A block is lent to one rail, so that what it costs does not grow with their number. It goes to the
rail that would fill it first, by how fast each has filled its loans. A slow rail then gets none, so
now and then it is given one on trial.
"""

from __future__ import annotations

import math
from collections import deque

from ..._pieces import Pieces
from .block import Block, LoanState
from .events import Event, LoanEnded, LoanWanted

_ZEROS = memoryview(bytes(1 << 16))
_PASSED_OVER = 16  # for so many blocks, a rail whose last loan was of no use
_TRIAL_SPACING = 64  # in lengths of the rail's last loan, which bounds what trials can cost
_MAX_TRIAL_PAUSE = 30.0


class _Borrower:
    """One rail's loans: how much they hold, and how fast they are filled."""

    def __init__(self) -> None:
        self.load = 0
        self.passed_over = 0
        """Until that count of loans."""
        self.rate = 0.0
        """0 until it is known."""
        self.trial_at = 0.0
        self.is_on_trial = False
        self.started = math.inf
        """When the peer could begin on the oldest loan."""
        self._bytes = self._seconds = 0.0

    def delay(self, size: int, now: float) -> float:
        """When one more loan would be filled, in seconds from now."""
        done = min(max(now - self.started, 0.0) * self.rate, size, self.load)
        return (self.load - done + size) / self.rate

    def on_filled(self, size: int, now: float) -> None:
        seconds = max(now - self.started, 1e-6)
        weight, self.is_on_trial = 0.0 if self.is_on_trial else 0.9, False
        self._bytes, self._seconds = weight * self._bytes + size, weight * self._seconds + seconds
        self.rate = self._bytes / self._seconds
        self.trial_at = now + min(_TRIAL_SPACING * size / self.rate, _MAX_TRIAL_PAUSE)


class Lender:
    """Chooses each block's rail, and follows its loan from `LoanWanted` until it is returned."""

    def __init__(self, events: deque[Event]) -> None:
        self._events = events
        self._lent: dict[int, Block] = {}
        self._rails: dict[int, _Borrower] = {}  # the longest unused first
        self._count = 0
        self._now = 0.0  # as last heard

    def set_rails(self, rails: list[int]) -> None:
        self._rails = {number: self._rails.get(number) or _Borrower() for number in rails}
        for rail in self._rails.values():
            rail.load = rail.passed_over = 0
        for block in self._lent.values():
            if borrower := self._rails.get(block.rail):
                borrower.load += block.size

    def count_rails(self) -> int:
        return len(self._rails)

    def skips_next(self) -> bool:
        """Whether the peer has lately written to no rail's loan. If so, this counts a block."""
        for rail in self._rails.values():
            if rail.passed_over <= self._count:
                return False
        self._count += 1
        return True

    def want(self, block: Block, pieces: Pieces, with_gaps: bool) -> None:
        self._count += 1
        block.rail = self._choose(block.size)
        rail = self._rails[block.rail] = self._rails.pop(block.rail)
        if not rail.load and rail.trial_at <= self._now:
            rail.is_on_trial = True
        rail.load += block.size
        self._lent[block.number], block.loan = block, LoanState.WANTED
        self._events.append(LoanWanted(block.number, pieces, block.rail, with_gaps))

    def _choose(self, size: int) -> int:
        """A rail that is new or due a trial gets one loan at once, and then only what it earns."""
        chosen, best = 0, None
        for number, rail in self._rails.items():
            is_passed_over = rail.passed_over > self._count
            if not rail.load and rail.trial_at <= self._now:
                rank = is_passed_over, 0, 0.0
            elif rail.rate:
                rank = is_passed_over, 1, rail.delay(size, self._now)
            else:
                rank = is_passed_over, 2, float(rail.load)
            if best is None or rank < best:
                chosen, best = number, rank
        return chosen

    def on_lent(self, number: int, targets: bytes, now: float) -> Block | None:
        block = self._lent.get(number)
        if block is None or block.loan is not LoanState.WANTED:
            return None
        if not targets:
            return self.on_returned(number, now)
        block.loan, block.targets, self._now = LoanState.OPEN, targets, now
        if rail := self._rails.get(block.rail):
            rail.started = min(rail.started, now)
        if block.fresh:
            # We cannot see a WRITE. A peer that only claimed one must not get old heap delivered.
            for start in range(0, block.size, len(_ZEROS)):
                block.view[start : start + len(_ZEROS)] = _ZEROS[: block.size - start]
        return block

    def end(self, block: Block) -> None:
        if block.loan is LoanState.WANTED or block.loan is LoanState.OPEN:
            block.loan = LoanState.ENDING
            self._events.append(LoanEnded(block.number))

    def end_all(self, rail: int) -> None:
        for block in self._lent.values():
            if block.rail == rail:
                self.end(block)

    def on_returned(self, number: int, now: float) -> Block | None:
        self._now = now
        if block := self._lent.pop(number, None):
            block.loan = LoanState.NONE
            if rail := self._rails.get(block.rail):
                rail.load -= block.size
                if not block.was_written:
                    rail.passed_over = self._count + _PASSED_OVER
                elif not block.missing and rail.started <= now:
                    rail.on_filled(block.size, now)
                rail.started = now if rail.load else math.inf
        return block

    def clear(self) -> None:
        for block in self._lent.values():
            block.loan = LoanState.NONE
        self._lent.clear()
