"""All that a dispatcher knows of one peer, and how it keeps one connection to it.

Either end dials when it has something to send. When dials cross, an end yields to the other's hello
unless its own is already out and its name sorts first. No message is sent before both greetings, so
the connection that loses carries none.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import trio

from .._api.layer import FAILURES, Connection, Messenger, abort, protected
from .._errors import ClosedError, DecodeError, PeerRestarted
from ..protocols.dispatch import HELLO, NORMAL, WAIT, WELCOME, Greeting
from ..protocols.errors import ProtocolError
from ._channels import DispatchChannels
from ._connection import SessionConnection
from ._handlers import Handlers
from ._outbox import Outbox, Policy

Callback = Callable[[str], object]
_FIRST_WAIT, _MAX_WAIT = 0.05, 5.0
_REPLACED = "another connection takes its place"
_serials = itertools.count(1)


@dataclass(slots=True)
class SessionContext:
    """What the sessions of one dispatcher share."""

    messenger: Messenger
    addresses: Mapping[str, str]
    handlers: Handlers
    on_connect: Callback | None
    on_reset: Callback | None
    on_restart: Callback | None
    nursery: trio.Nursery = field(init=False)
    sessions: dict[str, Session] = field(default_factory=dict)


@protected
class Session:
    """The queues and numbers for one peer, which outlive its connections. For its `Dispatcher`."""

    def __init__(self, context: SessionContext, name: str, policy: Policy) -> None:
        self._context, self._name, self.policy = context, name, policy
        self.outboxes = [Outbox(policy.max_queued), Outbox(policy.max_queued)]
        self._cookie = next(_serials)
        self._connection: SessionConnection | None = None
        self._last_connection: SessionConnection | None = None  # whose input may be unhandled

        self._incarnation: int | None = None
        self._former: deque[int] = deque(maxlen=16)
        self._theirs: Greeting | None = None
        self._taken = [0, 0]

        self._dialling: object = None  # stands for the one task that may dial
        self._greeted: DispatchChannels | None = None  # on which our hello has yet to be answered
        self._wait = 0.0
        self._ended = False
        self._awaiting_connection = trio.lowlevel.ParkingLot()
        self._wanted = 0

    # Dialling

    def dial_if_needed(self) -> None:
        """Dial, if there is need."""
        if not (self._connection or self._dialling or self._ended) and self._needs_connection():
            self._dialling = object()
            self._context.nursery.start_soon(self._keep_dialling, self._dialling)

    async def connection(self) -> Connection | None:
        """The one that carries the session, once there is one. None if the session ends first."""
        self._wanted += 1
        try:
            self.dial_if_needed()
            while not self._connection and not self._ended:
                await self._awaiting_connection.park()
        finally:
            self._wanted -= 1
        return self._connection.channels.connection if self._connection else None

    def _needs_connection(self) -> bool:
        if self._name not in self._context.addresses:
            return False
        # A peer that cannot dial us has no other way to deliver what it holds.
        waits_for_us = self._theirs is not None and not self._theirs.can_dial
        has_queue = any(outbox.backlog.messages for outbox in self.outboxes)
        return waits_for_us or has_queue or self._wanted > 0

    async def _keep_dialling(self, turn: object) -> None:
        """This is told to stop and not cancelled: half a `connect` leaves the peer waiting."""
        while self._dialling is turn:
            await trio.sleep(self._wait)
            if self._dialling is not turn or not self._needs_connection():
                break
            self._wait = min(2 * self._wait or _FIRST_WAIT, _MAX_WAIT)
            try:
                await self._dial(turn)
            except ClosedError:
                break
            except FAILURES as error:
                if self._dialling is turn:
                    self._context.handlers.warn(f"cannot reach {self._name}: {error}")
                    if self.policy.lossy:
                        self.drop("it cannot be reached")
        if self._dialling is turn:
            self._dialling = None

    async def _dial(self, turn: object) -> None:
        context, channels = self._context, None
        connection = await context.messenger.connect(context.addresses[self._name], name=self._name)
        try:
            if self._dialling is not turn:
                return
            self._greeted = channels = DispatchChannels.open(connection)
            channels.send_control(self._greeting(HELLO))
            answer = Greeting.from_wire(await channels.receive_control(), WELCOME, WAIT)
            if self._greeted is channels and answer.kind == WELCOME:
                self._greeted = None
                if not self._renew_for(channels.peer.incarnation):
                    self._adopt(channels, answer)
        finally:
            if self._greeted is channels:
                self._greeted = None
            if not (self._connection and self._connection.channels is channels):
                abort(connection, _REPLACED)

    def _stop_dialling(self) -> None:
        if self._greeted:
            abort(self._greeted.connection, _REPLACED)
        self._dialling = self._greeted = None

    # Greeting

    def _greeting(self, kind: int) -> bytes:
        can_dial = self._name in self._context.addresses
        return Greeting(kind, self._cookie, next(_serials), can_dial).to_wire()

    def on_hello(self, channels: DispatchChannels, hello: Greeting) -> bool:
        """Answer, and say whether the connection was taken."""
        incarnation, theirs = channels.peer.incarnation, self._theirs
        overtaken = incarnation == self._incarnation and theirs and hello.serial < theirs.serial
        crossed = self._greeted and self._greeted.peer == channels.peer
        if overtaken or (crossed and self._context.messenger.name < self._name):
            channels.send_control(self._greeting(WAIT))
            return False
        self._renew_for(incarnation)
        channels.send_control(self._greeting(WELCOME))
        self._adopt(channels, hello)
        return True

    def _renew_for(self, incarnation: int) -> bool:
        """Two processes that share a name may take turns. One that returns was forgotten."""
        if incarnation not in self._former:
            return False
        self._former.remove(incarnation)
        if self._theirs:
            self._reset(restarted=True)
        self._cookie = next(_serials)
        return True

    def _adopt(self, channels: DispatchChannels, theirs: Greeting) -> None:
        self._stop_dialling()
        if self._theirs and channels.peer.incarnation != self._incarnation:
            self._reset(restarted=True)
        elif self._theirs and theirs.cookie != self._theirs.cookie:
            self._reset(restarted=False)
        # What is unread on the last connection will be sent again, if the peer still has it.
        if former := self._last_connection if self._theirs else self._connection:
            former.stop(_REPLACED)
        if not self._theirs:
            self._notify_user(self._context.on_connect)
        self._incarnation, self._theirs = channels.peer.incarnation, theirs
        connection = SessionConnection(channels, self.outboxes, self._taken, self._context.handlers)
        self._connection = self._last_connection = connection
        self._awaiting_connection.unpark_all()
        connection.start_reading(self._context.nursery)
        self._context.nursery.start_soon(self._carry, connection)

    # Ending

    async def _carry(self, connection: SessionConnection) -> None:
        began = trio.current_time()
        failure = await connection.run()
        if self._connection is not connection:
            return
        self._connection = None
        if isinstance(failure, ProtocolError | DecodeError):
            self._context.handlers.warn(f"dropped the connection to {self._name}: {failure}")
            connection.stop(str(failure))
        if trio.current_time() - began > _MAX_WAIT:
            self._wait = 0.0
        restarted = isinstance(failure, PeerRestarted)
        if restarted or self.policy.lossy:
            self._reset(restarted=restarted)
        if self.policy.lossy:
            self._end()
        self.dial_if_needed()

    def _reset(self, *, restarted: bool) -> None:
        """The peer has forgotten us. To send again what it may have handled could repeat it."""
        for outbox in self.outboxes:
            outbox.give_up(everything=False)
        if restarted and self._incarnation is not None:
            self._former.append(self._incarnation)
        self._theirs, self._taken = None, [0, 0]
        self._notify_user(self._context.on_restart if restarted else self._context.on_reset)

    def _notify_user(self, callback: Callback | None) -> None:
        if callback:
            context = self._context
            job = partial(context.handlers.call, callback, self._name)
            context.handlers.in_turn(context.nursery, self._name, NORMAL, job)

    def drop(self, why: str) -> None:
        """As `mark_down`, when the user has not asked for it."""
        if not self._ended:
            self.mark_down(why)
            self._notify_user(self._context.on_reset)

    def mark_down(self, why: str) -> None:
        self._end()
        if self._last_connection:
            self._last_connection.stop(why)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._end()

    def _end(self) -> None:
        self._ended, self._connection = True, None
        del self._context.sessions[self._name]
        self._stop_dialling()
        self._awaiting_connection.unpark_all()
        for outbox in self.outboxes:
            outbox.give_up(everything=True)
