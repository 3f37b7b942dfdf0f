"""The calling end."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any, final

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._api.layer import (
    Connection,
    Encoded,
    LayerChannel,
    Sleep,
    open_background,
    protected,
    protected_context,
    release,
)
from .._errors import ChannelBroken, ConfigError
from ..protocols import rpc
from ..protocols.rpc import CALL, HELD, NOTIFY, RESULT
from ._calls import IN_DOUBT, NEVER_SENT, CallTable, PendingCall
from ._errors import lost
from ._stream import Stream, exchange, failure_of, open_stream

_MAX_LARGE_CALLS = 1024  # each takes a channel


@protected_context
async def open_client(connection: Connection) -> AsyncIterator[Client]:
    """Call the service at the other end of a connection, which stays open afterwards.

    Leave once its calls have returned. Notifications that were sent are still delivered.
    """
    if not isinstance(connection, Connection):
        raise ConfigError(f"open_client takes a connection, not {connection!r}. Connect first.")
    async with open_background() as nursery:
        with ExitStack() as on_exit:
            yield Client(connection, nursery, on_exit)


@final
@protected
class Client:
    """Makes calls on one connection, for any number of tasks. See `open_client`."""

    def __init__(self, connection: Connection, nursery: trio.Nursery, on_exit: ExitStack) -> None:
        self._connection = connection
        try:
            # Small calls overtake streams and large transfers.
            channel = LayerChannel.open(connection, rpc.SHARED, priority=1)
        except ChannelBroken as error:
            raise lost(error, may_have_run=False) from None
        self._calls = CallTable(channel, nursery)
        self._large_calls = trio.Semaphore(_MAX_LARGE_CALLS)
        on_exit.callback(self._calls.close)

    def __repr__(self) -> str:
        return f"<messenger.rpc.Client of {self._connection.peer.name!r}>"

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method at most once, and return its result.

        The deadline of the enclosing cancel scopes goes with the call, and cancelling it cancels
        its handler. Raises `RemoteError` or `CallLost`.
        """
        calls = self._calls
        if must_wait := calls.must_wait():
            await checkpoint_if_cancelled()
        body = calls.encode(method, args, kwargs)
        if type(body) is not bytes:
            return await self._exchange(CALL, body)
        if must_wait:
            await calls.wait_for_place()
        call = calls.call(body)
        if call.task is not None:
            try:
                await Sleep(call.task, call)
            except BaseException:
                calls.cancel(call)
                raise
            calls.on_woken()
        if call.kind == RESULT:
            return calls.result_of(call)
        return await self._conclude(call)

    async def notify(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Run a method at most once, and wait for neither its result nor its failure.

        One task's notifications start in order. This waits only while the server is far behind.
        """
        await checkpoint_if_cancelled()
        body = self._calls.encode(method, args, kwargs)
        if type(body) is not bytes:
            await self._exchange(NOTIFY, body)
            return
        if self._calls.must_wait():
            await self._calls.wait_for_place()
        await self._calls.notify(body)

    def stream(
        self, method: str, /, *args: Any, **kwargs: Any
    ) -> AbstractAsyncContextManager[Stream]:
        """Start a method, to receive what it yields and to send it more. Leaving cancels it."""
        return open_stream(self._connection, rpc.STREAM, self._calls.encode(method, args, kwargs))

    async def _exchange(self, kind: int, body: Encoded) -> Any:
        try:
            async with self._large_calls:
                return await exchange(self._connection, kind, body)
        finally:
            release(body)

    async def _conclude(self, call: PendingCall) -> Any:
        if call.kind == HELD:
            try:
                (result_id,) = rpc.RESULT_ID.unpack(call.body)
                return await exchange(self._connection, rpc.FETCH, None, result_id)
            finally:
                self._calls.cancel(call)  # which lets the server forget it, fetched or not
                self._calls.free_place()
        if call.kind in (NEVER_SENT, IN_DOUBT):
            assert self._calls.failure
            raise lost(self._calls.failure, may_have_run=call.kind == IN_DOUBT)
        raise await failure_of(call.kind, call.body, call.deadline)
