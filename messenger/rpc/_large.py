"""Bounds the large requests and results of one client on one connection.

A request counts from when it is admitted until the server can run it, or until both ends are done
with its channel. So those that were cancelled count too, for as long as the server is not reading.
"""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._api.layer import Sleep
from ._waiting import SENT, CallQueue, PendingCall

_MAX_COUNT = 1024  # each takes a channel
_MAX_UNSTARTED = 32  # one that waits at the server, and expires there, costs it much
_MAX_SIZE = 256 << 20
_MAX_EARLY = 1 << 20


class Admission:
    """One message's part of the limits. It outlives the call, so it holds none of its arguments."""

    def __init__(self, limit: SizeLimit, size: int) -> None:
        self._limit, self.size, self.early = limit, size, 0
        self._began, self._is_held = trio.current_time(), True

    def try_send_early(self, size: int) -> bool:
        """Whether its arguments may go before the server asks, which saves a round trip."""
        if self._is_held and self._limit.early + size <= _MAX_EARLY:
            self.early, self._limit.early = size, self._limit.early + size
        return self.early > 0

    def record(self, *, is_whole: bool) -> None:
        """Its call has ended."""
        self._limit.duration.add(trio.current_time() - self._began, is_whole)

    def leave(self) -> None:
        """Safe twice."""
        if self._is_held:
            self._is_held = False
            self._limit.on_left(self)


class SizeLimit:
    """Admits messages in order, up to a count and a size. The last may pass the size."""

    def __init__(self, max_count: int) -> None:
        self._max_count, self._queue = max_count, CallQueue()
        self.duration = self._queue.duration
        self._count = self._size = self.early = 0

    def try_admit(self, size: int) -> Admission | None:
        """`size` is how much memory the message takes, beyond its caller's own."""
        return self._admit(size) if self._has_room() and not self._queue.count else None

    async def admit(self, size: int, deadline: float) -> Admission:
        """For when `try_admit` has failed."""
        call = PendingCall(trio.lowlevel.current_task(), 0, size, trio.current_time(), deadline)
        self._queue.add(call)
        try:
            await Sleep(call.task, call)
        except BaseException:
            if call.kind:
                call.body.leave()
            else:
                self._queue.remove(call)
            raise
        admission: Admission = call.body
        return admission

    def _has_room(self) -> bool:
        return self._count < self._max_count and self._size < _MAX_SIZE

    def _admit(self, size: int) -> Admission:
        self._count, self._size = self._count + 1, self._size + size
        return Admission(self, size)

    def on_left(self, admission: Admission) -> None:
        self._count, self._size = self._count - 1, self._size - admission.size
        self.early -= admission.early
        while self._queue.count and self._has_room():
            call = self._queue.first(trio.current_time())
            self._queue.remove(call)
            call.conclude(SENT, self._admit(call.size))


class LargeCalls:
    """The calls of one `CallTable` that have channels to themselves."""

    def __init__(self, *, hears_start: bool) -> None:
        self.hears_start = hears_start
        """Whether the server says when a call starts. If not, a request counts until it ends."""
        self.requests = SizeLimit(_MAX_UNSTARTED if hears_start else _MAX_COUNT)
        self.results = SizeLimit(_MAX_COUNT)
        self.evictors: dict[Callable[[Exception, int], None], None] = {}
        """One for each of them."""

    def count_open(self) -> int:
        return len(self.evictors)

    def evict(self, cause: Exception, least_repeats: int) -> None:
        for evict in self.evictors:
            evict(cause, least_repeats)
