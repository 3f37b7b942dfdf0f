"""C objects that worker threads borrow.

A cancelled task leaves its thread behind, still inside the object. So the last thread to leave a
closed handle is the one that frees it. Freeing can block too, and has a thread of its own, for
which the nursery waits unless the device seems to be wedged.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from ...protocols.errors import Reason
from ..link import LinkError

T = TypeVar("T")
_FREE_TIMEOUT = 10.0


class Handle:
    """A pointer that is freed once it is closed and no thread is inside it."""

    def __init__(self, pointer: Any, free: Callable[[Any], None]) -> None:
        self.pointer = pointer
        self.closed: Reason | None = None
        self._free = free
        self._lock = threading.Lock()
        self._holders = 1

    def check(self) -> None:
        if self.closed:
            raise LinkError(self.closed)

    async def run(self, function: Callable[..., T], *args: object, abandon: bool = True) -> T:
        """Call `function(pointer, *args)` in a thread. Never abandon one that allocates."""

        def borrow() -> T:
            with self._lock:
                self.check()
                self._holders += 1
            try:
                return function(self.pointer, *args)
            finally:
                self._leave()

        return await trio.to_thread.run_sync(borrow, abandon_on_cancel=abandon)

    def close(self, reason: Reason, nursery: trio.Nursery) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = reason
        try:
            nursery.start_soon(self._leave_in_thread)
        except RuntimeError:  # the nursery has ended
            self._leave()

    @trio.lowlevel.enable_ki_protection
    async def _leave_in_thread(self) -> None:
        with trio.CancelScope(relative_deadline=_FREE_TIMEOUT, shield=True):
            # With a limiter of its own it starts at once, and so cannot be cancelled unstarted.
            limiter = trio.CapacityLimiter(1)
            await trio.to_thread.run_sync(self._leave, abandon_on_cancel=True, limiter=limiter)

    def _leave(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        self._free(self.pointer)
