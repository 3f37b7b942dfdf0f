"""Dispatchers."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Literal, TypeVar, final

import trio

from .._api.layer import (
    FAILURES,
    Buffer,
    Connection,
    Encoder,
    Messenger,
    Region,
    RemoteRegion,
    abort,
    check_share,
    fail,
    protected,
    protected_context,
)
from .._errors import ClosedError, ConfigError, ConnectionLost, DecodeError, EncodeError
from .._statistics import Peer
from ..protocols.dispatch import HELLO, NORMAL, URGENT, Greeting
from ..protocols.errors import MessengerError, ProtocolError, Reason
from ._channels import DispatchChannels
from ._handlers import Handlers, Sender
from ._messages import type_of
from ._outbox import Outbox, Policy
from ._session import Session, SessionContext

F = TypeVar("F", bound=Callable[[Sender, Any], object])
_LOSSLESS, _LOSSY = Policy(), Policy(lossy=True)
_PEER_TIMEOUT = 5.0  # with a lossy peer whose queue is full, or a dialler that was told to wait


class UnknownPeer(MessengerError, LookupError):
    """A message is for a peer that has no address here, and has not connected."""


@final
@protected
class Dispatcher:
    """Sends messages to peers by name, and hands those that come to their handlers.

    `addresses` is read at each dial, so it may change. `policies` goes by a peer's kind: its name
    up to the first dot. With no policy, a peer is lossless if it has an address, and else lossy.

    Each callback is given the peer's name, in order with that peer's messages. `on_connect` begins
    a session. `on_reset` ends one that was forgotten or dropped, and `on_restart` one whose peer
    is now another process.
    """

    def __init__(
        self,
        messenger: Messenger,
        addresses: Mapping[str, str] | None = None,
        *,
        policies: Mapping[str, Policy] | None = None,
        on_connect: Callable[[str], object] | None = None,
        on_reset: Callable[[str], object] | None = None,
        on_restart: Callable[[str], object] | None = None,
    ) -> None:
        self._policies = dict(policies or {})
        if not all(isinstance(each, Policy) for each in self._policies.values()):
            raise ConfigError(
                'policies maps kinds to policies, as in {"client": Policy(lossy=True)}'
            )
        self._messenger, self._handlers = messenger, Handlers(messenger.name)
        addresses = {} if addresses is None else addresses
        self._context = SessionContext(
            messenger, addresses, self._handlers, on_connect, on_reset, on_restart
        )
        self._encoder = Encoder(messenger)
        limit = (self._policy(messenger.name) or _LOSSLESS).max_queued
        self._own = [Outbox(limit), Outbox(limit)]
        self._started = self._stopped = False

    def __repr__(self) -> str:
        return f"<messenger.dispatch.Dispatcher {self._messenger.name!r}>"

    def handler(self, message_type: type[Any]) -> Callable[[F], F]:
        """Register `function(sender, message)`, plain or async.

        One peer's messages are handled one at a time and in order; its urgent ones likewise, apart.
        """

        def register(function: F) -> F:
            self._handlers.add(message_type, function)
            return function

        return register

    async def send(self, peer: str, message: object) -> None:
        """Queue a message, and wait only for room. If this is cancelled, nothing is sent."""
        kind = type_of(type(message), EncodeError)
        parts = await self._encoder.encode(kind.to_wire(message), peer)
        self._check_running()
        lane = URGENT if kind.urgent else NORMAL
        if peer == self._messenger.name:
            await self._own[lane].put(parts)
        elif session := self._context.sessions.get(peer) or self._begin(peer):
            if not session.outboxes[lane].put_nowait(parts):
                with trio.move_on_after(
                    _PEER_TIMEOUT if session.policy.lossy else math.inf
                ) as waiting:
                    await session.outboxes[lane].put(parts)
                if waiting.cancelled_caught:
                    self._handlers.warn(f"dropped {peer}, which is lossy and takes no messages")
                    session.drop("it was too slow")
            session.dial_if_needed()
        self._check_running()

    async def flush(self, peer: str) -> None:
        """Wait until the peer has begun to handle all that is queued for it.

        Raises `ConnectionLost` if some of that is dropped first.
        """
        await trio.lowlevel.checkpoint()
        self._check_running()
        session = self._context.sessions.get(peer)
        if session is None and peer != self._messenger.name:
            return
        if session:
            session.dial_if_needed()  # its address may be new
        normal, urgent = session.outboxes if session else self._own
        with normal.watch() as wait_normal, urgent.watch() as wait_urgent:
            if not (await wait_normal() and await wait_urgent()):
                detail = f"the session with {peer} ended before it had taken every message"
                raise ConnectionLost(Reason("session_reset", detail, "Send again what matters."))

    @protected_context
    async def share(
        self, peer: str, region: Region | Buffer, access: Literal["r", "w", "rw"]
    ) -> AsyncIterator[RemoteRegion]:
        """As `Connection.share`, on the connection to a peer. It waits until there is one.

        The handle does not outlive that connection, though the session may.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_running()
        check_share(region, access)
        if peer == self._messenger.name:
            raise ConfigError("a daemon cannot share a region with itself. Use the buffer.")
        session = self._context.sessions.get(peer) or self._begin(peer)
        if not (connection := await session.connection() if session else None):
            self._check_running()
            detail = f"the session with {peer} has ended"
            raise ConnectionLost(Reason("session_reset", detail, "Share it again in the next."))
        async with connection.share(region, access) as handle:
            yield handle

    def mark_down(self, peer: str) -> None:
        """Forget a peer: close its connection, and drop its messages both ways.

        A handler that is running goes on. The next message, either way, begins a new session.
        """
        if session := self._context.sessions.get(peer):
            session.mark_down("it marked this end down")

    async def serve(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until cancelled. This accepts all the messenger's connections.

        What is still queued then is dropped, so `flush` first.
        """
        if self._started:
            raise ConfigError("a dispatcher serves only once. Make another.")
        self._started = True
        async with trio.open_nursery() as self._context.nursery:
            nursery = self._context.nursery
            try:
                for outbox in self._own:
                    nursery.start_soon(self._deliver_own, outbox)
                task_status.started()
                if self._messenger.address is None:
                    await trio.sleep_forever()
                async for connection in self._messenger:
                    nursery.start_soon(self._answer, connection)
                nursery.cancel_scope.cancel()
            finally:
                self._stopped = True
                for session in list(self._context.sessions.values()):
                    session.close()
                for outbox in self._own:
                    outbox.give_up(everything=True)

    def _check_running(self) -> None:
        if self._stopped:
            raise ClosedError(f"the dispatcher of {self._messenger.name!r} has stopped")
        if not self._started:
            raise ConfigError("the dispatcher is not serving. Use `await nursery.start(d.serve)`.")

    def _policy(self, name: str) -> Policy | None:
        default = _LOSSLESS if name in self._context.addresses else None
        return self._policies.get(name.partition(".")[0], default)

    def _begin(self, name: str) -> Session | None:
        """A session for sending. None for a lossy peer that has gone, which is no mistake."""
        if name in self._context.addresses:
            return self._new_session(name)
        if isinstance(name, str) and (policy := self._policy(name)) and policy.lossy:
            return None
        raise UnknownPeer(f"{name!r} has not connected, and has no address. Add it to addresses.")

    def _new_session(self, name: str) -> Session:
        session = Session(self._context, name, self._policy(name) or _LOSSY)
        self._context.sessions[name] = session
        return session

    async def _answer(self, connection: Connection) -> None:
        name, taken, why = connection.peer.name, False, "its dispatcher has no use for it"
        try:
            channels = await DispatchChannels.accept(connection)
            hello = Greeting.from_wire(await channels.receive_control(), HELLO)
            await trio.lowlevel.checkpoint_if_cancelled()
            if name == self._messenger.name:
                raise ProtocolError("it has the name of this daemon")
            session = self._context.sessions.get(name) or self._new_session(name)
            if not (taken := session.on_hello(channels, hello)):
                with trio.move_on_after(_PEER_TIMEOUT):  # for the dialler to read our answer
                    await connection.wait_closed()
        except (ProtocolError, DecodeError) as error:
            self._handlers.warn(f"refused {name}: {error}")
            why = str(error)
        except FAILURES:
            pass  # the dialler has gone
        except Exception as error:
            fail(connection, error)
        finally:
            if not taken:
                abort(connection, why)

    async def _deliver_own(self, outbox: Outbox) -> None:
        ourselves = Peer(self._messenger.name, self._messenger.incarnation)
        while True:
            number, parts = await outbox.next_from(0)
            outbox.on_taken(number + 1)
            try:
                message = self._encoder.decode(parts)
            except DecodeError as error:
                self._handlers.dropped("to itself", error)
            else:
                await self._handlers.deliver(ourselves, message)
                del message
            del parts
            await self._encoder.checkpoint()
