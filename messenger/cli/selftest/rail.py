"""One rail of a connection, which is tested alone by draining all the others."""

from __future__ import annotations

from typing import NamedTuple

from ..._api.connection import Connection
from ..._api.inspection import drain_only, tried_paths
from ..._api.messenger import Messenger
from ..._statistics import RailStatistics
from ...protocols.errors import Reason
from ...protocols.paths import Path
from ..rails import WORKING

_STILL_PROBING = Reason("probe_timeout", "it is still being probed, or has stalled")

RailKey = tuple[object, ...]


class Traffic(NamedTuple):
    sent: int
    received: int

    def since(self, earlier: Traffic) -> Traffic:
        return Traffic(self.sent - earlier.sent, self.received - earlier.received)


def key_of(rail: RailStatistics) -> RailKey:
    return rail.device, rail.port, rail.roce, rail.netdev, rail.local, rail.remote


def _key_of_path(path: Path) -> RailKey:
    end = path.local
    card = (end.device, end.port) if end.on_port else (None, None)
    return *card, end.roce, end.netdev, end.address, path.remote.address


class ChosenRail:
    """The links of a connection that join the same two addresses in the same way."""

    def __init__(self, messenger: Messenger, connection: Connection, path: Path) -> None:
        self._messenger, self._connection = messenger, connection
        self.path, self.key = path, _key_of_path(path)
        self.others: list[ChosenRail] = []
        """Those that may carry payload in its place."""
        self._latest = self._entries()[0]

    @classmethod
    def all_of(cls, messenger: Messenger, connection: Connection) -> list[ChosenRail]:
        """Up or down, with RDMA first."""
        shown = set(map(key_of, connection.statistics().rails))
        paths = {_key_of_path(path): path for path in tried_paths(connection)}
        rails = [cls(messenger, connection, path) for key, path in paths.items() if key in shown]
        return sorted(rails, key=lambda rail: not rail.is_rdma)

    @property
    def is_rdma(self) -> bool:
        return self.path.transport == "rdma"

    def _entries(self) -> list[RailStatistics]:
        return [rail for rail in self._connection.statistics().rails if key_of(rail) == self.key]

    def statistics(self) -> RailStatistics:
        order = "active", "standby", "probing", "down"
        entries = self._entries() or [self._latest]
        self._latest = min(entries, key=lambda rail: order.index(rail.state))
        return self._latest

    def fault(self) -> Reason | None:
        rail = self.statistics()
        return None if rail.state in WORKING else rail.reason or _STILL_PROBING

    def is_alone(self) -> bool:
        return all(other.fault() for other in self.others)

    def traffic(self, *, of_others: bool = False) -> Traffic:
        everything = self._connection.statistics().rails
        rails = [rail for rail in everything if (key_of(rail) != self.key) == of_others]
        return Traffic(sum(r.bytes_sent for r in rails), sum(r.bytes_received for r in rails))

    def drain(self, *, others: bool = False) -> None:
        """Drain either this rail or all the others, in both directions, and restore the rest."""
        paths = tried_paths(self._connection)
        drain_only(self._messenger, (p for p in paths if (_key_of_path(p) != self.key) == others))
