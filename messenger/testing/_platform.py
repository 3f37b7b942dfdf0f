"""What a messenger sees of a simulated host."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from .._config.settings import Settings
from .._runtime.observer import Observer
from ..fabric.inventory import GidRow, Interface, Inventory, Port
from ..fabric.routing import RouteChanges
from ..protocols.errors import Reason
from ..transports.link import NegotiatedTransport
from ._loop import SimulatedAlarm
from ._nic import Nic
from ._transports import Network, SimulatedRdma, SimulatedTcp

T = TypeVar("T")
_NO_DEVICE = Reason("no_device", "this simulated host has no RDMA device")


class SimulatedPlatform:
    """The `Platform` of every messenger on one `Host`, from a boot until it loses power."""

    def __init__(
        self,
        network: Network,
        name: str,
        nics: tuple[Nic, ...],
        observer: Callable[[str], Observer],
    ) -> None:
        self._network, self.name, self.nics, self._observer = network, name, nics, observer
        self.dialled = SimulatedTcp(network, name, nics)
        self._loop = nics[0].loop
        self._watchers: list[Callable[[int | None], None]] = []
        self._work = 0.0
        for nic in nics:
            nic.on_link_change = self._on_link_change

    def negotiated(
        self, nursery: trio.Nursery, settings: Settings, changed: Callable[[], None]
    ) -> list[NegotiatedTransport]:
        return [SimulatedRdma(self._network)]

    def poller(self) -> None:
        return None

    def alarm(self) -> SimulatedAlarm:
        return SimulatedAlarm(self._loop)

    def observer(self, name: str) -> Observer:
        return self._observer(name)

    def clock(self) -> float:
        self._work += 10e-6
        return self._work

    def wall_clock(self) -> float:
        """The real date and the simulated time, so that a certificate made just now is valid."""
        return time.time() + trio.current_time()

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return work()

    def random(self, size: int) -> bytes:
        return self._network.random.randbytes(size)

    def identify(self) -> tuple[str, str]:
        return self.name, self.name

    def schedule(self, task: Awaitable[None]) -> Awaitable[None]:
        return self._loop.run(task)

    async def resolve(self, name: str) -> list[str]:
        return [self._network.resolve(name)]

    async def scan(self, *, rdma: bool) -> Inventory:
        await trio.sleep(0.001)
        interfaces = tuple(
            Interface(nic.name, up=nic.up, addresses=(f"{nic.address}/16",), index=number, mtu=9000)
            for number, nic in enumerate(self.nics, 1)
        )
        ports = tuple(
            Port(
                nic.device,
                active=nic.up,
                gids=(GidRow(1, f"::ffff:{nic.address}", netdev=nic.name),),
            )
            for nic in self.nics
            if nic.device and rdma
        )
        return Inventory(interfaces, ports, () if ports else (_NO_DEVICE,), self.name)

    async def rdma_problems(self) -> list[Reason]:
        return list((await self.scan(rdma=True)).problems)

    @trio.lowlevel.enable_ki_protection
    async def watch(
        self,
        changed: Callable[[int | None], None],
        rerouted: Callable[[RouteChanges], None],
        *,
        task_status: trio.TaskStatus[None],
    ) -> None:
        self._watchers.append(changed)
        try:
            task_status.started()
            await trio.sleep_forever()
        finally:
            self._watchers.remove(changed)

    def _on_link_change(self, nic: Nic) -> None:
        for changed in self._watchers:
            changed(None if nic.up else nic.network + 1)

    def lose_power(self) -> None:
        """Whatever still runs on it reaches nobody, even after the next boot."""
        self.dialled.is_dead = True
        for nic in self.nics:
            for link in list(nic.links):
                link.vanish()
        self.dialled.listeners.clear()
