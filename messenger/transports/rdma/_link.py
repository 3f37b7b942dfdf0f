"""The link itself: a thin wrapper of _native/rdma_stream.c, and the waiting.

One descriptor serves reader and writer. The first to wait becomes the watcher: it alone arms the
queue and takes the event. The other parks behind it, and is woken whenever the watcher leaves.
The queue is armed for as long as the watcher sleeps, so a completion wakes both even when a third
task's `send` or `receive_into` has polled it first.
"""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass
from typing import Any

import trio

from ..._bytes import RingIO
from ..._native import ffi, lib
from ...protocols.endpoint import Endpoint
from ...protocols.errors import Reason
from ..link import Link, LinkError, Region
from . import _reasons
from ._device import Device
from ._handle import Handle
from ._memory import Budget, Pool
from ._route import Source

_ready_or_arm, _woken = lib.msgr_link_ready_or_arm, lib.msgr_link_woken

# Buffers that a card would not let go of. It may still write to them, so they are never freed.
_leaked: list[object] = []


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


_SEND = _address(ffi.addressof(lib, "msgr_link_send"))
_RECEIVE = _address(ffi.addressof(lib, "msgr_link_receive"))


@dataclass(frozen=True, slots=True)
class Allowance:
    """What a link has pinned, and what bounds its regions."""

    budget: Budget
    pool: Pool
    memlock: float
    max_region: int


class RdmaRegion:
    __slots__ = ("_link", "address", "export", "key", "pointer")

    def __init__(self, link: RdmaLink, pointer: Any, export: Any) -> None:
        self._link = link
        self.pointer = pointer
        self.export = export
        self.address: int = lib.msgr_region_address(pointer)
        self.key: int = lib.msgr_region_key(pointer)

    def close(self) -> None:
        self._link.deregister(self)


class RdmaLink(Link):
    """A reliable queue pair as a byte stream, and the regions that are registered with it."""

    __slots__ = (
        "_allowance",
        "_device",
        "_fd",
        "_id",
        "_io",
        "_parked",
        "_pid",
        "_pointer",
        "_regions",
        "_watching",
        "cm_watcher",
        "handle",
        "local",
        "remote",
        "source",
    )
    has_ring = True

    def __init__(
        self,
        link_id: int,
        pointer: Any,
        device: Device,
        local: Endpoint,
        remote: Endpoint,
        source: Source,
        allowance: Allowance,
    ) -> None:
        self.local, self.remote, self.source = local, remote, source
        self.handle = Handle(pointer, lib.msgr_link_free)
        self.cm_watcher = trio.CancelScope()
        self._id = link_id
        self._pointer = pointer
        self._io = RingIO(_SEND, _RECEIVE, _address(pointer), self._io_failure)
        self._fd: int = lib.msgr_link_fd(pointer)
        self._pid = os.getpid()
        self._device = device
        self._allowance = allowance
        self._regions: set[RdmaRegion] = set()
        self._watching = False
        self._parked = trio.lowlevel.ParkingLot()
        device.links[link_id] = self
        device.hold()

    def send(self, *parts: bytes | memoryview) -> int:
        return self._io.send(list(parts))

    def native_io(self) -> RingIO:
        return self._io

    def reserve(self) -> memoryview:
        self.handle.check()
        room = lib.msgr_link_reserve(self._pointer)
        if room.size < 0:
            raise self._error(room.size)
        return memoryview(ffi.buffer(room.start, room.size) if room.size else b"")

    def commit(self, count: int) -> None:
        if error := lib.msgr_link_commit(self._pointer, count):
            raise self._error(error)

    def receive_into(self, buffer: memoryview) -> int:
        return self._io.receive_into(buffer)

    def write(self, source: Region, offset: int, size: int, address: int, key: int) -> bool:
        self.handle.check()
        if not isinstance(source, RdmaRegion) or source not in self._regions:
            raise ValueError("the source is not an open region of this link")
        if not (0 <= address < 1 << 64 and 0 <= key < 1 << 32):
            raise LinkError(Reason("rdma_error", "the peer lent an impossible address or key"))
        result = lib.msgr_link_write(self._pointer, source.pointer, offset, size, address, key)
        if result == -errno.ERANGE:
            raise ValueError("the write runs past the end of its source")
        if result < 0:
            raise self._error(result)
        return bool(result)

    def _io_failure(self, error: int, _: str) -> LinkError:
        return LinkError(self.handle.closed) if self.handle.closed else self._error(-error)

    def _error(self, error: int) -> LinkError:
        self.wake()  # a post that fails makes no completion
        completion = lib.msgr_link_failure(self._pointer)
        return LinkError(_reasons.stream_failed(error, completion, self.local, self.remote))

    async def wait_readable(self) -> None:
        await self._wait(False)

    async def wait_writable(self) -> None:
        await self._wait(True)

    async def _wait(self, to_write: bool) -> None:
        if self._pointer is None:
            self.handle.check()
        if _ready_or_arm(self._pointer, to_write):
            await trio.lowlevel.checkpoint()
        elif self._watching:
            await self._parked.park()
        else:
            self._watching = True
            try:
                await trio.lowlevel.wait_readable(self._fd)
                if self._pointer is not None:
                    _woken(self._pointer)
            except trio.ClosedResourceError:
                pass
            finally:
                self._watching = False
                if self._parked:
                    self._parked.unpark_all()

    def rearm(self) -> None:
        if self._watching and self._pointer is not None:
            _woken(self._pointer)
            if _ready_or_arm(self._pointer, False):  # so it may not be armed
                self.wake()

    def wake(self) -> None:
        # A forked child shares its parent's epoll set, and must leave it alone.
        if self._watching and os.getpid() == self._pid:
            trio.lowlevel.notify_closing(self._fd)

    def register(self, buffer: memoryview, *, lend: bool) -> Region | None:
        allowance, size = self._allowance, buffer.nbytes
        if self._pointer is None or not 0 < size <= allowance.max_region:
            return None
        if not allowance.budget.fits_region(size, allowance.memlock):
            return None
        export = ffi.from_buffer(buffer, require_writable=lend)
        result = ffi.new("struct msgr_region **")
        if lib.msgr_region_create(self._pointer, export, size, lend, result):
            return None
        allowance.budget.charge(regions=size)
        region = RdmaRegion(self, result[0], export)
        self._regions.add(region)
        return region

    def deregister(self, region: RdmaRegion) -> None:
        if region not in self._regions or os.getpid() != self._pid:
            return
        self._regions.remove(region)
        if lib.msgr_region_free(self._pointer, region.pointer):
            _leaked.append(region.export)
        else:
            self._allowance.budget.charge(regions=-len(region.export))
            ffi.release(region.export)

    def close(self) -> None:
        self.fail(_reasons.CLOSED)

    def fail(self, reason: Reason) -> None:
        """Take back the regions now, free the rest soon, and give `reason` to all later calls."""
        if self._pointer is None or os.getpid() != self._pid:
            return
        self.wake()
        self.cm_watcher.cancel()
        if self._regions:  # so it is established, and no thread is inside it
            lib.msgr_link_stop(self._pointer)
            for region in list(self._regions):
                self.deregister(region)
        self._pointer = None
        self._io.close()
        self.handle.close(reason, self._device.nursery)
        self._allowance.budget.charge(pools=-self._allowance.pool.size)
        del self._device.links[self._id]
        self._device.release()
