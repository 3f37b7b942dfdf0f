"""Paths."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final, Literal, TypeAlias

from ..endpoint import KINDS, MAX_LANES, Endpoint, TransportName
from ..errors import Reason

DIALLED: Final = "dialled"
"""The group of both ends of a path that `is_dialled`."""
_OTHER_END: Final[dict[str, Literal["local", "remote"]]] = {"local": "remote", "remote": "local"}
_KIND_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}

Claim: TypeAlias = tuple[TransportName, int, tuple[str, int]]
"""A group that only one rail may use: its transport, its side (0 is ours), and which it is."""


class Distance(enum.IntEnum):
    """How far apart the ends of a path seem to be. Nearer is likelier to work."""

    SAME_SUBNET = 0
    ROUTED = 1
    """Each end has a route to the other that is not a default one."""
    HALF_ROUTED = 2
    """Only one has."""
    DEFAULT_ROUTE = 3
    TUNNEL = 4
    LINK_LOCAL = 5
    NO_ROUTE = 6


@dataclass(frozen=True, slots=True)
class Path:
    """A pair of endpoints, one on each host, that might work."""

    local: Endpoint
    remote: Endpoint
    distance: Distance = Distance.SAME_SUBNET
    shares: Literal["local", "remote"] | None = None
    """The end with fewer selectors. Its groups serve each selector of the other end."""
    lane: int = 0
    """Over a bond a pair has a link for each member, and each is a path of its own."""

    @property
    def pair(self) -> tuple[object, ...]:
        """What its lanes have in common."""
        return self.local.key, self.remote.key

    @property
    def key(self) -> tuple[object, ...]:
        return (*self.pair, self.lane) if self.lane else self.pair

    @property
    def lanes(self) -> int:
        return min(max(self.local.members, self.remote.members), MAX_LANES)

    @property
    def transport(self) -> TransportName:
        return self.local.transport

    @property
    def is_dialled(self) -> bool:
        """Whether it leads to the address that the user gave, and is none of the offered pairs."""
        return self.local.group == DIALLED

    @property
    def mtu(self) -> int | None:
        return min(filter(None, (self.local.mtu, self.remote.mtu)), default=None)

    @property
    def groups(self) -> tuple[tuple[str, int], tuple[str, int]]:
        return (
            (self.local.group, self.remote.selector if self.shares == "local" else 0),
            (self.remote.group, self.local.selector if self.shares == "remote" else 0),
        )

    @property
    def claims(self) -> tuple[Claim, Claim]:
        (ours, theirs), transport = self.groups, self.transport
        return (transport, 0, ours), (transport, 1, theirs)

    @property
    def ports(self) -> tuple[str, str]:
        """What all the pairs of rows between two ports have in common."""
        return self.local.group, self.remote.group

    @property
    def quality(self) -> tuple[int, int, int]:
        """Of two paths that both work, the one with the lower makes the better rail."""
        return self.distance, _KIND_RANKS[self.local.kind], self.local.family

    def reversed(self) -> Path:
        """As the peer sees it."""
        return Path(self.remote, self.local, self.distance, self.shares and _OTHER_END[self.shares])

    def conflicts(self, other: Path) -> bool:
        """Whether the two are alternatives, of which only one may be a rail."""
        ours, theirs = self.groups, other.groups
        if self.transport != other.transport or (ours[0] != theirs[0] and ours[1] != theirs[1]):
            return False
        return self.lane == other.lane or self.pair != other.pair

    @property
    def warning(self) -> Reason | None:
        ours, theirs = self.local.traffic_class >> 2, self.remote.traffic_class >> 2
        if ours == theirs:
            return None
        return Reason(
            "dscp_differs",
            f"{self.local.address} marks its traffic with DSCP {ours} and {self.remote.address} "
            f"with DSCP {theirs}, so one direction may miss the lossless queue",
            f"Give the selectors at both ends dscp={max(ours, theirs)}.",
        )

    def __str__(self) -> str:
        return f"{self.local} to {self.remote}"


def first_choices(paths: Iterable[Path]) -> list[Path]:
    """The rails that a connection has if it probes these in order, and every probe succeeds."""
    chosen = []
    taken: set[Claim] = set()
    for path in paths:
        if taken.isdisjoint(claims := path.claims):
            chosen.append(path)
            taken.update(claims)
    return chosen


def missing_lanes(live: list[Path]) -> list[Path]:
    """The further links of the bonds that work. Each bond's second comes before any one's third."""
    keys, bonds = {path.key for path in live}, {p.pair: p for p in live if p.lanes > 1}.values()
    lanes = (replace(p, lane=lane) for lane in range(MAX_LANES) for p in bonds if lane < p.lanes)
    return [path for path in lanes if path.key not in keys]
