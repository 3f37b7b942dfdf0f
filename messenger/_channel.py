"""Channels.

`send` and `receive` each have a short way for when nobody is queued and nothing needs waiting for.
Both commit with no await between the test and the change, and any yield after that is shielded,
so a cancellation never splits one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import TracebackType
from typing import Any, final

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ._codec import flat_view
from ._engine import Engine
from ._errors import BufferMismatch, ChannelBroken, ClosedError, CloseTimeout, EncodeError
from ._memory import Buffer, allocate, copy, snapshot
from ._statistics import ChannelStatistics
from ._stream import ChannelStream
from ._tasks import Line
from .protocols import channels
from .protocols.errors import Reason
from .protocols.frames import MAX_INLINE, OVERHEAD, RAW
from .protocols.inbound import Incoming, Item
from .protocols.outbound import Outgoing, Pin
from .protocols.session import CLOSED

RESERVED = "messenger."
ABANDONED = Reason("channel_abandoned", "the channel was abandoned, not closed")
_LINGER = 0.25  # how long a large message waits for the next `receive_into`
_RECALL = 1.0  # how long a cancelled `receive_into` lets writes that are under way finish


@final
class Channel(trio.abc.Channel[Any]):
    """An ordered, flow-controlled, two-way stream of messages. See `Connection.open_channel`."""

    def __init__(self, engine: Engine, flow: channels.Flow) -> None:
        self._engine, self._flow, self._codec = engine, flow, engine.codec
        self._outbound, self._inbound, self._inbox = flow.outbound, flow.inbound, flow.inbound.inbox
        self._pace = engine.node.pace
        terms = engine.terms
        self._inline = min(MAX_INLINE, terms.window - OVERHEAD, terms.max_message_size)
        self._senders, self._receivers = Line(), Line()
        self._progress: trio.Event | None = None
        self._closed = False
        self._reported = flow.name.startswith(RESERVED)  # our own layers do their own reporting
        flow.owner = self

    @property
    def name(self) -> str:
        return self._flow.name

    @property
    def priority(self) -> int:
        return self._flow.priority

    def __repr__(self) -> str:
        return f"<messenger.Channel {self.name!r} with {self._engine.terms.name!r}>"

    def statistics(self) -> ChannelStatistics:
        out = self._outbound
        return ChannelStatistics(
            out.sent, out.acknowledged, out.credit + out.room, len(self._inbox)
        )

    def as_stream(self) -> trio.abc.HalfCloseableStream:
        """The channel as a byte stream. Use one or the other from then on."""
        return ChannelStream(self, min(self._engine.terms.window // 4, self._largest, 1 << 20))

    @property
    def _largest(self) -> int:
        return self._engine.terms.max_message_size

    def _wake(self) -> None:
        if self._receivers.tasks:
            self._receivers.wake()
        if self._senders.tasks:
            self._senders.wake()
        if self._progress is not None:
            self._progress.set()
            self._progress = None
        if self._outbound.stopped and self._has_news() and len(self._engine.unreported) < 16:
            self._engine.unreported[self._flow] = None

    def _has_news(self) -> bool:
        """Whether messages were lost, other than by the peer's choice, and no call has said so."""
        out = self._outbound
        if self._reported or out.stopped is None or out.acknowledged == out.sent:
            return False
        return out.stopped.code not in (channels.CLOSED.code, CLOSED.code)

    async def _until(self, done: Callable[[], object]) -> None:
        while not done():
            if self._progress is None:
                self._progress = trio.Event()
            await self._progress.wait()

    def _broken(self, reason: Reason) -> ChannelBroken:
        self._reported, out = True, self._outbound
        self._engine.unreported.pop(self._flow, None)
        return self._engine.error(reason, out.acknowledged, out.sent - out.acknowledged)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"channel {self.name!r} is closed")

    # Sending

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

    # Receiving

    async def receive(self) -> Any:
        """The next message. Raises `trio.EndOfChannel` after the last. Cancelling loses nothing."""
        await checkpoint_if_cancelled()
        inbox, inbound = self._inbox, self._inbound
        if self._receivers.tasks:
            return await self._receive_in_turn()
        if not inbox:
            self._engine.poll()
            if not inbox:
                return await self._receive_in_turn()
        item: Any = inbox.popleft()
        if type(item) is bytes:
            inbound.consumed += len(item) + OVERHEAD
            if inbound.consumed >= inbound.credit_due:
                self._give_credit()
        elif type(item) is tuple:
            item = self._consume(item)
        else:
            inbox.appendleft(item)
            return await self._receive_in_turn()
        pace = self._pace
        if pace.clock() > pace.due:
            await pace.rest()
        return item

    def _take_raw(self, most: int) -> list[bytes]:
        """The small raw messages that are next and here. For our own layers' only receiver."""
        inbox, inbound = self._inbox, self._inbound
        taken: list[Any] = []
        while inbox and len(taken) < most and type(inbox[0]) is bytes:
            taken.append(inbox.popleft())
        inbound.consumed += sum(map(len, taken)) + OVERHEAD * len(taken)
        if inbound.consumed >= inbound.credit_due:
            self._give_credit()
        return taken

    async def __anext__(self) -> Any:
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def _consume(self, item: Item) -> Any:
        inbound = self._inbound
        if isinstance(item, Incoming):
            inbound.consumed += item.cost
            message = self._codec.decode if item.kind else _only
            parts: Any = item.parts
        elif isinstance(item, tuple):
            inbound.consumed += len(item[0]) + OVERHEAD
            message, parts = self._codec.decode, item
        else:
            inbound.consumed += len(item) + OVERHEAD
            message, parts = _only, (item,)
        if inbound.consumed >= inbound.credit_due:
            self._give_credit()
        return message(parts)

    def _give_credit(self) -> None:
        self._inbound.give_credit()
        self._engine.flush()

    async def _receive_in_turn(self) -> Any:
        task = self._receivers.join()
        try:
            while not (self._receivers.tasks[0] is task and self._head_is_whole(None)):
                await self._await_input(task)
            message = self._consume(self._inbox.popleft())
        finally:
            self._receivers.leave(task)
        if self._pace.clock() > self._pace.due:
            await self._pace.rest()
        return message

    async def _await_input(self, task: trio.lowlevel.Task) -> None:
        """The first in line reads a large message itself, for as long as it keeps coming."""
        pace = self._pace
        if not (self._inbox and self._receivers.tasks[0] is task and self._engine.poll()):
            await self._receivers.sleep(task)
        elif pace.clock() > pace.due:
            await checkpoint()
        else:
            return
        pace.renew()

    def _head_is_whole(self, into: memoryview | None) -> bool:
        """Whether the next message is all here. Asks for it if need be, and raises at the end."""
        inbound = self._inbound
        self._check_open()
        if not self._inbox:
            if inbound.failure:
                raise self._broken(inbound.failure)
            if inbound.ended:
                raise trio.EndOfChannel
            return False
        head = self._inbox[0]
        if into is not None:
            _check_fit(head, len(into))
        if not isinstance(head, Incoming):
            return True
        if not head.started:
            inbound.fetch(head, None if into is None else into[: head.size])
            if into is None:
                inbound.stop_lingering()
            self._engine.flush()
        return not head.missing

    async def receive_into(self, buffer: Any) -> int:
        """Receive a raw message into the start of a writable buffer, and return its size.

        A large message lands there with no copy, unless it came long before this call.
        """
        await checkpoint_if_cancelled()
        view = flat_view(buffer)
        if view.readonly and len(view):
            raise BufferMismatch("receive_into needs a writable, contiguous buffer")
        task, inbound, head = self._receivers.join(), self._inbound, None
        try:
            while self._receivers.tasks[0] is not task:
                await self._receivers.sleep(task)
            inbound.linger_until = math.inf
            while not self._head_is_whole(view):
                head = self._inbox[0] if self._inbox else None
                await self._await_input(task)
            head = self._inbox[0]
            if isinstance(head, Incoming):
                size = head.size
                if not head.borrowed:
                    await copy(view, head.views[0])
                    self._check_open()
                head.parts, head.views, head.borrowed = [b""], [], False
                self._consume(self._inbox.popleft())
            else:
                size = len(data := self._consume(self._inbox.popleft()))
                view[:size] = data
        finally:
            if isinstance(head, Incoming) and head.borrowed:
                await self._recall(head)
            if self._receivers.tasks[0] is task:
                inbound.linger_until = trio.current_time() + _LINGER
            self._receivers.leave(task)
        if self._pace.clock() > self._pace.due:
            await self._pace.rest()
        return size

    async def _recall(self, incoming: Incoming) -> None:
        """Take a message back from a receiver that has left."""
        self._inbound.pause(incoming)
        # To withdraw a loan while the peer writes to it would break the queue pair.
        with trio.move_on_after(_RECALL, shield=True):
            await self._until(lambda: not any(block.on_loan for block in incoming.blocks))
        part, view = allocate(incoming.size)
        with trio.CancelScope(shield=True):
            await copy(view, incoming.views[0][: (settled := incoming.settled)])
        self._inbound.move(incoming, part, view, settled)
        self._engine.flush()

    # Closing

    async def aclose(self) -> None:
        """Deliver what was sent, and discard unread input. The peer gets `trio.EndOfChannel`.

        Raises `CloseTimeout`, or why delivery failed if no other call has said so. If it is
        cancelled, the channel is abandoned and the peer gets an error.
        """
        if self._closed:
            return await checkpoint()
        try:
            await checkpoint_if_cancelled()
            self._close()
            self._hurry()
            deadline = trio.current_time() + self._engine.node.settings.close_timeout
            await self._await_messages(deadline)
            self._report_loss()
            await self._await_end(deadline)
        except BaseException:
            self._close(ABANDONED)
            raise
        return await self._pace.rest()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exc_value is None or isinstance(exc_value, trio.EndOfChannel):
            await self.aclose()
        elif not self._closed:
            self._close(ABANDONED)

    def _close(self, failure: Reason | None = None) -> None:
        """Close without waiting. What was sent is still delivered while the connection lasts."""
        self._closed = True
        self._reported |= failure is not None
        self._engine.channels.close(self._flow, failure)
        self._engine.flush_soon()

    async def _await_messages(self, deadline: float) -> None:
        out = self._outbound
        with trio.move_on_at(deadline):
            return await self._until(lambda: out.acknowledged == out.sent or out.stopped)
        raise self._too_slow()

    async def _await_end(self, deadline: float) -> None:
        def done() -> object:
            return self._outbound.finished or self._outbound.stopped

        if not (done() or await self._engine.see_off(deadline, lambda: self._until(done))):
            raise self._too_slow()

    def _too_slow(self) -> CloseTimeout:
        detail = f"channel {self.name!r} was not delivered within close_timeout"
        remedy = "Check that the peer is receiving, or raise close_timeout."
        out, reason = self._outbound, Reason("close_timeout", detail, remedy)
        return CloseTimeout(reason, out.acknowledged, out.sent - out.acknowledged)

    def _report_loss(self) -> None:
        if self._outbound.stopped and self._has_news():
            raise self._broken(self._outbound.stopped)


def _only(parts: tuple[bytes] | list[bytes]) -> Any:
    return parts[0]


def _check_fit(item: Item, room: int) -> None:
    if isinstance(item, tuple) or (isinstance(item, Incoming) and item.kind != RAW):
        raise BufferMismatch("the next message is an object, not a buffer. Use receive.")
    size = item.size if isinstance(item, Incoming) else len(item)
    if size > room:
        raise BufferMismatch(f"the next message has {size} bytes, and the buffer holds {room}")
