"""C objects that worker threads borrow.

A cancelled task leaves its thread behind, still inside the object. So closing a handle frees the
object at once only if no thread has it. Otherwise the last thread to leave frees it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from ...protocols.errors import Reason
from ..link import LinkError
from ._reasons import CLOSED

T = TypeVar("T")


class Handle:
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

    def close(self, reason: Reason = CLOSED, *, in_thread: bool = False) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = reason
        if in_thread:
            trio.lowlevel.start_thread_soon(self._leave, lambda outcome: outcome.unwrap())
        else:
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        self._free(self.pointer)
