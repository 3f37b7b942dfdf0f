"""Bounds the large requests of one client on one connection.

A request counts from when it is admitted until the server can run it, or until both ends are done
with its channel. So those that were cancelled count too, for as long as the server is not reading.
"""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._api.layer import Sleep
from ._waiting import SENT, CallQueue, PendingCall

_MAX_COUNT = 1024  # each takes a channel
_MAX_SIZE = 256 << 20
_MAX_EARLY = 1 << 20


class LargeCalls:
    """Admits large requests, and knows every call that has a channel to itself."""

    def __init__(self) -> None:
        self.queue = CallQueue()
        self._count = self._size = self._early = 0
        self.evictors: dict[Callable[[Exception, bool], None], None] = {}
        """One for each of those calls."""

    def count_open(self) -> int:
        return len(self.evictors)

    def evict(self, cause: Exception, repeat: bool) -> None:
        for evict in self.evictors:
            evict(cause, repeat)

    def try_admit(self, size: int) -> bool:
        """`size` is how much memory the request takes, beyond its caller's own."""
        if self.queue.count or not self._has_room():
            return False
        self._count, self._size = self._count + 1, self._size + size
        return True

    def _has_room(self) -> bool:
        return self._count < _MAX_COUNT and self._size < _MAX_SIZE

    async def admit(self, size: int, deadline: float) -> None:
        """For when `try_admit` has failed."""
        call = PendingCall(trio.lowlevel.current_task(), 0, size, trio.current_time(), deadline)
        self.queue.add(call)
        try:
            await Sleep(call.task, call)
        except BaseException:
            if call.kind:
                self.leave(size, 0)
            else:
                self.queue.remove(call)
            raise

    def try_send_early(self, size: int) -> bool:
        """Whether its arguments may go before the server asks, which saves a round trip."""
        if self._early + size > _MAX_EARLY:
            return False
        self._early += size
        return True

    def leave(self, size: int, early: int) -> None:
        self._count, self._size, self._early = (
            self._count - 1,
            self._size - size,
            self._early - early,
        )
        while self.queue.count and self._has_room():
            call = self.queue.first(trio.current_time())
            self.queue.remove(call)
            self._count, self._size = self._count + 1, self._size + call.size
            call.conclude(SENT, None)
