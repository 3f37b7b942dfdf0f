"""All that RPC needs of channels beyond their public methods."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeAlias

import trio

from .._channel import Channel
from .._connection import Connection
from .._errors import ChannelBroken
from ..protocols.errors import MessengerError, Reason
from ..protocols.frames import BLOCK, PACKED
from ..protocols.rpc import REQUEST

Encoded: TypeAlias = bytes | list[memoryview]
FAILURES = (MessengerError, trio.EndOfChannel)
"""All that a peer, or the end of a connection, can make a channel or an envelope raise."""
_BATCH = 32
"""Envelopes in one write. With no limit, the two ends would take turns to stand idle."""


class Wire:
    """A channel whose messages can be encoded first, and routed by their size."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.room = channel._inline - REQUEST.size
        """The largest body that holds up nothing behind it."""
        self.unread = channel._inbox
        self.decode = channel._codec.decode
        self._encode = channel._codec.encode

    @classmethod
    def open(cls, connection: Connection, name: str, priority: int = 0) -> Wire:
        return cls(connection._open(name, priority))

    @classmethod
    async def accept(cls, connection: Connection) -> Wire:
        return cls(await connection._accept("rpc"))

    def encode(self, body: tuple[object, ...]) -> Encoded:
        """To `bytes` if it fits in an envelope, or else to parts."""
        data = self._encode(body)[0]
        if isinstance(data, bytes):
            if len(data) <= self.room:
                return data
            data = [memoryview(data)]
        self.channel._codec.check_size(sum(map(len, data)))
        return data

    async def receive_some(self) -> list[Any]:
        """The next message, and those that came with it."""
        return [await self.channel.receive(), *self.channel._take_raw(2 * _BATCH)]

    async def send_encoded(self, data: Encoded) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        parts = [memoryview(data)] if isinstance(data, bytes) else data
        await self.channel._send_in_turn(parts, PACKED)

    async def wait_deserted(self) -> None:
        """Wait until nobody will read what we send. This needs no reading of ours."""
        channel = self.channel
        await channel._until(lambda: channel._outbound.stopped or channel._closed)

    def close(self, failure: Reason | None = None) -> None:
        if not self.channel._closed:
            self.channel._close(failure)


def detach(parts: list[memoryview]) -> list[memoryview]:
    """Copy the parts that their owner might change, unless that would hold up other tasks."""
    if sum(len(part) for part in parts if type(part.obj) is not bytes) > BLOCK:
        return parts
    return [part if type(part.obj) is bytes else memoryview(part.tobytes()) for part in parts]


def close_soon(connection: Connection) -> None:
    """Close it cleanly, on the messenger's own time."""

    async def close() -> None:
        try:
            await connection.aclose()
        except ChannelBroken:
            pass  # it was aborted instead, and the peer knows

    if not connection._engine.reason:
        connection._engine.spawn(close)


class Outbox:
    """Sends envelopes in order without ever waiting. Its users bound how many there can be."""

    def __init__(self, wire: Wire, nursery: trio.Nursery) -> None:
        self._wire, self._nursery = wire, nursery
        self.backlog: deque[bytes] = deque()
        self._draining = False
        self._engine, self._push = wire.channel._engine, wire.channel._push
        self._gathered = 0

    def put(self, envelope: bytes, more: object = False) -> None:
        """`more` says that others are about to follow, so that this one is not written alone."""
        engine = self._engine
        if not engine.flush_is_due:
            self._gathered = 0
            if more:
                engine.flush_soon()
        if self._draining or not self._push(envelope):
            self.backlog.append(envelope)
            if not self._draining:
                self._draining = True
                self._nursery.start_soon(self._drain)
        elif (gathered := self._gathered + 1) < _BATCH:
            self._gathered = gathered
        else:
            engine.flush()

    def put_if_open(self, envelope: bytes, more: object = False) -> None:
        try:
            self.put(envelope, more)
        except MessengerError:
            pass  # the channel's reader meets it too

    async def _drain(self) -> None:
        try:
            while self.backlog:
                await self._wire.channel.send(self.backlog.popleft())
        except MessengerError:
            pass  # as above
        self._draining = False
