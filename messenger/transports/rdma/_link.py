"""The link itself: a thin wrapper of _native/rdma_stream.c, and the waiting.

One descriptor serves reader and writer. The first to wait becomes the watcher: it alone arms the
queue and takes the event. The other parks behind it, and is woken whenever the watcher leaves.
The queue is armed for as long as the watcher sleeps, so a completion wakes both even when a third
task's `send` or `receive_into` has polled it first.
"""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import trio

from ..._bytes import RingIO
from ..._log import log
from ..._native import ffi, lib
from ..._pieces import Pieces
from ...fabric.verbs import describe
from ...protocols.endpoint import Endpoint
from ...protocols.errors import Reason
from ..link import Link, LinkError, LinkUser, Loan, Pin
from . import _reasons
from ._device import Device
from ._domain import RdmaDomain, RdmaPin
from ._handle import Handle
from ._memory import NO_MEMORY, Budget, Pool
from ._pools import PoolTable
from ._route import Source

_ready_or_arm, _woken = lib.msgr_link_ready_or_arm, lib.msgr_link_woken
_RUNS, _TARGETS = ffi.typeof("struct msgr_run[]"), ffi.typeof("struct msgr_target[]")
_LOAN = ffi.typeof("struct msgr_window **")


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


_SEND = _address(ffi.addressof(lib, "msgr_link_send"))
_RECEIVE = _address(ffi.addressof(lib, "msgr_link_receive"))


@dataclass(frozen=True, slots=True)
class Allowance:
    """What a link has pinned, and where it may pin more."""

    budget: Budget
    pool: Pool
    domain: RdmaDomain
    may_write: bool
    stop_writes: Callable[[Reason], None]
    """Tells the transport that this path refuses them."""
    table: PoolTable
    user: LinkUser | None
    """None if its pool is fixed, and so not in the table."""


class RdmaLink(Link):
    """A reliable queue pair as a byte stream, which also lends memory and writes to the peer's."""

    __slots__ = (
        "_allowance",
        "_device",
        "_fd",
        "_has_used_pins",
        "_id",
        "_io",
        "_moved",
        "_next_report",
        "_parked",
        "_pid",
        "_pointer",
        "_watching",
        "cm_watcher",
        "handle",
        "is_rail",
        "local",
        "pinned",
        "pool",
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
        self.pool, self.pinned, self.is_rail = allowance.pool, allowance.pool.size, False
        self._moved, self._next_report = lib.msgr_link_moved(pointer), math.inf
        self._has_used_pins = False
        self._watching = False
        self._parked = trio.lowlevel.ParkingLot()
        if not allowance.domain.has_windows:
            allowance.domain.stop_link = self.fail
        device.links[link_id] = self
        device.hold()
        if allowance.user:
            allowance.table.add(self, allowance.user)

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
        if self._moved[0] > self._next_report:
            self._report()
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
            if self._moved[0] > self._next_report:
                self._report()
            _woken(self._pointer)
            if _ready_or_arm(self._pointer, False):  # so it may not be armed
                self.wake()

    def wake(self) -> None:
        # A forked child shares its parent's epoll set, and must leave it alone.
        if self._watching and os.getpid() == self._pid:
            trio.lowlevel.notify_closing(self._fd)

    def on_joined(self) -> None:
        if self._pointer is not None and (user := self._allowance.user):
            self.is_rail, self._next_report = True, 0
            self._allowance.table.on_joined(user)

    def _report(self) -> None:
        assert self._allowance.user
        table = self._allowance.table
        self._next_report = table.on_traffic(self, self._allowance.user, self._moved[0])

    def resize(self, pool: Pool) -> bool:
        """Begin to move to another pool, unless that cannot be pinned. Then `finish_resize`."""
        if self._pointer is None or not self._allowance.budget.allows(pool.size):
            return False
        if error := lib.msgr_link_resize(self._pointer, (pool.slot_size, pool.ring_size)):
            if error in NO_MEMORY:
                self._allowance.budget.on_refused(pool.size)
            return False
        self.pool = pool
        if self.is_rail:  # a smaller pool must not take long to be found too small
            self._next_report = min(self._next_report, self._moved[0] + pool.size)
        self._charge(self.pinned + pool.size)
        return True

    def finish_resize(self) -> bool:
        if self._pointer is None or not lib.msgr_link_finish_resize(self._pointer):
            return False
        self._charge(self.pool.size)
        return True

    def _charge(self, pinned: int) -> None:
        self._allowance.budget.charge(pools=pinned - self.pinned)
        self.pinned = pinned

    @property
    def domain(self) -> RdmaDomain | None:
        return self._allowance.domain if self._allowance.may_write else None

    def lend(self, pin: Pin, pieces: Pieces, *, with_gaps: bool) -> Loan | None:
        assert isinstance(pin, RdmaPin)
        if self._pointer is None or pin.pointer is None:
            return None
        runs, count = ffi.from_buffer(_RUNS, pieces.pack(True)), pieces.count()
        targets, loan = ffi.new(_TARGETS, count), ffi.new(_LOAN)
        self._has_used_pins = True
        if lib.msgr_link_lend(self._pointer, pin.pointer, runs, count, with_gaps, targets, loan):
            return None
        return Loan(ffi.buffer(targets)[:], loan[0])

    def take_back(self, loan: Loan) -> int:
        if self._pointer is None:
            return 0
        lib.msgr_link_take_back(self._pointer, loan.handle)
        return self.ticket() if loan.handle else 0

    def write(self, pin: Pin, pieces: Pieces, targets: bytes, offset: int) -> int:
        assert isinstance(pin, RdmaPin)
        self.handle.check()
        if pin.pointer is None:
            raise ValueError("the source is no longer pinned")
        runs, there = ffi.from_buffer(_RUNS, pieces.pack(True)), ffi.from_buffer(_TARGETS, targets)
        self._has_used_pins = True
        result: int = lib.msgr_link_write(
            self._pointer, pin.pointer, runs, len(runs), there, len(there), offset
        )
        if result == -errno.ERANGE:
            raise ValueError("the write runs past its pin or its targets")
        if result < 0:
            raise self._error(result)
        return result

    def ticket(self) -> int:
        return 0 if self._pointer is None else int(lib.msgr_link_ticket(self._pointer))

    def has_finished(self, ticket: int) -> bool:
        return self._pointer is None or bool(lib.msgr_link_has_finished(self._pointer, ticket))

    def close(self) -> None:
        self.fail(_reasons.CLOSED)

    def fail(self, reason: Reason) -> None:
        """Take back the loans now, free the rest soon, and give `reason` to all later calls."""
        if self._pointer is None or os.getpid() != self._pid:
            return
        self.wake()
        self.cm_watcher.cancel()
        if self._has_used_pins:  # so it is established, and no thread is inside it
            if lib.msgr_link_error(self._pointer) == -errno.EACCES:
                self._allowance.stop_writes(self._error(-errno.EACCES).reason)
            if error := lib.msgr_link_withdraw(self._pointer):
                text = "%s would not stop a queue pair (%s), and may still touch memory. Reset it."
                log.error(text, self.local.device, describe(error))
        self._pointer = None
        self._io.close()
        self.handle.close(reason, self._device.nursery)
        self._allowance.budget.charge(pools=-self.pinned, links=-1)
        if self._allowance.user:
            self._allowance.table.remove(self, self._allowance.user)
        if not self._allowance.domain.has_windows:
            self._allowance.domain.close(self._device.nursery)
        del self._device.links[self._id]
        self._device.release()
