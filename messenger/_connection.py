"""Connections."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Self, final

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ._channel import Channel
from ._channel_base import RESERVED
from ._errors import ClosedError, ConfigError
from ._paths import Paths
from ._statistics import ConnectionStatistics, Peer, RailEvent
from .protocols.channels import Flow
from .protocols.errors import Reason
from .protocols.session import CLOSED

_Queue = tuple[trio.MemorySendChannel[Channel], trio.MemoryReceiveChannel[Channel]]


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or len(name) > 255 or not name.isprintable():
        raise ConfigError(f"the name of {what} is up to 255 printable characters, not {name!r}")


def _family(name: str) -> str:
    """Which of our own layers a channel is for: "rpc" for "messenger.rpc.call", or else ""."""
    return name.split(".")[1] or "?" if name.startswith(RESERVED) else ""


@final
class Connection(trio.abc.AsyncResource):
    """The lasting relation between two messengers. It outlives any socket or queue pair."""

    def __init__(self, paths: Paths) -> None:
        self._paths, self._engine = paths, paths.engine
        self._backlogs: dict[str, _Queue] = {}
        self._closed = False
        self._engine.on_opened = self._on_opened
        paths.when_ended.append(self._close_backlogs)
        paths.connection = self

    @property
    def peer(self) -> Peer:
        return self._paths.board.peer

    def __repr__(self) -> str:
        return f"<messenger.Connection to {self.peer.name!r}>"

    def statistics(self) -> ConnectionStatistics:
        engine, rails = self._engine, self._paths.board.statistics()
        return ConnectionStatistics(
            self.peer, rails, len(engine.channels.flows), engine.terms.encrypt
        )

    def rail_events(self) -> AsyncIterator[RailEvent]:
        """Each change of a rail's state or reason, from this call until the connection ends."""
        return self._paths.board.events.follow()

    async def open_channel(self, name: str, priority: int = 0) -> Channel:
        """Make a new channel, without waiting for the peer. A higher priority goes first."""
        await checkpoint_if_cancelled()
        check_name(name, "a channel")
        if name.startswith(RESERVED):
            raise ConfigError(
                f"channel names that begin {RESERVED!r} are reserved. Choose another."
            )
        if not isinstance(priority, int) or abs(priority) >= 1 << 31:
            raise ConfigError(f"a priority is a 32-bit integer, not {priority!r}")
        channel = self._open(name, int(priority))
        await self._engine.node.pace.rest()
        return channel

    def _open(self, name: str, priority: int = 0) -> Channel:
        """As `open_channel`, for our own layers too."""
        engine = self._engine
        self._check_open()
        if reason := engine.reason or engine.channels.excess(opened_by_peer=False):
            raise engine.error(reason)
        engine.flush_soon()
        return Channel(engine, engine.channels.open(name, priority))

    async def accept_channel(self) -> Channel:
        """The next channel that the peer opened. Raises `trio.EndOfChannel` after a clean close."""
        return await self._accept("")

    async def _accept(self, family: str) -> Channel:
        self._check_open()
        try:
            channel = await self._backlog(family)[1].receive()
        except trio.EndOfChannel:
            self._check_open()
            if (reason := self._engine.reason) and reason.code != CLOSED.code:
                raise self._engine.error(reason) from None
            raise
        self._engine.channels.backlog -= 1
        return channel

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Channel:
        try:
            return await self.accept_channel()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the connection to {self.peer.name!r} is closed")

    def _backlog(self, family: str) -> _Queue:
        if family not in self._backlogs:
            self._backlogs[family] = trio.open_memory_channel[Channel](math.inf)
            if self._engine.ended.is_set():
                self._backlogs[family][0].close()
        return self._backlogs[family]

    def _on_opened(self, flow: Flow) -> None:
        channel = Channel(self._engine, flow)
        if self._closed:
            channel._close()
        else:
            self._backlog(_family(flow.name))[0].send_nowait(channel)

    def _close_backlogs(self) -> None:
        for sender, _ in self._backlogs.values():
            sender.close()

    async def wait_closed(self) -> Reason:
        """Wait for the end, and say why. The code is "closed" if either end closed it cleanly."""
        await self._engine.ended.wait()
        assert self._engine.reason
        return self._engine.reason

    async def aclose(self) -> None:
        """Close every channel as `Channel.aclose` does, and then the connection.

        If that fails or is cancelled, the connection is aborted and the peer gets an error.
        """
        if self._closed:
            return await self._engine.ended.wait()
        try:
            await checkpoint_if_cancelled()
            await self._close_cleanly()
        finally:
            self._abort("it was not closed in time")
        return await checkpoint()

    async def _close_cleanly(self) -> None:
        engine = self._engine
        channels = self._shut(None)
        engine.session.ask_for_acknowledgement()
        engine.flush()
        deadline = trio.current_time() + engine.node.settings.close_timeout
        for channel in channels:
            await channel._await_messages(deadline)
        for channel in channels:
            await channel._await_end(deadline)
            if not channel._outbound.finished and engine.session.peer_hung_up:
                break
        else:
            self._paths.board.closing = True
            engine.tell("close")
            await engine.see_off(deadline, engine.ended.wait)
        # A clean end of the connection is one of each channel, unless the peer knows better.
        if not any(each._outbound.was_reset and not each._outbound.finished for each in channels):
            engine.end(CLOSED)
        for flow in list(engine.unreported):
            flow.owner._report_loss()

    def _shut(self, failure: Reason | None) -> list[Channel]:
        """Refuse further use. Return the channels that this closed, or that are still closing."""
        engine = self._engine
        engine.flush()  # so that every flow has its channel
        self._closed = True
        self._close_backlogs()
        channels: list[Channel] = [flow.owner for flow in engine.channels.flows.values()]
        for channel in channels:
            if failure:
                channel._closed = True
                channel._inbox.clear()
            elif not channel._closed:
                channel._close()
        engine.flush()
        return channels

    def _abort(self, why: str) -> None:
        reason = Reason("aborted", f"{self._engine.node.name} aborted the connection: {why}")
        self._shut(reason)
        self._engine.end(reason)

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exc_type is None:
            await self.aclose()
        else:
            self._abort(f"its owner left by {exc_type.__name__}")
