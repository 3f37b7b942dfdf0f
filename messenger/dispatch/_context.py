"""What the sessions of one dispatcher share."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import trio

from .._api.layer import Encoder, Messenger, identify, observer_of, size_of
from .._errors import ClosedError, ConfigError, EncodeError
from .._statistics import Peer
from ..protocols.dispatch import NORMAL, REPLY, URGENT, Envelope, Profile, WaitProbe
from ._handlers import Handlers, OnError
from ._messages import type_of
from ._policy import LOSSLESS, LOSSY, Policies, Policy
from ._queue import SendQueue
from ._turns import SourceLane, Turn, Turns
from ._waits import WaitGraph

Callback = Callable[[str], object]
_ANSWER_TIME = 2.0  # for the process at an address in the map


@dataclass(frozen=True, slots=True)
class Callbacks:
    on_connect: Callback | None
    on_reset: Callback | None
    on_restart: Callback | None
    on_down: Callback | None
    on_error: OnError | None


class Recipient(Protocol):
    """A peer's session, or the dispatcher itself."""

    @property
    def queue(self) -> SendQueue: ...

    async def put(self, lane: int, envelope: Envelope, type_name: str) -> None: ...


class Reader(Protocol):
    """A connection whose messages go to handlers."""

    slot: int
    peer: Peer

    def stop(self, why: str) -> None: ...


class DispatchContext:
    """One dispatcher's settings and services. It knows of no session."""

    nursery: trio.Nursery

    def __init__(
        self,
        messenger: Messenger,
        addresses: Mapping[str, str],
        policies: Policies,
        callbacks: Callbacks,
    ) -> None:
        self.messenger, self.addresses = messenger, addresses
        self.policies, self.callbacks = policies, callbacks
        self._observer = observer_of(messenger)
        self.handlers = Handlers(messenger.name, callbacks.on_error, self._observer)
        self.turns = Turns()
        self.graph = WaitGraph(messenger.name, messenger.incarnation, self.handlers)
        self.encoder = Encoder(messenger)
        self.readers: dict[str, dict[Reader, None]] = {}
        """By name, the connections that are still read, though they may have ended."""
        self.is_started = self.is_stopped = False

    def check_running(self) -> None:
        if self.is_stopped:
            raise ClosedError(f"the dispatcher of {self.messenger.name!r} has stopped")
        if not self.is_started:
            raise ConfigError("the dispatcher is not serving. Use `await nursery.start(d.serve)`.")

    def policy(self, name: str) -> Policy:
        return self.policies.of(name, LOSSLESS if name in self.addresses else LOSSY)

    def profile(self) -> Profile:
        return Profile(self.handlers.versions, self.messenger.address)

    def new_queue(self, name: str, send_probe: Callable[[WaitProbe], None]) -> SendQueue:
        return SendQueue(name, self.policy(name).max_queued, self.turns, self.graph, send_probe)

    async def encode(self, name: str, message: object) -> tuple[int, Envelope]:
        """Its lane, and a copy of it for the peer of that name."""
        kind = type_of(type(message), EncodeError)
        deadline = math.inf if kind.ttl == math.inf else trio.current_time() + kind.ttl
        parts = await self.encoder.encode(wire := kind.to_wire(message), name)
        self.check_running()
        if self._observer:
            self._observer.on_call(f"sends to {name}:", kind.cls.__name__, (), wire[-1])
            self._observer.on_deadline(deadline)
        return URGENT if kind.urgent else NORMAL, Envelope(parts, size_of(parts), deadline)

    def replier(self, name: str, recipient: Recipient) -> Callable[[object], Awaitable[None]]:
        """What replies to the messages that come from it, until it next forgets us."""
        # Release 1 has no lanes for replies.
        epoch, shift = recipient.queue.epoch, REPLY if recipient.queue.passes_probes else 0

        async def reply(message: object) -> None:
            lane, envelope = await self.encode(name, message)
            envelope.epoch = epoch
            await recipient.put(lane + shift, envelope, type(message).__name__)
            self.check_running()

        return reply

    def notify(self, callback: Callback | None, source: SourceLane, session: object) -> None:
        """Call it with the peer's name, in turn with the messages of that source."""

        async def job(turn: Turn) -> None:
            assert callback
            await self.handlers.call(callback, source.name)

        if callback and not self.is_stopped:
            self.turns.start(self.nursery, source, session, job)

    async def find_owner(self, name: str, address: str) -> Peer | None:
        """The process that answers to that name at that address, if one does."""
        with trio.move_on_after(_ANSWER_TIME):
            met = await identify(self.messenger, address)
            return met if met and met.name == name else None
        return None
