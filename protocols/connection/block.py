"""A block that is landing, and the state of the loan through which the peer may write to it."""

from __future__ import annotations

from enum import Enum, auto

from ..._pieces import Pieces
from ..errors import ProtocolError
from ..frames import BLOCK, UNIT
from ..records import Body
from .reader import RecordReader

_MASKS = [(1 << count) - 1 for count in range(BLOCK // UNIT + 1)]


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
