"""The state of a simulated card."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from ._loop import Loop


class LinkEnd(Protocol):
    """What a card needs of a `SimulatedLink`."""

    @property
    def peer(self) -> LinkEnd: ...

    def settle(self) -> None: ...

    def wake(self) -> None: ...

    def reset(self) -> None: ...

    def vanish(self) -> None: ...


class Nic:
    """The state of one card, which its `Card` sets and its links obey."""

    def __init__(self, network: int, address: str, rdma: bool, rate: float, loop: Loop) -> None:
        self.network, self.address, self.full_rate, self.loop = network, address, rate, loop
        self.name = f"eth{network}"
        self.device = f"sim{network}" if rdma else None
        self.links: dict[LinkEnd, None] = {}
        self.busy_until = 0.0
        self.corrupt_next = False
        self.has_windows = True
        self.has_power = True
        self.cut_off_from: set[Nic] = set()
        """Those that a partition keeps its packets from."""
        self.on_link_change: Callable[[Nic], None] = lambda nic: None
        self.clear_faults()

    def clear_faults(self) -> None:
        self.up = True
        self.stalled = self.deaf = self.mute = self.rdma_blocked = False
        self.rate = self.full_rate
        self.mtu = 4096

    def loses(self, target: Nic, rdma_size: int | None = None) -> bool:
        """Whether a packet from here would be lost: one of TCP, or one of RDMA of that size."""
        if rdma_size is not None and (
            self.rdma_blocked or target.rdma_blocked or rdma_size > min(self.mtu, target.mtu)
        ):
            return True
        if self is target:
            return False
        are_up = self.up and target.up and self.has_power and target.has_power
        is_blocked = self.mute or target.deaf or target in self.cut_off_from
        return is_blocked or not are_up or self.network != target.network

    def announce_link(self) -> None:
        self.on_link_change(self)


@contextmanager
def changing(nics: Iterable[Nic]) -> Iterator[None]:
    """Around a change to those cards. It must not reach into the past, and may open a way."""
    ends = [end for nic in nics for link in nic.links for end in (link, link.peer)]
    for end in ends:
        end.settle()
    yield
    for end in ends:
        end.settle()
