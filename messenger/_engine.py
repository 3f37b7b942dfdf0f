"""Drives one connection's `Session`: moves its records over links, and wakes its tasks.

Nothing here awaits while the session is half updated, so any task may read or write any rail. A
task that waits for a message does so itself; each rail's own task covers the rest of the time.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import trio

from ._codec import Codec
from ._errors import ChannelBroken, ConnectionLost, PeerRestarted
from ._log import log
from ._memory import allocate
from ._node import Node
from ._tasks import Line
from .protocols.channels import Channels, Flow, Limits
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Hello
from .protocols.health import Timeouts
from .protocols.rail import Rail
from .protocols.records import Body
from .protocols.session import CLOSED, Dropped, Ended, Hastened, Session, Told, Write
from .transports.link import Link, LinkError

_READS_PER_TURN = 16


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
                for flow in changed:
                    if flow.owner is None:
                        self.on_opened(flow)
                    else:
                        flow.owner._wake()
                changed.clear()
            if not session.events:
                return
            self._handle(session.events.pop(0))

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
                try:
                    self._observer.on_told(message)
                except Exception as error:
                    self.fail(error)
            case _:
                self._observer.on_rerouted()

    def poll(self) -> None:
        """A task is about to wait for input. Write what is queued, and look for the answer."""
        self._corked = False
        if self.flush_is_due:
            self.flush()
        if not self._read_carriers():
            self.node.pace.spin(self._read_carriers)

    def _read_carriers(self) -> bool:
        for rail in self.session.carriers:
            if rail.owner.read():
                self.flush()
                return True
        return False

    def _tick(self) -> None:
        session = self.session
        for rail in session.rails[:]:
            if rail.flight:  # judge no rail before hearing it out
                rail.owner.read()
        if not self.reason:
            session.heartbeat = self.node.heartbeat
            session.tick(self._now())
            self._corked = False
            self.flush()
            self.node.timer.set(self._tick, session.deadline)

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
        for rail, head, body, _ in self.session.end(reason, self._now()):
            rail.owner.send(head, body, None)
        for rail in rails:
            rail.owner.close()
        for scope in self._scopes:
            scope.cancel()
        self.node.timer.set(self._tick, math.inf)
        self.flush()
        self.ended.set()
        self._observer.on_ended(reason)

    def error(self, reason: Reason, acknowledged: int = 0, in_doubt: int = 0) -> ChannelBroken:
        if reason is not self.reason or reason.code == CLOSED.code:
            return ChannelBroken(reason, acknowledged, in_doubt)
        kind = PeerRestarted if reason.code == "peer_restarted" else ConnectionLost
        return kind(reason, acknowledged, in_doubt)


class Pump:
    """Joins a rail to its link."""

    def __init__(self, engine: Engine, rail: Rail, link: Link) -> None:
        self._engine, self._rail, self._link = engine, rail, link
        self._session, self._reader, self._now = engine.session, rail.reader, engine.node.now
        self._unsent: tuple[bytes, Body, Write | None] | None = None
        self._writer: Line | None = None
        self._open = True

    def send(self, head: bytes, body: Body, write: Write | None) -> None:
        try:
            if write is None or write[0].view is None or self._link.write(*write[1]):
                sent = self._link.send(head, body) - len(head)
                if sent == len(body):
                    return
                write = None
                head, body = (head[sent:], body) if sent < 0 else (b"", memoryview(body)[sent:])
        except LinkError as error:
            # The peer's last words may be waiting to be read, and they say more than this does.
            self._rail.blocked = True
            self._engine.node.pace.soon(lambda: self._drain_and_drop(reason))
            reason = error.reason
            return
        self._unsent, self._rail.blocked = (head, body, write), True
        if self._writer:
            self._writer.wake()
        elif not self._engine.reason:
            self._writer = Line()
            self._engine.spawn(self._keep_writing, self._writer)

    def _drain_and_drop(self, reason: Reason) -> None:
        for _ in range(_READS_PER_TURN):
            self.read()
        self._engine.drop_rail(self._rail, reason)
        self._engine.flush()

    async def _keep_writing(self, line: Line) -> None:
        task = line.join()
        while self._open:
            if self._unsent is None:
                await line.sleep(task)
                continue
            try:
                await self._link.wait_writable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `send` will meet it too
            if self._unsent:
                unsent, self._unsent, self._rail.blocked = self._unsent, None, False
                self.send(*unsent)
                del unsent
                self._engine.flush()

    def read(self) -> int:
        """Read once, and return how many bytes came, or -1 if the rail failed. Then `flush`."""
        try:
            count = self._link.receive_into(self._reader.room)
            if count and not self._rail.dropped:
                self._session.receive(self._rail, count, self._now())
        except LinkError as error:
            self._engine.drop_rail(self._rail, error.reason)
            return -1
        except Exception as error:
            self._engine.fail(error)
            return -1
        return count

    async def keep_reading(self) -> None:
        engine, changed = self._engine, self._engine.channels.changed
        while self._open:
            try:
                await self._link.wait_readable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `read` will meet it too
            for _ in range(_READS_PER_TURN):
                if self.read() <= 0 or changed:
                    break
            engine.flush()

    def close(self) -> None:
        if self._open:
            self._open, self._unsent = False, None
            self._engine.node.rail_count -= 1
            self._link.close()
            if self._writer:
                self._writer.wake()
