"""Protection domains, and the memory that is pinned in them. See _native/rdma_memory.c."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable
from typing import Any

import trio

from ..._log import log
from ..._native import ffi, lib
from ...fabric.verbs import describe
from ...protocols.errors import Reason
from ..link import LinkError, Span
from . import _reasons
from ._handle import Handle
from ._memory import Budget, pin_refused


class RdmaPin:
    """Any thread may close it, as a finalizer does."""

    __slots__ = ("_domain", "_lock", "_pid", "_span", "pointer")

    def __init__(self, domain: RdmaDomain, pointer: Any, span: Span) -> None:
        self._domain: RdmaDomain | None = domain  # while open, as a region outlives its devices
        self._pid, self.pointer, self._span = domain.pid, pointer, span
        self._lock = threading.RLock()

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                domain, self._domain = self._domain, None
                if domain is not None:
                    pointer, self.pointer = self.pointer, None
                    domain.on_unpinned(self, self._span, lib.msgr_pin_free(pointer))


class RdmaDomain:
    """The `Domain` of all of a device's links if it has windows, and otherwise of one link."""

    def __init__(self, pointer: Any, device: str, budget: Budget, memlock: float) -> None:
        lib.msgr_domain_hold(pointer)
        self._handle = Handle(pointer, self._free)
        self._device, self._budget, self._memlock = device, budget, memlock
        self.has_windows: bool = lib.msgr_domain_has_windows(pointer)
        self.pid = os.getpid()
        self.stop_link: Callable[[Reason], None] | None = None
        """With no windows, the only other way to take back a pin that the card keeps."""
        self._pins: set[RdmaPin] = set()

    def pin(self, span: Span) -> RdmaPin:
        self._handle.check()
        return self._pin(self._handle.pointer, span)

    async def pin_in_thread(self, span: Span) -> RdmaPin:
        return await self._handle.run(self._pin, span, abandon=False)

    def _pin(self, domain: Any, span: Span) -> RdmaPin:
        self._budget.take_region(span, self._memlock)
        result = ffi.new("struct msgr_pin **")
        if error := lib.msgr_pin_create(domain, span.address, span.size, span.writable, result):
            self._budget.return_region(span)
            raise LinkError(pin_refused(error, self._device))
        pin = RdmaPin(self, result[0], span)
        self._pins.add(pin)
        return pin

    def on_unpinned(self, pin: RdmaPin, span: Span, error: int) -> None:
        self._pins.discard(pin)
        if error in (0, -errno.EIO):  # after a reset the kernel has freed it
            self._budget.return_region(span)
        else:
            log.warning("%s would not unpin %d bytes: %s", self._device, span.size, describe(error))
        if error and self.stop_link and not self._handle.closed:
            self.stop_link(_reasons.device_lost(self._device, "would not let go of some memory"))

    def close(self, nursery: trio.Nursery) -> None:
        """Its links have failed, so no card uses its pins, and a thread can free them."""
        self._handle.close(_reasons.CLOSED, nursery)

    def _free(self, pointer: Any) -> None:
        for pin in list(self._pins):
            pin.close()
        lib.msgr_domain_put(pointer)
