"""An open device, shared by its links, and the two tasks that watch it.

A device is open only while something uses it, since its removal may wait until we close it.
Soft-RoCE, siw and bnxt_re raise no event when that begins: they only leave the list of devices.
"""

from __future__ import annotations

import errno
import select
from collections.abc import Callable
from typing import Any, Protocol

import trio

from ..._native import ffi, lib
from ...fabric import verbs
from ...protocols.endpoint import Endpoint
from ...protocols.errors import Reason
from ..link import LinkError
from . import _reasons
from ._domain import RdmaDomain
from ._handle import Handle
from ._route import Source, find_port, locate

_LIST_INTERVAL = 3.0


class DeviceLink(Protocol):
    """What a device needs of its links, to tell whether an event has broken them."""

    local: Endpoint
    remote: Endpoint
    source: Source

    def fail(self, reason: Reason) -> None: ...


def _is_listed(device: Any) -> bool:
    lib.msgr_cm_sync()
    # A list that cannot be read, say for want of descriptors, proves nothing.
    return bool(lib.msgr_device_is_listed(device) != 0)


class Device:
    """One open card. `Rdma` opens it, and each link holds it."""

    def __init__(
        self, name: str, pointer: Any, nursery: trio.Nursery, on_change: Callable[[], None]
    ) -> None:
        self.name = name
        self.nursery = nursery
        self.handle = Handle(pointer, lib.msgr_device_put)
        self.links: dict[int, DeviceLink] = {}
        self.domain: RdmaDomain | None = None
        """If it has windows, that of all its links."""
        self._fd: int = lib.msgr_device_fd(pointer)
        self._on_change = on_change
        self._pkeys: dict[int, tuple[int, ...]] = {}
        self._users = 0
        self._watchers = trio.CancelScope()

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.close(_reasons.CLOSED)

    def close(self, reason: Reason) -> None:
        self._watchers.cancel()  # which takes the descriptor from trio before it closes
        self.handle.close(reason, self.nursery)
        for link in list(self.links.values()):
            link.fail(reason)
        if self.domain:
            self.domain.close(self.nursery)

    async def read_ports(self) -> list[verbs.PortAttributes]:
        pkeys = {} if self._has_events() else self._pkeys
        try:
            return await self.handle.run(lambda device: verbs.read_device(self.name, device, pkeys))
        except verbs.VerbsError as error:
            if error.reason.code == "device_lost":
                self._lose(f"has stopped working: {error.reason.detail}")
            raise LinkError(self.handle.closed or error.reason) from None

    def _has_events(self) -> bool:
        """One that has not been read yet may outdate the P_Keys."""
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        return bool(poller.poll(0))

    @trio.lowlevel.enable_ki_protection
    async def watch(self) -> None:
        with self._watchers:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch_events)
                nursery.start_soon(self._watch_list)

    def _lose(self, how: str) -> None:
        if not self.handle.closed:
            self.close(_reasons.device_lost(self.name, how))
            self._on_change()

    @trio.lowlevel.enable_ki_protection
    async def _watch_list(self) -> None:
        try:
            listed = True
            while listed:
                await trio.sleep(_LIST_INTERVAL)
                listed = await self.handle.run(_is_listed)
        except LinkError:
            return
        self._lose("is being removed")

    @trio.lowlevel.enable_ki_protection
    async def _watch_events(self) -> None:
        event = ffi.new("struct msgr_event *")
        while not self.handle.closed:
            changed = False
            while not (error := lib.msgr_device_event(self.handle.pointer, event)):
                changed |= self._on_event(event)
                if self.handle.closed:
                    break
            if error and -error not in (errno.EAGAIN, errno.EINTR):
                self._lose(f"has stopped working: {verbs.describe(error)}")
            elif changed:
                await self._check_links()
            elif not self.handle.closed:
                await trio.lowlevel.wait_readable(self._fd)

    def _on_event(self, event: Any) -> bool:
        """Returns whether the port's tables may have changed."""
        name = verbs.text(event.name)
        match event.kind:
            case lib.MSGR_EVENT_FATAL:
                self._lose(f"was reset or removed ({name})")
            case lib.MSGR_EVENT_LINK if link := self.links.get(event.subject):
                link.fail(Reason("rdma_error", f"{self.name} stopped the queue pair: {name}"))
            case lib.MSGR_EVENT_LINK_RESET if link := self.links.get(event.subject):
                link.fail(Reason("link_reset", f"{self.name} lost its connection: {name}"))
            case lib.MSGR_EVENT_PORT_DOWN:
                for link in list(self.links.values()):
                    if link.local.port == event.subject:
                        link.fail(_reasons.port_down(link.local))
                self._on_change()
            case lib.MSGR_EVENT_PORT:
                self._pkeys = {}  # a new one, since a thread may still be filling the old
                self._on_change()
                return True
        return False

    async def _check_links(self) -> None:
        links = list(self.links.values())  # a newer link may know more than this reading will
        try:
            ports = await self.read_ports()
        except LinkError:
            return
        for link in links:
            try:
                if locate(find_port(ports, link.local), link.local, link.remote) != link.source:
                    link.fail(_reasons.gid_gone(link.local, "has renumbered its"))
            except LinkError as error:
                if error.reason.code != "no_descriptors":
                    link.fail(error.reason)
