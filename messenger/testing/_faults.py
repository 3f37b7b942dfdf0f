"""Faults as values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, final, get_args

from ._card import Card

Kind = Literal[
    "cut", "stall", "slow", "blackhole", "deaf", "mute", "block_rdma", "reset", "corrupt",
    "restart", "partition", "crash", "pause",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)
CARD_FAULTS: dict[Kind, Callable[[Card], None]] = {
    "reset": Card.reset,
    "cut": Card.cut,
    "blackhole": Card.blackhole,
    "deaf": lambda card: card.blackhole("in"),
    "mute": lambda card: card.blackhole("out"),
    "stall": Card.stall,
    "slow": lambda card: card.slow(100_000),
    "block_rdma": Card.block_rdma,
    "corrupt": Card.corrupt,
}
NETWORK_FAULTS: tuple[Kind, ...] = ("partition", *CARD_FAULTS)


@final
@dataclass(frozen=True, slots=True, repr=False)
class Fault:
    """At `at` seconds, do this to a host or one of its cards. Undo it `lasting` seconds later."""

    at: float
    kind: Kind
    host: str
    card: int = 0
    lasting: float = 1.0
    beside: tuple[str, ...] = field(default=(), kw_only=True)
    """For a partition: the other hosts on its side."""
    apart_from: tuple[str, ...] = field(default=(), kw_only=True)
    """The hosts on the other side, if not all the rest."""
    one_way: bool = field(default=False, kw_only=True)
    """Whether only the packets from its side are lost."""

    def __repr__(self) -> str:
        shown = (each.name for each in fields(self) if not each.kw_only or getattr(self, each.name))
        return f"Fault({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """hypothesis would give each field a line."""
        printer.text(repr(self))
