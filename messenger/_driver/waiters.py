"""The tasks that wait on one channel."""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._runtime.waiting import WaitQueue


class Waiters:
    """A `Channel`'s calls wait here, and its `ConnectionDriver` wakes them on `ChannelReady`."""

    def __init__(self) -> None:
        self.senders, self.receivers = WaitQueue(), WaitQueue()
        self.callback: Callable[[], None] | None = None
        """Stands in for a task. It is also called when the connection goes down, or returns."""
        self._changed: trio.Event | None = None

    def wake(self) -> None:
        self.receivers.wake()
        self.senders.wake()
        if self._changed is not None:
            self._changed.set()
            self._changed = None
        if self.callback is not None:
            self.callback()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait, in no queue, for something to be true of the channel."""
        while not condition():
            if self._changed is None:
                self._changed = trio.Event()
            await self._changed.wait()
