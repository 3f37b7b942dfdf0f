"""Sends the envelopes of calls and answers."""

from __future__ import annotations

from collections import deque

import trio

from .._api.layer import LayerChannel, is_frozen, run_protected
from ..protocols.errors import MessengerError
from ..protocols.frames import BLOCK
from ..protocols.rpc import REQUEST

_HEAD_SIZE = REQUEST.size


def room_in(channel: LayerChannel) -> int:
    """The largest body that fits in an envelope."""
    return channel.max_inline - _HEAD_SIZE


def detach(parts: list[memoryview]) -> list[memoryview]:
    """Copy the parts that their owner might change, unless that would hold up other tasks."""
    if sum(part.nbytes for part in parts if not is_frozen(part)) > BLOCK:
        return parts
    return [part if is_frozen(part) else memoryview(part.tobytes()) for part in parts]


class EnvelopeQueue:
    """Sends envelopes in order without ever waiting. Its users bound how many there can be."""

    def __init__(self, channel: LayerChannel, nursery: trio.Nursery) -> None:
        self._channel, self._nursery = channel, nursery
        self.backlog: deque[bytes] = deque()
        self._draining = False

    def put(self, envelope: bytes, more: bool = False) -> None:
        """`more` says that others are about to follow, so that this one is not written alone."""
        if self._draining or not self._channel.try_send(envelope, more):
            self.backlog.append(envelope)
            if not self._draining:
                self._draining = True
                self._nursery.start_soon(run_protected, self._drain(), name=self._drain)

    def put_if_open(self, envelope: bytes, more: bool = False) -> None:
        try:
            self.put(envelope, more)
        except MessengerError:
            pass  # the channel's reader meets it too

    async def _drain(self) -> None:
        try:
            while self.backlog:
                await self._channel.public.send(self.backlog.popleft())
        except MessengerError:
            pass  # as above
        self._draining = False
