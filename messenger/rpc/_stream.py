"""The calling end of a call that has a channel to itself."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from typing import Any, Self, final

import trio

from .._api.layer import (
    ABANDONED,
    Connection,
    Encoded,
    LayerChannel,
    protected,
    protected_context,
    release,
)
from .._errors import ChannelBroken, ClosedError, ConnectionLost
from ..protocols import rpc
from ..protocols.errors import ProtocolError, Reason
from ._errors import RemoteError, lost

_HANDLER_ENDED = Reason(
    "rpc_handler_ended", "the handler has ended", "Receive from the stream to learn how."
)


@final
@protected
class Stream:
    """A call in progress. See `Client.stream`."""

    def __init__(self, channel: LayerChannel, deadline: float) -> None:
        self._channel, self._deadline = channel.public, deadline
        self._end: tuple[int, bytes] | None = None

    async def receive(self) -> Any:
        """The next item that the handler yields, or the one that it returns.

        After the last, this raises `trio.EndOfChannel`, or the handler's `RemoteError`.
        """
        if self._end is None:
            try:
                message = await self._channel.receive()
                if type(message) is not bytes:
                    return rpc.parse_value(message)
                kind, _, body = rpc.parse_answer(message)
                self._end = kind, body
            except (ChannelBroken, ProtocolError, trio.EndOfChannel) as error:
                if self._end is None:  # or else another task has just taken it
                    raise lost(error, may_have_run=True) from None
        else:
            await trio.lowlevel.checkpoint()
        if self._end[0] == rpc.END:
            raise trio.EndOfChannel
        raise await failure_of(*self._end, self._deadline)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    async def send(self, item: object) -> None:
        """Send to the handler's `current_call().incoming`. Waits while the window is full."""
        try:
            await self._channel.send(item)
        except ChannelBroken as error:
            if isinstance(error, ConnectionLost) or error.reason.code != "channel_closed":
                raise lost(error, may_have_run=True) from None
            raise ChannelBroken(_HANDLER_ENDED) from None

    async def send_eof(self) -> None:
        """End the handler's `incoming`."""
        await self._channel.send_eof()


@protected_context
async def open_stream(
    connection: Connection, kind: int, body: Encoded | None, result_id: int = 0
) -> AsyncIterator[Stream]:
    """Make one request on a channel of its own. Leaving cancels it."""
    deadline = math.inf if kind == rpc.NOTIFY else trio.current_effective_deadline()
    channel = None
    try:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            channel = LayerChannel.open(connection, rpc.SINGLE)
            await channel.public.send(
                rpc.REQUEST.pack(kind, result_id, deadline - trio.current_time())
            )
            if body is not None:
                await channel.send_encoded(body)
        except ChannelBroken as error:
            raise lost(error, may_have_run=kind == rpc.FETCH) from None
        finally:
            release(body or b"")
        del body
        yield Stream(channel, deadline)
    finally:
        if channel:
            channel.close(ABANDONED)  # so that an upload cut short never looks whole


async def exchange(
    connection: Connection, kind: int, body: Encoded | None, result_id: int = 0
) -> Any:
    """A call, notification or result that is too large to share a channel."""
    sent = kind == rpc.FETCH
    try:
        async with open_stream(connection, kind, body, result_id) as stream:
            sent = True
            return await stream.receive()
    except trio.EndOfChannel:
        if kind == rpc.NOTIFY:
            return None
        raise lost(ProtocolError("the peer sent no result"), may_have_run=True) from None
    except ClosedError as error:
        raise lost(error, may_have_run=sent) from None


async def failure_of(kind: int, body: bytes, deadline: float) -> Exception:
    if kind == rpc.ERROR:
        return RemoteError(*rpc.parse_error(body))
    if kind != rpc.STOPPED or deadline == math.inf:
        return lost(ProtocolError("the peer's answer does not suit the call"), may_have_run=True)
    # The server's clock may run a little fast. The caller's own scope should have the last word.
    await trio.sleep_until(deadline)
    return RemoteError("TooSlowError", "the deadline that the call began with has passed")
