"""The calling end.

A request on the shared channel keeps its place among the `MAX_UNANSWERED` until its answer comes,
even if its caller has left, so the client's count is never below the server's.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any, final

import trio
from trio.lowlevel import (
    Abort,
    Task,
    checkpoint_if_cancelled,
    current_task,
    reschedule,
    wait_task_rescheduled,
)

from .._api.layer import (
    FAILURES,
    Connection,
    Encoded,
    LayerChannel,
    WaitQueue,
    fail,
    open_background,
    protected,
    protected_context,
    release,
)
from .._errors import ChannelBroken, ClosedError, ConfigError, EncodeError
from ..protocols import rpc
from ..protocols.errors import ProtocolError
from ..protocols.rpc import CALL, CANCEL, HELD, MAX_UNANSWERED, NOTIFY, REQUEST, RESULT
from ._envelopes import EnvelopeQueue, room_in
from ._errors import lost, reason_of
from ._stream import Stream, exchange, failure_of, open_stream

_MAX_LARGE_CALLS = 1024  # each takes a channel
_NEVER_SENT, _IN_DOUBT = -1, -2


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


class _Waiter:
    """A parked caller, and then its answer. An `Event` would cost several times as much."""

    __slots__ = ("body", "kind", "task")
    kind: int
    body: bytes

    def __init__(self, task: Task | None) -> None:
        self.task = task

    def abort(self, _: object) -> Abort:
        self.task = None
        return Abort.SUCCEEDED


_NOBODY = _Waiter(None)


@final
@protected
class Client:
    """Makes calls on one connection, for any number of tasks. See `open_client`."""

    def __init__(self, connection: Connection, nursery: trio.Nursery, on_exit: ExitStack) -> None:
        self._connection = connection
        try:
            # Small calls overtake streams and large transfers.
            self._channel = LayerChannel.open(connection, rpc.SHARED, priority=1)
        except ChannelBroken as error:
            raise lost(error, may_have_run=False) from None
        self._envelopes = EnvelopeQueue(self._channel, nursery)
        self._room = room_in(self._channel)
        self._numbered = 0
        self._woken = 0  # callers that have their answers, and are likely to call again
        self._waiters: dict[int, _Waiter] = {}
        self._places = MAX_UNANSWERED
        self._queued = WaitQueue()
        self._large_calls = trio.Semaphore(_MAX_LARGE_CALLS)
        self._reader = _Waiter(None)
        self._failure: Exception | None = None
        self._now = trio.lowlevel.current_clock().current_time
        nursery.start_soon(self._read)
        on_exit.callback(self._close)

    def __repr__(self) -> str:
        return f"<messenger.rpc.Client of {self._connection.peer.name!r}>"

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method at most once, and return its result.

        The deadline of the enclosing cancel scopes goes with the call, and cancelling it cancels
        its handler. Raises `RemoteError` or `CallLost`.
        """
        deadline = trio.current_effective_deadline()
        if deadline == -math.inf:
            await checkpoint_if_cancelled()
        body = self._encode(method, args, kwargs)
        if not isinstance(body, bytes):
            return await self._exchange(CALL, body)
        if not self._places or self._queued.first:
            await self._wait_for_place()
        seconds = deadline if deadline == math.inf else deadline - self._now()
        self._numbered = number = self._numbered + 1
        try:
            self._envelopes.put(REQUEST.pack(CALL, number, seconds) + body, self._woken)
        except ChannelBroken as error:
            raise lost(error, may_have_run=False) from None
        waiter = _Waiter(current_task())
        self._expect(number, waiter)
        try:
            await wait_task_rescheduled(waiter.abort)
        except BaseException:
            self._cancel(number)
            raise
        self._woken -= 1
        if waiter.kind == RESULT:
            return rpc.parse_value(self._channel.decode((waiter.body,)))
        return await self._conclude(number, waiter, deadline)

    async def notify(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Run a method at most once, and wait for neither its result nor its failure.

        One task's notifications start in order. This waits only while the server is far behind.
        """
        await checkpoint_if_cancelled()
        body = self._encode(method, args, kwargs)
        if not isinstance(body, bytes):
            await self._exchange(NOTIFY, body)
            return
        if not self._places or self._queued.first:
            await self._wait_for_place()
        self._numbered = number = self._numbered + 1
        self._expect(number, _NOBODY)
        try:
            await self._channel.public.send(REQUEST.pack(NOTIFY, number, math.inf) + body)
        except BaseException as error:
            self._waiters.pop(number, None)
            self._free_place()
            if isinstance(error, ChannelBroken):
                raise lost(error, may_have_run=False) from None
            raise

    def stream(
        self, method: str, /, *args: Any, **kwargs: Any
    ) -> AbstractAsyncContextManager[Stream]:
        """Start a method, to receive what it yields and to send it more. Leaving cancels it."""
        return open_stream(self._connection, rpc.STREAM, self._encode(method, args, kwargs))

    async def _exchange(self, kind: int, body: Encoded) -> Any:
        try:
            async with self._large_calls:
                return await exchange(self._connection, kind, body)
        finally:
            release(body)

    def _encode(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Encoded:
        if self._failure:
            self._refuse(self._failure)
        if not isinstance(method, str):
            raise EncodeError(f"a method is named by a str, not by {method!r}")
        return self._channel.encode((method, args, kwargs), self._room)

    def _refuse(self, failure: Exception) -> None:
        if isinstance(failure, ClosedError):
            raise ClosedError("the RPC client, or its connection, is closed")
        raise lost(failure, may_have_run=False)

    async def _wait_for_place(self) -> None:
        task = self._queued.join()
        try:
            while not self._failure and not (self._places and self._queued.first is task):
                await self._queued.sleep(task)
        finally:
            self._queued.leave(task)
        await checkpoint_if_cancelled()
        if self._failure:
            self._refuse(self._failure)

    def _expect(self, number: int, waiter: _Waiter) -> None:
        self._waiters[number] = waiter
        self._places -= 1
        if task := self._reader.task:
            self._reader.task = None
            reschedule(task)

    def _free_place(self) -> None:
        self._places += 1
        self._queued.wake()

    def _cancel(self, number: int) -> None:
        if not self._failure:
            self._envelopes.put_if_open(REQUEST.pack(CANCEL, number, 0))

    async def _conclude(self, number: int, waiter: _Waiter, deadline: float) -> Any:
        if waiter.kind == HELD:
            try:
                (result_id,) = rpc.RESULT_ID.unpack(waiter.body)
                return await exchange(self._connection, rpc.FETCH, None, result_id)
            finally:
                self._cancel(number)  # which lets the server forget it, fetched or not
                self._free_place()
        if waiter.kind in (_NEVER_SENT, _IN_DOUBT):
            assert self._failure
            raise lost(self._failure, may_have_run=waiter.kind == _IN_DOUBT)
        raise await failure_of(waiter.kind, waiter.body, deadline)

    async def _read(self) -> None:
        waiters = self._waiters
        try:
            while True:
                if not waiters:
                    # Begin to receive just after a call is sent, when polling is likely to pay.
                    self._reader.task = current_task()
                    await wait_task_rescheduled(self._reader.abort)
                for message in await self._channel.receive_some():
                    kind, number, body = rpc.parse_answer(message)
                    waiter = waiters.pop(number, None)
                    if waiter is None:
                        raise ProtocolError("the peer answered a call that was not made")
                    if kind != HELD or not waiter.task:
                        self._places += 1
                    if waiter.task:
                        waiter.kind, waiter.body = kind, body
                        self._woken += 1
                        reschedule(waiter.task)
                self._queued.wake()
        except FAILURES as error:
            self._fail(error)
            self._channel.close(reason_of(error))
        except Exception as error:
            self._fail(fail(self._connection, error))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        unsent = {REQUEST.unpack_from(envelope)[:2] for envelope in self._envelopes.backlog}
        self._envelopes.backlog.clear()
        for number, waiter in self._waiters.items():
            if waiter.task:
                waiter.kind = _NEVER_SENT if (CALL, number) in unsent else _IN_DOUBT
                self._woken += 1
                reschedule(waiter.task)
        self._waiters.clear()
        self._queued.wake()

    def _close(self) -> None:
        self._failure = closed = ClosedError("the RPC client is closed")
        self._fail(closed)
        self._channel.close()
