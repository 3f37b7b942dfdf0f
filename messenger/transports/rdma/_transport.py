"""One messenger's use of RDMA: its open devices and its registered memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from ..._log import log
from ..._native import ffi, lib
from ...fabric import verbs
from ...protocols.endpoint import Endpoint
from ...protocols.errors import Reason
from ...protocols.frames import BLOCK
from ..link import LinkError, LinkUser, PendingLink
from ..traits import RDMA
from . import _reasons
from ._connect import ByCm, ByHand
from ._device import Device
from ._domain import RdmaDomain
from ._link import Allowance, RdmaLink
from ._memory import NO_MEMORY, Budget, Pool, memlock_limit, memlock_reason
from ._pools import FIRST, PoolTable
from ._route import Source, find_port, gid_of, locate


class Rdma:
    """The `NegotiatedTransport` of a real host. It opens no device until a link needs one.

    `on_change` is called when an open device reports news of itself, its ports or its GIDs.
    """

    traits = RDMA

    def __init__(
        self,
        nursery: trio.Nursery,
        *,
        max_registered: int,
        on_change: Callable[[], None],
        relaxed_ordering: bool = True,
    ) -> None:
        self._nursery = nursery
        self._on_change = on_change
        self._budget = Budget(max_registered)
        self._pools = PoolTable(self._budget, nursery)
        self._relaxed_ordering = relaxed_ordering
        self._copying: set[tuple[object, ...]] = set()  # the paths that have refused a write
        self._devices: dict[str, Device] = {}
        self._opening = trio.Lock()
        self._link_ids = itertools.count(1)
        self._pid = os.getpid()
        self._closed = False

    async def open(
        self,
        local: Endpoint,
        remote: Endpoint,
        *,
        mtu: int,
        dialler: bool,
        user: LinkUser | None = None,
        flow: int = 0,
    ) -> PendingLink:
        gid_of(remote)
        if user and self._pools.is_refusing(user):  # which a crowd must hear at little cost
            raise LinkError(self._budget.shortage(is_shared=True))
        device = await self._hold_device(str(local.device))
        try:
            port = find_port(await device.read_ports(), local)
            source = locate(port, local, remote)
            link = await self._create_link(device, port, local, remote, source, dialler, user)
        finally:
            device.release()
        if not port.iwarp:
            return ByHand(link, device, port, mtu, flow)
        pending = ByCm(link, self._nursery, dialler)
        try:
            await pending.bind()
        except BaseException:
            pending.close()
            raise
        return pending

    def close(self) -> None:
        """Close every link and device, and end the background tasks."""
        self._closed = True
        if os.getpid() == self._pid:
            while self._devices:
                self._devices.popitem()[1].close(_reasons.CLOSED)

    async def _hold_device(self, name: str) -> Device:
        async with self._opening:
            if self._closed:
                raise LinkError(_reasons.CLOSED)
            device = self._devices.get(name)
            if device is None or device.handle.closed:
                device = self._devices[name] = await self._open_device(name)
            device.hold()
            return device

    async def _open_device(self, name: str) -> Device:
        try:
            pointer = await trio.to_thread.run_sync(verbs.open_device, name)
        except verbs.VerbsError as error:
            raise LinkError(error.reason) from None
        device = Device(name, pointer, self._nursery, self._on_change)
        if self._closed:
            device.close(_reasons.CLOSED)
            raise LinkError(_reasons.CLOSED)
        self._nursery.start_soon(device.watch, name=f"watch {name}")
        return device

    async def _create_link(
        self,
        device: Device,
        port: verbs.PortAttributes,
        local: Endpoint,
        remote: Endpoint,
        source: Source,
        dialler: bool,
        user: LinkUser | None,
    ) -> RdmaLink:
        memlock = self._budget.memlock = memlock_limit(siw=port.siw)
        if user:
            self._pools.admit(user)
        config = ffi.new("struct msgr_link_config *")
        config.id, config.dialler = next(self._link_ids), dialler
        config.relaxed_ordering = self._relaxed_ordering
        config.port, config.pkey_index = port.number, source.pkey_index
        for pool in [FIRST] if user else self._budget.choose_fixed_pools():
            pointer, error, step = await self._try_pool(device, config, pool)
            if not error:
                path = local.device, local.port, local.address, remote.address
                allowance = Allowance(
                    self._budget,
                    pool,
                    self._domain_of(pointer, device, memlock),
                    may_write=port.max_message >= BLOCK and path not in self._copying,
                    stop_writes=partial(self._stop_writes, path),
                    table=self._pools,
                    user=user,
                )
                link = RdmaLink(config.id, pointer, device, local, remote, source, allowance)
                if device.handle.closed:
                    link.fail(device.handle.closed)
                link.handle.check()
                return link
        reason = memlock_reason(error, step) if error in NO_MEMORY else None
        if reason:
            self._budget.on_refused(pool.size)
        raise LinkError(reason or _reasons.setup_failed(error, step, local, remote))

    def _domain_of(self, link: Any, device: Device, memlock: float) -> RdmaDomain:
        pointer = lib.msgr_link_domain(link)
        if device.domain and lib.msgr_domain_has_windows(pointer):
            return device.domain
        domain = RdmaDomain(pointer, device.name, self._budget, memlock)
        if domain.has_windows:
            device.domain = domain
            if device.handle.closed:
                domain.close(self._nursery)
        return domain

    def _stop_writes(self, path: tuple[object, ...], reason: Reason) -> None:
        if path not in self._copying:
            self._copying.add(path)
            log.warning("remote writes are stopped: %s", reason)

    async def _try_pool(self, device: Device, config: Any, pool: Pool) -> tuple[Any, int, str]:
        config.slots, config.pool = pool.slots, (pool.slot_size, pool.ring_size)
        link, step = ffi.new("struct msgr_link **"), ffi.new("const char **")
        # Charged beforehand, so that links being made side by side see each other.
        self._budget.charge(pools=pool.size, links=1)
        try:
            error = await device.handle.run(lib.msgr_link_create, config, link, step, abandon=False)
        finally:
            if not link[0]:
                self._budget.charge(pools=-pool.size, links=-1)
        return link[0], error, verbs.text(step[0])
