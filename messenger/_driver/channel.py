"""The steps that each of a channel's messages takes.

A call first tries the core, and joins a queue only if others wait or it says not yet. It commits
with no await between the test and the change, so a cancellation never splits one.
"""

from __future__ import annotations

import trio
from trio.lowlevel import Task

from .._errors import BufferMismatch
from ..protocols.connection import Head, Message, Release
from ..protocols.frames import RAW, RESERVED
from .connection import CARD_GRACE, ConnectionDriver
from .copying import copy, snapshot
from .views import size_of, whole_bytes


class ChannelDriver:
    """Sends and receives for one `Channel`, which says why when either has come to an end."""

    def __init__(self, driver: ConnectionDriver, number: int, name: str) -> None:
        self._driver, self._core, self.number = driver, driver.core, number
        self.waiters = driver.add_channel(number)
        self._slice, self._task = driver.runtime.time_slice, driver.runtime.current_task
        self._clock, self._name = driver.runtime.clock, name
        # Our own layers tell of their messages themselves.
        self._observer = None if name.startswith(RESERVED) else driver.runtime.observer

    def needs_checkpoint(self) -> bool:
        """Whether a call would be cancelled, or is due to yield."""
        return self._task.may_be_cancelled() or self._driver.must_yield()

    # Sending

    def send_at_once(self, data: bytes) -> bool:
        """The whole of `send`, where that would neither wait nor yield."""
        return not self.needs_checkpoint() and self.try_send(data, RAW)

    def try_send(self, data: bytes, kind: int) -> bool:
        """Commit a message and have it written, unless others wait or there is no room."""
        if not self.try_commit(data, kind):
            return False
        self._driver.on_queued(len(data))
        return True

    def try_commit(self, data: bytes, kind: int) -> bool:
        is_first = self.waiters.senders.first is None
        if not (is_first and self._core.try_send(self.number, data, kind, 0)):
            return False
        if self._observer is not None:
            self._observe("sends to", data, kind != RAW)
        return True

    async def send_in_turn(self, data: bytes | list[memoryview], kind: int, tag: int) -> bool:
        """Wait for room, and commit. With no tag, what the caller may change is copied first.

        False means that the channel takes no more.
        """
        parts = data if isinstance(data, list) else [memoryview(data)]
        size, senders = size_of(parts), self.waiters.senders
        self._driver.codec.check_size(size)
        task = senders.add(self._task.get())
        try:
            if not await self.wait_for_room(task, size):
                return False
            if size <= self._core.max_inline:
                data = b"".join(parts)
            elif not tag and isinstance(data, list):
                data = await snapshot(parts)
                if len(data) == 1 and (whole := whole_bytes(data[0])):
                    data = whole
            while not self._core.try_send(self.number, data, kind, tag):
                if not await self.wait_for_room(task, size):
                    return False
            if self._observer is not None:
                self._observe("sends to", data, kind != RAW)
        finally:
            senders.leave(task)
        self._driver.on_queued(size)
        return True

    async def wait_for_room(self, task: Task, size: int) -> bool:
        """For one of the `senders`. False means that the channel takes no more."""
        senders = self.waiters.senders
        while not (senders.first is task and self._core.has_room(self.number, size)):
            if not self._core.is_sending(self.number):
                return False
            if senders.first is not task or not self._driver.poll(False):
                await senders.sleep(task)
                self._slice.renew()
            elif self.must_yield_after_sending():
                await self._slice.checkpoint()
        return True

    def must_yield_after_sending(self) -> bool:
        if not self._slice.is_over():
            return False
        self._driver.catch_up()  # or confirmations would always leave trio something to do
        return self._driver.must_yield()

    # Receiving

    def poll(self) -> Message | None:
        """Take the next message, if that needs no other task and none waits for one."""
        if self.waiters.receivers.first is not None:
            return None
        message = self.try_receive(None)
        while message is None and self._core.is_receiving(self.number) and self._driver.poll():
            message = self.try_receive(None)
            if message is None and self._driver.must_yield():
                break
        return message

    def try_receive(self, into: memoryview | None) -> Message | None:
        message = self._core.try_receive(self.number, into)
        if self._observer is not None and message is not None and into is None:
            self._observe("receives from", message, type(message) is tuple)
        if self._core.has_urgent:
            self._driver.flush()
        return message

    async def receive_in_turn(self) -> Message | None:
        """Wait for the next message, after `poll`. None means that no more will come."""
        receivers = self.waiters.receivers
        task = receivers.add(self._task.get())
        try:
            if receivers.first is not task:
                await receivers.wait_turn(task)
                self._slice.renew()
            while (message := self.try_receive(None)) is None:
                if not self._core.is_receiving(self.number):
                    break
                if self._core.unread(self.number):  # a large one is crossing
                    await self._read_or_sleep(task)
                else:
                    self._core.watch_input(self.number)
                    await receivers.sleep(task)
                    self._slice.renew()
            return message
        finally:
            receivers.leave(task)

    async def _read_or_sleep(self, task: Task) -> None:
        if not self._driver.poll():
            self._core.watch_input(self.number)
            await self.waiters.receivers.sleep(task)
            self._slice.renew()
        elif self._driver.must_yield():
            await self._slice.checkpoint()

    async def receive_into(self, view: memoryview) -> int | None:
        """Return the size of the next message, now in `view`. None means that no more will come."""
        receivers = self.waiters.receivers
        task = receivers.add(self._task.get())
        try:
            if receivers.first is not task:
                await receivers.wait_turn(task)
            try:
                return await self._fill(task, view)
            finally:
                if (step := self._release_buffer(False)) is not Release.DONE:
                    await self._move_out_of_buffer(step)
        finally:
            receivers.leave(task)

    async def _fill(self, task: Task, view: memoryview) -> int | None:
        while True:
            if head := self._core.peek(self.number):
                _check_fit(head, len(view))
                if head.data is not None:
                    await copy(view, memoryview(head.data))
            if self.try_receive(view) is not None:
                assert head
                if self._observer is not None:
                    with view[: head.size] as landed:
                        self._observe("receives from", [landed], False)
                return head.size
            if not self._core.is_receiving(self.number):
                return None
            await self._read_or_sleep(task)

    def _release_buffer(self, force: bool) -> Release:
        step = self._core.release_buffer(self.number, self._clock.now(), force=force)
        if step is Release.AGAIN or self._core.has_urgent:
            self._driver.flush()
        return step

    def _is_returned(self) -> bool:
        return self._release_buffer(False) is not Release.LENT

    async def _move_out_of_buffer(self, step: Release) -> None:
        """Move whatever has landed in the caller's buffer, and not been received, out of it."""
        try:
            if step is Release.LENT:
                # To end a loan while the peer writes to it would break the queue pair.
                with trio.move_on_after(CARD_GRACE, shield=True):
                    await self.waiters.until(self._is_returned)
        finally:  # Ctrl-C passes a shield
            while step is not Release.DONE:
                await trio.lowlevel.cancel_shielded_checkpoint()
                step = self._release_buffer(True)

    def _observe(self, verb: str, data: Message | list[memoryview], is_packed: bool) -> None:
        assert self._observer is not None
        text = f"{verb} {self._driver.terms.name} on {self._name}:"
        self._observer.on_message(text, [data] if isinstance(data, bytes) else data, is_packed)


def _check_fit(head: Head, room: int) -> None:
    if head.packed:
        raise BufferMismatch("the next message is an object, not a buffer. Use receive.")
    if head.size > room:
        raise BufferMismatch(f"the next message has {head.size} bytes, and the buffer holds {room}")
