"""A simulated network card, and all that can go wrong with it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, final

from .._errors import ConfigError
from ._nic import Nic, changing


@final
class Card:
    """One host's place on one network. Faults add up, and last until `heal`."""

    def __init__(self, nic: Nic, record: Callable[[str], None]) -> None:
        self.name, self.address, self.device = nic.name, nic.address, nic.device
        self._nic, self._record = nic, record
        self._is_faulty = False

    def __repr__(self) -> str:
        return f"<Card {self.name} {self.address}>"

    def _fault(self, text: str) -> AbstractContextManager[None]:
        self._record(f"{self.name} {text}")
        self._is_faulty = True
        return changing([self._nic])

    def cut(self) -> None:
        """Pull the cable. This host is told at once; its peers are not."""
        with self._fault("is cut"):
            self._nic.up = False
        self._nic.announce_link()

    def stall(self) -> None:
        """Hold all data both ways, as a stuck relay does. The kernels notice nothing."""
        with self._fault("stalls"):
            self._nic.stalled = True

    def slow(self, bytes_per_second: float) -> None:
        if not bytes_per_second > 0:
            raise ConfigError("a card's rate is above 0. To stop it, use stall or blackhole.")
        with self._fault(f"slows to {bytes_per_second:g} B/s"):
            self._nic.rate = bytes_per_second

    def blackhole(self, direction: Literal["both", "in", "out"] = "both") -> None:
        """Silently lose packets, with the link still up."""
        if direction not in ("both", "in", "out"):
            raise ConfigError(f"a direction is 'both', 'in' or 'out', not {direction!r}")
        which = {"both": "all", "in": "incoming", "out": "outgoing"}[direction]
        with self._fault(f"loses {which} packets"):
            self._nic.deaf |= direction != "out"
            self._nic.mute |= direction != "in"

    def block_rdma(self) -> None:
        """Lose RoCE and pass TCP, as a firewall might."""
        with self._fault("loses RDMA packets"):
            self._nic.rdma_blocked = True

    def limit_mtu(self, mtu: int) -> None:
        """Lose RDMA packets larger than this, as a switch with a small MTU does."""
        with self._fault(f"loses RDMA packets over {mtu} bytes"):
            self._nic.mtu = mtu

    def reset(self) -> None:
        """Break every socket and queue pair on it now, losing what is in transit."""
        self._record(f"{self.name} resets its links")
        for link in list(self._nic.links):
            link.reset()

    def corrupt(self) -> None:
        """Flip one bit of the next bytes that it sends over TCP."""
        self._record(f"{self.name} will flip a bit")
        self._nic.corrupt_next = True

    def heal(self) -> None:
        if not self._is_faulty:
            return
        self._record(f"{self.name} heals")
        self._is_faulty, was_up = False, self._nic.up
        with changing([self._nic]):
            self._nic.clear_faults()
        if not was_up:
            self._nic.announce_link()
