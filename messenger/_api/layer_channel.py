"""The channels of our own layers. They import this from layer.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import trio

from .._driver.views import as_bytes, release, size_of
from .._errors import EncodeError
from ..protocols.connection import Message
from ..protocols.errors import Reason
from ..protocols.frames import PACKED, RAW
from .channel import Channel
from .connection import Connection

Encoded: TypeAlias = bytes | list[memoryview]
"""A packed message, whole or in parts."""
_BATCH = 32
"""Messages in one write. With no limit, the two ends would take turns to stand idle."""


class LayerChannel:
    """A layer's channel. `public` has the calls that users have, and this has the rest."""

    def __init__(self, channel: Channel) -> None:
        self.public, self._end, self._driver = channel, channel._end, channel._driver
        self._core, self._codec, runtime = channel._core, channel._codec, self._driver.runtime
        self.max_inline = channel._core.max_inline
        """The largest message that holds up nothing behind it."""
        self.clock, self.current_task = runtime.clock, runtime.current_task
        self._slice, self._spinner = runtime.time_slice, runtime.spinner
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
        data = self._codec.encode(message)[0]
        if isinstance(data, bytes):
            if len(data) <= max_whole:
                return data
            data = [memoryview(data)]
        try:
            self._codec.check_size(size_of(data))
        except EncodeError:
            release(data)
            raise
        return data

    def decode(self, data: bytes) -> Any:
        return self._codec.decode((data,))

    def try_send(self, data: bytes, more: bool = False) -> bool:
        """Send at most `max_inline` raw bytes, unless that would mean waiting.

        `more` says that others are about to follow, so that this one is not written alone.
        """
        driver, channel = self._driver, self.public
        try:
            if not self._end.try_commit(data, RAW):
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
        codec = self._codec
        if isinstance(data, list) and len(data) > codec.max_parts:  # for a peer of release 1
            data = codec.encode(codec.decode([as_bytes(part) for part in data]))[0]
        try:
            await self.public._send_in_turn(data, PACKED)
            await self._slice.yield_if_over()
        except Exception as error:
            self.public._contain(error)
            raise

    def try_receive(self) -> Message | None:
        """Take a message that is here, unless `receive` would yield or be cancelled."""
        try:
            return None if self._end.needs_checkpoint() else self._end.try_receive(None)
        except Exception as error:
            self.public._contain(error, receiving=True)
            raise

    def has_unread(self) -> bool:
        return self._core.unread(self._end.number) > 0

    def call_on_input(self, callback: Callable[[], None] | None) -> None:
        """Receive with no task. It may `take`, `close` and wake tasks, but must send nothing.

        Whichever task has read the rail calls it. An exception from it ends the connection.
        """
        self._end.waiters.callback = callback
        self._core.watch_input(self._end.number)

    def take(self) -> Message | None:
        """For that callback, which must call until None. Raises as `receive` does, at the end."""
        number = self._end.number
        message = self._core.try_receive(number, None)
        if message is None:
            if not self._core.is_receiving(number):
                raise self.public._end_of_input()
            self._core.watch_input(number)
        return message

    def poll(self) -> bool:
        """Read and spin for input, if no other task would be held up. Say if any came."""
        try:
            if self._spinner.run_queue.is_empty() and not self._driver.must_yield():
                return self._driver.poll()
            self._driver.uncork()
        except Exception as error:
            self._driver.fail(error)
        return False

    def on_woken(self) -> None:
        """The caller has been through the scheduler, so it need not yield again for a while."""
        self._slice.renew()

    async def wait_stopped(self) -> None:
        """Wait until nobody will read what we send. This needs no reading of ours."""
        channel = self.public
        await channel._waiters.until(lambda: channel._status().stop_reason or channel._is_closed())

    def close(self, failure: Reason | None = None) -> None:
        """Close without waiting. What was sent is still delivered while the connection lasts."""
        if not self.public._is_closed():
            self.public._close(failure)
