"""A simulated network card, and all that can go wrong with it."""

from __future__ import annotations

from typing import Literal, final

from .._errors import ConfigError
from ._links import Nic


@final
class Card:
    """One host's place on one network. Faults add up, and last until `heal`."""

    def __init__(self, nic: Nic) -> None:
        self.name, self.address, self.device = nic.name, nic.address, nic.device
        self._nic = nic

    def __repr__(self) -> str:
        return f"<Card {self.name} {self.address}>"

    def cut(self) -> None:
        """Pull the cable. This host is told at once; its peers are not."""
        self._nic.settle()
        self._nic.up = False
        self._nic.announce_link()

    def stall(self) -> None:
        """Hold all data both ways, as a stuck relay does. The kernels notice nothing."""
        self._nic.settle()
        self._nic.stalled = True

    def slow(self, bytes_per_second: float) -> None:
        if not bytes_per_second > 0:
            raise ConfigError("a card's rate is above 0. To stop it, use stall or blackhole.")
        self._nic.rate = bytes_per_second

    def blackhole(self, direction: Literal["both", "in", "out"] = "both") -> None:
        """Silently lose packets, with the link still up."""
        if direction not in ("both", "in", "out"):
            raise ConfigError(f"a direction is 'both', 'in' or 'out', not {direction!r}")
        self._nic.settle()
        self._nic.deaf |= direction != "out"
        self._nic.mute |= direction != "in"

    def block_rdma(self) -> None:
        """Lose RoCE and pass TCP, as a firewall might."""
        self._nic.settle()
        self._nic.rdma_blocked = True

    def limit_mtu(self, mtu: int) -> None:
        """Lose RDMA packets larger than this, as a switch with a small MTU does."""
        self._nic.settle()
        self._nic.mtu = mtu

    def reset(self) -> None:
        """Break every socket and queue pair on it now, losing what is in transit."""
        for link in list(self._nic.links):
            link.reset()

    def corrupt(self) -> None:
        """Flip one bit of the next bytes that it sends over TCP."""
        self._nic.corrupt_next = True

    def heal(self) -> None:
        nic = self._nic
        nic.settle()
        was_up = nic.up
        nic.clear_faults()
        for link in nic.links:
            link.wake()
        if not was_up:
            nic.announce_link()
