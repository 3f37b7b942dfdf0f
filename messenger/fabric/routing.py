"""What the kernel will make of a host's routes and ARP settings.

Linux treats an address as the host's, not the card's. With two cards in a subnet, either answers
ARP for both addresses, and all replies leave by the one whose route comes first. RDMA cards drop
what is meant for their sibling, and strict reverse-path filtering drops the rest.
"""

from __future__ import annotations

import itertools
import shlex
from collections import defaultdict
from dataclasses import dataclass

from ..protocols.endpoint import MAX_ROUTES
from ..protocols.errors import Reason
from ..protocols.ip import IP, Subnet, canonical, parse_ip, parse_subnet
from .inventory import MAIN_TABLE, Interface, Inventory, Route, Rule


def lookup(inventory: Inventory, source: IP, destination: IP) -> Route | None:
    """The route of a packet that is tied to no card, as `ip route get DST from SRC` finds it."""
    rules = [rule for rule in inventory.rules if rule.family == source.version]
    for rule in sorted(rules, key=lambda rule: rule.priority) or [Rule(0, MAIN_TABLE)]:
        if _covers(rule.source, source) and _covers(rule.destination, destination):
            routes = [
                route
                for route in inventory.routes or ()
                if route.table == rule.table and _covers(route.destination, destination)
            ]
            if routes:
                return min(routes, key=lambda r: (-parse_subnet(r.destination).prefixlen, r.metric))
    return None


def _covers(subnet: str | None, ip: IP) -> bool:
    return subnet is None or ip in parse_subnet(subnet)


def reach(inventory: Inventory) -> dict[tuple[str, int], tuple[str, ...]]:
    """For each netdev and family, the subnets that some route leads to by that netdev."""
    found: defaultdict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for route in inventory.routes or ():
        subnet = parse_subnet(route.destination)
        if route.netdev and not (subnet.is_link_local or subnet.is_multicast):
            found[route.netdev, subnet.version][route.destination] = None
    anywhere = {4: ("0.0.0.0/0",), 6: ("::/0",)}
    return {
        key: tuple(subnets) if len(subnets) <= MAX_ROUTES else anywhere[key[1]]
        for key, subnets in found.items()
    }


@dataclass(frozen=True, slots=True)
class SharedSubnet:
    """Cards in one subnet that are not kept apart."""

    subnet: Subnet
    netdevs: tuple[str, ...]
    reason: Reason


def shared_subnets(inventory: Inventory) -> list[SharedSubnet]:
    if inventory.routes is None:
        return []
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

    taken = {route.table for route in inventory.routes} | {rule.table for rule in inventory.rules}
    free = (table for table in itertools.count(101) if table not in taken | {253, 254, 255})
    tables: defaultdict[str, int] = defaultdict(lambda: next(free))
    return [
        SharedSubnet(subnet, tuple(dict.fromkeys(card.name for card, _ in members)), reason)
        for (subnet, _), members in groups.items()
        if len({inventory.card(interface.name) for interface, _ in members}) > 1
        and (reason := _examine(inventory, subnet, members, tables))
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
