"""The receiving side of a channel."""

from __future__ import annotations

import math
from typing import Any

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ._channel_base import ChannelBase
from ._codec import flat_view
from ._errors import BufferMismatch
from ._memory import allocate, copy
from .protocols.frames import OVERHEAD, RAW
from .protocols.inbound import Incoming, Item

_LINGER = 0.25  # how long a large message waits for the next `receive_into`
_RECALL = 1.0  # how long a cancelled `receive_into` lets writes that are under way finish


class Receiving(ChannelBase):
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


def _only(parts: tuple[bytes] | list[bytes]) -> Any:
    return parts[0]


def _check_fit(item: Item, room: int) -> None:
    if isinstance(item, tuple) or (isinstance(item, Incoming) and item.kind != RAW):
        raise BufferMismatch("the next message is an object, not a buffer. Use receive.")
    size = item.size if isinstance(item, Incoming) else len(item)
    if size > room:
        raise BufferMismatch(f"the next message has {size} bytes, and the buffer holds {room}")
