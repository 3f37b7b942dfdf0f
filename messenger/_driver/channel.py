"""The steps that each of a channel's messages takes."""

from __future__ import annotations

from trio.lowlevel import Task

from ..protocols.connection import Message
from ..protocols.frames import RAW
from .connection import ConnectionDriver


class ChannelDriver:
    """The compiled part of one `Channel`. That has the errors, and all that is less common."""

    def __init__(self, driver: ConnectionDriver, number: int) -> None:
        self._driver, self._core, self.number = driver, driver.core, number
        self.waiters = driver.add_channel(number)
        self._slice, self._task = driver.runtime.time_slice, driver.runtime.current_task

    def needs_checkpoint(self) -> bool:
        """Whether a call would be cancelled, or is due to yield."""
        return self._task.may_be_cancelled() or self._slice.is_over()

    def send_at_once(self, data: bytes) -> bool:
        """The whole of `send`, where that would neither wait nor yield."""
        return not self.needs_checkpoint() and self.try_send(data, RAW)

    def try_send(self, data: bytes, kind: int) -> bool:
        """Commit a message, unless others wait or there is no room."""
        if self.waiters.senders.first is not None:
            return False
        if not self._core.try_send(self.number, data, kind, 0):
            return False
        self._driver.on_queued(len(data))
        return True

    def poll(self) -> Message | None:
        """Read and spin for the next message, unless others wait."""
        if self.waiters.receivers.first is not None:
            return None
        message = self.try_receive(None)
        while message is None and self._driver.poll():
            message = self.try_receive(None)
            if self._slice.is_over():
                break
        return message

    def try_receive(self, into: memoryview | None) -> Message | None:
        message = self._core.try_receive(self.number, into)
        if self._core.has_urgent:
            self._driver.flush()
        return message

    async def receive_in_turn(self) -> Message | None:
        """Wait for the next message. None means that no more will come."""
        receivers = self.waiters.receivers
        task = receivers.add(self._task.get())
        try:
            if receivers.first is not task:
                await receivers.wait_turn(task)
                self._slice.renew()
            while (message := self.try_receive(None)) is None:
                if not await self.wait_for_input(task):
                    break
            return message
        finally:
            receivers.leave(task)

    async def wait_for_input(self, task: Task) -> bool:
        """For the first receiver, which reads a large message itself while it keeps coming.

        False means that no more will come.
        """
        if not self._core.unread(self.number):
            if not self._core.watch_input(self.number):
                return False
        elif self._driver.poll():
            if self._slice.is_over():
                await self._slice.checkpoint()
            return True
        if (rail := self._driver.rail_to_await()) is not None:
            await rail.read_when_ready(self.waiters.receivers)
        else:
            await self.waiters.receivers.sleep(task)
        self._slice.renew()
        return True
