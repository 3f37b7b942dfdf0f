"""A simulated fabric."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal, TypeVar, final

import trio
import trio.testing

from .._errors import ConfigError
from .._runtime.trio_internals import seeded_scheduling
from ..transports.traits import RDMA
from ._card import Card
from ._host import Host
from ._platform import SimulatedPlatform
from ._transports import Network

T = TypeVar("T")
Kind = Literal[
    "cut", "stall", "slow", "blackhole", "deaf", "mute", "block_rdma", "reset", "corrupt", "restart"
]
_ACTIONS: dict[Kind, Callable[[Card], None]] = {
    "cut": Card.cut,
    "stall": Card.stall,
    "slow": lambda card: card.slow(100_000),
    "blackhole": Card.blackhole,
    "deaf": lambda card: card.blackhole("in"),
    "mute": lambda card: card.blackhole("out"),
    "block_rdma": Card.block_rdma,
    "reset": Card.reset,
    "corrupt": Card.corrupt,
}


@final
@dataclass(frozen=True, slots=True)
class Fault:
    """At `at` seconds, do this to one card of a host, and heal the card `lasting` seconds later."""

    at: float
    kind: Kind
    host: str
    card: int = 0
    lasting: float = 1.0


@final
class Fabric:
    """Hosts joined by parallel networks, each of which carries TCP and perhaps RDMA."""

    def __init__(
        self,
        seed: int = 0,
        *,
        networks: Sequence[Literal["tcp", "rdma"]] = ("tcp", "rdma", "rdma"),
        latency: float = 50e-6,
        bandwidth: float = 1.25e9,
        jitter: float = 0.0,
    ) -> None:
        if not 0 < len(networks) < 256 or not set(networks) <= {"tcp", "rdma"}:
            raise ConfigError(f"networks is a list of 'tcp' and 'rdma', not {networks!r}")
        if not (latency > 0 and bandwidth > 0):
            raise ConfigError("latency (seconds) and bandwidth (bytes a second) are above 0")
        if not 0 <= jitter < math.inf:
            raise ConfigError(f"jitter is a number of seconds, from 0, not {jitter!r}")
        self._seed, self._networks, self._bandwidth = seed, tuple(networks), bandwidth
        self._network = Network(Random(seed), latency, jitter)
        self._hosts: dict[str, Host] = {}

    def host(self, name: str, *, rdma: bool = True) -> Host:
        """The host of that name, made if it is new. Others may dial it by that name."""
        if name not in self._hosts:
            cards = [rdma and kind == RDMA.name for kind in self._networks]
            self._hosts[name] = Host(SimulatedPlatform(self._network, name, cards, self._bandwidth))
        return self._hosts[name]

    def run(self, main: Callable[..., Awaitable[T]], *args: object) -> T:
        """`trio.run` under a `MockClock` that jumps, with task order drawn from the seed."""
        with seeded_scheduling(self._seed):
            return trio.run(main, *args, clock=trio.testing.MockClock(autojump_threshold=0))

    def heal(self) -> None:
        """Heal every card."""
        for host in self._hosts.values():
            for card in host.cards:
                card.heal()

    async def play(self, faults: Iterable[Fault]) -> None:
        """Inflict each at its time, counted from now. Returns when all have healed."""
        faults = list(faults)
        for fault in faults:
            if fault.host not in self._hosts or not 0 <= fault.card < len(self._networks):
                raise ConfigError(f"{fault} names a host or card that this fabric lacks")
            if fault.kind != "restart" and fault.kind not in _ACTIONS:
                raise ConfigError(f"{fault} is none of: restart, {', '.join(_ACTIONS)}")
        async with trio.open_nursery() as nursery:
            for fault in faults:
                nursery.start_soon(self._inflict, fault)

    async def _inflict(self, fault: Fault) -> None:
        await trio.sleep(fault.at)
        host = self._hosts[fault.host]
        if fault.kind == "restart":
            return host.restart()
        _ACTIONS[fault.kind](host.cards[fault.card])
        await trio.sleep(fault.lasting)
        return host.cards[fault.card].heal()
