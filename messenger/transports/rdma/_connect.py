"""Joining two queue pairs: by hand on RoCE and InfiniBand, and through rdma_cm on iWARP."""

from __future__ import annotations

import errno
import secrets
from abc import ABC, abstractmethod
from typing import Any

import trio

from ..._native import ffi, lib
from ...fabric.verbs import PortAttributes
from ...protocols.endpoint import MTUS, Endpoint
from ..link import Link, LinkError
from . import _reasons
from ._device import Device
from ._link import RdmaLink
from ._route import FULL_MEMBER, PARTITION, find_port, gid_of, locate

_VERSION = 1
_24_BITS = range(1 << 24)
_16_BITS = range(1 << 16)


def _field(token: object, name: str, allowed: range | tuple[int, ...]) -> int:
    value = token.get(name) if isinstance(token, dict) else None
    if type(value) is not int or value not in allowed:
        raise LinkError(_reasons.bad_token(f"{name} is missing or out of range"))
    return value


def _flow_label(flow: int) -> int:
    """Its low 14 bits become the UDP source port, whose last bit a Linux bond's hash ignores."""
    return 1 << 19 | flow << 1 & 0x3FFF


def _bare(endpoint: Endpoint) -> bytes:
    return endpoint.address.partition("%")[0].encode()


class Pending(ABC):
    """The `PendingLink` of a queue pair."""

    def __init__(self, link: RdmaLink) -> None:
        self._link = link
        self._met = False
        self._handed_over = False
        self.token: dict[str, Any] = {
            "version": _VERSION,
            "kind": link.local.kind,
            "slots": link.pool.slots,
            "slot_size": link.pool.slot_size,
        }

    async def meet(self, token: object) -> None:
        handle = self._link.handle
        handle.check()
        if self._met:
            raise LinkError(_reasons.bad_token("it came twice"))
        _field(token, "version", (_VERSION,))
        if not isinstance(token, dict) or token.get("kind") != self._link.local.kind:
            raise LinkError(_reasons.bad_token(f"it is not for {self._link.local.kind}"))
        slots = _field(token, "slots", range(lib.MSGR_MIN_SLOTS, lib.MSGR_MAX_SLOTS + 1))
        sizes = range(lib.MSGR_MIN_SLOT_SIZE, lib.MSGR_MAX_SLOT_SIZE + 1)
        lib.msgr_link_set_peer(handle.pointer, slots, _field(token, "slot_size", sizes))
        await self._aim(token)
        self._met = True

    async def established(self) -> Link:
        self._link.handle.check()
        if not self._met:
            raise RuntimeError("meet() comes first")
        await self._complete()
        self._link.handle.check()
        self._handed_over = True
        return self._link

    def close(self) -> None:
        if not self._handed_over:
            self._link.close()

    def _check(self, result: int, step: str) -> int:
        self._link.handle.check()
        if result < 0:
            link = self._link
            raise LinkError(_reasons.setup_failed(result, step, link.local, link.remote))
        return result

    @abstractmethod
    async def _aim(self, token: object) -> None: ...

    @abstractmethod
    async def _complete(self) -> None: ...


class ByHand(Pending):
    """Moves the queue pair through its states itself, from what the tokens say."""

    def __init__(
        self, link: RdmaLink, device: Device, port: PortAttributes, mtu: int, flow: int
    ) -> None:
        super().__init__(link)
        self._device = device
        ceiling = min(mtu, port.mtu, link.local.mtu or mtu)
        self.token.update(
            qpn=lib.msgr_link_qpn(link.handle.pointer),
            psn=secrets.randbits(24),  # queue pair numbers are reused, and old packets linger
            mtu=max((size for size in MTUS if size <= ceiling), default=MTUS[0]),
            lid=link.source.lid,
            pkey=link.source.pkey,
            grh=int(port.ethernet or port.grh_required),
        )
        if flow:
            self.token["flow"] = _flow_label(flow)

    async def _aim(self, token: object) -> None:
        path = self._path(token)
        await self._check_source()
        error = await self._link.handle.run(lib.msgr_link_connect, path)
        if error == -errno.ETIMEDOUT:  # one lost ARP packet is enough for that
            error = await self._link.handle.run(lib.msgr_link_connect, path)
        # The row may have been given to another address between the look-up and its use.
        await self._check_source()
        self._check(error, "ibv_modify_qp")

    def _path(self, token: object) -> Any:
        local, source = self._link.local, self._link.source
        ours, theirs = gid_of(local).packed, gid_of(self._link.remote).packed
        path = ffi.new("struct msgr_path *")
        path.gid = theirs
        path.gid_index = source.gid_index
        path.traffic_class, path.sl = local.traffic_class, local.sl
        path.mtu = min(self.token["mtu"], _field(token, "mtu", MTUS))
        path.qpn = _field(token, "qpn", _24_BITS)
        path.send_psn, path.receive_psn = self.token["psn"], _field(token, "psn", _24_BITS)
        path.flow_label = self.token.get("flow", 0)
        if isinstance(token, dict) and "flow" in token:
            path.flow_label = _field(token, "flow", range(1 << 20))
        other_subnet = ours[:8] != theirs[:8]
        path.with_grh = bool(_field(token, "grh", (0, 1)) or self.token["grh"] or other_subnet)
        if local.kind == "ib":
            path.lid = _field(token, "lid", range(1, 0xC000))
            pkey = _field(token, "pkey", _16_BITS)
            if (pkey ^ source.pkey) & PARTITION or not (pkey | source.pkey) & FULL_MEMBER:
                detail = f"P_Key {source.pkey:#06x} cannot talk to the peer's {pkey:#06x}"
                raise LinkError(_reasons.no_partition(detail))
        return path

    async def _check_source(self) -> None:
        link = self._link
        link.handle.check()
        port = find_port(await self._device.read_ports(), link.local)
        if locate(port, link.local, link.remote) != link.source:
            raise LinkError(_reasons.gid_gone(link.local, "has renumbered its"))

    async def _complete(self) -> None:
        await trio.lowlevel.checkpoint()


class ByCm(Pending):
    """Leaves that to rdma_cm, which iWARP requires."""

    def __init__(self, link: RdmaLink, nursery: trio.Nursery, dialler: bool) -> None:
        super().__init__(link)
        self._nursery = nursery
        self._dialler = dialler

    async def bind(self) -> None:
        link = self._link
        address = _bare(link.local), link.source.ifindex, link.local.traffic_class
        self._check(await link.handle.run(lib.msgr_cm_bind, *address), "rdma_bind_addr")
        if not self._dialler:
            cookie = secrets.randbits(63)
            port = self._check(await link.handle.run(lib.msgr_cm_listen, cookie), "rdma_listen")
            self.token.update(port=port, cookie=cookie)

    async def _aim(self, token: object) -> None:
        link = self._link
        if not self._dialler:
            await trio.lowlevel.checkpoint()
            return
        port, cookie = _field(token, "port", _16_BITS[1:]), _field(token, "cookie", range(1 << 63))
        address = _bare(link.remote), link.source.ifindex, port
        self._check(await link.handle.run(lib.msgr_cm_dial, *address, cookie), "rdma_resolve_addr")

    async def _complete(self) -> None:
        link = self._link
        step = "rdma_connect" if self._dialler else "rdma_accept"
        fd = lib.msgr_cm_fd(link.handle.pointer)
        link.cm_watcher = trio.CancelScope()
        with link.cm_watcher:
            await trio.lowlevel.wait_readable(fd)
            while not self._check(await link.handle.run(lib.msgr_cm_advance), step):
                await trio.lowlevel.wait_readable(fd)
        link.handle.check()
        link.cm_watcher = trio.CancelScope()
        self._nursery.start_soon(self._watch, fd, name=f"rdma_cm events of {link.local.device}")

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, fd: int) -> None:
        """A card need not flush anything when its connection ends."""
        link = self._link
        with link.cm_watcher:
            while not link.handle.closed:
                result = lib.msgr_cm_advance(link.handle.pointer)
                if result == -errno.ENODEV:  # the removal waits for this link's id
                    link.fail(_reasons.device_lost(str(link.local.device), "is being removed"))
                    return
                if result < 0:
                    link.wake()
                await trio.lowlevel.wait_readable(fd)
