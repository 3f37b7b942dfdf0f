"""The serving end.

Only clients open channels. A shared channel is always read, whatever its handlers are doing, so a
cancellation is never stuck; the client's `MAX_UNANSWERED` is what bounds memory. Every request on
it gets exactly one answer.
"""

from __future__ import annotations

import itertools
import math

import trio

from .._api.layer import (
    FAILURES,
    Connection,
    Encoded,
    LayerChannel,
    Messenger,
    close_soon,
    fail,
    protected,
)
from .._errors import ConfigError, DecodeError
from .._log import log
from ..protocols import rpc
from ..protocols.errors import ProtocolError, Reason, printable
from ..protocols.rpc import ANSWER, CALL, CANCEL, FETCH, MAX_UNANSWERED, NOTIFY, STREAM
from ._envelopes import EnvelopeQueue
from ._errors import reason_of
from ._runner import END, STOPPED, Answer, Job, Runner
from ._service import Service

_NOT_SERVING = Reason("rpc_stopped", "the peer has stopped serving calls")
_OVERLOADED = Reason(
    "rpc_overloaded",
    "the peer has too many of this connection's calls waiting to take another client",
    "Use fewer clients on one connection, or raise max_concurrency there.",
)
_MAX_OPEN = 2 * MAX_UNANSWERED  # a cancellation may trail the call that took its place
_result_ids = itertools.count()


@trio.lowlevel.enable_ki_protection
async def serve(
    source: Messenger | Connection,
    service: Service,
    *,
    max_concurrency: int = 1024,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Answer calls until cancelled, or until `source` has closed.

    Given a messenger, this accepts its connections, and closes them when it stops. Each connection
    runs at most `max_concurrency` calls at once, and as many streams. The rest wait in order.
    """
    if not isinstance(source, Messenger | Connection) or not isinstance(service, Service):
        raise ConfigError("serve takes a messenger or a connection, and then a Service")
    if not isinstance(max_concurrency, int) or max_concurrency < 1:
        raise ConfigError(f"max_concurrency is a whole number above 0, not {max_concurrency!r}")
    if isinstance(source, Messenger) and source.address is None:
        raise ConfigError(
            f"{source.name!r} only dials. Open it with listen=, or serve one of its connections."
        )

    @trio.lowlevel.enable_ki_protection
    async def serve_one(connection: Connection) -> None:
        try:
            async with trio.open_nursery() as nursery:
                await _Server(connection, service, nursery, max_concurrency).run()
        except Exception as error:
            fail(connection, error)
        finally:
            if connection is not source:
                close_soon(connection)

    task_status.started()
    if isinstance(source, Connection):
        return await serve_one(source)
    async with trio.open_nursery() as nursery:
        async for connection in source:
            nursery.start_soon(serve_one, connection)
    return None


@protected
class _Server:
    """Serves one connection."""

    def __init__(
        self, connection: Connection, service: Service, nursery: trio.Nursery, limit: int
    ) -> None:
        self._connection, self._nursery = connection, nursery
        self._runner = Runner(connection, service.__methods__, nursery, limit)
        self._held: dict[int, Encoded] = {}
        self._streams, self._large_calls = trio.Semaphore(limit), trio.Semaphore(limit)

    async def run(self) -> None:
        try:
            while True:
                self._nursery.start_soon(
                    self._serve, await LayerChannel.accept(self._connection, "rpc")
                )
        except FAILURES:
            self._runner.workers.retire()

    async def _serve(self, channel: LayerChannel) -> None:
        failure: Reason | None = _NOT_SERVING
        try:
            if channel.public.name == rpc.SINGLE:
                await self._serve_single(channel)
                failure = None
            elif channel.public.name != rpc.SHARED:
                raise ProtocolError(
                    f"the peer opened {channel.public.name!r}, which is unknown here"
                )
            elif len(self._runner.workers.queue) > 4 * MAX_UNANSWERED:
                # Notifications outlive their clients, so counting channels would not bound them.
                failure = _OVERLOADED
                self._log_drop(failure)
            else:
                await _Shared(channel, self._runner, self._held, self._nursery).run()
        except (ProtocolError, DecodeError) as error:
            failure = reason_of(error)
            self._log_drop(failure)
        except FAILURES:
            failure = None
        finally:
            channel.close(failure)

    def _log_drop(self, reason: Reason) -> None:
        peer, level = self._connection.peer.name, self._runner.repeats.level(reason.code)
        log.log(level, "dropped an RPC channel from %s: %s", printable(peer), reason)

    async def _serve_single(self, channel: LayerChannel) -> None:
        kind, number, seconds, _ = rpc.parse_request(await channel.public.receive())
        if kind not in (CALL, NOTIFY, STREAM, FETCH):
            raise ProtocolError(f"the peer sent a request of the unknown kind {kind}")
        if kind == FETCH:
            if number not in self._held:  # its caller has given up
                return None
            return await _conclude(channel, (rpc.RESULT, self._held.pop(number)))

        @trio.lowlevel.enable_ki_protection
        async def cancel_if_caller_left(scope: trio.CancelScope) -> None:
            await channel.wait_stopped()
            scope.cancel()

        answer, deadline = STOPPED, trio.current_time() + seconds
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.deadline = deadline
            nursery.start_soon(cancel_if_caller_left, nursery.cancel_scope)
            answer = await self._run_single(channel, kind, deadline)
            nursery.cancel_scope.cancel()
        return await _conclude(channel, answer)

    async def _run_single(self, channel: LayerChannel, kind: int, deadline: float) -> Answer:
        runner, answer, done = self._runner, STOPPED, trio.Event()
        places = self._streams if kind == STREAM else self._large_calls

        def finish(_: int, outcome: Answer) -> None:
            nonlocal answer
            answer = outcome
            places.release()
            done.set()

        job = None
        await places.acquire()  # first, because receiving is what lets a huge argument cross
        try:
            call, method = runner.prepare(kind, deadline, await channel.public.receive())
            if kind == STREAM:
                return await runner.run_stream(call, method, channel)
            job = Job(kind, 0, call, method, channel, finish)
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.EndOfChannel):
            return STOPPED
        except Exception as error:
            return runner.failed(kind, error, channel)
        finally:
            if job is None:
                places.release()
        runner.workers.submit(job)
        if kind == NOTIFY:
            return END
        try:
            await done.wait()
        finally:
            runner.cancel(job)
        return answer


async def _conclude(channel: LayerChannel, answer: Answer) -> None:
    kind, body = answer
    if kind == rpc.RESULT:
        await channel.send_encoded(body)
        kind, body = END
    assert isinstance(body, bytes)
    await channel.public.send(ANSWER.pack(kind, 0) + body)


@protected
class _Shared:
    """Serves one client's shared channel."""

    def __init__(
        self, channel: LayerChannel, runner: Runner, held: dict[int, Encoded], nursery: trio.Nursery
    ) -> None:
        self._channel, self._runner, self._held = channel, runner, held
        self._envelopes = EnvelopeQueue(channel, nursery)
        self._open: dict[int, Job | int] = {}  # running, or the id of its result
        self._cancelled: set[int] = set()
        self._ended = False

    async def run(self) -> None:
        receive, unanswered, backlog = (
            self._channel.public.receive,
            self._open,
            self._envelopes.backlog,
        )
        try:
            while True:
                kind, number, seconds, body = rpc.parse_request(await receive())
                if kind == CANCEL:
                    self._cancel(number)
                elif kind != CALL and kind != NOTIFY:
                    raise ProtocolError(f"the peer sent a request of the unknown kind {kind}")
                elif number in unanswered or len(unanswered) + len(backlog) > _MAX_OPEN:
                    raise ProtocolError("the peer repeated a call's number, or made too many")
                else:
                    self._begin(kind, number, seconds, body)
        finally:
            self._ended = True
            for number in list(unanswered):
                self._cancel(number)

    def _begin(self, kind: int, number: int, seconds: float, body: bytes) -> None:
        runner, channel = self._runner, self._channel
        deadline = seconds if seconds == math.inf else trio.current_time() + seconds
        try:
            call, method = runner.prepare(kind, deadline, channel.decode((body,)))
            if not runner.runs_inline(kind, method):
                job = self._open[number] = Job(kind, number, call, method, channel, self._finish)
                return runner.workers.submit(job)
            answer = runner.run_inline(kind, call, method, channel) if seconds else STOPPED
        except Exception as error:
            answer = runner.failed(kind, error, channel)
        return self._answer(number, answer)

    def _cancel(self, number: int) -> None:
        entry = self._open.get(number)
        if isinstance(entry, int):
            del self._open[number]
            self._held.pop(entry, None)
        elif entry and entry.kind == CALL:
            self._cancelled.add(number)
            self._runner.cancel(entry)

    def _finish(self, number: int, answer: Answer) -> None:
        del self._open[number]
        if self._ended:
            return
        if number in self._cancelled:  # hold no result for it: nobody would come
            self._cancelled.remove(number)
            answer = STOPPED
        self._answer(number, answer)

    def _answer(self, number: int, answer: Answer) -> None:
        kind, body = answer
        if not isinstance(body, bytes):
            result_id = self._open[number] = next(_result_ids)
            self._held[result_id] = body
            kind, body = rpc.HELD, rpc.RESULT_ID.pack(result_id)
        more = self._runner.workers.queue or self._channel.has_unread()
        self._envelopes.put_if_open(ANSWER.pack(kind, number) + body, more)
