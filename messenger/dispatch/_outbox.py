"""What waits to go to one peer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import final

import trio

from .._api.layer import WaitQueue
from .._errors import ConfigError
from ..protocols.dispatch import Backlog, cost_of


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """How to treat one kind of peer."""

    lossy: bool = False
    """Forget the peer and its queue when its connection ends, instead of resuming."""
    max_queued: int = 64 << 20
    """Bytes that the peer has not yet taken, beyond which `send` waits."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_queued, int) or self.max_queued < 1:
            raise ConfigError(f"max_queued is a number of bytes above 0, not {self.max_queued!r}")


class Outbox:
    """One lane's backlog, and the tasks that wait on it."""

    def __init__(self, limit: int) -> None:
        self.backlog, self._limit = Backlog(), limit
        self.closed = False
        self._senders = WaitQueue()
        self._grown, self._shrunk = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()
        self._watches: dict[object, int] = {}

    def _has_room(self, parts: list[memoryview]) -> bool:
        return not self.backlog.cost or self.backlog.cost + cost_of(parts) <= self._limit

    def put_nowait(self, parts: list[memoryview]) -> bool:
        if self._senders.first or not self._has_room(parts):
            return False
        self._append(parts)
        return True

    async def put(self, parts: list[memoryview]) -> None:
        task = self._senders.join()
        try:
            while not self.closed and not (self._senders.first is task and self._has_room(parts)):
                await self._senders.sleep(task)
        finally:
            self._senders.leave(task)
        if not self.closed:
            self._append(parts)

    def _append(self, parts: list[memoryview]) -> None:
        self.backlog.append(parts)
        if self._grown:
            self._grown.unpark_all()

    async def next_from(self, number: int) -> tuple[int, list[memoryview]]:
        """The first message that has this number or a later one. It then counts as transmitted."""
        backlog = self.backlog
        while max(number, backlog.first) >= backlog.end:
            await self._grown.park()
        await trio.lowlevel.checkpoint_if_cancelled()
        number = max(number, backlog.first)
        backlog.transmitted = max(backlog.transmitted, number + 1)
        return number, backlog.messages[number]

    def on_taken(self, number: int) -> None:
        self.backlog.on_taken(number)
        self._wake()

    def give_up(self, *, everything: bool) -> None:
        """Drop what the peer may or may not have taken, and perhaps the rest."""
        backlog = self.backlog
        end = backlog.end if everything else backlog.transmitted
        if end > backlog.first:
            for watch, target in list(self._watches.items()):
                if target > backlog.first:
                    del self._watches[watch]
        backlog.forget_before(end)
        self.closed = everything
        self._wake()

    def _wake(self) -> None:
        self._senders.wake()
        self._shrunk.unpark_all()

    @contextmanager
    def watch(self) -> Iterator[Callable[[], Awaitable[bool]]]:
        """Gives a function that waits on what is here now, and says whether all of it was taken."""

        async def wait() -> bool:
            while wait in self._watches and self.backlog.first < self._watches[wait]:
                await self._shrunk.park()
            return wait in self._watches

        self._watches[wait] = self.backlog.end
        try:
            yield wait
        finally:
            self._watches.pop(wait, None)
