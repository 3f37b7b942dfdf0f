"""The serving end. Only clients open channels."""

from __future__ import annotations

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
from ..protocols.rpc import ANSWER, CALL, FETCH, MAX_UNANSWERED, NOTIFY, STREAM
from ._errors import reason_of
from ._runner import END, STOPPED, Answer, Job, Runner
from ._service import Service
from ._shared import SharedServer

_NOT_SERVING = Reason("rpc_stopped", "the peer has stopped serving calls")
_OVERLOADED = Reason(
    "rpc_overloaded",
    "the peer has too many of this connection's calls waiting to take another client",
    "Use fewer clients on one connection, or raise max_concurrency there.",
)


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
                await SharedServer(channel, self._runner, self._held, self._nursery).run()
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
