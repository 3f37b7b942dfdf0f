"""Serves the channel that one client's small calls share.

It is always read, whatever its handlers are doing, so a cancellation is never stuck; the client's
`MAX_UNANSWERED` is what bounds memory. Every request on it gets exactly one answer.
"""

from __future__ import annotations

import itertools
from math import inf

import trio

from .._api.layer import Encoded, LayerChannel
from ..protocols import rpc
from ..protocols.errors import ProtocolError
from ..protocols.rpc import ANSWER, CALL, CANCEL, MAX_UNANSWERED, NOTIFY, parse_request
from ._envelopes import EnvelopeQueue
from ._runner import STOPPED, Answer, Job, Runner

_MAX_OPEN = 2 * MAX_UNANSWERED  # a cancellation may trail the call that took its place
_pack_answer = ANSWER.pack
_result_ids = itertools.count()


class SharedServer:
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
        channel = self._channel
        try:
            while True:
                self._on_request(await channel.public.receive())
                while (message := channel.try_receive()) is not None:
                    self._on_request(message)
        finally:
            self._ended = True
            for number in list(self._open):
                self._cancel(number)

    def _on_request(self, message: object) -> None:
        kind, number, seconds, body = parse_request(message)
        if kind == CANCEL:
            self._cancel(number)
        elif kind != CALL and kind != NOTIFY:
            raise ProtocolError(f"the peer sent a request of the unknown kind {kind}")
        elif number in self._open or len(self._open) + len(self._envelopes.backlog) > _MAX_OPEN:
            raise ProtocolError("the peer repeated a call's number, or made too many")
        else:
            self._begin(kind, number, seconds, body)

    def _begin(self, kind: int, number: int, seconds: float, body: bytes) -> None:
        runner, channel = self._runner, self._channel
        deadline = seconds if seconds == inf else channel.clock.now() + seconds
        try:
            call, method = runner.prepare(kind, deadline, channel.decode(body))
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
        more = bool(self._runner.workers.queue) or self._channel.has_unread()
        self._envelopes.put_if_open(_pack_answer(kind, number) + body, more)
