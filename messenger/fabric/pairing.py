"""Choose the two ends of each rail together, from two offers.

A pair is refused only if it cannot work. One that merely looks unlikely goes to the back, since a
probe overrules a guess. TCP is the exception: the dialled path already works, so a pair that no
route joins is not worth dialling again and again.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from ..protocols.endpoint import KINDS, Endpoint
from ..protocols.errors import Reason
from ..protocols.offer import Offer
from ..protocols.paths import Distance, Path, first_choices
from .evidence import distance, doubts

_MAX_SPREAD = 1024  # pairs of ports among which selectors are spread, which takes quadratic time
_KINDS = list(KINDS)  # best first


class Rejected(NamedTuple):
    endpoint: Endpoint
    reason: Reason


@dataclass(frozen=True, slots=True)
class Ranking:
    paths: tuple[Path, ...]
    """Every pair that might work, best first. RDMA comes before TCP."""
    rejected: tuple[Rejected, ...]
    """The local RDMA endpoints that are in no first choice, and why."""
    reason: Reason | None
    """Why there is no RDMA pair. It names the hosts, so it reads right on both."""


def rank(local: Offer, remote: Offer) -> Ranking:
    rdma = _ranked(local, remote, "rdma")
    reason = None if rdma else _no_pair(local, remote)
    chosen = {path.local for path in first_choices(rdma)}
    paired = {path.local for path in rdma}
    rejected = tuple(
        Rejected(end, reason or lost(end, paired=end in paired))
        for end in _of(local, "rdma")
        if end not in chosen
    )
    return Ranking((*rdma, *_ranked(local, remote, "tcp")), rejected, reason)


def preference(end: Endpoint) -> tuple[int, ...]:
    """The order of a port's rows, where the peer does not decide it."""
    return end.link_local, end.tunnel, _KINDS.index(end.kind), end.family


def lost(end: Endpoint, *, paired: bool) -> Reason:
    """Why an endpoint is not a first choice."""
    if end.reserve:
        return Reason("link_local", "it is link-local, and its port has had a better address")
    if paired:
        return Reason("outranked", "a better row has the port; this one is tried if that fails")
    return Reason("no_common_path", "the peer offers no free row that suits it")


def _of(offer: Offer, transport: str) -> list[Endpoint]:
    return [end for end in offer.endpoints if end.transport == transport]


def _ranked(local: Offer, remote: Offer, transport: str) -> list[Path]:
    ours, theirs = _of(local, transport), _of(remote, transport)
    # Ties fall by the order of the rows. So that they fall alike, both ends take one's view.
    if [(e.address, e.group) for e in ours] > [(e.address, e.group) for e in theirs]:
        return [path.reversed() for path in _ranked(remote, local, transport)]
    surplus = len({end.selector for end in ours} - {0}) - len(
        {end.selector for end in theirs} - {0}
    )
    shares: Literal["local", "remote"] | None = None
    if surplus:
        shares = "remote" if surplus > 0 else "local"
    paths = [Path(*pair, shares) for pair in _pairs(local, remote, ours, theirs)]
    if _same_host(local, remote):
        # A packet from one card of a host to another seldom finds its way.
        itself = [path for path in paths if path.local.address == path.remote.address]
        paths = itself if itself or transport == "tcp" else paths
    merits = [(path.quality, doubts(path.local, path.remote)) for path in paths]
    order = sorted(range(len(paths)), key=merits.__getitem__)
    first = _matching([paths[n] for n in order])
    # Scatter the ties among the rest. Any regular order is the slowest for some regular cabling.
    order.sort(key=lambda n: (merits[n], zlib.crc32(" ".join(paths[n].ports).encode())))
    chosen = set(map(id, first))
    return first + [paths[n] for n in order if id(paths[n]) not in chosen]


def _same_host(local: Offer, remote: Offer) -> bool:
    return bool(local.host_id) and local.host_id == remote.host_id


def _doubled(local: Offer, remote: Offer) -> set[str]:
    """Addresses that both hosts have, as docker0's often is. Sending to one reaches ourselves."""
    if _same_host(local, remote):
        return set()
    ours, theirs = (
        {*offer.addresses, *(end.address for end in offer.endpoints if not end.link_local)}
        for offer in (local, remote)
    )
    return ours & theirs


def _pairs(
    local: Offer, remote: Offer, ours: list[Endpoint], theirs: list[Endpoint]
) -> Iterator[tuple[Endpoint, Endpoint, Distance]]:
    doubled = _doubled(local, remote)
    same_host = _same_host(local, remote)
    alike = defaultdict(list)
    for end in theirs:
        if end.address not in doubled:
            alike[end.kind, end.family, end.link_local].append(end)
    for one in ours:
        if one.address not in doubled:
            for other in alike[one.kind, one.family, one.link_local]:
                apart = distance(one, other)
                if apart is not None and (same_host or one.address != other.address):
                    yield one, other, apart


def _matching(paths: list[Path]) -> list[Path]:
    """The first choices: as many rails as can be had at each distance, nearest first."""
    best: dict[tuple[object, object], Path] = {}
    for path in paths:
        best.setdefault(path.groups, path)
    chosen: list[Path] = []
    for apart in sorted({path.distance for path in best.values()}):
        ours, theirs = {p.groups[0] for p in chosen}, {p.groups[1] for p in chosen}
        free = [
            path
            for (one, other), path in best.items()
            if path.distance == apart and one not in ours and other not in theirs
        ]
        chosen += _augmented(_greedy(free, chosen), free)
    return chosen


def _greedy(free: list[Path], earlier: list[Path]) -> list[Path]:
    """Take the best each time. Where selectors may share a port, spread them over the idle ones."""

    def cards(path: Path) -> list[object]:
        return [
            (side, what)
            for side, end in enumerate((path.local, path.remote))
            for what in (end.group, (end.device or end.netdev, end.port))
        ]

    if not any(path.local.selector or path.remote.selector for path in free):
        return first_choices(free)
    load = Counter(card for path in earlier for card in cards(path))
    chosen, free = [], free[:_MAX_SPREAD]
    while free:
        path = min(free, key=lambda p: (p.quality, sum(load[card] for card in cards(p))))
        chosen.append(path)
        load.update(cards(path))
        free = [other for other in free if not path.conflicts(other)]
    return chosen


def _augmented(chosen: list[Path], free: list[Path]) -> list[Path]:
    """Move rails aside wherever that makes room for one more (Kuhn's algorithm)."""
    options = defaultdict(list)
    for path in free:
        options[path.groups[0]].append(path)
    holders = {path.groups[1]: path for path in chosen}

    def place(group: tuple[str, int], tried: set[object]) -> bool:
        for path in options[group]:
            if (wanted := path.groups[1]) not in tried:
                tried.add(wanted)
                if wanted not in holders or place(holders[wanted].groups[0], tried):
                    holders[wanted] = path
                    return True
        return False

    placed = {path.groups[0] for path in chosen}
    tried: set[object] = set()
    for group in list(options):
        if group not in placed and place(group, tried):
            tried = set()  # until then, what failed once fails again
    return list(holders.values())


def names(local: Offer, remote: Offer) -> tuple[str, str]:
    """What to call the two ends in a reason."""
    if local.name and local.name == remote.name:
        return f"{local.name} (dialling)", f"{remote.name} (listening)"
    return local.name or "this host", remote.name or "the peer"


@lru_cache(maxsize=8)  # each probe that fails may ask
def _shut_out(local: Offer, remote: Offer) -> list[tuple[str, Endpoint]]:
    """The rows of the best routable pair that the selectors exclude, with their hosts' names."""

    def opened(offer: Offer) -> Offer:
        ends = (end for end in (*_of(offer, "rdma"), *offer.spare) if not end.link_local)
        return replace(offer, endpoints=tuple(ends))

    def changes(path: Path) -> list[tuple[str, Endpoint]]:
        ends = zip(names(local, remote), (path.local, path.remote), (local, remote), strict=True)
        return [(name, end) for name, end, offer in ends if end in offer.spare]

    if not (local.spare or remote.spare):
        return []
    paths = _ranked(opened(local), opened(remote), "rdma")
    best = min(paths, key=lambda path: (path.distance, len(changes(path))), default=None)
    return changes(best) if best else []


def better_rows(local: Offer, remote: Offer) -> str:
    """A remedy that names the rows that would pair but for the selectors, or nothing."""
    changes = "; ".join(
        f"{name} should use {end}: select {_selector_for(end)} (now gid_index={end.gid_index})"
        for name, end in _shut_out(local, remote)
    )
    return changes and f"{changes}. With no selector, that is found automatically."


def _selector_for(end: Endpoint) -> str:
    if end.pkey:
        return f"device={end.device},pkey={end.pkey:#06x}"
    where = f"vlan={end.vlan}" if end.vlan else f"gid={end.address}"
    return where + (",roce=1" if end.kind == "roce1" else "")


def link_local_reason(local: Offer, remote: Offer, ends: tuple[Endpoint | None, ...]) -> Reason:
    """The link-local row at either end, or at both, does not reach the other."""
    rows = [(name, end) for name, end in zip(names(local, remote), ends, strict=True) if end]
    rows = [(name, end) for name, end in rows if end.forced] or rows
    uses = " and ".join(
        f"{name} {'is told to use' if end.forced else 'has only'} {end}" for name, end in rows
    )
    detail = f"{uses}; a link-local GID cannot cross a router or reach another VLAN"
    if instead := [f"{end} of {name}" for name, end in _shut_out(local, remote)]:
        detail += f", but {' and '.join(instead)} can"
    remedy = better_rows(local, remote) or "Give both hosts' RDMA interfaces routable addresses."
    return Reason("link_local", detail, remedy)


def _no_pair(local: Offer, remote: Offer) -> Reason:
    who = names(local, remote)
    ours, theirs = sides = [[e for e in _of(o, "rdma") if not e.reserve] for o in (local, remote)]
    lacking = [
        (name, offer.reason or Reason("no_device", "it offered no RDMA endpoint"))
        for name, offer, ends in zip(who, (local, remote), sides, strict=True)
        if not ends
    ]
    if len(lacking) == 2 and lacking[0][1] == lacking[1][1]:
        reason = lacking[0][1]
        return replace(reason, detail=f"neither {who[0]} nor {who[1]} has RDMA: {reason.detail}")
    if lacking:
        # A choice that someone made explains more than what the other host happens to lack.
        name, reason = min(lacking, key=lambda item: item[1].code != "rdma_off")
        detail = "; ".join(f"{name} has no RDMA to offer: {why.detail}" for name, why in lacking)
        return Reason(reason.code, detail, reason.remedy and f"On {name}:\n{reason.remedy}")

    stuck = tuple(
        min(ends, key=preference) if all(end.link_local for end in ends) else None for ends in sides
    )
    if any(stuck) and any(end.roce for end in ours) and any(end.roce for end in theirs):
        reason = link_local_reason(local, remote, stuck)
        if {end.kind for end in ours} & {end.kind for end in theirs} or better_rows(local, remote):
            return reason
    doubled = _doubled(local, remote)
    if any(all(end.address in doubled for end in ends) for ends in sides):
        return Reason(
            "own_address",
            f"{who[0]} and {who[1]} are different hosts, but both have {min(doubled)}",
            "Give each host's RDMA interface an address of its own.",
        )
    offered = f"{who[0]} offers {_summary(ours)}, and {who[1]} offers {_summary(theirs)}"
    rule, remedy = _mismatch(ours, theirs)
    return Reason("no_common_path", f"{rule}: {offered}", better_rows(local, remote) or remedy)


def _mismatch(ours: list[Endpoint], theirs: list[Endpoint]) -> tuple[str, str]:
    kinds = {end.kind for end in ours} & {end.kind for end in theirs}
    if not kinds:
        return (
            "the ends have no kind of RDMA, or version of RoCE, in common",
            "Use cards of one kind, and the same roce= at both ends.",
        )
    if "ib" in kinds:
        return (
            "the ends share no InfiniBand partition in which one is a full member",
            "Have the subnet manager put both ports in one partition.",
        )
    if not {(e.kind, e.family) for e in ours} & {(e.kind, e.family) for e in theirs}:
        return (
            "the ends have no address family in common",
            "Give both RDMA interfaces an IPv4 address, or both an IPv6 address.",
        )
    if kinds == {"roce1"}:
        return "RoCE v1 cannot be routed between subnets", "Use RoCE v2, or one subnet."
    return "no two rows can reach each other", "Give both RDMA interfaces addresses in one subnet."


def _summary(ends: list[Endpoint]) -> str:
    shown = [
        f"{end} in partition {end.pkey:#06x}" if end.pkey else str(end)
        for end in sorted(ends, key=preference)[:3]
    ]
    return ", ".join(shown) + (f" and {len(ends) - 3} more" if len(ends) > 3 else "")
