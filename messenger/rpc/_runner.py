"""Runs a job's handler, and turns whatever that does into an answer."""

from __future__ import annotations

from contextvars import copy_context
from typing import Any

import msgspec
import trio

from .._api.layer import OTHER, MeterTable
from .._errors import DecodeError
from ..protocols import features
from ..protocols.errors import ProtocolError
from ..protocols.rpc import ANSWER, LIST_METHODS, NOTIFY, RESULT, STARTED, STREAM, parse_invocation
from ._arguments import load_arguments
from ._envelopes import detach, room_in
from ._errors import UNIMPLEMENTED, BadCall
from ._failures import FailureReporter
from ._handlers import run_any, run_async, run_in_hook, run_plain
from ._jobs import END, STOPPED, Answer, Job, ServedMethod
from ._service import CURRENT, NO_METHOD, Call, MethodTable, method_named_in

_CALLER_LEFT = object()


class Runner:
    """Calls the handlers of one server, for its `Workers`."""

    def __init__(self, methods: MethodTable, meters: MeterTable, failures: FailureReporter) -> None:
        self._methods, self._around = methods, methods.around
        self._meters, self._failures = meters, failures
        self._served: dict[str, ServedMethod] = {}
        self._unknown = ServedMethod(1, OTHER, NO_METHOD, meters.find(OTHER))
        self._turn = trio.Lock()
        self.context = copy_context()
        """What each handler starts from."""

    def peek(self, body: bytes) -> ServedMethod:
        """The method that a request names. The rest is decoded only if it comes to run."""
        try:
            return self._find(method_named_in(body).method)
        except (msgspec.MsgspecError, RecursionError, UnicodeError):
            return self._unknown

    def _find(self, name: str) -> ServedMethod:
        served = self._served.get(name)
        if served is None:
            if (method := self._methods.get(name)) is NO_METHOD:
                return self._unknown
            number, meter = len(self._served) + 2, self._meters.find(name)
            served = self._served[name] = ServedMethod(number, name, method, meter)
            served.is_inline = method.kind == "plain" and self._around is None
        return served

    def run_inline(self, job: Job) -> Answer:
        call = None
        try:
            call = self._prepare(job, self._decode(job))
            method = job.served.method
            return _answer(job, self.context.copy().run(run_plain, call, method.function))
        except Exception as error:
            return self._failures.report(error, job, call)

    async def run(self, job: Job) -> Answer:
        call, token = None, None
        try:
            invocation = await self._fetch(job) if job.body is None else self._decode(job)
            if invocation is _CALLER_LEFT:
                return STOPPED
            call = self._prepare(job, invocation)
            method, token = job.served.method, CURRENT.set(call)
            if self._around is not None:
                result = await run_in_hook(call, method, job.channel, self._around)
            elif method.kind == "async":
                result = await run_async(call, method.function)
            else:
                result = await run_any(call, method, job.channel)
            answer = END if method.kind == "stream" else _answer(job, result)
        except* Exception as error:
            answer = self._failures.report(error, job, call)
        finally:
            if token is not None:
                CURRENT.reset(token)
        return answer

    def _decode(self, job: Job) -> Any:
        body, job.body = job.body, None
        assert body is not None
        try:
            return job.channel.decode(body)
        except DecodeError as error:
            raise BadCall("DecodeError", error) from None

    async def _fetch(self, job: Job) -> Any:
        """Receive the arguments of a job that has a channel to itself."""
        channel = job.channel
        try:
            if channel.features & features.CALLS:
                channel.try_send(ANSWER.pack(STARTED, 0), True)
            invocation = await channel.public.receive()
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.EndOfChannel):
            return _CALLER_LEFT
        except DecodeError as error:
            raise BadCall("DecodeError", error) from None
        if job.served.is_inline:
            # Arguments come in bunches. One handler in a pass lets I/O go on between them.
            await self._turn.acquire()
            self._turn.release()
        if job.is_cancelled or job.deadline <= channel.clock.now():
            return _CALLER_LEFT
        if job.kind == NOTIFY:
            job.answer(END)  # its caller waits only until it starts
        return invocation

    def _prepare(self, job: Job, invocation: object) -> Call:
        try:
            name, args, kwargs, metadata = parse_invocation(invocation)
        except ProtocolError as error:
            raise BadCall("ProtocolError", error) from None
        if not job.is_inline:  # a peer of release 1 names it only now
            job.served = self._find(name)
        method = job.served.method
        if method is NO_METHOD:
            text = f"there is no method {name[:200]!r}. Call {LIST_METHODS!r} for a list."
            raise BadCall("UnknownMethod", text, UNIMPLEMENTED)
        if method.needs_stream and job.kind != STREAM:
            raise BadCall("TypeError", f"{name} is a stream. Open it with client.stream.")
        call = Call(job.queue.connection, job.deadline, name, args, kwargs, metadata=metadata)
        if job.kind == STREAM:
            call.incoming = job.channel.public
        if method.typed is not None and self._around is None:
            load_arguments(method.typed, call)
        return call


def _answer(job: Job, result: object) -> Answer:
    if job.kind == NOTIFY:
        return END
    if (typed := job.served.method.typed) is not None:
        result = typed.result.dump(result)
    data = job.channel.encode((result,), room_in(job.channel))
    return RESULT, data if isinstance(data, bytes) else detach(data)
