"""Channels, and how they close."""

from __future__ import annotations

from types import TracebackType
from typing import Any, final

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ._errors import CloseTimeout
from ._receiving import Receiving
from ._sending import Sending
from ._statistics import ChannelStatistics
from ._stream import ChannelStream
from .protocols.errors import Reason

ABANDONED = Reason("channel_abandoned", "the channel was abandoned, not closed")


@final
class Channel(Sending, Receiving, trio.abc.Channel[Any]):
    """An ordered, flow-controlled, two-way stream of messages. See `Connection.open_channel`."""

    def __repr__(self) -> str:
        return f"<messenger.Channel {self.name!r} with {self._engine.terms.name!r}>"

    def statistics(self) -> ChannelStatistics:
        out = self._outbound
        return ChannelStatistics(
            out.sent, out.acknowledged, out.credit + out.room, len(self._inbox)
        )

    def as_stream(self) -> trio.abc.HalfCloseableStream:
        """The channel as a byte stream. Use one or the other from then on."""
        terms = self._engine.terms
        return ChannelStream(self, min(terms.window // 4, terms.max_message_size, 1 << 20))

    async def aclose(self) -> None:
        """Deliver what was sent, and discard unread input. The peer gets `trio.EndOfChannel`.

        Raises `CloseTimeout`, or why delivery failed if no other call has said so. If it is
        cancelled, the channel is abandoned and the peer gets an error.
        """
        if self._closed:
            return await checkpoint()
        try:
            await checkpoint_if_cancelled()
            self._close()
            self._hurry()
            deadline = trio.current_time() + self._engine.node.settings.close_timeout
            await self._await_messages(deadline)
            self._report_loss()
            await self._await_end(deadline)
        except BaseException:
            self._close(ABANDONED)
            raise
        return await self._pace.rest()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exc_value is None or isinstance(exc_value, trio.EndOfChannel):
            await self.aclose()
        elif not self._closed:
            self._close(ABANDONED)

    def _close(self, failure: Reason | None = None) -> None:
        """Close without waiting. What was sent is still delivered while the connection lasts."""
        self._closed = True
        self._reported |= failure is not None
        self._engine.channels.close(self._flow, failure)
        self._engine.flush_soon()

    async def _await_messages(self, deadline: float) -> None:
        out = self._outbound
        with trio.move_on_at(deadline):
            return await self._until(lambda: out.acknowledged == out.sent or out.stopped)
        raise self._too_slow()

    async def _await_end(self, deadline: float) -> None:
        def done() -> object:
            return self._outbound.finished or self._outbound.stopped

        if not (done() or await self._engine.see_off(deadline, lambda: self._until(done))):
            raise self._too_slow()

    def _too_slow(self) -> CloseTimeout:
        detail = f"channel {self.name!r} was not delivered within close_timeout"
        remedy = "Check that the peer is receiving, or raise close_timeout."
        out, reason = self._outbound, Reason("close_timeout", detail, remedy)
        return CloseTimeout(reason, out.acknowledged, out.sent - out.acknowledged)

    def _report_loss(self) -> None:
        if self._outbound.stopped and self._has_news():
            raise self._broken(self._outbound.stopped)
