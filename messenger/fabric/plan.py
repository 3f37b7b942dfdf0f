"""The RDMA paths that a host would choose, and the fate of every other row, with no probing."""

from __future__ import annotations

from dataclasses import dataclass

from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from ..protocols.paths import Distance, Path, first_choices
from .candidates import rdma_candidates
from .exclusions import Exclusions
from .inventory import Inventory
from .offer import check_selectors, make_offer
from .overflow import fit
from .pairing import Rejected, lost, preference, rank
from .routing import fit_routes
from .selectors import Selector

_NO_ROOM = Reason("too_many_rows", "an offer has no room for it, beside likelier rows")


@dataclass(frozen=True, slots=True)
class Plan:
    paths: tuple[tuple[Endpoint, Endpoint | None], ...]
    """The first choice of each rail: its local end and, given a peer, its remote one."""
    rejected: tuple[Rejected, ...]
    reason: Reason | None
    """Why there is no path."""
    warnings: tuple[Reason, ...]


def make_plan(
    local: Inventory,
    selectors: tuple[Selector, ...] = (),
    peer: Inventory | None = None,
    peer_selectors: tuple[Selector, ...] = (),
) -> Plan:
    """Raises `ConfigError` for selectors that `open_messenger` would refuse."""
    warnings = check_selectors(local, selectors, rdma="prefer")
    offer = make_offer(local, selectors, rdma=True)
    paths: list[tuple[Endpoint, Endpoint | None]]
    if peer is None:
        offered = [end for end in offer.uncut or offer.endpoints if end.transport == "rdma"]
        best: dict[str, Endpoint] = {}
        for end in sorted(offered, key=preference):
            if not end.reserve:
                best.setdefault(end.group, end)
        paths = [(end, None) for end in offered if best.get(end.group) is end]
        losers = {_row(end): lost(end, paired=True) for end in offered}
        reason = offer.reason
    else:
        warnings += check_selectors(peer, peer_selectors, rdma="prefer")
        theirs = fit_routes(peer, fit(make_offer(peer, peer_selectors, rdma=True), offer), offer)
        ranking = rank(fit_routes(local, fit(offer, theirs), theirs), theirs)
        chosen = first_choices(path for path in ranking.paths if path.transport == "rdma")
        paths = [(path.local, path.remote) for path in chosen]
        warnings += [doubt for path in chosen for doubt in (path.warning, _doubt(path)) if doubt]
        losers = dict.fromkeys(map(_row, offer.uncut), _NO_ROOM)
        losers |= {_row(end): why for end, why in ranking.rejected}
        reason = ranking.reason

    used = {_row(end) for end, _ in paths}
    rows = rdma_candidates(local)
    exclusions = Exclusions(local, rows, selectors)

    def why_not(end: Endpoint) -> Reason:
        if exclusion := exclusions.of(end):
            return Reason("excluded", f"'{exclusion}' excludes it")
        return losers.get(_row(end), Reason("not_selected", "no selector matches it"))

    rejected = tuple(
        Rejected(row.endpoint, row.obstacle or why_not(row.endpoint))
        for row in rows
        if _row(row.endpoint) not in used
    )
    return Plan(tuple(paths), rejected, reason, tuple(warnings))


def _row(end: Endpoint) -> tuple[object, ...]:
    return end.device, end.port, end.gid_index, end.address, end.pkey


def _doubt(path: Path) -> Reason | None:
    if path.distance == Distance.NO_ROUTE:
        return Reason("no_route", f"no route joins {path}; it will be probed all the same")
    if path.distance == Distance.LINK_LOCAL:
        return Reason("link_local", f"{path} is link-local, so it works only within one VLAN")
    return None
