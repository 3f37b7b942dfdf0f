"""Turns numbered records, which may come late, early or twice, back into a sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from ..errors import ProtocolError
from ..records import Body

SEND_AHEAD: Final = 16 << 20
"""How far a sender may run ahead of acknowledgements, which bounds what is held here."""
HOLDING_COST: Final = 256
"""What each counts for beyond its bytes."""


class Sequencer:
    """The core has one for segments, and one for control messages."""

    __slots__ = ("_early", "delivered", "held")

    def __init__(self) -> None:
        self.delivered = 0
        self.held = 0
        self._early: dict[int, bytes] = {}

    def receive(self, number: int, body: Body, deliver: Callable[[Body], None]) -> None:
        if number == self.delivered + 1:
            deliver(body)
            self.delivered = number  # only now, since the peer is told of it even if that fails
            while self._early and (early := self._early.pop(self.delivered + 1, None)) is not None:
                deliver(early)
                self.delivered += 1
                self.held -= len(early) + HOLDING_COST
        elif number > self.delivered and number not in self._early:
            self._early[number] = bytes(body)
            self.held += len(body) + HOLDING_COST
            if self.held > 2 * SEND_AHEAD:
                raise ProtocolError("the peer ran too far ahead of our acknowledgements")
