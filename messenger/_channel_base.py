"""What the two directions of a channel share.

`send` and `receive` each have a short way for when nobody is queued and nothing needs waiting for.
Both commit with no await between the test and the change, and any yield after that is shielded,
so a cancellation never splits one.
"""

from __future__ import annotations

from collections.abc import Callable

import trio

from ._engine import Engine
from ._errors import ChannelBroken, ClosedError
from ._tasks import Line
from .protocols import channels
from .protocols.errors import Reason
from .protocols.frames import MAX_INLINE, OVERHEAD
from .protocols.session import CLOSED

RESERVED = "messenger."


class ChannelBase:
    def __init__(self, engine: Engine, flow: channels.Flow) -> None:
        self._engine, self._flow, self._codec = engine, flow, engine.codec
        self._outbound, self._inbound, self._inbox = flow.outbound, flow.inbound, flow.inbound.inbox
        self._pace = engine.node.pace
        terms = engine.terms
        self._inline = min(MAX_INLINE, terms.window - OVERHEAD, terms.max_message_size)
        self._senders, self._receivers = Line(), Line()
        self._progress: trio.Event | None = None
        self._closed = False
        self._reported = flow.name.startswith(RESERVED)  # our own layers do their own reporting
        flow.owner = self

    @property
    def name(self) -> str:
        return self._flow.name

    @property
    def priority(self) -> int:
        return self._flow.priority

    def _wake(self) -> None:
        if self._receivers.tasks:
            self._receivers.wake()
        if self._senders.tasks:
            self._senders.wake()
        if self._progress is not None:
            self._progress.set()
            self._progress = None
        if self._outbound.stopped and self._has_news() and len(self._engine.unreported) < 16:
            self._engine.unreported[self._flow] = None

    def _has_news(self) -> bool:
        """Whether messages were lost, other than by the peer's choice, and no call has said so."""
        out = self._outbound
        if self._reported or out.stopped is None or out.acknowledged == out.sent:
            return False
        return out.stopped.code not in (channels.CLOSED.code, CLOSED.code)

    async def _until(self, done: Callable[[], object]) -> None:
        while not done():
            if self._progress is None:
                self._progress = trio.Event()
            await self._progress.wait()

    def _broken(self, reason: Reason) -> ChannelBroken:
        self._reported, out = True, self._outbound
        self._engine.unreported.pop(self._flow, None)
        return self._engine.error(reason, out.acknowledged, out.sent - out.acknowledged)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"channel {self.name!r} is closed")
