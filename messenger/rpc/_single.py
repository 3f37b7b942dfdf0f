"""Serves a channel that carries one stream, one large request or one large result."""

from __future__ import annotations

from contextlib import suppress

import trio

from .._api.layer import LayerChannel, max_message_size, size_of
from .._errors import ChannelBroken
from ..protocols import features, rpc
from ..protocols.errors import MessengerError, ProtocolError
from ..protocols.rpc import ANSWER, CALL, FETCH, NOTIFY, STREAM
from ._errors import UNAVAILABLE
from ._held import HeldResults
from ._jobs import END, STOPPED, Answer, Job, JobQueue
from ._runner import Runner
from ._shared import refusal


async def serve_single(
    channel: LayerChannel, runner: Runner, queue: JobQueue, held: HeldResults, *, is_refusing: bool
) -> None:
    """Return once the client has the answer."""
    arrived = trio.current_time()
    kind, number, seconds, named = rpc.parse_request(await channel.public.receive())
    if kind == FETCH:
        return await _send_held(channel, held, number)
    if kind not in (CALL, NOTIFY, STREAM):
        raise ProtocolError(f"the peer sent a request of the unknown kind {kind}")
    if is_refusing:
        return await _send_last(channel, refusal(channel))
    if kind == STREAM:
        channel.share_window()
    job = Job(queue, kind, 0, runner.peek(named), None, channel, None)
    job.size = min(number, max_message_size(queue.connection))
    answer = await _run(job, held, arrived, seconds)
    try:
        if isinstance(answer, int):
            return await _send_held(channel, held, answer)
        return await _send_last(channel, answer)
    except ChannelBroken as error:
        has_result = error.acknowledged > bool(channel.features & features.CALLS)  # past STARTED
        if answer is not STOPPED and not has_result and not job.is_late():
            job.served.on_late_answer()
        raise


async def _run(job: Job, held: HeldResults, arrived: float, seconds: float) -> Answer | int:
    """Give its answer, or the id of its result if that is large."""
    outcome: Answer | int = END
    queue, answered = job.queue, trio.Event()

    def on_answer(job: Job, answer: Answer) -> None:
        nonlocal outcome
        kind, body = answer
        if kind == rpc.RESULT:
            job.served.result_size = size_of(body) if isinstance(body, list) else 0
        outcome = held.add(body) if isinstance(body, list) else answer
        if job.kind == CALL and kind == rpc.RESULT and isinstance(body, bytes):
            # At once, since this task may not run until after another slow handler.
            with suppress(MessengerError):
                if job.channel.try_send_packed(body):
                    outcome = END
        answered.set()

    def cancel_if_caller_left() -> None:
        if not job.channel.is_sending():
            queue.cancel(job)

    job.on_answer = on_answer
    queue.add(job, arrived, seconds)
    try:
        job.channel.call_on_input(cancel_if_caller_left)
        cancel_if_caller_left()
        await answered.wait()
    except trio.Cancelled:
        job.error = UNAVAILABLE
        raise
    finally:
        job.channel.call_on_input(None)
        queue.cancel(job)
    return outcome


async def _send_held(channel: LayerChannel, held: HeldResults, result_id: int) -> None:
    with held.sending(result_id) as parts:
        if parts is not None:  # or else its caller has given up
            await _send_last(channel, (rpc.RESULT, parts))


async def _send_last(channel: LayerChannel, answer: Answer) -> None:
    kind, body = answer
    if kind == rpc.RESULT:
        await channel.send_encoded(body)
        kind, body = END
    assert isinstance(body, bytes)
    await channel.public.send(ANSWER.pack(kind, 0) + body)
    await channel.public.flush()
