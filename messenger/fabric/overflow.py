"""Which endpoints are offered when a host has more than an offer holds.

Each end also names the addresses that it left out, so that the other can pick its neighbours.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from ..protocols.ip import parse_ip, parse_subnet
from ..protocols.offer import MAX_ENDPOINTS, MAX_MORE, Offer


def fair_share(
    endpoints: Sequence[Endpoint], most: int, distance: Callable[[Endpoint], int] = lambda end: 0
) -> tuple[Endpoint, ...]:
    """At most `most`, in their order: each group's best of each kind, and then the likeliest."""
    if len(endpoints) <= most:
        return tuple(endpoints)
    merits = {
        end: (distance(end), end.reserve, end.tunnel, end.kind == "roce1", not end.on_port)
        for end in endpoints
    }
    seen: Counter[object] = Counter()
    turns = {}
    for end in sorted(merits, key=merits.__getitem__):
        turns[end] = seen[end.group, end.kind]
        seen[end.group, end.kind] += 1
    kept = set(sorted(turns, key=lambda end: (turns[end] > 0, merits[end], turns[end]))[:most])
    return tuple(end for end in merits if end in kept)


def crowding(endpoints: Sequence[Endpoint]) -> Reason | None:
    """The warning for a host that must leave out rows that it would like to use."""
    kept = set(fair_share(endpoints, MAX_ENDPOINTS))
    lost = [end for end in endpoints if end.on_port and end not in kept]
    if all(end.reserve or end.kind == "roce1" for end in lost):
        return None
    return Reason(
        "too_many_rows",
        f"this host has {len(endpoints)} GID rows and addresses, and each peer is offered the "
        f"{MAX_ENDPOINTS} that are likeliest to reach it",
        "To choose them yourself, narrow rails=, as with vlan=100 or ^family=6.",
    )


def fit(ours: Offer, theirs: Offer) -> Offer:
    """Our offer for this peer."""
    return _fit(ours, theirs) if ours.uncut else ours


@lru_cache(maxsize=16)
def _fit(ours: Offer, theirs: Offer) -> Offer:
    offered = (end.address for end in theirs.endpoints if not end.reserve)
    peers = sorted((ip.version, int(ip)) for ip in map(parse_ip, {*offered, *theirs.more}))

    def holds_peer(text: str) -> bool:
        subnet = parse_subnet(text)
        first = bisect_left(peers, (subnet.version, int(subnet.network_address)))
        last = subnet.version, int(subnet.broadcast_address)
        return subnet.prefixlen > 0 and first < len(peers) and peers[first] <= last

    def distance(end: Endpoint) -> int:
        if holds_peer(f"{end.address}/{end.prefix}"):
            return 0
        return 1 if not end.link_local and any(map(holds_peer, end.routes or ())) else 2

    endpoints = fair_share(ours.uncut, MAX_ENDPOINTS, distance)
    kept = {end.address for end in endpoints}
    more = dict.fromkeys(e.address for e in ours.uncut if not (e.reserve or e.address in kept))
    return replace(ours, endpoints=endpoints, more=tuple(more)[:MAX_MORE])
