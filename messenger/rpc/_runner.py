"""Runs one connection's handlers, and turns whatever they do into an answer."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from contextvars import copy_context
from typing import TypeAlias

import trio

from .._api.layer import Connection, Encoded, LayerChannel
from .._log import Repeats, log
from ..protocols import rpc
from ..protocols.errors import printable
from ..protocols.rpc import NOTIFY, RESULT, STREAM, parse_invocation
from ._envelopes import detach, room_in
from ._handlers import run_any, run_async, run_plain
from ._service import CURRENT, Call, Method, MethodTable
from ._workers import Workers

Answer: TypeAlias = tuple[int, Encoded]
END: Answer = rpc.END, b""
STOPPED: Answer = rpc.STOPPED, b""


class Job:
    """A call or notification, from its arrival until `finish` is given its answer."""

    def __init__(
        self,
        kind: int,
        number: int,
        call: Call,
        method: Method,
        channel: LayerChannel,
        finish: Callable[[int, Answer], None],
    ) -> None:
        self.kind, self.number, self.call, self.method = kind, number, call, method
        self.channel, self.finish = channel, finish
        self.scope: trio.CancelScope | None = None


class Runner:
    """Calls the handlers for one connection, at once or in its `Workers`."""

    def __init__(
        self, connection: Connection, methods: MethodTable, nursery: trio.Nursery, limit: int
    ) -> None:
        self._connection, self._methods, self._around = connection, methods, methods.around
        self.workers = Workers(nursery, limit, self._run, self._stopped)
        self.repeats = Repeats()

    def prepare(self, kind: int, deadline: float, body: object) -> tuple[Call, Method]:
        name, args, kwargs = parse_invocation(body)
        method = self._methods.find(name)
        if method.kind == "stream" and kind != STREAM:
            raise TypeError(f"{name} is a stream. Open it with client.stream.")
        return Call(self._connection, deadline, name, args, kwargs), method

    def runs_inline(self, kind: int, method: Method) -> bool:
        if kind == NOTIFY and self.workers.queue:  # it might overtake another
            return False
        return method.kind == "plain" and self._around is None

    def run_inline(self, kind: int, call: Call, method: Method, channel: LayerChannel) -> Answer:
        return _answer(kind, copy_context().run(run_plain, call, method.function), channel)

    def cancel(self, job: Job) -> None:
        if job.scope:
            job.scope.cancel()
        elif job in self.workers.queue:
            del self.workers.queue[job]
            self._stopped(job)

    async def _run(self, job: Job, scope: trio.CancelScope) -> None:
        call, method = job.call, job.method
        if call.deadline != scope.deadline:
            scope.deadline = call.deadline
            if scope.cancel_called:  # it expired in the queue
                return self._stopped(job)
        job.scope, token = scope, CURRENT.set(call)
        try:
            if self._around is None and method.kind == "async":
                result = await run_async(call, method.function)
            else:
                result = await run_any(call, method, self._around, job.channel)
            answer = _answer(job.kind, result, job.channel)
        except* Exception as error:
            answer = self.failed(job.kind, error, job.channel)
        finally:
            CURRENT.reset(token)
        job.scope = None
        return job.finish(job.number, answer)

    def _stopped(self, job: Job) -> None:
        job.scope = None
        job.finish(job.number, STOPPED)

    async def run_stream(self, call: Call, method: Method, channel: LayerChannel) -> Answer:
        call.incoming, answer = channel.public, END
        CURRENT.set(call)
        try:
            result = await run_any(call, method, self._around, channel)
            if method.kind != "stream":
                answer = _answer(STREAM, result, channel)
        except* Exception as error:
            answer = self.failed(STREAM, error, channel)
        return answer

    def failed(self, kind: int, error: BaseException, channel: LayerChannel) -> Answer:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        name = type(error).__name__
        try:
            message = str(error)
        except Exception:
            message = "(it cannot be printed)"
        # Nobody else hears that a notification failed.
        level = self.repeats.level(name) if kind == NOTIFY else logging.INFO
        if log.isEnabledFor(level):
            # Not exc_info, which would print whatever of the peer's text is in the message.
            log.log(
                level,
                "a %s from %s failed: %s\n%s",
                "notification" if kind == NOTIFY else "call",
                printable(self._connection.peer.name),
                printable(f"{name}: {message}"),
                "".join(traceback.format_tb(error.__traceback__)).rstrip(),
            )
        return (
            END if kind == NOTIFY else (rpc.ERROR, rpc.error_body(name, message, room_in(channel)))
        )


def _answer(kind: int, result: object, channel: LayerChannel) -> Answer:
    if kind == NOTIFY:
        return END
    data = channel.encode((result,), room_in(channel))
    return RESULT, data if isinstance(data, bytes) else detach(data)
