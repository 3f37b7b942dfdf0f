"""The sending side of a channel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ._channel_base import ChannelBase
from ._errors import ClosedError, EncodeError
from ._memory import Buffer, snapshot
from .protocols.frames import OVERHEAD, RAW
from .protocols.outbound import Outgoing, Pin


class Sending(ChannelBase):
    async def send(self, value: Any) -> None:
        """Send a buffer, or anything that msgpack can carry. Waits while the window is full.

        If it is cancelled, nothing is sent. Once it returns, the caller may change its buffers.
        """
        await checkpoint_if_cancelled()
        out = self._outbound
        if type(value) is bytes and (cost := len(value) + OVERHEAD) <= out.room:
            out.room -= cost
            out.batch.append(value)
        else:
            data, kind = (value, RAW) if type(value) is bytes else self._codec.encode(value)
            if isinstance(data, list):
                return await self._send_in_turn(data, kind)
            if (
                len(data) > self._inline
                or self._senders.tasks
                or not self._engine.send(out, data, kind)
            ):
                return await self._send_in_turn([memoryview(data)], kind)
            if out.batch:
                out.reserve(self._inline)
        pace = self._pace
        if pace.clock() > pace.due:
            await pace.rest()
        return None

    def _push(self, data: bytes) -> bool:
        """Send at most `_inline` raw bytes, unless that would mean waiting. For our own layers."""
        out = self._outbound
        if (cost := len(data) + OVERHEAD) <= out.room:
            out.room -= cost
            out.batch.append(data)
        elif self._senders.tasks or not self._engine.send(out, data, RAW):
            self._check_sendable()
            return False
        else:
            out.reserve(self._inline)
        return True

    async def send_from(self, buffer: Buffer, size: int | None = None) -> trio.Event:
        """Send the first `size` bytes of a buffer from `Messenger.allocate`, with no copy.

        Leave the buffer alone until the event that this returns is set. That happens when the
        peer holds the message, or the channel has broken: `flush` tells which.
        """
        await checkpoint_if_cancelled()
        if not isinstance(buffer, Buffer):
            raise EncodeError("send_from needs a buffer from Messenger.allocate. Use send instead.")
        if size is not None and not 0 <= size <= len(buffer):
            raise EncodeError(f"cannot send {size} bytes from a buffer of {len(buffer)}")
        free = trio.Event()

        def release() -> None:
            buffer._sends -= 1
            free.set()

        buffer._sends += 1
        try:
            await self._send_in_turn([memoryview(buffer)[:size]], RAW, buffer._pin, release)
        except BaseException:  # which it raises only before it commits
            release()
            raise
        return free

    async def _send_in_turn(
        self,
        parts: list[memoryview],
        kind: int,
        pin: Pin | None = None,
        released: Callable[[], None] | None = None,
    ) -> None:
        size = sum(map(len, parts))
        self._codec.check_size(size)
        task = self._senders.join()
        try:
            await self._await_room(task, size)
            if size <= self._inline:
                self._outbound.push(parts[0].tobytes(), kind)
                if released:
                    released()
            else:
                if pin is None:
                    parts = await snapshot(parts)
                    self._check_sendable()
                self._outbound.offer(Outgoing(parts, pin, released), kind)
        finally:
            self._senders.leave(task)
        del parts
        self._engine.kick()
        if self._pace.clock() > self._pace.due:
            await self._pace.rest()

    async def _await_room(self, task: trio.lowlevel.Task, size: int) -> None:
        while True:
            self._check_sendable()
            if self._senders.tasks[0] is task:
                if self._outbound.has_room(size):
                    return
                self._engine.flush_soon()
            await self._senders.sleep(task)
            self._pace.renew()

    async def _wait_writable(self) -> None:
        task = self._senders.join()
        try:
            await self._await_room(task, 1)
        finally:
            self._senders.leave(task)

    def _check_sendable(self) -> None:
        self._check_open()
        if self._outbound.ended:
            raise ClosedError(f"channel {self.name!r} has sent its end")
        if self._outbound.stopped:
            raise self._broken(self._outbound.stopped)

    async def send_eof(self) -> None:
        """End sending, after the sends that are waiting. Receiving goes on."""
        await checkpoint_if_cancelled()
        task = self._senders.join()
        try:
            while self._senders.tasks[0] is not task:
                await self._senders.sleep(task)
            self._check_open()
            self._outbound.end()
        finally:
            self._senders.leave(task)
        self._engine.kick()
        await self._pace.rest()

    async def flush(self) -> None:
        """Wait until the peer holds, in memory, every message sent so far."""
        await checkpoint_if_cancelled()
        self._check_open()
        out, target = self._outbound, self._outbound.sent
        if out.acknowledged >= target:
            return await self._pace.rest()
        self._hurry()
        await self._until(lambda: out.acknowledged >= target or out.stopped or self._closed)
        if out.acknowledged < target:
            self._check_open()
            assert out.stopped
            raise self._broken(out.stopped)
        return None

    def _hurry(self) -> None:
        self._outbound.watched = True
        self._engine.flush()
        self._engine.session.ask_for_acknowledgement()
        self._engine.flush()
