"""Keeps a messenger's view of its host fresh, and makes its offers from that."""

from __future__ import annotations

import math
from collections.abc import Callable

import trio

from .._config.settings import Settings
from .._log import log
from ..fabric.inventory import Inventory
from ..fabric.offer import addressed_ports, loopback_reason, make_offer
from ..fabric.selectors import Selector
from ..protocols.errors import Reason
from ..protocols.offer import Offer
from .platform import Platform

_SETTLE = 1.0  # GID rows lag behind their addresses, and may raise no event that we see


class HostMonitor:
    """Scans the host whenever it changes, and tells the `Messenger`.

    It does nothing until `start`, which loopback never needs.
    """

    def __init__(
        self, name: str, settings: Settings, platform: Platform, nursery: trio.Nursery
    ) -> None:
        self._name, self._settings, self._nursery = name, settings, nursery
        self._platform = platform
        self._rdma = settings.rdma != "off"
        self.inventory = Inventory()
        self.link_lost: Callable[[str], None] = lambda netdev: None
        self.changed: Callable[[Inventory], None] = lambda former: None
        self._started = False
        self._ready = trio.Event()
        self._stale = trio.Event()
        self._scanned = trio.Event()
        self._addressed: set[tuple[str, int]] = set()
        self._ports_seen: set[str] = set()
        self._offers: dict[tuple[str | None, tuple[Selector, ...]], Offer] = {}
        self._loopback_offer: Offer | None = None
        self._making: trio.Event | None = None
        self._warned: set[Reason] = set()

    async def start(self) -> None:
        if not self._started:
            self._started = True
            self._nursery.start_soon(self._run)
        if not self._ready.is_set():
            await self._ready.wait()

    def suspect(self, lost: int | None = None) -> None:
        """Something has changed: perhaps the interface with this index was lost."""
        self._stale.set()
        for interface in self.inventory.interfaces:
            if interface.index == lost:
                self.link_lost(interface.name)

    async def refresh(self) -> None:
        """Wait for a scan that begins after now."""
        self._stale.set()
        await self._scanned.wait()

    def offer(self, bound: str | None = None, narrow: tuple[Selector, ...] = ()) -> Offer:
        if (bound, narrow) not in self._offers:
            offer = self._offers[bound, narrow] = make_offer(
                self.inventory,
                self._settings.rails,
                rdma=self._rdma,
                bound=bound,
                narrow=narrow,
                addressed=self._addressed,
                name=self._name,
            )
            self.warn(*offer.notes)
        return self._offers[bound, narrow]

    async def loopback_offer(self) -> Offer:
        """Those who ask while it is made wait for that one, and then all go on together."""
        while self._loopback_offer is None:
            if self._making is not None:
                await self._making.wait()
                continue
            self._making = making = trio.Event()
            try:
                self._loopback_offer = Offer(reason=await self._why_loopback(), name=self._name)
            finally:
                self._making = None
                making.set()
        return self._loopback_offer

    async def _why_loopback(self) -> Reason | None:
        if self._rdma:
            return loopback_reason(await self._platform.rdma_problems())
        return make_offer(Inventory(), (), rdma=False).reason

    def warn(self, *warnings: Reason) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s: %s", self._name, warning)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        await self._nursery.start(self._platform.watch, self.suspect)
        while True:
            try:
                await self._scan_and_wait()
            except MemoryError:
                await trio.sleep(_SETTLE)

    async def _scan_and_wait(self) -> None:
        began, scanned = trio.current_time(), self._scanned
        self._stale, self._scanned = trio.Event(), trio.Event()
        try:
            again = await self._scan()
        finally:
            scanned.set()
        self._ready.set()
        # A host whose interfaces churn must not spend all its time on this.
        await trio.sleep(min(2 * (trio.current_time() - began), _SETTLE))
        with trio.move_on_after(again):
            await self._stale.wait()

    async def _scan(self) -> float:
        """Return how soon to look again even if nothing says so."""
        try:
            inventory = await self._platform.scan(rdma=self._rdma)
        except Exception as error:  # such as a lack of descriptors, or a sandbox without netlink
            self.warn(Reason("scan_failed", f"cannot read the host's interfaces: {error!r}"))
            return 10 * _SETTLE
        former, self.inventory = self.inventory, inventory
        self._addressed |= addressed_ports(inventory)
        active = {str(port) for port in inventory.ports if port.active}
        self._ports_seen |= active
        if _compared(former) != _compared(inventory):
            self._offers.clear()
            if self._ready.is_set():
                self.changed(former)
                return _SETTLE
        # With no link open on a port, we hear none of its events.
        missing = self._ports_seen - active or len(active) < len(inventory.ports)
        return (2 if self._ports_seen - active else 30) * _SETTLE if missing else math.inf


def _compared(inventory: Inventory) -> object:
    return inventory.interfaces, inventory.ports, inventory.routes, inventory.rules
