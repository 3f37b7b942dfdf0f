"""What the kernel will make of a host's routes and ARP settings.

Linux treats an address as the host's, not the card's. With two cards in a subnet, either answers
ARP for both addresses, and all replies leave by the one whose route comes first. RDMA cards drop
what is meant for their sibling, and strict reverse-path filtering drops the rest.
"""

from __future__ import annotations

import functools
import itertools
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..protocols.endpoint import MAX_ROUTES, Endpoint
from ..protocols.errors import Reason
from ..protocols.ip import IP, Subnet, canonical, parse_ip, parse_subnet
from ..protocols.offer import Offer
from .inventory import MAIN_TABLE, Interface, Inventory, Route, Rule

RouteFinder = Callable[[Interface, IP, IP], Route | None]
"""Gives the route by an interface, from one of its addresses to another host's."""

_ANYWHERE = {4: "0.0.0.0/0", 6: "::/0"}
_MAX_CHANGES = 1 << 14


def lookup(inventory: Inventory, source: IP, destination: IP) -> Route | None:
    """The route of a packet that is tied to no card, as `ip route get DST from SRC` finds it."""
    rules = [rule for rule in inventory.rules if rule.family == source.version]
    for rule in sorted(rules, key=lambda rule: rule.priority) or [Rule(0, MAIN_TABLE)]:
        if _covers(rule.source, source) and _covers(rule.destination, destination):
            for route in inventory.routes_to(destination):
                if route.table == rule.table:
                    return route
    return None


def _covers(subnet: str | None, ip: IP) -> bool:
    return subnet is None or ip in parse_subnet(subnet)


def reach(inventory: Inventory) -> dict[tuple[str, int], tuple[str, ...]]:
    """For each netdev and family, the subnets that some route leads to by that netdev.

    One with more than an offer holds is said to lead anywhere, until `fit_routes` knows the peer.
    """
    keys = [(each.name, family) for each in inventory.interfaces for family in _ANYWHERE]
    return inventory.subnets_by_netdev | {
        (netdev, family): (_ANYWHERE[family],)
        for netdev, family in keys
        if is_crowded(inventory, netdev, family)
    }


def is_crowded(inventory: Inventory, netdev: str, family: int) -> bool:
    """Whether it has, or may have, more routes than an offer holds."""
    return (
        "routes" in inventory.truncated
        or len(inventory.subnets_by_netdev.get((netdev, family), ())) > MAX_ROUTES
    )


def has_crowded(inventory: Inventory) -> bool:
    return "routes" in inventory.truncated or any(
        len(subnets) > MAX_ROUTES for subnets in inventory.subnets_by_netdev.values()
    )


def fit_routes(
    inventory: Inventory, ours: Offer, theirs: Offer, find: RouteFinder | None = None
) -> Offer:
    """Our offer, in which each crowded netdev has just its routes to the peer's addresses.

    `find` knows the routes that a truncated inventory lacks. Without it, such an offer stays.
    """
    if find is None and "routes" in inventory.truncated:
        return ours

    @functools.cache
    def subnets(interface: Interface, source: IP) -> tuple[str, ...]:
        ends = (end for end in (*theirs.endpoints, *theirs.spare) if _is_routable(end))
        targets = dict.fromkeys(parse_ip(end.address) for end in ends)
        routes = (
            find(interface, source, ip) if find else _route_by(inventory, interface, ip)
            for ip in targets
            if ip.version == source.version
        )
        found = tuple(dict.fromkeys(route.destination for route in routes if route))
        if len(found) <= MAX_ROUTES:
            return found
        return tuple(dict.fromkeys((*found[: MAX_ROUTES - 1], _ANYWHERE[source.version])))

    def fitted(end: Endpoint) -> Endpoint:
        interface = inventory.interface(end.netdev)
        if interface and is_crowded(inventory, interface.name, end.family) and _is_routable(end):
            return replace(end, routes=subnets(interface, parse_ip(end.address)))
        return end

    endpoints = tuple(map(fitted, ours.endpoints))
    return ours if endpoints == ours.endpoints else replace(ours, endpoints=endpoints)


def _is_routable(end: Endpoint) -> bool:
    return end.kind != "ib" and not end.link_local


def _route_by(inventory: Inventory, interface: Interface, destination: IP) -> Route | None:
    return next((r for r in inventory.routes_to(destination) if r.netdev == interface.name), None)


class RouteChanges:
    """The subnets whose routes have changed."""

    def __init__(self, *, unknown: bool = False) -> None:
        self.unknown = unknown
        """Whether others may have changed too."""
        self.prefixes: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        """By the bits in an address, and those of them that follow the prefix."""

    def add(self, packed: bytes, length: int) -> None:
        bits = 8 * len(packed)
        self.prefixes[bits, bits - length].add(int.from_bytes(packed) >> (bits - length))

    def update(self, other: RouteChanges) -> None:
        self.unknown |= other.unknown
        for key, prefixes in other.prefixes.items():
            self.prefixes[key] |= prefixes
        if sum(map(len, self.prefixes.values())) > _MAX_CHANGES:
            self.unknown = True
            self.prefixes.clear()

    def cover(self, addresses: Iterable[str]) -> bool:
        """Whether the way to one of these is known to have changed."""
        return any(
            bits == ip.max_prefixlen and int(ip) >> rest in prefixes
            for ip in map(parse_ip, addresses)
            for (bits, rest), prefixes in self.prefixes.items()
        )


def may_differ(inventory: Inventory, changes: RouteChanges) -> bool:
    """Whether a new scan could say more. A truncated one only answers for shared subnets."""
    if "routes" not in inventory.truncated:
        return inventory.routes is not None
    shared = [ip for _, members in subnets_on_several_cards(inventory) for _, ip in members]
    return bool(shared) and (changes.unknown or changes.cover(shared))


@dataclass(frozen=True, slots=True)
class SharedSubnet:
    """Cards in one subnet that are not kept apart."""

    subnet: Subnet
    netdevs: tuple[str, ...]
    reason: Reason


def subnets_on_several_cards(
    inventory: Inventory,
) -> list[tuple[Subnet, list[tuple[Interface, str]]]]:
    """Each with its interfaces, and their addresses in it."""
    groups: defaultdict[tuple[Subnet, str | None], list[tuple[Interface, str]]] = defaultdict(list)
    for interface in inventory.interfaces:
        if not interface.up or interface.kind == "dummy":
            continue
        master = inventory.interface(interface.master)
        vrf = master.name if master and master.kind == "vrf" else None
        for address in interface.addresses:
            subnet = parse_subnet(address)
            if subnet.num_addresses > 1 and not (subnet.is_link_local or subnet.is_loopback):
                groups[subnet, vrf].append((interface, canonical(address)))
    return [
        (subnet, members)
        for (subnet, _), members in groups.items()
        if len({inventory.card(interface.name) for interface, _ in members}) > 1
    ]


def shared_subnets(inventory: Inventory) -> list[SharedSubnet]:
    if inventory.routes is None:
        return []
    taken = {route.table for route in inventory.routes} | {rule.table for rule in inventory.rules}
    free = (table for table in itertools.count(101) if table not in taken | {253, 254, 255})
    tables: defaultdict[str, int] = defaultdict(lambda: next(free))
    return [
        SharedSubnet(subnet, tuple(dict.fromkeys(card.name for card, _ in members)), reason)
        for subnet, members in subnets_on_several_cards(inventory)
        if (reason := _examine(inventory, subnet, members, tables))
    ]


def _examine(
    inventory: Inventory,
    subnet: Subnet,
    members: list[tuple[Interface, str]],
    tables: dict[str, int],
) -> Reason | None:
    cards = list(dict.fromkeys(interface for interface, _ in members))
    routes = {ip: lookup(inventory, parse_ip(ip), parse_ip(ip)) for _, ip in members}
    astray = [
        (card, ip, route)
        for card, ip in members
        if (route := routes[ip]) is not None and route.netdev != card.name
    ]
    # IPv6 neighbour discovery is per card already.
    loose = [card for card in cards if subnet.version == 4 and _answers_for_others(card)]
    faults, commands = [], []
    if loose:
        faults.append(f"ARP on {_listed(loose)} speaks for the other cards' addresses too")
    for card, ip, route in astray:
        strict = subnet.version == 4 and card.sysctls and card.sysctls.rp_filter == 1
        faults.append(
            f"with no source rule, traffic from {ip} leaves by {route.netdev}"
            + (f" and rp_filter=1 drops what arrives on {card.name}" if strict else "")
        )
    if not faults:
        return None

    tool = "ip" if subnet.version == 4 else "ip -6"
    for card, ip in members if astray else ():
        own = routes[ip]
        # The card that main favours needs a rule too: the order changes when a link flaps.
        if own is None or own.netdev != card.name or own.table == MAIN_TABLE:
            table, name = tables[card.name], shlex.quote(card.name)
            commands.append(f"{tool} route replace {subnet} dev {name} src {ip} table {table}")
            commands.append(f"{tool} rule add from {ip} table {table}{_ahead(inventory, own)}")
    for card in loose:
        conf = "net.ipv4.conf." + card.name.replace(".", "/")
        commands.append(shlex.join(["sysctl", "-w", f"{conf}.arp_ignore=1"]))
        commands.append(shlex.join(["sysctl", "-w", f"{conf}.arp_announce=2"]))
    commands += [f"{tool} neigh flush dev {shlex.quote(card.name)}" for card in cards]
    return Reason(
        "shared_subnet",
        f"{_listed(cards)} share the subnet {subnet}: {'; '.join(faults)}",
        "\n".join(
            [
                "Tie each address to its card, as root. This lasts until the next boot:",
                *(f"$ {command}" for command in commands),
                "Peers may remember the wrong MAC, so flush their neighbour entries too.",
            ]
        ),
    )


def _ahead(inventory: Inventory, route: Route | None) -> str:
    """The option that puts a new rule before the one that now chooses `route`, if it needs one."""
    if route is None or route.table == MAIN_TABLE:
        return ""
    first = min(rule.priority for rule in inventory.rules if rule.table == route.table)
    return f" priority {max(first - 1, 1)}"


def _answers_for_others(card: Interface) -> bool:
    settings = card.sysctls
    if settings is None or settings.arp_filter:  # arp_filter leaves it to the source rules
        return False
    return settings.arp_ignore not in (1, 2) or settings.arp_announce != 2


def _listed(cards: list[Interface]) -> str:
    *rest, last = (card.name for card in cards)
    return f"{', '.join(rest)} and {last}" if rest else last
