"""A channel as a byte stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Protocol

import trio
from trio.lowlevel import checkpoint

from .._driver.views import flatten, sendable_view
from .._errors import DecodeError
from .._runtime.interrupts import protected


class _Messages(Protocol):
    """What a stream needs of its `Channel`."""

    async def send(self, value: Any) -> None: ...
    async def send_eof(self) -> None: ...
    async def receive(self) -> Any: ...
    async def aclose(self) -> None: ...
    async def __aexit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None: ...
    async def _wait_writable(self) -> None: ...
    def _check_open(self) -> object: ...
    def _check_sendable(self) -> None: ...


@protected
class ChannelStream(trio.abc.HalfCloseableStream):
    """What `Channel.as_stream` gives. As a stream must, it has a full checkpoint in every call."""

    def __init__(self, channel: _Messages, piece: int) -> None:
        self._channel, self._piece = channel, piece
        self._rest = memoryview(b"")
        self._busy: set[str] = set()

    @contextmanager
    def _alone(self, doing: str) -> Iterator[None]:
        if doing in self._busy:
            raise trio.BusyResourceError(f"another task is {doing} on this stream")
        self._busy.add(doing)
        try:
            yield
        finally:
            self._busy.remove(doing)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._alone("sending"):
            await checkpoint()
            self._channel._check_sendable()
            with flatten(sendable_view(data)) as view:
                for start in range(0, len(view), self._piece):
                    with view[start : start + self._piece] as piece:
                        await self._channel.send(piece)

    async def wait_send_all_might_not_block(self) -> None:
        with self._alone("sending"):
            await checkpoint()
            await self._channel._wait_writable()

    async def send_eof(self) -> None:
        with self._alone("sending"):
            await self._channel.send_eof()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and range(max_bytes).stop < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._alone("receiving"):
            await checkpoint()
            self._channel._check_open()
            while not self._rest:
                try:
                    message = await self._channel.receive()
                except trio.EndOfChannel:
                    return b""
                if type(message) is not bytes:
                    raise DecodeError("the peer sent an object on a channel that is a stream here")
                if message and (max_bytes is None or len(message) <= max_bytes):
                    return message
                self._rest = memoryview(message)
            taken = self._rest[:max_bytes]
            self._rest = self._rest[len(taken) :]
            return taken.tobytes()

    async def aclose(self) -> None:
        await self._channel.aclose()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._channel.__aexit__(exc_type, exc_value, traceback)
