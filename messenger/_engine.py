"""Drives one connection's `Session`: moves its records over links, and wakes its tasks.

Nothing here awaits while the session is half updated, so any task may read or write any rail. A
task that waits for a message does so itself; each rail's own task covers the rest of the time.
"""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import trio

from ._codec import Codec
from ._errors import ChannelBroken, ConnectionLost, PeerRestarted
from ._log import log
from ._memory import allocate
from ._node import Node
from ._pump import Pump
from .protocols.channels import Channels, Flow, Limits
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Hello
from .protocols.health import Timeouts
from .protocols.outbound import Outbound
from .protocols.rail import Rail
from .protocols.session import CLOSED, Dropped, Ended, Hastened, Session, Told
from .transports.link import Link

_MOURNING = 5.0


class Observer(Protocol):
    def on_told(self, message: list[Any]) -> None: ...
    def on_dropped(self, rail: Rail, reason: Reason) -> None: ...
    def on_rerouted(self) -> None: ...
    def on_ended(self, reason: Reason) -> None: ...


class Engine:
    on_opened: Callable[[Flow], None]

    def __init__(self, node: Node, terms: Hello, observer: Observer, *, dialler: bool) -> None:
        settings = node.settings
        self.node, self.terms, self._observer = node, terms, observer
        self.codec = Codec(terms)
        limits = Limits(
            terms.window, terms.max_message_size, settings.max_channels, settings.channel_backlog
        )
        timeouts = Timeouts(
            settings.heartbeat,
            settings.rail_timeout,
            settings.peer_timeout,
            settings.reconnect_timeout,
        )
        self.channels = Channels(limits, allocate, dialler=dialler)
        self.session = Session(self.channels, timeouts)
        self.reason: Reason | None = None
        """Why the connection ended."""
        self.ended = trio.Event()
        self.unreported: dict[Flow, None] = {}
        """Some channels whose messages were lost, and whose users have not been told."""
        self.flush_is_due = False
        self._corked = False
        self._scopes: set[trio.CancelScope] = set()
        self._now = node.now

    def spawn(self, job: Callable[..., Awaitable[None]], *args: object) -> trio.CancelScope:
        """Run it until the connection ends. Its failure is the connection's and goes no further."""
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    await job(*args)
            except Exception as error:
                self.fail(error)
            finally:
                self._scopes.discard(scope)

        self._scopes.add(scope)
        self.node.nursery.start_soon(run, name=job)
        return scope

    def add_rail(self, rail: Rail, link: Link) -> None:
        rail.owner = Pump(self, rail, link)
        self.node.rail_count += 1
        self.session.add_rail(rail, self._now())
        self.spawn(rail.owner.keep_reading)

    def drop_rail(self, rail: Rail, reason: Reason) -> None:
        self.session.drop_rail(rail, reason, self._now())

    def tell(self, *message: object) -> None:
        self.session.tell(*message)
        self.flush_soon()

    def kick(self) -> None:
        """Something was queued. Write it at once if we were idle, or else let more join it."""
        if self._corked:
            self.flush_soon()
        else:
            self._corked = True
            self.flush()

    def send(self, outbound: Outbound, data: bytes, kind: int) -> bool:
        """Commit a small message, as `Outbound.push` and then `kick` would."""
        session = self.session
        if not (self._corked or self.flush_is_due) and (
            record := session.transmit_alone(outbound, data, kind, self._now())
        ):
            self._corked = True
            record[0].owner.send(record[1], record[2], None)
            if session.events:
                self.flush()
            return True
        if not outbound.push(data, kind):
            return False
        if not self.flush_is_due:
            self.kick()
        return True

    def flush_soon(self) -> None:
        if not self.flush_is_due:
            self.flush_is_due = True
            self.node.pace.soon(self._flush_if_due)

    def _flush_if_due(self) -> None:
        if self.flush_is_due:
            self._corked = False
            self.flush()

    def flush(self) -> None:
        """Write all that can be written, and act on all that has happened."""
        self.flush_is_due = False
        session, changed, now = self.session, self.channels.changed, self._now()
        while True:
            while record := session.transmit(now):
                rail, head, body, write = record
                rail.owner.send(head, body, write)
            if changed:
                self._wake_channels()
            if not session.events:
                return
            try:
                self._handle(session.events.pop(0))
            except Exception as error:
                self.fail(error)

    def _handle(self, event: object) -> None:
        if self.reason and not isinstance(event, Dropped):
            return
        match event:
            case Hastened():
                self.node.timer.set(self._tick, self.session.deadline)
            case Dropped(rail, reason):
                rail.owner.close()
                if not self.reason:
                    self._observer.on_dropped(rail, reason)
            case Ended(reason):
                self.end(reason)
            case Told(message):
                self._observer.on_told(message)
            case _:
                for rail in self.session.rails:
                    if rail.stalled is not None:
                        rail.owner.let_go()
                self._observer.on_rerouted()

    def poll(self) -> bool:
        """A task is about to wait for input. Write what is queued, and say if anything comes."""
        self._corked = False
        if self.flush_is_due:
            self.flush()
            if self.reason:
                return True
        return self._read_carriers() or self.node.pace.spin(self._read_carriers)

    def _read_carriers(self) -> bool:
        session = self.session
        for rail in session.carriers:
            if rail.owner.read():
                if session.has_work():
                    self.flush()
                else:
                    self._wake_channels()
                return True
        return False

    def _wake_channels(self) -> None:
        for flow in self.channels.changed:
            if flow.owner is None:
                self.on_opened(flow)
            else:
                flow.owner._wake()
        self.channels.changed.clear()

    def _tick(self) -> None:
        session = self.session
        for rail in session.rails[:]:
            if rail.flight:  # judge no rail before hearing it out
                rail.owner.read()
        if not self.reason:
            session.heartbeat = self.node.heartbeat
            try:
                session.tick(self._now())
            except Exception as error:
                return self.fail(error)
            self._corked = False
            self.flush()
            self.node.timer.set(self._tick, session.deadline)
        return None

    def fail(self, error: Exception) -> None:
        if isinstance(error, ProtocolError):
            self.end(Reason("protocol_error", str(error), "Check that both ends are up to date."))
        elif isinstance(error, MemoryError):
            self.end(Reason("no_memory", "a message does not fit", "Lower max_message_size."))
        else:
            log.error("%s: a connection failed", self.node.name, exc_info=error)
            self.end(Reason("internal_error", repr(error), "Please report this, with the log."))

    def end(self, reason: Reason) -> None:
        """End the connection now, and tell the peer why if any rail will take it."""
        if self.reason:
            return
        self.reason, rails = reason, self.session.rails
        for scope in self._scopes:
            scope.cancel()
        for rail in rails:
            rail.owner.let_go()
        for rail, head, body, _ in self.session.end(reason, self._now()):
            if os.getpid() == self.node.pid:
                rail.owner.part(head + body)
            else:  # a forked child must not speak for its parent, or use its nonces
                rail.owner.close()
        self.node.timer.set(self._tick, math.inf)
        self.flush()
        self.ended.set()
        self._observer.on_ended(reason)

    async def see_off(self, deadline: float, wait: Callable[[], Awaitable[object]]) -> bool:
        """Wait for the end of a close. Return False if the deadline passes first.

        A peer that seems to have died is given only a few seconds, since it holds every message.
        """
        with trio.move_on_at(deadline):
            while True:
                with trio.move_on_after(_MOURNING):
                    await wait()
                    return True
                if self.session.peer_hung_up:
                    return True
        return False

    def error(self, reason: Reason, acknowledged: int = 0, in_doubt: int = 0) -> ChannelBroken:
        if reason is not self.reason or reason.code == CLOSED.code:
            return ChannelBroken(reason, acknowledged, in_doubt)
        kind = PeerRestarted if reason.code == "peer_restarted" else ConnectionLost
        return kind(reason, acknowledged, in_doubt)
