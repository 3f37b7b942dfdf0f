"""Turns numbered records, which may come late, early or twice, back into a sequence."""

from __future__ import annotations

from typing import Final

from ..records import Body

SEND_AHEAD: Final = 16 << 20
"""How far a sender may run ahead of acknowledgements, which bounds what its peer holds."""
MAX_HELD: Final = 2 * SEND_AHEAD
HOLDING_COST: Final = 256
"""What each counts for beyond its bytes."""


class Sequencer:
    """The core has one for segments, and one for control messages."""

    def __init__(self) -> None:
        self.delivered = 0
        self.held = 0
        self._early: dict[int, tuple[int, bytes]] = {}

    def admit(self, number: int, unit: int, body: Body) -> bool:
        """Whether it is the next. Then deliver it, and whatever `advance` gives."""
        if number - 1 > self.delivered and number not in self._early:
            self._early[number] = unit, bytes(body)
            self.held += len(body) + HOLDING_COST
        return number - 1 == self.delivered

    def advance(self) -> tuple[int, bytes] | None:
        """One is delivered, and only now may the peer be told so. Return the next, if held."""
        self.delivered += 1
        if not self._early or (early := self._early.pop(self.delivered + 1, None)) is None:
            return None
        self.held -= len(early[1]) + HOLDING_COST
        return early
