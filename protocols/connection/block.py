"""A block that is landing, and the loan through which the peer may write to it.

A block is lent to at most one rail, so that what it costs does not grow with their number.
"""

from __future__ import annotations

from collections import deque
from enum import Enum, auto

from ..._pieces import Pieces
from ..errors import ProtocolError
from ..frames import BLOCK, UNIT
from ..records import Body
from .events import Event, LoanEnded, LoanWanted
from .reader import RecordReader

_ZEROS = memoryview(bytes(1 << 16))
_MASKS = [(1 << count) - 1 for count in range(BLOCK // UNIT + 1)]
_PASSED_OVER = 16  # for so many blocks, a rail whose last loan was of no use


class LoanState(Enum):
    NONE = auto()
    WANTED = auto()
    OPEN = auto()
    ENDING = auto()


class Block:
    """Part of a message or transfer, from when it is granted or announced until it is whole."""

    def __init__(
        self, number: int, channel: int, message: int, view: memoryview | Pieces, *, fresh: bool
    ) -> None:
        self.number, self.channel, self.message, self.view = number, channel, message, view
        self.fresh = fresh
        """Whether its memory may hold whatever the heap held before."""
        self.size = len(view)
        self.missing = _MASKS[(self.size + UNIT - 1) // UNIT]
        self.readers: dict[int, tuple[RecordReader, memoryview]] = {}
        """By their units, those that are reading a chunk straight into place."""
        self.grant: tuple[int, tuple[bytes, ...]] | None = None
        """Until it is sent, the kind of the frame that grants it, and any further fields."""
        self.loan = LoanState.NONE
        self.rail = 0
        """To which it is or was lent."""
        self.targets = b""
        self.was_written = False

    def is_lent(self) -> bool:
        """Whether a card may be able to write to it."""
        return self.loan is not LoanState.NONE

    def units(self, unit: int, size: int) -> int:
        """The units of a chunk, as a mask."""
        end = unit * UNIT + size
        if not size or end > self.size or (size % UNIT and end != self.size):
            raise ProtocolError("a chunk lies outside its block")
        return _MASKS[(size + UNIT - 1) // UNIT] << unit

    def fill(self, unit: int, body: Body, units: int) -> None:
        """Copy in whatever of a chunk is missing."""
        start = unit * UNIT
        if units & self.missing == units:
            self.view[start : start + len(body)] = body
            return
        for offset in range(0, len(body), UNIT):
            if self.missing >> (start + offset) // UNIT & 1:
                piece = body[offset : offset + UNIT]
                self.view[start + offset : start + offset + len(piece)] = piece

    def divert_readers(self, units: int = -1) -> None:
        for reading in [each for each in self.readers if each & units]:
            reader, target = self.readers.pop(reading)
            reader.divert(target)


class Lender:
    """Chooses each block's rail, and follows its loan from `LoanWanted` until it is returned."""

    def __init__(self, events: deque[Event]) -> None:
        self._events = events
        self._lent: dict[int, Block] = {}
        self._loads: dict[int, int] = {}  # the bytes lent to each rail, the longest unused first
        self._passed_over: dict[int, int] = {}  # until that count of loans
        self._count = 0

    def set_rails(self, rails: list[int]) -> None:
        self._loads = dict.fromkeys(rails, 0)
        self._passed_over = {}
        for block in self._lent.values():
            if block.rail in self._loads:
                self._loads[block.rail] += block.size

    def count_rails(self) -> int:
        return len(self._loads)

    def want(self, block: Block, pieces: Pieces, with_gaps: bool) -> None:
        """The rail with the least to do gets it, so each is used as fast as it delivers."""
        self._count += 1
        best = None
        for rail, load in self._loads.items():
            rank = self._passed_over.get(rail, 0) > self._count, load
            if best is None or rank < best:
                best, block.rail = rank, rail
        self._loads[block.rail] = self._loads.pop(block.rail) + block.size
        self._lent[block.number], block.loan = block, LoanState.WANTED
        self._events.append(LoanWanted(block.number, pieces, block.rail, with_gaps))

    def on_lent(self, number: int, targets: bytes) -> Block | None:
        block = self._lent.get(number)
        if block is None or block.loan is not LoanState.WANTED:
            return None
        if not targets:
            return self.on_returned(number)
        block.loan, block.targets = LoanState.OPEN, targets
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

    def on_returned(self, number: int) -> Block | None:
        if block := self._lent.pop(number, None):
            block.loan = LoanState.NONE
            if block.rail in self._loads:
                self._loads[block.rail] -= block.size
                if not block.was_written:
                    self._passed_over[block.rail] = self._count + _PASSED_OVER
        return block

    def clear(self) -> None:
        for block in self._lent.values():
            block.loan = LoanState.NONE
        self._lent.clear()
