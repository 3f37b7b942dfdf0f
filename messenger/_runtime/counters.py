"""Totals that outlast rails and connections."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..protocols.endpoint import Endpoint

Card = tuple[str, ...]
"""Transport, device and netdev. What is not known is empty."""


@dataclass(slots=True)
class ByteCounts:
    """Bytes of channels' traffic, by the local card that carried them."""

    sent: Counter[Card] = field(default_factory=Counter)
    received: Counter[Card] = field(default_factory=Counter)

    def add(self, end: Endpoint, sent: int, received: int) -> None:
        card = end.transport, (end.on_port and end.device) or "", end.netdev or ""
        self.sent[card] += sent
        self.received[card] += received

    def copy(self) -> ByteCounts:
        return ByteCounts(self.sent.copy(), self.received.copy())
