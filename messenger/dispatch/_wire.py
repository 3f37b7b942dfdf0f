"""All that dispatch needs of messengers and channels beyond their public methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import trio

from .._channel import Channel
from .._codec import Codec
from .._connection import Connection
from .._errors import ChannelBroken
from .._memory import snapshot
from .._messenger import Messenger
from ..protocols.dispatch import CHANNELS
from ..protocols.errors import MessengerError, ProtocolError
from ..protocols.frames import PACKED

FAILURES = (MessengerError, trio.EndOfChannel)
"""All that a peer, or the end of a connection, can make a channel or an envelope raise."""


class Packer:
    """Encodes a message before it is known which connection will carry it."""

    def __init__(self, messenger: Messenger) -> None:
        self._codec, self._pace = Codec(messenger._node.hello), messenger._node.pace

    async def encode(self, message: tuple[object, ...]) -> list[memoryview]:
        """To parts that the caller cannot change. This is a checkpoint, as cheap as a channel's."""
        data = self._codec.encode(message)[0]
        parts = [memoryview(data)] if isinstance(data, bytes) else data
        self._codec.check_size(sum(map(len, parts)))
        parts = await snapshot(parts)
        await self.checkpoint()
        return parts

    def decode(self, parts: list[memoryview]) -> Any:
        return self._codec.decode([_as_bytes(part) for part in parts])

    async def checkpoint(self) -> None:
        if self._pace.clock() > self._pace.due:
            await self._pace.rest()
        await trio.lowlevel.checkpoint_if_cancelled()


def _as_bytes(part: memoryview) -> bytes:
    return part.obj if type(part.obj) is bytes and len(part.obj) == len(part) else part.tobytes()


class Wire:
    """A connection, and dispatch's channels on it."""

    def __init__(self, connection: Connection, channels: list[Channel]) -> None:
        self.connection, self.peer = connection, connection.peer
        self.control, *self.lanes = channels

    @classmethod
    def open(cls, connection: Connection) -> Wire:
        return cls(connection, [connection._open(*each) for each in CHANNELS])

    @classmethod
    async def accept(cls, connection: Connection) -> Wire:
        channels = [await connection._accept("dispatch") for _ in CHANNELS]
        if [each.name for each in channels] != [name for name, _ in CHANNELS]:
            raise ProtocolError("the peer opened the wrong channels")
        return cls(connection, channels)

    def tell(self, data: bytes) -> bool:
        """Send on the control channel. False means that it is full: try again later."""
        try:
            return self.control._push(data)
        except MessengerError:
            return True  # the channel's reader meets it too

    async def transmit(self, lane: int, parts: list[memoryview]) -> None:
        await self.lanes[lane]._send_in_turn(parts, PACKED)

    def call_later(self, callback: Callable[[], None], seconds: float) -> None:
        self.connection._engine.node.timer.set(callback, trio.current_time() + seconds)

    def discard_input(self) -> None:
        for channel in self.lanes:
            channel._close()

    def close_soon(self) -> None:
        """Close it cleanly, on the messenger's own time."""

        async def close() -> None:
            try:
                await self.connection.aclose()
            except ChannelBroken:
                pass  # it was aborted instead, and the peer knows

        if not self.connection._engine.reason:
            self.connection._engine.spawn(close)


def abort(connection: Connection, why: str) -> None:
    connection._abort(why)
