"""A simulated network card, and all that can go wrong with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, final

from .._errors import ConfigError

if TYPE_CHECKING:
    from ._links import End


@final
class Card:
    """One host's place on one network. Faults add up, and last until `heal`."""

    def __init__(
        self, network: int, address: str, rdma: bool, rate: float, changed: Callable[[Card], None]
    ) -> None:
        self.name = f"eth{network}"
        self.address = address
        self.device = f"sim{network}" if rdma else None
        self._network = network
        self._full_rate = rate
        self._changed = changed
        self._ends: dict[End, None] = {}
        self._busy_until = 0.0
        self._corrupt_next = False
        self._clear()

    def __repr__(self) -> str:
        return f"<Card {self.name} {self.address}>"

    def _clear(self) -> None:
        self._up = True
        self._stalled = self._deaf = self._mute = self._rdma_blocked = False
        self._rate = self._full_rate
        self._mtu = 4096

    def _before_change(self) -> None:
        for end in list(self._ends):
            end.settle()

    def cut(self) -> None:
        """Pull the cable. This host is told at once; its peers are not."""
        self._before_change()
        self._up = False
        self._changed(self)

    def stall(self) -> None:
        """Hold all data both ways, as a stuck relay does. The kernels notice nothing."""
        self._before_change()
        self._stalled = True

    def slow(self, bytes_per_second: float) -> None:
        if not bytes_per_second > 0:
            raise ConfigError("a card's rate is above 0. To stop it, use stall or blackhole.")
        self._rate = bytes_per_second

    def blackhole(self, direction: Literal["both", "in", "out"] = "both") -> None:
        """Silently lose packets, with the link still up."""
        if direction not in ("both", "in", "out"):
            raise ConfigError(f"a direction is 'both', 'in' or 'out', not {direction!r}")
        self._before_change()
        self._deaf |= direction != "out"
        self._mute |= direction != "in"

    def block_rdma(self) -> None:
        """Lose RoCE and pass TCP, as a firewall might."""
        self._before_change()
        self._rdma_blocked = True

    def limit_mtu(self, mtu: int) -> None:
        """Lose RDMA packets larger than this, as a switch with a small MTU does."""
        self._before_change()
        self._mtu = mtu

    def reset(self) -> None:
        """Break every socket and queue pair on it now, losing what is in transit."""
        for end in list(self._ends):
            end.reset()

    def corrupt(self) -> None:
        """Flip one bit of the next bytes that it sends over TCP."""
        self._corrupt_next = True

    def heal(self) -> None:
        self._before_change()
        was_up = self._up
        self._clear()
        for end in self._ends:
            end.stir()
        if not was_up:
            self._changed(self)
