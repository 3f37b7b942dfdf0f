"""Bounds the bytes that a server holds."""

from __future__ import annotations

from collections.abc import Callable


class MemoryLimit:
    """What all of a server's connections may hold together."""

    def __init__(self, size: int) -> None:
        self.free = size
        self.waiting: dict[MemoryAccount, None] = {}


class MemoryAccount:
    """One connection's part of a `MemoryLimit`.

    There is room while any is free, so a message of any size gets its turn. There is also room for
    a connection that holds nothing, so one whose peer has frozen cannot stop the others.
    """

    def __init__(self, limit: MemoryLimit, on_room: Callable[[], None]) -> None:
        self._limit, self.on_room = limit, on_room
        self._held = 0

    def has_room(self) -> bool:
        """If not, `on_room` is called when there may be."""
        if not self._held or self._limit.free > 0:
            return True
        self._limit.waiting[self] = None
        return False

    def charge(self, size: int) -> None:
        self._held += size
        self._limit.free -= size

    def refund(self, size: int) -> None:
        self.charge(-size)
        waiting = self._limit.waiting
        for account in list(waiting) if self._limit.free > 0 else [self]:
            if account in waiting:
                del waiting[account]
                account.on_room()
