"""All the sessions of one dispatcher, by name."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, final

import trio

from .._api.layer import protected
from ._context import DispatchContext
from ._session import Session
from ._turns import SourceLane

State = Literal["idle", "connecting", "up", "down"]
_DOWN = -1  # a lane for `on_down`, which must not wait for a connection's messages to end


@final
@dataclass(frozen=True, slots=True)
class PeerStatus:
    """What `Dispatcher.peer` gives."""

    name: str
    state: State
    address: str | None
    """The one in the map, or else the one that the peer gave."""
    incarnation: int | None
    verified: bool
    queued_bytes: int
    """What it has not yet taken, on all lanes."""
    message_types: Mapping[int, int] | None
    """Its version of each type id that it handles. None until it has said."""


@protected
class SessionTable:
    """A name has one session, or one for each of the clients that share it."""

    def __init__(self, context: DispatchContext) -> None:
        self._context = context
        self._by_name: dict[str, dict[int, Session]] = {}  # and then by slot, oldest first
        self._slots = itertools.count(1)
        self._down: set[str] = set()

    def __iter__(self) -> Iterator[Session]:
        """Those that there are now and that have not ended meanwhile."""
        sessions = [each for slots in self._by_name.values() for each in slots.values()]
        return (each for each in sessions if not each.has_ended)

    def named(self, name: str) -> list[Session]:
        return list(self._by_name.get(name, {}).values())

    def find(self, name: str) -> Session | None:
        """For a shared name: the client's whose message the caller handles, even if it has gone.

        Otherwise the newest that is up.
        """
        if not (slots := self._by_name.get(name)):
            return None
        if (turn := self._context.turns.current()) and turn.source.name == name:
            own = turn.session
            if isinstance(own, Session) and own.is_shared and name not in self._context.addresses:
                # It may have come back, with a new session.
                returned = (each for each in slots.values() if each.peer == own.peer)
                return next(returned, own) if own.has_ended else own
        if len(slots) == 1:
            (only,) = slots.values()
            return only
        newest = next(reversed(slots.values()))
        return next(filter(Session.is_up, reversed(slots.values())), newest)

    def add(self, name: str) -> Session:
        """A name's only session has slot 0, and so its handlers follow those of the last."""
        slots = self._by_name.get(name, {})
        slot = next(self._slots) if slots else 0
        session = Session(self._context, self, name, slot)
        if slots:
            session.is_shared = next(iter(slots.values())).is_shared = True
        self._by_name[name] = slots
        slots[slot] = session
        return session

    def remove(self, session: Session) -> None:
        del self._by_name[session.name][session.slot]
        if not self._by_name[session.name]:
            del self._by_name[session.name]

    def poll(self, now: float) -> None:
        for session in self:
            session.poll(now)
        addresses = self._context.addresses
        self._down = {name for name in self._down if name in self._by_name or name in addresses}

    def report_up(self, name: str) -> None:
        self._down.discard(name)

    def report_down(self, name: str) -> None:
        if name not in self._down and not any(map(Session.is_up, self.named(name))):
            self._down.add(name)
            self._context.notify(self._context.callbacks.on_down, SourceLane(name, 0, _DOWN), None)

    def report_lost(self, name: str) -> None:
        if (address := self._context.addresses.get(name)) is None:
            self.report_down(name)
        elif name not in self._down:
            self._context.nursery.start_soon(self._check_reachable, name, address)

    async def _check_reachable(self, name: str, address: str) -> None:
        await trio.sleep(0.1)  # one that is stopping ends its connections before its listener
        if not await self._context.find_owner(name, address):
            self.report_down(name)

    def status(self, name: str) -> PeerStatus | None:
        address = self._context.addresses.get(name)
        state: State = "down" if name in self._down else "idle"
        if (session := self.find(name)) is None:
            if address is None:
                return None
            return PeerStatus(name, state, address, None, False, 0, None)
        session.poll_map()
        session.queue.expire(trio.current_time())
        if session.is_up():
            state = "up"
        elif state == "idle" and (session.connection or session.is_dialling()):
            state = "connecting"
        peer, profile = session.peer, session.profile
        return PeerStatus(
            name,
            state,
            address or (profile.address if profile else None),
            peer.incarnation if peer else None,
            session.is_verified,
            session.queue.size,
            dict(profile.versions) if profile else None,
        )
