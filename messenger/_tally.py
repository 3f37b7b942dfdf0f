"""Totals that outlast rails and connections."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from .fabric.endpoint import Endpoint
from .protocols.rail import Rail

Card = tuple[str, ...]
"""Transport, device and netdev. What is not known is empty."""


def card_of(end: Endpoint) -> Card:
    return end.transport, (end.transport == "rdma" and end.device) or "", end.netdev or ""


@dataclass(slots=True)
class Tally:
    """Bytes, by the local card that carried them."""

    sent: Counter[Card] = field(default_factory=Counter)
    received: Counter[Card] = field(default_factory=Counter)

    def add(self, end: Endpoint, rail: Rail) -> None:
        self.sent[card_of(end)] += rail.bytes_sent
        self.received[card_of(end)] += rail.bytes_received

    def copy(self) -> Tally:
        return Tally(self.sent.copy(), self.received.copy())
