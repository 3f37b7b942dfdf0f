"""Streams, as their callers hold them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Self, final

import trio

from .._api.layer import protected
from .._errors import ChannelBroken, ConnectionLost
from ..protocols.errors import Reason
from ._attempts import open_stream
from ._errors import lost
from ._exchange import Exchange
from ._outgoing import OutgoingCall

_HANDLER_ENDED = Reason(
    "rpc_handler_ended", "the handler has ended", "Receive from the stream to learn how."
)


@final
@protected
class Stream:
    """A call in progress. See `Client.stream`."""

    def __init__(self, exchange: Exchange) -> None:
        assert exchange.channel is not None
        self._exchange, self._channel = exchange, exchange.channel.public

    async def receive(self) -> Any:
        """The next item that the handler yields, or the one that it returns.

        After the last, this raises `trio.EndOfChannel`, or the handler's `RemoteError`.
        """
        return await self._exchange.receive()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self._exchange.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    async def send(self, item: object) -> None:
        """Send to the handler's `current_call().incoming`. Waits while the window is full."""
        try:
            await self._channel.send(item)
        except ChannelBroken as error:
            if isinstance(error, ConnectionLost):
                raise self._exchange.lost(error) from None
            if error.reason.code != "channel_closed":
                raise lost(error, may_have_run=True) from None
            raise ChannelBroken(_HANDLER_ENDED) from None

    async def send_eof(self) -> None:
        """End the handler's `incoming`."""
        await self._channel.send_eof()


@asynccontextmanager
async def hold_stream(
    call: OutgoingCall, wait: Callable[[Exchange], Awaitable[None]] | None
) -> AsyncIterator[Exchange]:
    """Open it as `open_stream` does. Leaving cancels it."""
    try:
        exchange = await open_stream(call, wait)
    except BaseException as error:
        call.end(error)
        raise
    try:
        yield exchange
    finally:
        exchange.close()
        call.end(exchange.failure)
