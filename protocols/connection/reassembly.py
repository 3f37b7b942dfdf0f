"""Where the chunks of large messages land.

Chunks arrive on any rail, in any order, and perhaps twice and cut differently. A mask of units says
what a block holds; nothing counts until it has been verified, and nothing that counts is written
again. So at most one rail reads a unit straight into place, and it is diverted if another copy
finishes first.

A pushed chunk may overtake the announcement of its message, and is held until that comes.
"""

from __future__ import annotations

from collections import deque

from ..._bytes import Header
from .. import frames
from ..errors import ProtocolError
from ..frames import MIN_PULL, PUSHED, UNIT, Frame, frame
from ..records import Body
from .events import Event, LoanEnded, LoanWanted
from .reader import RecordReader
from .sequence import HOLDING_COST

_ZEROS = memoryview(bytes(1 << 16))


_MASKS = [(1 << count) - 1 for count in range(frames.BLOCK // UNIT + 1)]


class Block:
    """Part of a message, from when it is granted or announced as pushed until it is whole."""

    def __init__(
        self, number: int, channel: int, message: int, view: memoryview, *, fresh: bool
    ) -> None:
        self.number, self.channel, self.message, self.view = number, channel, message, view
        self.fresh = fresh
        """Whether its memory may hold whatever the heap held before."""
        self.size = len(view)
        self.missing = _MASKS[(self.size + UNIT - 1) // UNIT]
        self.readers: dict[int, tuple[RecordReader, memoryview]] = {}
        """By their units, those that are reading a chunk straight into place."""
        self.grant = bytearray()
        """The frame keeps its place in the queue, and gains its loans before it is sent."""
        self.wants_loan = False
        self.on_loan = False
        self.lent_to: set[int] = set()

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


class Reassembly:
    """A connection's open blocks. Each `Inbound` opens its own, and the core lands chunks."""

    def __init__(self, urgent: deque[Frame], events: deque[Event]) -> None:
        self._urgent, self._events = urgent, events
        self.writable: tuple[int, ...] = ()
        """The rails to which blocks are lent."""
        self._blocks: dict[int, Block] = {}
        self._granted, self._pushed = 0, PUSHED
        self._early: dict[int, dict[int, bytes]] = {}  # by block and unit
        self.held = 0
        """What the chunks that are early count for."""

    def open(self, channel: int, message: int, view: memoryview, *, fresh: bool) -> Block:
        """Grant the next block of a message."""
        self._granted = number = self._granted + 1
        block = self._blocks[number] = Block(number, channel, message, view, fresh=fresh)
        block.grant += frame(frames.GRANT, channel, number, message, ())
        self._urgent.append(block.grant)
        if self.writable and len(view) >= MIN_PULL:
            block.wants_loan = True
            self._events.append(LoanWanted(number, view, self.writable))
        return block

    def open_pushed(self, number: int, channel: int, message: int, view: memoryview) -> Block:
        """Expect a block that needs no grant. Then call `take_early`."""
        if number <= self._pushed:
            raise ProtocolError("the peer pushed two blocks under one number")
        block = self._blocks[number] = Block(number, channel, message, view, fresh=True)
        return block

    def take_early(self, last: int) -> list[tuple[int, int, bytes]]:
        """All up to this pushed block are announced. Return each block, unit and chunk held."""
        if last <= self._pushed:
            raise ProtocolError("the peer pushed two blocks under one number")
        self._pushed, chunks = last, []
        for number in [each for each in self._early if each <= last]:
            for unit, body in self._early.pop(number).items():
                self.held -= len(body) + HOLDING_COST
                chunks.append((number, unit, body))
        return chunks

    def _hold(self, number: int, unit: int, body: Body) -> None:
        """By the unit, so that copies that were cut differently take no more room."""
        for start in range(0, len(body), UNIT):
            units = self._early.setdefault(number, {})
            if unit + start // UNIT not in units:
                piece = units[unit + start // UNIT] = bytes(body[start : start + UNIT])
                self.held += len(piece) + HOLDING_COST

    def close(self, block: Block) -> None:
        """Drop the rest of a pushed block."""
        self._blocks.pop(block.number, None)

    def lend(self, number: int, loans: list[tuple[int, int, int]]) -> bool:
        block = self._blocks.get(number)
        if block is None or not block.wants_loan:
            return False
        block.wants_loan, block.on_loan = False, bool(loans)
        block.lent_to = {rail for rail, _, _ in loans}
        block.grant[:] = frame(frames.GRANT, block.channel, number, block.message, loans)
        if block.on_loan and block.fresh:
            # We cannot see a WRITE. A peer that only claimed one must not get old heap delivered.
            view = block.view
            for start in range(0, len(view), len(_ZEROS)):
                view[start : start + len(_ZEROS)] = _ZEROS[: len(view) - start]
        return True

    def end_loan(self, block: Block) -> None:
        block.wants_loan = False
        if block.on_loan:
            block.on_loan = False
            self._events.append(LoanEnded(block.number))

    def _wanting(self, number: int, unit: int, size: int) -> Block | None:
        if number <= 0 or self._granted < number <= PUSHED:
            raise ProtocolError("a chunk was never granted")
        block = self._blocks.get(number)
        if block is None or not block.units(unit, size) & block.missing:
            return None
        block.wants_loan = False  # to lend it now would zero this chunk
        return block

    def place(self, reader: RecordReader, header: Header) -> memoryview | None:
        """Where to read a chunk, if it may go straight into its message."""
        unit, size = header.unit, header.size
        block = self._wanting(header.number, unit, size)
        if block is None or block.on_loan:
            return None
        units = block.units(unit, size)
        if units & ~block.missing or units & sum(block.readers):
            return None
        target = block.view[unit * UNIT : unit * UNIT + size]
        block.readers[units] = reader, target
        return target

    def land(self, rail: int, number: int, unit: int, size: int, body: Body | None) -> Block | None:
        """Count a verified chunk, and return its block if that is now whole.

        With no body, a remote write has put it there.
        """
        if number > self._pushed and body is not None:
            self._hold(number, unit, body)
        block = self._wanting(number, unit, size)
        if block is None:
            return None
        units = block.units(unit, size)
        target = block.readers[units][1] if units in block.readers else None
        block.divert_readers(units)  # one may be on a later copy, even on this same rail
        if body is None:
            if rail not in block.lent_to:
                raise ProtocolError("the peer wrote to a block that was not lent")
        elif body is not target:
            block.fill(unit, body, units)
        block.missing &= ~units
        if block.missing:
            return None
        del self._blocks[block.number]
        self.end_loan(block)
        return block

    def clear(self) -> None:
        """The connection has ended. No rail reads on, and the driver takes back every loan."""
        self._blocks.clear()
        self._early.clear()
