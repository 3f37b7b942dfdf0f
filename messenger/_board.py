"""What a connection knows of each path, as users see it. Each change is announced once."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from ._events import Broadcast
from ._log import log
from ._node import Node
from ._statistics import Peer, RailEvent, RailStatistics, State, Step
from .fabric.endpoint import Endpoint
from .fabric.pairing import Path
from .protocols.errors import Reason
from .protocols.rail import Rail
from .protocols.session import Session

_MOST_ENTRIES = 300
_NEWS_LAG = 10.0
_ROOT_CAUSES = {"link_down", "address_gone", "device_lost"}
_PROBING = Reason("rdma_probing", "the RDMA paths are still being probed")
_STALLED = Reason("stalled", "the peer answers on other rails but not on this one")
_DRAINED = Reason("drained", "it was drained for maintenance", "Restore it when that is done.")
_EXPECTED = {"rdma_off", "loopback", "rdma_probing", "returned", "drained"}


@dataclass(eq=False, slots=True)
class Entry:
    """One path, through every life of its rail."""

    path: Path
    rail: Rail | None = None
    reason: Reason | None = None
    """Why it is down, or a remark on it while it is up."""
    step: Step | None = None
    lost_at: float = -math.inf
    mtu: int | None = None
    drained_here: bool = False
    drained_by_peer: bool = False
    bytes_sent: int = 0
    bytes_received: int = 0
    shown: tuple[State, str | None] | None = None

    def knows_root_cause(self) -> bool:
        return self.reason is not None and self.reason.code in _ROOT_CAUSES


class Board:
    def __init__(self, node: Node, peer: Peer, session: Session) -> None:
        self._node, self.peer, self._session = node, peer, session
        self.entries: dict[object, Entry] = {}
        self.no_pair: Reason | None = None
        """Why the offers give no RDMA path."""
        self.events = Broadcast()
        self.closing = False
        """Rails that go down from now on are no news for the log."""

    def entry(self, path: Path) -> Entry:
        if path.key not in self.entries:
            if len(self.entries) >= _MOST_ENTRIES:
                dead = (key for key, entry in self.entries.items() if entry.rail is None)
                self.entries.pop(next(dead, None), None)
            self.entries[path.key] = Entry(path, mtu=path.mtu)
        entry = self.entries[path.key]
        if entry.rail is None:
            entry.path = path
        return entry

    def live(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.rail]

    def lower(self, entry: Entry, reason: Reason, step: Step | None = "traffic") -> None:
        if entry.rail:
            entry.bytes_sent += entry.rail.bytes_sent
            entry.bytes_received += entry.rail.bytes_received
            entry.lost_at = self._node.now()
            self._node.retired.add(entry.path.local, entry.rail)
        elif step == "traffic" and entry.knows_root_cause():
            return  # the peer is telling us the symptom
        entry.rail, entry.reason, entry.step = None, reason, step

    def blame(self, affected: Callable[[Endpoint], bool], cause: Reason) -> None:
        """A link may fail before the host says why. Give the cause to those that just did."""
        recently = self._node.now() - _NEWS_LAG
        for entry in self.entries.values():
            just_lost = not entry.rail and entry.lost_at > recently
            if just_lost and not entry.knows_root_cause() and affected(entry.path.local):
                entry.reason = cause
        self.publish()

    def why_not_rdma(self) -> Reason:
        rdma = [entry for entry in self.entries.values() if entry.path.transport == "rdma"]
        states = [self._state(entry) for entry in rdma]
        troubles = [reason for state, reason in states if reason and state != "active"]
        if self.no_pair and not any(entry.rail for entry in rdma):
            return self.no_pair
        return troubles[0] if troubles else _PROBING

    def _state(self, entry: Entry) -> tuple[State, Reason | None]:
        rail = entry.rail
        if rail is None:
            return "down" if entry.reason else "probing", entry.reason
        if rail.stalled is not None:
            return "probing", _STALLED
        if rail not in self._session.carriers:
            return "standby", _DRAINED if rail.drained else entry.reason
        return "active", self.why_not_rdma() if entry.path.transport == "tcp" else entry.reason

    def _describe(self, entry: Entry) -> RailStatistics:
        end, rail = entry.path.local, entry.rail
        state, reason = self._state(entry)
        return RailStatistics(
            transport=end.transport,
            state=state,
            device=end.device if end.transport == "rdma" else None,
            port=end.port if end.transport == "rdma" else None,
            gid_index=end.gid_index,
            roce=end.roce,
            vlan=end.vlan,
            netdev=end.netdev,
            mtu=entry.mtu,
            local=end.address,
            remote=entry.path.remote.address,
            bytes_sent=entry.bytes_sent + (rail.bytes_sent if rail else 0),
            bytes_received=entry.bytes_received + (rail.bytes_received if rail else 0),
            reason=reason,
            step=None if rail else entry.step,
            rtt=rail.rtt if rail else None,
            rate=rail.rate if rail and rail.timed_at else None,
        )

    def statistics(self) -> tuple[RailStatistics, ...]:
        return tuple(map(self._describe, self.entries.values()))

    def publish(self) -> None:
        """Announce whatever has changed."""
        for entry in self.entries.values():
            state, reason = self._state(entry)
            shown, entry.shown = entry.shown, (state, reason.code if reason else None)
            if shown != entry.shown:
                event = RailEvent(self.peer, self._describe(entry), shown and shown[0])
                if event.previous == "down" and state == "active" and entry.reason:
                    reason = entry.reason  # that it is back matters more than its transport
                self.events.publish(event)
                self._node.events.publish(event)
                if not self.closing:
                    self._log(entry, state, reason, first=shown is None)

    def _log(self, entry: Entry, state: State, reason: Reason | None, *, first: bool) -> None:
        level = logging.INFO
        if reason and reason.code not in _EXPECTED:
            level = self._node.repeats.level(reason) if first else logging.WARNING
        log.log(
            level,
            "%s: %s rail to %s (%s) is %s%s",
            self._node.name,
            entry.path.transport.upper(),
            self.peer.name,
            entry.path,
            state,
            f": {reason}" if reason else "",
        )
