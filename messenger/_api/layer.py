"""All that our own layers may do beyond the public API. RPC and dispatch are built on it.

A layer's channels have reserved names, so users never see them. It can encode a message before
choosing its channel, send without waiting, and close without waiting.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import trio

from .._driver.codec import Codec
from .._driver.copying import snapshot
from .._driver.views import is_frozen, release, size_of
from .._errors import ChannelBroken, EncodeError
from .._runtime.counters import ByteCounts
from .._runtime.interrupts import protected, protected_context
from .._runtime.tasks import WaitQueue, open_background
from ..protocols.errors import MessengerError, Reason
from ..protocols.frames import PACKED, RAW
from .channel import ABANDONED, RESERVED, Channel
from .connection import Connection
from .messenger import Messenger

__all__ = [
    "ABANDONED",
    "FAILURES",
    "RESERVED",
    "ByteCounts",
    "Channel",
    "Connection",
    "Encoded",
    "Encoder",
    "LayerChannel",
    "Messenger",
    "WaitQueue",
    "abort",
    "call_later",
    "close_soon",
    "count_bytes",
    "fail",
    "is_frozen",
    "is_open",
    "max_message_size",
    "open_background",
    "protected",
    "protected_context",
    "release",
]

Encoded: TypeAlias = bytes | list[memoryview]
"""A packed message, whole or in parts."""
FAILURES = (MessengerError, trio.EndOfChannel)
"""All that a peer, or the end of a connection, can make a channel raise."""
_BATCH = 32
"""Messages in one write. With no limit, the two ends would take turns to stand idle."""


@protected
class LayerChannel:
    """A layer's channel. `public` has the calls that users have, and this has the rest."""

    def __init__(self, channel: Channel) -> None:
        self.public, self._driver, self._core = channel, channel._driver, channel._core
        self.max_inline = channel._core.max_inline
        """The largest message that holds up nothing behind it."""
        self.decode = channel._codec.decode
        self._batched = 0

    @classmethod
    def open(cls, connection: Connection, name: str, priority: int = 0) -> LayerChannel:
        return cls(connection._open(name, priority))

    @classmethod
    async def accept(cls, connection: Connection, layer: str) -> LayerChannel:
        """Wait for the next channel whose name begins "messenger.LAYER."."""
        return cls(await connection._accept(layer))

    def encode(self, message: tuple[object, ...], max_whole: int) -> Encoded:
        """Pack it to `bytes` if that fits in `max_whole`, or else to parts, uncopied."""
        codec = self._driver.codec
        data = codec.encode(message)[0]
        if isinstance(data, bytes):
            if len(data) <= max_whole:
                return data
            data = [memoryview(data)]
        try:
            codec.check_size(size_of(data))
        except EncodeError:
            release(data)
            raise
        return data

    def try_send(self, data: bytes, more: object = False) -> bool:
        """Send at most `max_inline` raw bytes, unless that would mean waiting.

        `more` says that others are about to follow, so that this one is not written alone.
        """
        driver, channel = self._driver, self.public
        try:
            if channel._senders.first or not self._core.try_send(channel._number, data, RAW, 0):
                channel._check_sendable()
                return False
            if driver.flush_is_due:
                self._batched += 1
                if self._batched >= _BATCH:
                    driver.flush()
            else:
                self._batched = 1
                if more:
                    driver.flush_soon()
                else:
                    driver.on_queued()
        except Exception as error:
            channel._contain(error)
            raise
        return True

    async def send_encoded(self, data: Encoded) -> None:
        """As `Channel.send`, of a message that is already packed."""
        await trio.lowlevel.checkpoint_if_cancelled()
        codec = self._driver.codec
        if isinstance(data, list) and len(data) > codec.max_parts:  # for a peer of release 1
            data = codec.encode(codec.decode([_as_bytes(part) for part in data]))[0]
        try:
            await self.public._send_in_turn(data, PACKED)
            await self._driver.runtime.time_slice.yield_if_over()
        except Exception as error:
            self.public._contain(error)
            raise

    async def receive_some(self) -> list[Any]:
        """Receive the next message, and those that came with it. For a channel's only receiver.

        It is for raw messages: any packed one after the first is left undecoded.
        """
        messages, core, number = [await self.public.receive()], self._core, self.public._number
        try:
            for _ in range(2 * _BATCH):
                if (message := core.try_receive(number, None)) is None:
                    break
                messages.append(message)
            if core.has_urgent:
                self._driver.flush()
        except Exception as error:
            self.public._contain(error, receiving=True)
            raise
        return messages

    def has_unread(self) -> bool:
        return self._core.unread(self.public._number) > 0

    async def wait_stopped(self) -> None:
        """Wait until nobody will read what we send. This needs no reading of ours."""
        channel = self.public
        await channel._waiters.until(lambda: channel._status().stop_reason or channel._is_closed())

    def close(self, failure: Reason | None = None) -> None:
        """Close without waiting. What was sent is still delivered while the connection lasts."""
        if not self.public._is_closed():
            self.public._close(failure)


class Encoder:
    """Packs messages within a messenger's own limits, before any connection is chosen for them."""

    def __init__(self, messenger: Messenger) -> None:
        runtime = messenger._runtime
        self._codec, self._slice = Codec(runtime.hello), runtime.time_slice

    async def encode(self, message: tuple[object, ...]) -> list[memoryview]:
        """Pack it to parts that the caller cannot change. This is a `checkpoint`."""
        data = self._codec.encode(message)[0]
        parts = [memoryview(data)] if isinstance(data, bytes) else data
        try:
            self._codec.check_size(size_of(parts))
            frozen = await snapshot(parts)
        finally:
            release(parts)
        await self.checkpoint()
        return frozen

    def decode(self, parts: list[memoryview]) -> Any:
        return self._codec.decode([_as_bytes(part) for part in parts])

    async def checkpoint(self) -> None:
        """Check for cancellation, and yield only as often as a channel does."""
        await self._slice.yield_if_over()
        await trio.lowlevel.checkpoint_if_cancelled()


def _as_bytes(part: memoryview) -> bytes:
    return part.obj if type(part.obj) is bytes and len(part.obj) == len(part) else part.tobytes()


def fail(connection: Connection, error: Exception) -> ChannelBroken:
    """End it for an exception in the layer's own work, and make the one for its callers."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return connection._fail(error)


def abort(connection: Connection, why: str) -> None:
    """End it now, and tell the peer why."""
    connection._driver.abort(why)


def close_soon(connection: Connection) -> None:
    """Close it cleanly, in a task of the messenger's."""

    async def close() -> None:
        try:
            await connection.aclose()
        except ChannelBroken:
            pass  # it was aborted instead, and the peer knows

    connection._driver.spawn(close)


def call_later(connection: Connection, callback: Callable[[], None], seconds: float) -> None:
    """Call it once, then and at no time that was set before."""
    connection._runtime.timer.set(callback, trio.current_time() + seconds, connection._driver.fail)


def max_message_size(connection: Connection) -> int:
    """The limit that the two ends agreed."""
    return connection._driver.terms.max_message_size


def is_open(messenger: Messenger) -> bool:
    return not messenger._connections.closed


def count_bytes(messenger: Messenger) -> ByteCounts:
    """Total the traffic of every rail that it has ever had."""
    counts = messenger._runtime.retired.copy()
    for connection in messenger._connections:
        connection._paths.reporter.count_bytes(counts)
    return counts
