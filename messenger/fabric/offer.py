"""What one end tells the other: the endpoints that it is willing to use."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from ..protocols.errors import ProtocolError, Reason
from . import records, routing
from .address import is_loopback
from .candidates import addressed_ports
from .choice import ANY, Choice, Chooser, check_selectors, missing_rdma, shortfall
from .endpoint import KIND_NAMES, Endpoint
from .inventory import Inventory
from .ip import canonical, is_reachable, parse_ip, parse_subnet
from .selectors import MTUS, Selector

__all__ = ["Offer", "addressed_ports", "check_selectors", "loopback_reason", "make_offer"]

MOST_ENDPOINTS = 256
_MOST_SPARE = 16
_MOST_RIVALS = 8


@dataclass(frozen=True, slots=True)
class Offer:
    endpoints: tuple[Endpoint, ...] = ()
    reason: Reason | None = None
    """Why it has no RDMA endpoint, apart from any held in reserve."""
    host_id: str = ""
    name: str = ""
    spare: tuple[Endpoint, ...] = ()
    """RDMA rows that the selectors shut out. Never used, but named when they would have worked."""
    addresses: tuple[str, ...] = ()
    """All of the host's own, offered or not."""
    notes: tuple[Reason, ...] = ()
    """Warnings for the local log. They are not sent."""

    def to_wire(self) -> dict[str, Any]:
        return {
            "endpoints": [endpoint_to_wire(end) for end in self.endpoints],
            "reason": self.reason and self.reason.to_wire(),
            "host_id": self.host_id,
            "name": self.name,
            "spare": [endpoint_to_wire(end) for end in self.spare],
            "addresses": list(self.addresses),
        }

    @classmethod
    def from_wire(cls, value: object) -> Offer:
        """Read a peer's offer, trusting none of it. Raises only `ProtocolError`."""
        if not isinstance(value, dict) or "endpoints" not in value:
            raise ProtocolError("the peer sent a malformed offer")
        plain = {key: value[key] for key in ("host_id", "name", "addresses") if key in value}
        try:
            offer = records.load(cls, plain, "offer", most=MOST_ENDPOINTS, longest=255)
            addresses = tuple(map(canonical, offer.addresses))
        except ValueError as error:
            raise ProtocolError(f"the peer sent a malformed offer: {error}") from None
        return replace(
            offer,
            endpoints=_endpoints_from_wire(value["endpoints"], MOST_ENDPOINTS),
            reason=None if value.get("reason") is None else Reason.from_wire(value["reason"]),
            spare=_endpoints_from_wire(value.get("spare", ()), _MOST_SPARE),
            addresses=addresses,
        )


_DEFAULTS = {field.name: field.default for field in fields(Endpoint)}
_LIMITS = {
    "vlan": 4094,
    "port": 255,
    "gid_index": 255,
    "lid": 0xFFFF,
    "pkey": 0xFFFF,
    "traffic_class": 255,
    "sl": 15,
}


def endpoint_to_wire(end: Endpoint) -> dict[str, Any]:
    return {
        name: records.dump(value)
        for name, default in _DEFAULTS.items()
        if (value := getattr(end, name)) != default or default is MISSING
    }


def endpoint_from_wire(value: object) -> Endpoint:
    try:
        end = records.load(Endpoint, value, "endpoint", most=routing.MOST_ROUTES, longest=128)
        ip = parse_ip(end.address)
        if not is_reachable(ip):
            raise ValueError(f"{ip} is not the address of a card")
        for name, limit in (*_LIMITS.items(), ("prefix", ip.max_prefixlen)):
            if (getattr(end, name) or 0) > limit:
                raise ValueError(f"its {name} is over {limit}")
        if end.kind != "tcp" and not (end.device and end.port and end.mtu in MTUS):
            raise ValueError("it lacks a device, a port or a valid MTU")
        for route in end.routes or ():
            parse_subnet(route)
    except ValueError as error:
        raise ProtocolError(f"the peer sent a malformed endpoint: {error}") from None
    return replace(end, address=str(ip))


def _endpoints_from_wire(value: object, most: int) -> tuple[Endpoint, ...]:
    if not isinstance(value, list | tuple) or len(value) > most:
        raise ProtocolError(f"the peer's offer does not hold a list of at most {most} endpoints")
    return tuple(endpoint_from_wire(item) for item in value if not _from_the_future(item))


def _from_the_future(item: object) -> bool:
    """A kind that we do not know cannot pair with ours, and is no reason to refuse the rest."""
    kind = item.get("kind") if isinstance(item, dict) else None
    return isinstance(kind, str) and kind not in KIND_NAMES


def loopback_reason(problems: Iterable[Reason]) -> Reason:
    """Why a loopback connection is on TCP. `problems` are those of a host with no RDMA port."""
    return next(
        iter(problems),
        Reason(
            "loopback",
            "a connection to a loopback address uses nothing but loopback",
            "For RDMA, listen on and dial the address of a card.",
        ),
    )


def make_offer(
    inventory: Inventory,
    selectors: Iterable[Selector],
    *,
    rdma: bool,
    bound: str | None = None,
    narrow: tuple[Selector, ...] = (),
    addressed: Set[tuple[str, int]] = frozenset(),
    name: str = "",
) -> Offer:
    """Choose what to offer.

    `bound` is a listener's one address, and `narrow` the query of a `msgr://` address. `addressed`
    holds every port that `addressed_ports` has ever given: one that has lost its address waits for
    it, and does not settle for link-local.
    """
    off = None if rdma else Reason("rdma_off", "RDMA is turned off, by rdma='off'")
    if bound is not None and is_loopback(bound):
        reason = off or loopback_reason(() if inventory.ports else inventory.problems)
        return Offer((), reason, inventory.host_id, name)
    selectors = tuple(selectors)
    if not selectors:
        selectors, narrow = narrow, ()

    chooser = Chooser(inventory, addressed)
    automatic = chooser.choose(ANY)
    endpoints: list[Endpoint] = []
    notes, reasons = [], []
    if not selectors:
        choice = automatic if bound is None else _one_card(chooser, automatic, bound)
        endpoints += choice.rdma + choice.tcp
        reasons.append(choice.reason)
    for rail, selector in enumerate(selectors, 1):
        choice = chooser.choose(selector)
        notes.append(shortfall(selector, choice, rdma=rdma))
        reasons.append(choice.reason)
        chosen = [_settings(end, selector) for end in choice.rdma + choice.tcp]
        endpoints += [
            replace(end, rail=rail, slot=f"{end.slot}/{rail}")
            for end in (_narrowed(chooser, chosen, narrow) if narrow else chosen)
        ]

    if not rdma:
        endpoints = [end for end in endpoints if end.kind == "tcp"]
    ready = any(end.kind != "tcp" and not end.reserve for end in endpoints)
    if None in reasons:  # some selector had a row, so only the query can have removed it
        query = "; ".join(map(str, narrow))
        reasons = [Reason("no_match", f"none of the configured RDMA rails matches '{query}'")]
    offered = {(end.device, end.port, end.address, end.kind) for end in endpoints}
    spare = [
        end
        for end in automatic.rdma
        if rdma and not end.reserve and (end.device, end.port, end.address, end.kind) not in offered
    ]
    own = (canonical(address) for each in inventory.interfaces for address in each.addresses)
    addresses = dict.fromkeys(ip for ip in own if not parse_ip(ip).is_link_local)
    return Offer(
        _with_routes(inventory, _fair_share(endpoints, MOST_ENDPOINTS)),
        None if ready else off or reasons[0],
        inventory.host_id,
        name,
        _with_routes(inventory, _fair_share(spare, _MOST_SPARE)),
        tuple(addresses)[:MOST_ENDPOINTS],
        tuple(filter(None, notes)),
    )


def _one_card(chooser: Chooser, automatic: Choice, bound: str) -> Choice:
    """What a listener on one address offers: that card, with its own interface first."""
    inventory = chooser.inventory
    try:
        owners = [each for each in inventory.interfaces if each.prefix_of(bound) is not None]
        if parse_ip(bound).is_unspecified:
            return automatic
    except ValueError:
        owners = []
    cards = {inventory.card(each.name) for each in owners}
    siblings = [each for each in inventory.interfaces if inventory.card(each.name) in cards]
    choices = [chooser.choose(Selector(netdev=each.name)) for each in owners + siblings]
    rdma = list(dict.fromkeys(end for choice in choices for end in choice.rdma))
    tcp = list(dict.fromkeys(end for choice in choices for end in choice.tcp))
    reason = Reason(
        "listen_address",
        f"it listens on {bound} only, and that card has no usable RDMA",
        "Listen on 0.0.0.0 or on the RDMA card's address, or name the cards with rails=.",
    )
    if not inventory.ports:
        reason = missing_rdma(inventory.problems)
    return Choice(rdma, tcp, automatic.reason or reason, bool(owners))


def _narrowed(
    chooser: Chooser, endpoints: list[Endpoint], narrow: tuple[Selector, ...]
) -> list[Endpoint]:
    kept: dict[tuple[object, ...], Endpoint] = {}
    for selector in narrow:
        choice = chooser.choose(selector)
        allowed = {end.key: end for end in choice.rdma + choice.tcp}
        for end in endpoints:
            if match := allowed.get(end.key):
                forced = end.forced or match.forced
                marked = replace(end, forced=forced, reserve=end.reserve and not forced)
                kept.setdefault(end.key, _settings(marked, selector))
    return list(kept.values())


def _settings(end: Endpoint, selector: Selector) -> Endpoint:
    if selector.tos is not None:
        end = replace(end, traffic_class=selector.tos)
    if selector.sl is not None:
        end = replace(end, sl=selector.sl)
    if selector.mtu is not None and end.kind != "tcp":
        end = replace(end, mtu=min(selector.mtu, end.mtu or selector.mtu))
    return end


def _fair_share(endpoints: list[Endpoint], most: int) -> list[Endpoint]:
    """At most `most`, in their order, taking the best of each slot in turn."""
    if len(endpoints) <= most:
        return endpoints
    slots = defaultdict(list)
    for end in sorted(endpoints, key=lambda end: (end.reserve, end.kind == "roce1")):
        slots[end.slot].append(end)
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*slots.values())))
    kept = set(itertools.islice(turns, most))
    return [end for end in dict.fromkeys(endpoints) if end in kept]


def _with_routes(inventory: Inventory, endpoints: list[Endpoint]) -> tuple[Endpoint, ...]:
    """Add what the peer needs to rank the pairs, and to explain one that fails."""
    if inventory.routes is None or not endpoints:
        return tuple(endpoints)
    reach = routing.reach(inventory)
    shared = routing.shared_subnets(inventory)

    def described(end: Endpoint) -> Endpoint:
        if end.netdev is None:
            return end
        rivals = [
            netdev
            for group in shared
            if end.netdev in group.netdevs and parse_ip(end.address) in group.subnet
            for netdev in group.netdevs
            if netdev != end.netdev
        ]
        routes = reach.get((end.netdev, end.family), ())
        return replace(end, routes=routes, rivals=tuple(rivals[:_MOST_RIVALS]))

    return tuple(map(described, endpoints))
