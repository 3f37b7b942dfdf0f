"""Where the chunks of large messages land.

Chunks arrive on any rail, in any order and perhaps twice. A mask of units says what a block holds;
nothing counts until it has been verified, and nothing that counts is written again. So at most one
rail reads a chunk straight into place, and it is diverted if another copy finishes first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .errors import ProtocolError
from .frames import UNIT
from .rail import Rail, Region
from .records import Body

Allocate = Callable[[int], tuple[Any, memoryview]]
"""Gives the object that the user will get, and a view through which to fill it."""

_LEAST_LOAN = 256 << 10  # below this, copying is cheaper than registering
_ZEROS = memoryview(bytes(1 << 16))


class Block:
    def __init__(self, number: int, view: memoryview, done: Callable[[Block], None]) -> None:
        self.number, self.view, self.done = number, view, done
        self.missing = (1 << -(-len(view) // UNIT)) - 1
        self.landers: dict[int, tuple[Rail, memoryview]] = {}
        self.loans: dict[int, Region] = {}
        self.on_loan = False

    def units(self, unit: int, size: int) -> int:
        """The units of a chunk as a mask, or 0 if it is already here."""
        end = unit * UNIT + size
        if not size or end > len(self.view) or (size % UNIT and end != len(self.view)):
            raise ProtocolError("a chunk lies outside its block")
        mask = (1 << -(-size // UNIT)) - 1 << unit
        if mask & self.missing not in (0, mask):
            raise ProtocolError("a chunk overlaps another")
        return mask & self.missing

    def withdraw(self) -> None:
        """Once this returns, nothing writes to `view`."""
        for region in self.loans.values():
            region.close()
        for rail, target in self.landers.values():
            rail.reader.divert(target)
        self.landers.clear()
        self.on_loan = False


class Landing:
    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate
        self.rails: list[Rail] = []
        """Those to which blocks are lent."""
        self._blocks: dict[int, Block] = {}
        self._granted = 0

    def open(self, view: memoryview, done: Callable[[Block], None], *, fresh: bool) -> Block:
        self._granted += 1
        block = self._blocks[self._granted] = Block(self._granted, view, done)
        if len(view) >= _LEAST_LOAN:
            for rail in self.rails:
                if rail.register and (region := rail.register(view, lend=True)):
                    block.loans[rail.number] = region
                    block.on_loan = True
        if block.on_loan and fresh:
            # We cannot see a WRITE. A peer that only claimed one must not get old heap delivered.
            for start in range(0, len(view), len(_ZEROS)):
                view[start : start + len(_ZEROS)] = _ZEROS[: len(view) - start]
        return block

    def _wanting(self, number: int, unit: int, size: int) -> Block | None:
        if not 0 < number <= self._granted:
            raise ProtocolError("a chunk was never granted")
        block = self._blocks.get(number)
        return block if block and block.units(unit, size) else None

    def place(self, rail: Rail, number: int, unit: int, size: int) -> memoryview | None:
        """Where to read a chunk, if it may go straight into its message."""
        block = self._wanting(number, unit, size)
        if block is None or block.on_loan or unit in block.landers:
            return None
        target = block.view[unit * UNIT : unit * UNIT + size]
        block.landers[unit] = rail, target
        return target

    def land(self, rail: Rail, number: int, unit: int, size: int, body: Body | None) -> None:
        """Count a verified chunk. With no body, RDMA WRITE has put it there."""
        block = self._wanting(number, unit, size)
        if block is None:
            return
        # The lander may be a later copy, even on this same rail.
        lander, target = block.landers.pop(unit, (None, None))
        if lander and target:
            lander.reader.divert(target)
        if body is None:
            if rail.number not in block.loans:
                raise ProtocolError("the peer wrote to a block that was not lent")
        elif body is not target:
            block.view[unit * UNIT : unit * UNIT + size] = body
        block.missing ^= block.units(unit, size)
        if not block.missing:
            del self._blocks[number]
            block.withdraw()
            block.done(block)

    def clear(self) -> None:
        for block in self._blocks.values():
            block.withdraw()
        self._blocks.clear()
