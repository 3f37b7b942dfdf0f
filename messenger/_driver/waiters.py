"""The tasks that wait on one channel."""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._runtime.tasks import WaitQueue


class Waiters:
    """A `Channel`'s calls wait here, and its `ConnectionDriver` wakes them on `ChannelReady`."""

    __slots__ = ("_changed", "receivers", "senders")

    def __init__(self) -> None:
        self.senders, self.receivers = WaitQueue(), WaitQueue()
        self._changed: trio.Event | None = None

    def wake(self) -> None:
        if self.receivers.first:
            self.receivers.wake()
        if self.senders.first:
            self.senders.wake()
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait, in no queue, for something to be true of the channel."""
        while not condition():
            if self._changed is None:
                self._changed = trio.Event()
            await self._changed.wait()
