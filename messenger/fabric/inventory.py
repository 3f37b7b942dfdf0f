"""A host's interfaces, RDMA ports and routes, as plain data. All choices are made from this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..protocols.errors import Reason
from ..protocols.ip import IP, parse_ip, parse_subnet

MAIN_TABLE = 254


@dataclass(frozen=True, slots=True)
class Sysctls:
    """The IPv4 settings in force on an interface, with those of `all` taken into account."""

    arp_ignore: int = 0
    arp_announce: int = 0
    arp_filter: int = 0
    rp_filter: int = 0


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    kind: str = "ether"
    up: bool = True
    """Administratively up, and with a carrier."""
    addresses: tuple[str, ...] = ()
    """Each is "ip/prefix"."""
    vlan: int | None = None
    parent: str | None = None
    index: int = 0
    mac: str | None = None
    mtu: int = 1500
    master: str | None = None
    """The bond, bridge or VRF that it belongs to."""
    pkey: int | None = None
    """On IPoIB, its partition."""
    sysctls: Sysctls | None = None

    def prefix_of(self, ip: str) -> int | None:
        """The prefix length with which it holds `ip`, or None if it does not."""
        wanted = parse_ip(ip)
        for address in self.addresses:
            if parse_ip(address) == wanted:
                return int(address.partition("/")[2])
        return None


@dataclass(frozen=True, slots=True)
class GidRow:
    index: int
    gid: str
    type: Literal["roce1", "roce2", "ib"] = "roce2"
    netdev: str | None = None
    """None where the row has none in this network namespace."""


@dataclass(frozen=True, slots=True)
class Port:
    device: str
    port: int = 1
    link_layer: Literal["ethernet", "infiniband"] = "ethernet"
    transport: Literal["ib", "iwarp"] = "ib"
    active: bool = True
    mtu: int = 4096
    gids: tuple[GidRow, ...] = ()
    lid: int | None = None
    pkeys: tuple[int, ...] = ()
    netdev: str | None = None
    """On iWARP, the interface whose addresses it uses."""
    siw: bool = False
    """Whether it is the kernel's software iWARP."""

    def __str__(self) -> str:
        return f"{self.device}:{self.port}"


@dataclass(frozen=True, slots=True)
class Route:
    destination: str
    netdev: str | None = None
    """None for a route that discards or refuses."""
    gateway: str | None = None
    table: int = MAIN_TABLE
    metric: int = 0


@dataclass(frozen=True, slots=True)
class Rule:
    """A policy rule that chooses a table by address alone. Other kinds are not recorded."""

    priority: int
    table: int
    family: int = 4
    source: str | None = None
    destination: str | None = None


@dataclass(frozen=True, slots=True)
class Neighbour:
    address: str
    netdev: str
    mac: str


@dataclass(frozen=True)
class Inventory:
    """All that one scan found on a host."""

    interfaces: tuple[Interface, ...] = ()
    ports: tuple[Port, ...] = ()
    problems: tuple[Reason, ...] = ()
    """Why RDMA, or some device, could not be opened."""
    host_id: str = ""
    """The same for all processes of one boot and network namespace. Empty if unknown."""
    routes: tuple[Route, ...] | None = None
    """None if they were not recorded."""
    rules: tuple[Rule, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()
    truncated: tuple[Literal["routes", "neighbours"], ...] = ()
    """The lists that were too long to read, so that what they lack may still exist."""

    @cached_property
    def _by_name(self) -> dict[str | None, Interface]:
        return {interface.name: interface for interface in self.interfaces}

    @cached_property
    def _by_subnet(self) -> dict[tuple[int, int], dict[int, list[Route]]]:
        """The routes by family and prefix length, the longest first, and then by prefix."""
        found: defaultdict[tuple[int, int], dict[int, list[Route]]] = defaultdict(dict)
        for route in self.routes or ():
            subnet = parse_subnet(route.destination)
            prefix = int(subnet.network_address) >> (subnet.max_prefixlen - subnet.prefixlen)
            found[subnet.version, subnet.prefixlen].setdefault(prefix, []).append(route)
        return dict(sorted(found.items(), reverse=True))

    def routes_to(self, ip: IP) -> Iterator[Route]:
        """The routes of all tables that cover `ip`: the most specific first, and then by metric."""
        for (family, length), routes in self._by_subnet.items():
            if family == ip.version:
                found = routes.get(int(ip) >> (ip.max_prefixlen - length), ())
                yield from sorted(found, key=lambda route: route.metric)

    @cached_property
    def subnets_by_netdev(self) -> dict[tuple[str, int], tuple[str, ...]]:
        """For each netdev and family, where its routes lead, apart from its own link."""
        found: defaultdict[tuple[str, int], dict[str, None]] = defaultdict(dict)
        for route in self.routes or ():
            subnet = parse_subnet(route.destination)
            if route.netdev and not (subnet.is_link_local or subnet.is_multicast):
                found[route.netdev, subnet.version][route.destination] = None
        return {key: tuple(subnets) for key, subnets in found.items()}

    def interface(self, name: str | None) -> Interface | None:
        return self._by_name.get(name)

    def stack(self, name: str | None) -> Iterator[Interface]:
        """The interface and those beneath it: a macvlan, say, then its VLAN, then its card."""
        for _ in range(8):  # the kernel's limit on nesting, and our guard against a loop
            if (interface := self.interface(name)) is None:
                return
            yield interface
            name = interface.parent

    def card(self, name: str) -> str:
        """The interface at the bottom of the stack. A bond counts as one card."""
        return [name, *(interface.name for interface in self.stack(name))][-1]

    def vlan(self, name: str | None) -> int | None:
        return next((interface.vlan for interface in self.stack(name) if interface.vlan), None)

    @cached_property
    def _stacks(self) -> dict[str, set[str]]:
        return {top.name: {each.name for each in self.stack(top.name)} for top in self.interfaces}

    def interfaces_of(self, port: Port) -> list[Interface]:
        """The interfaces whose traffic crosses `port`."""
        names = {port.netdev, *(row.netdev for row in port.gids)}
        # An IPoIB hardware address ends in the port's GUID.
        guids = {
            int(parse_ip(row.gid)).to_bytes(16)[8:].hex(":")
            for row in port.gids
            if port.link_layer == "infiniband"
        }
        return [
            interface
            for interface in self.interfaces
            if not names.isdisjoint(self._stacks[interface.name])
            or (interface.mac or "")[-23:] in guids
        ]
