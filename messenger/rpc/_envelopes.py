"""Sends the envelopes of calls and answers."""

from __future__ import annotations

from collections import deque

from .._api.layer import LayerChannel, is_frozen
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
    """Sends envelopes in order without ever waiting. Its users bound how many there can be.

    The channel's callback must call `drain`, since that is what hears of room in the window.
    """

    def __init__(self, channel: LayerChannel) -> None:
        self._channel = channel
        self.backlog: deque[bytes] = deque()
        self.sent = 0

    def try_put(self, envelope: bytes, more: bool) -> bool:
        """`more` says that others are about to follow, so that this one is not written alone."""
        if self.backlog or not self._channel.try_send(envelope, more):
            return False
        self.sent += 1
        return True

    def put(self, envelope: bytes, more: bool = False) -> None:
        try:
            if not self.try_put(envelope, more):
                self.backlog.append(envelope)
        except MessengerError:
            pass  # the channel's reader meets it too

    def drain(self) -> None:
        try:
            while self.backlog and self._channel.try_send(self.backlog[0], True):
                self.backlog.popleft()
                self.sent += 1
        except MessengerError:
            self.backlog.clear()  # as above
