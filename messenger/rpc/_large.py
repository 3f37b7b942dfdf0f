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


class Admission:
    """One request's part of the limits. It outlives the call, so it holds none of its arguments."""

    def __init__(self, calls: LargeCalls, size: int) -> None:
        self._calls, self.size, self.early = calls, size, 0
        self.began, self._is_held = trio.current_time(), True

    def try_send_early(self, size: int) -> bool:
        """Whether its arguments may go before the server asks, which saves a round trip."""
        if self._is_held and self._calls.early + size <= _MAX_EARLY:
            self.early, self._calls.early = size, self._calls.early + size
        return self.early > 0

    def leave(self) -> None:
        """Safe twice."""
        if self._is_held:
            self._is_held = False
            self._calls.on_left(self)


class LargeCalls:
    """Admits large requests, and knows every call that has a channel to itself."""

    def __init__(self) -> None:
        self.queue = CallQueue()
        self._count = self._size = self.early = 0
        self.evictors: dict[Callable[[Exception, bool], None], None] = {}
        """One for each of those calls."""

    def count_open(self) -> int:
        return len(self.evictors)

    def evict(self, cause: Exception, repeat: bool) -> None:
        for evict in self.evictors:
            evict(cause, repeat)

    def try_admit(self, size: int) -> Admission | None:
        """`size` is how much memory the request takes, beyond its caller's own."""
        return self._admit(size) if self._has_room() and not self.queue.count else None

    async def admit(self, size: int, deadline: float) -> Admission:
        """For when `try_admit` has failed."""
        call = PendingCall(trio.lowlevel.current_task(), 0, size, trio.current_time(), deadline)
        self.queue.add(call)
        try:
            await Sleep(call.task, call)
        except BaseException:
            if call.kind:
                call.body.leave()
            else:
                self.queue.remove(call)
            raise
        admission: Admission = call.body
        return admission

    def _has_room(self) -> bool:
        return self._count < _MAX_COUNT and self._size < _MAX_SIZE

    def _admit(self, size: int) -> Admission:
        self._count, self._size = self._count + 1, self._size + size
        return Admission(self, size)

    def on_left(self, admission: Admission) -> None:
        self._count, self._size = self._count - 1, self._size - admission.size
        self.early -= admission.early
        while self.queue.count and self._has_room():
            call = self.queue.first(trio.current_time())
            self.queue.remove(call)
            call.conclude(SENT, self._admit(call.size))
