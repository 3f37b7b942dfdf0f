"""The small calls of one client, which share a channel.

A request keeps its place among the `MAX_UNANSWERED` until its answer comes, even if its caller has
left, so the client's count is never below the server's.
"""

from __future__ import annotations

from math import inf
from typing import Any, Final

import trio
from trio.lowlevel import Task, checkpoint_if_cancelled

from .._api.layer import FAILURES, Encoded, LayerChannel, WaitQueue, end_sleep
from .._errors import ChannelBroken, ClosedError, EncodeError
from ..protocols.errors import ProtocolError
from ..protocols.rpc import (
    CALL,
    CANCEL,
    HELD,
    MAX_UNANSWERED,
    NOTIFY,
    REQUEST,
    parse_answer,
    parse_value,
)
from ._envelopes import EnvelopeQueue, room_in
from ._errors import lost, reason_of

NEVER_SENT: Final = -1
IN_DOUBT: Final = -2
_pack_request = REQUEST.pack


class PendingCall:
    """A request, and then its answer. An `Event` would cost several times as much."""

    def __init__(self, number: int, deadline: float) -> None:
        self.number, self.deadline, self.kind, self.body = number, deadline, 0, b""
        self.is_wanted = True
        self.task: Task | None = None
        """Its caller, once that is to sleep."""


class CallTable:
    """Sends a `Client`'s requests, and hands each answer to its caller with no task between."""

    def __init__(self, channel: LayerChannel, nursery: trio.Nursery) -> None:
        self._channel, self._room = channel, room_in(channel)
        self._envelopes = EnvelopeQueue(channel, nursery)
        self._pending: dict[int, PendingCall] = {}
        self._numbered = 0
        self._woken = 0  # callers that have their answers, and are likely to call again
        self.places = MAX_UNANSWERED
        self._queued = WaitQueue()
        self.failure: Exception | None = None
        channel.call_on_input(self._on_input)

    def encode(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Encoded:
        self._check_open()
        if not isinstance(method, str):
            raise EncodeError(f"a method is named by a str, not by {method!r}")
        return self._channel.encode((method, args, kwargs), self._room)

    def _check_open(self) -> None:
        if self.failure is not None:
            if isinstance(self.failure, ClosedError):
                raise ClosedError("the RPC client, or its connection, is closed")
            raise lost(self.failure, may_have_run=False)

    def must_wait(self) -> bool:
        """Whether `wait_for_place` has anything to do."""
        is_full = not self.places or self._queued.first is not None
        return is_full or self._channel.current_task.may_be_cancelled()

    async def wait_for_place(self) -> None:
        task = self._queued.join()
        try:
            while self.failure is None and not (self.places and self._queued.first is task):
                await self._queued.sleep(task)
        finally:
            self._queued.leave(task)
        await checkpoint_if_cancelled()
        self._check_open()

    def call(self, body: bytes) -> PendingCall:
        """Send it. If the result has a `task`, that must `Sleep` on it, and call `on_woken`."""
        channel = self._channel
        deadline = channel.current_task.effective_deadline()
        seconds = deadline if deadline == inf else deadline - channel.clock.now()
        call = self._expect(deadline)
        try:
            self._envelopes.put(_pack_request(CALL, call.number, seconds) + body, self._woken > 0)
        except BaseException as error:
            self._withdraw(call, error)
            raise
        while not call.kind and len(self._pending) == 1 and channel.poll():
            pass  # with others in flight, it is better that their requests join this one
        if not call.kind:
            call.task = channel.current_task.get()
        return call

    def on_woken(self) -> None:
        self._woken -= 1
        self._channel.on_woken()

    def result_of(self, call: PendingCall) -> Any:
        return parse_value(self._channel.decode(call.body))

    async def notify(self, body: bytes) -> None:
        call = self._expect(inf)
        call.is_wanted = False
        try:
            await self._channel.public.send(_pack_request(NOTIFY, call.number, inf) + body)
        except BaseException as error:
            self._withdraw(call, error)
            raise

    def _expect(self, deadline: float) -> PendingCall:
        self._numbered += 1
        call = PendingCall(self._numbered, deadline)
        self._pending[call.number] = call
        self.places -= 1
        return call

    def _withdraw(self, call: PendingCall, error: BaseException) -> None:
        self._pending.pop(call.number, None)
        self.free_place()
        if isinstance(error, ChannelBroken):
            raise lost(error, may_have_run=False) from None

    def free_place(self) -> None:
        self.places += 1
        self._queued.wake()

    def cancel(self, call: PendingCall) -> None:
        call.is_wanted, call.task = False, None
        if self.failure is None:
            self._envelopes.put_if_open(_pack_request(CANCEL, call.number, 0))

    def _on_input(self) -> None:
        if self.failure is not None:
            return self._fail(self.failure)
        try:
            while (message := self._channel.take()) is not None:
                kind, number, body = parse_answer(message)
                if (call := self._pending.get(number)) is None:
                    raise ProtocolError("the peer answered a call that was not made")
                self._answer(call, kind, body)
                del self._pending[number]
                if kind != HELD or not call.is_wanted:
                    self.places += 1
        except FAILURES as error:
            self._fail(error)
            self._channel.close(reason_of(error))
        return self._queued.wake()

    def _answer(self, call: PendingCall, kind: int, body: bytes) -> None:
        if call.task is not None:
            call.is_wanted = end_sleep(call.task, call)
            self._woken += call.is_wanted
        call.kind, call.body, call.task = kind, body, None

    def _fail(self, error: Exception) -> None:
        """It may be repeated, if memory runs out on the way."""
        self.failure = self.failure or error
        unsent = {REQUEST.unpack_from(envelope)[:2] for envelope in self._envelopes.backlog}
        for call in self._pending.values():
            if not call.kind:
                self._answer(call, NEVER_SENT if (CALL, call.number) in unsent else IN_DOUBT, b"")
        self._envelopes.backlog.clear()
        self._pending.clear()
        self._queued.wake()

    def close(self) -> None:
        self.failure = ClosedError("the RPC client is closed")
        self._fail(self.failure)
        self._channel.call_on_input(None)
        self._channel.close()
