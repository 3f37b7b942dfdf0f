"""Serves the channel that one client's small calls share.

It is read as soon as anything arrives, whatever its handlers are doing. So a deadline runs from
then, and a cancellation is never stuck. The client's limits are what bound memory. Every request on
it gets exactly one answer.
"""

from __future__ import annotations

from math import inf

import msgpack
import trio

from .._api.layer import FAILURES, LayerChannel, size_of
from ..protocols import features, rpc
from ..protocols.errors import ProtocolError
from ..protocols.rpc import (
    ANSWER,
    CALL,
    CANCEL,
    MAX_UNANSWERED,
    NOTIFY,
    RESULT,
    TINY,
    parse_request,
)
from ._envelopes import EnvelopeQueue, room_in
from ._errors import NOT_SERVING, UNAVAILABLE
from ._failures import Failure, encode_failure
from ._held import HeldResults
from ._jobs import END, STOPPED, Answer, Job, JobQueue, ServedMethod
from ._runner import Runner

_MAX_OPEN = 2 * MAX_UNANSWERED  # a cancellation may trail the call that took its place
_pack_answer = ANSWER.pack


def refusal(channel: LayerChannel) -> Answer:
    """The answer to a call that comes too late, as the server shuts down."""
    if channel.features & features.CALLS:
        return rpc.REFUSED, b""
    return encode_failure(Failure("Unavailable", NOT_SERVING.detail, UNAVAILABLE), channel)


class SharedServer:
    """Serves one client's shared channel."""

    def __init__(
        self, channel: LayerChannel, runner: Runner, queue: JobQueue, held: HeldResults
    ) -> None:
        self._channel, self._runner, self._queue, self._held = channel, runner, queue, held
        self._envelopes = EnvelopeQueue(channel)
        self._hears_notices = bool(channel.features & features.CALLS)
        self._open: dict[int, Job | int] = {}  # unanswered, or the id of its result
        self._last_read = 0
        self._answered: dict[int, ServedMethod] = {}  # lately, after a long wait or run
        self._last_result = 0  # how many envelopes the client must have, to have every result
        self._is_leaving = not self._hears_notices
        self._is_draining = self._is_refusing = self._has_ended = False
        self._failure: Exception | None = None
        self._changed = trio.Event()
        self._on_answer = self._answer_job

    async def run(self, idempotent: list[str]) -> None:
        """Return once it has drained. Raises what ended the channel, if that comes first."""
        channel = self._channel
        try:
            channel.give_way()
            if self._hears_notices and not self._is_draining:
                self._greet(idempotent)
            channel.call_on_input(self._on_input)
            channel.call_back()
            while self._failure is None:
                if not self._is_drained():
                    await self._changed.wait()
                    self._changed = trio.Event()
                elif channel.public.statistics().acknowledged < self._last_result:
                    await channel.public.flush()
                else:
                    return
            raise self._failure
        finally:
            self._end()

    def _greet(self, idempotent: list[str]) -> None:
        body = self._channel.encode((idempotent,), room_in(self._channel))
        # If there are too many to list, only a stub knows which may be repeated.
        self._answer(0, (rpc.SERVING, body if isinstance(body, bytes) else msgpack.packb([[]])))

    def drain(self, is_refusing: bool) -> None:
        """Send the client elsewhere. Once `is_refusing`, do not wait to hear that it has gone."""
        if self._hears_notices and not self._is_draining:
            self._envelopes.put(_pack_answer(rpc.GO_AWAY, 0))
        self._is_draining, self._is_refusing = True, is_refusing
        self._changed.set()

    def _is_drained(self) -> bool:
        is_idle = not self._open and not self._envelopes.backlog
        return self._is_draining and is_idle and (self._is_leaving or self._is_refusing)

    def _on_input(self) -> None:
        now = self._channel.clock.now()
        try:
            while self._failure is None and (message := self._channel.take()) is not None:
                self._on_request(message, now)
        except FAILURES as error:
            self._failure = error
            self._changed.set()
            self._cancel_all()
        self._envelopes.drain()
        if self._is_draining:
            self._changed.set()

    def _on_request(self, message: object, now: float) -> None:
        kind, number, seconds, body = parse_request(message)
        if kind == CANCEL:
            self._cancel(number)
        elif kind == rpc.LEAVING and self._hears_notices:
            self._is_leaving = True
        elif kind != CALL and kind != NOTIFY:
            raise ProtocolError(f"the peer sent a request of the unknown kind {kind}")
        elif number in self._open or len(self._open) + len(self._envelopes.backlog) > _MAX_OPEN:
            raise ProtocolError("the peer repeated a call's number, or made too many")
        else:
            self._last_read = number
            if not body:  # it asks only whether those before it have been read
                self._answer(number, END)
            elif self._is_refusing and kind == CALL:  # nobody could repeat a notification
                self._answer(number, refusal(self._channel))
            else:
                served = self._runner.peek(body)
                job = Job(self._queue, kind, number, served, body, self._channel, self._on_answer)
                self._open[number] = job
                self._queue.add(job, now, seconds)

    def _cancel(self, number: int) -> None:
        entry = self._open.get(number)
        if isinstance(entry, int):
            del self._open[number]
            self._held.discard(entry)
        elif entry is not None:
            if entry.kind == CALL:
                self._queue.cancel(entry)
        elif (served := self._answered.pop(number, None)) is not None:
            served.on_late_answer()

    def _cancel_all(self) -> None:
        """But for notifications, which outlive their client."""
        self._has_ended = True
        for number in list(self._open):
            self._cancel(number)

    def _answer_job(self, job: Job, answer: Answer) -> None:
        del self._open[job.number]
        if self._is_draining:
            self._changed.set()
        if self._has_ended:
            return
        kind, body = STOPPED if job.is_cancelled else answer
        if kind == RESULT:
            # What does not fit the window is held too, since that is how results are bounded.
            if type(body) is bytes and self._envelopes.backlog and len(body) > TINY:
                body = [memoryview(body)]
            job.served.result_size = size_of(body) if type(body) is list else 0
        if type(body) is list:
            result_id = self._open[job.number] = self._held.add(body)
            size = job.served.result_size if self._hears_notices else None
            kind, body = rpc.HELD, rpc.held_body(result_id, size)
        self._answer(job.number, (kind, body))
        if job.kind == CALL and not job.is_cancelled:
            self._last_result = self._envelopes.sent + len(self._envelopes.backlog)
            if answer is not STOPPED and job.deadline < inf and not job.is_late():
                self._remember(job)

    def _remember(self, job: Job) -> None:
        """So that a CANCEL which crosses its answer shows that the answer came too late."""
        if self._channel.clock.now() - job.arrived > (job.deadline - job.arrived) / 8:
            if len(self._answered) >= MAX_UNANSWERED:
                self._answered.clear()
            self._answered[job.number] = job.served

    def _answer(self, number: int, answer: Answer) -> None:
        kind, body = answer
        assert isinstance(body, bytes)
        self._envelopes.put(_pack_answer(kind, number) + body, self._queue.count > 0)

    def _end(self) -> None:
        """Tell the client which of its calls never started, so that it may make them elsewhere."""
        if not self._has_ended:
            tells = self._hears_notices and self._channel.is_connected()
            for number, entry in list(self._open.items()):
                if not isinstance(entry, int) and entry.kind == CALL:
                    entry.error = UNAVAILABLE
                    if tells and not entry.has_started:
                        self._envelopes.put(_pack_answer(rpc.REFUSED, number), True)
            if tells:
                self._envelopes.put(_pack_answer(rpc.LAST, self._last_read))
        self._channel.call_on_input(None)
        self._cancel_all()
        self._channel.write_now()
