"""What waits to go to one peer on one lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from .._api.layer import WaitQueue
from ..protocols.dispatch import Backlog, Envelope, Hop


@dataclass(eq=False, slots=True)
class Watch:
    """Follows the messages that an outbox held at one moment."""

    end: int
    has_lost: bool = False


class Outbox:
    """One lane's backlog, and the tasks that wait on it.

    It takes messages up to its limit. Its reserve, as much again, is for the handlers that the
    `WaitGraph` finds in a cycle. No other sender may use that, or none would be left for them.
    They use its first half freely, and its second one message at a time.
    """

    def __init__(self, limit: int, send_probe: Callable[[list[Hop]], None]) -> None:
        self.backlog, self._limit = Backlog(), limit
        self.send_probe = send_probe
        self._largest = 0
        self.closed = False
        self.reserved_for: set[object] = set()
        """The handlers that may use the reserve, until the backlog is next empty."""
        self._senders = {False: WaitQueue(), True: WaitQueue()}
        self._grown, self._shrunk = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()
        self._watches: set[Watch] = set()
        self.write_at_once: Callable[[int, Envelope], bool] | None = None
        """Stands in for a writer that is in `wait_grown`, until it returns false."""

    def _has_room(self, envelope: Envelope, reserve: bool) -> bool:
        backlog = self.backlog
        if reserve:
            return backlog.cost < 1.5 * self._limit or len(backlog.messages) < 2
        return not backlog.cost or backlog.cost + envelope.cost <= self._limit

    def is_exhausted(self) -> bool:
        """Whether the second half of the reserve is full too."""
        # Each of two handlers holds a message, and each of their queues may be over by one.
        return self.backlog.cost >= self._limit + max(self._limit, 4 * self._largest)

    def force(self, envelope: Envelope) -> None:
        if self._is_wanted(envelope):
            self._append(envelope)

    def _is_wanted(self, envelope: Envelope) -> bool:
        return not self.closed and envelope.epoch in (None, self.backlog.epoch)

    def put_nowait(self, envelope: Envelope, reserve: bool = False) -> bool:
        """False means that it must wait. One that is no longer wanted is dropped."""
        if self._is_wanted(envelope):
            if self._senders[reserve].first or not self._has_room(envelope, reserve):
                return False
            self._append(envelope)
        return True

    async def put(self, envelope: Envelope, reserve: bool) -> None:
        senders = self._senders[reserve]
        task = senders.join()
        try:
            while self._is_wanted(envelope):
                if senders.first is task and self._has_room(envelope, reserve):
                    return self._append(envelope)
                await senders.sleep(task)
        finally:
            senders.leave(task)

    def _append(self, envelope: Envelope) -> None:
        self.backlog.append(envelope)
        self._largest = max(self._largest, envelope.cost)
        if not (self.write_at_once and self.write_at_once(self.backlog.end - 1, envelope)):
            self.write_at_once = None
            self._grown.unpark_all()

    async def next_from(self, start: int) -> tuple[int, Envelope]:
        """The first message that has this number or a later one, and its number."""
        while (number := self.backlog.next_from(start)) is None:
            start = self.backlog.end
            await self.wait_grown()
        return number, self.backlog.messages[number]

    async def wait_grown(self) -> None:
        await self._grown.park()

    def on_taken(self, number: int) -> None:
        self.backlog.on_taken(number)
        self._wake()

    def drop(self, number: int) -> None:
        self.backlog.remove(number)
        self._wake()

    def expire(self, now: float) -> None:
        if self.backlog.expire(now):
            self._wake()

    def reset(self, *, everything: bool) -> None:
        """Drop what was for the peer's former session, and perhaps the rest."""
        if (first := self.backlog.reset(everything=everything)) is not None:
            for watch in self._watches:
                watch.has_lost |= first < watch.end
        self.closed = everything
        self._wake()

    def _wake(self) -> None:
        if not self.backlog.cost:
            self.reserved_for.clear()
        for senders in self._senders.values():
            senders.wake()
        self._shrunk.unpark_all()

    @contextmanager
    def watch(self) -> Iterator[Watch]:
        self._watches.add(watch := Watch(self.backlog.end))
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    def holds(self, watch: Watch) -> bool:
        """Whether some of its messages are still here, and none has been lost."""
        return not watch.has_lost and self.backlog.first < watch.end

    async def wait_taken(self, watch: Watch) -> None:
        while self.holds(watch):
            await self._shrunk.park()
