"""Every endpoint that a host could offer, and which of them a selector matches."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..protocols.endpoint import MAX_ROUTES, MTUS, Endpoint, Kind
from ..protocols.errors import Reason
from ..protocols.ip import canonical, is_reachable, parse_ip, parse_subnet
from .inventory import GidRow, Interface, Inventory, Port
from .selectors import UNTAGGED, Selector

PARTITION = 0x7FFF
"""The bits of a P_Key that name the partition. The top one means full membership."""

_ROCE_HEADERS = 96  # as the kernel's iboe_get_mtu counts them
_OVERLAYS = {"dummy", "geneve", "gre", "ip6tnl", "ipip", "sit", "tun", "vxlan", "wireguard"}
_GUEST_BRIDGE = re.compile(r"(docker|virbr|cni|podman|lx[cd]br|incusbr|cbr|br-[0-9a-f]{12}).*")


@dataclass(frozen=True, slots=True)
class Candidate:
    endpoint: Endpoint
    interfaces: tuple[Interface, ...]
    """Its own netdev or, on InfiniBand, the IPoIB interfaces of its port and partition."""
    obstacle: Reason | None = None
    """Why it cannot be used at present."""

    def matches(self, selector: Selector) -> bool:
        end = self.endpoint
        netdevs = [interface.name for interface in self.interfaces]
        addresses = [end.address]
        if end.kind == "ib":
            addresses += [address for each in self.interfaces for address in each.addresses]
        return (
            selector.name in (None, end.device, *netdevs)
            and selector.netdev in (None, *netdevs)
            and selector.device in (None, end.device)
            and selector.port in (None, end.port)
            and selector.vlan in (None, end.vlan or UNTAGGED)
            and selector.gid in (None, end.address)
            and selector.gid_index in (None, end.gid_index)
            and selector.roce in (None, end.roce)
            and selector.transport in (None, end.transport, end.kind.rstrip("12"))
            and (selector.pkey is None or same_partition(selector.pkey, end.pkey))
            and any(in_range(selector, address) for address in addresses)
        )


def in_range(selector: Selector, address: str) -> bool:
    ip = parse_ip(address)
    return selector.family in (None, ip.version) and (
        selector.subnet is None or ip in parse_subnet(selector.subnet)
    )


def same_partition(one: int | None, other: int | None) -> bool:
    return one is not None and other is not None and one & PARTITION == other & PARTITION


def interfaces_matching(inventory: Inventory, selector: Selector) -> list[Interface]:
    """Those that fit the keys that an interface has. The RDMA keys are not looked at."""
    return [
        interface
        for interface in inventory.interfaces
        if selector.name in (None, interface.name)
        and selector.netdev in (None, interface.name)
        and selector.vlan in (None, inventory.vlan(interface.name) or UNTAGGED)
        and (
            (selector.subnet is None and selector.family is None)
            or any(in_range(selector, address) for address in interface.addresses)
        )
    ]


def is_card(interface: Interface) -> bool:
    """Whether it may lead to other hosts' cards, unlike a tunnel or a bridge for local guests."""
    guests = interface.kind == "bridge" and _GUEST_BRIDGE.fullmatch(interface.name)
    return not guests and interface.kind not in _OVERLAYS


def addressed_ports(inventory: Inventory) -> frozenset[tuple[str, int]]:
    """The ports that have an address beyond link-local, whether or not its row has appeared."""
    return frozenset(
        (port.device, port.port)
        for port in inventory.ports
        for interface in inventory.interfaces_of(port)
        if any(not parse_ip(address).is_link_local for address in interface.addresses)
    )


def tcp_endpoints(inventory: Inventory, interface: Interface) -> Iterator[Endpoint]:
    for address in interface.addresses if interface.up else ():
        ip = parse_ip(address)
        if is_reachable(ip) and not (ip.version == 6 and ip.is_link_local):
            end = _on(inventory, interface, "tcp", address)
            yield replace(end, mtu=interface.mtu, group=f"tcp/{inventory.card(interface.name)}")


def rdma_candidates(inventory: Inventory) -> list[Candidate]:
    """One for each RoCE row, each InfiniBand row and partition, and each iWARP address."""
    found = []
    for port in inventory.ports:
        if port.transport == "iwarp":
            rows = _iwarp(inventory, port)
        elif port.link_layer == "infiniband":
            rows = _infiniband(inventory, port)
        else:
            rows = (_roce(inventory, port, row) for row in _rows(port))
        for row in rows:
            end = replace(
                row.endpoint,
                device=port.device,
                port=port.port,
                mtu=_mtu(port, row),
                group=str(port),
                tunnel=any(each.kind in _OVERLAYS for each in inventory.stack(row.endpoint.netdev)),
            )
            if members := _count_members(inventory, end):
                end = replace(end, members=members)
            obstacle = port_fault(port) or row.obstacle or _row_fault(end, row.interfaces)
            found.append(Candidate(end, row.interfaces, obstacle))
    return found


def _count_members(inventory: Inventory, end: Endpoint) -> int:
    """Of the bond beneath it, up or not, so that the loss of one changes no offer."""
    bonds = [each.name for each in inventory.stack(end.netdev) if each.kind == "bond"]
    return sum(each.master in bonds for each in inventory.interfaces) if bonds else 0


def _mtu(port: Port, row: Candidate) -> int:
    """A RoCE port follows its card's MTU, but a VLAN on that card may have a smaller one."""
    if not (row.endpoint.roce and row.interfaces):
        return port.mtu
    room = row.interfaces[0].mtu - _ROCE_HEADERS
    return min(port.mtu, max((mtu for mtu in MTUS if mtu <= room), default=MTUS[0]))


def port_fault(port: Port) -> Reason | None:
    if port.link_layer == "infiniband" and (not port.active or port.lid == 0):
        return Reason(
            "port_down",
            f"InfiniBand port {port} is not active",
            "Check the cable, and that a subnet manager such as opensm runs on the fabric.",
        )
    if not port.active:
        return Reason(
            "port_down",
            f"port {port} is down",
            "Check the cable and the switch port, and that its interface is up.",
        )
    return None


def _row_fault(end: Endpoint, interfaces: tuple[Interface, ...]) -> Reason | None:
    if end.kind != "ib" and not all(interface.up for interface in interfaces):
        return link_down(interfaces[0])
    if not is_reachable(parse_ip(end.address)):
        return Reason(
            "no_address",
            f"{end} has an address that no other host can reach",
            "Put the RDMA device on a card, and give that an address.",
        )
    if (end.gid_index or 0) > 255:
        return Reason(
            "gid_index_too_high",
            f"{end} lies beyond row 255, the last that a queue pair can use",
            "Remove addresses that this card does not need, then add this one again.",
        )
    return None


def link_down(interface: Interface) -> Reason:
    return Reason(
        "link_down",
        f"{interface.name} is down or has no carrier",
        f"Check the cable, and that `ip link` shows {interface.name} as UP.",
    )


def _rows(port: Port) -> list[GidRow]:
    """The table in order, without the holes, which some tools save as all-zero GIDs."""
    rows = (row for row in port.gids if canonical(row.gid) not in ("::", "fe80::"))
    return sorted(rows, key=lambda row: row.index)


def _on(inventory: Inventory, interface: Interface, kind: Kind, address: str) -> Endpoint:
    prefix = interface.prefix_of(address)
    return Endpoint(
        kind,
        canonical(address),
        min(64, parse_ip(address).max_prefixlen) if prefix is None else prefix,
        netdev=interface.name,
        vlan=inventory.vlan(interface.name),
        mac=interface.mac,
    )


def _roce(inventory: Inventory, port: Port, row: GidRow) -> Candidate:
    kind: Kind = "roce2" if row.type == "roce2" else "roce1"  # old kernels call v1 "IB"
    interface = inventory.interface(row.netdev)
    ip = parse_ip(row.gid)
    # A port's default GID comes from its MAC, and is there even with IPv6 turned off.
    default = ip.version == 6 and ip.is_link_local
    if interface and (default or interface.prefix_of(row.gid) is not None):
        end = _on(inventory, interface, kind, row.gid)
        return Candidate(replace(end, gid_index=row.index), (interface,))
    reason = Reason(
        "foreign_gid",
        f"row {row.index} of {port}, {ip}, belongs to no interface in this network namespace",
        "Use a row of this namespace. In a container, give it an interface on that card.",
    )
    return Candidate(Endpoint(kind, str(ip), gid_index=row.index), (), reason)


def _infiniband(inventory: Inventory, port: Port) -> Iterator[Candidate]:
    ipoib = inventory.interfaces_of(port)
    addresses = (address for each in ipoib for address in each.addresses)
    subnets = dict.fromkeys(str(s) for s in map(parse_subnet, addresses) if not s.is_link_local)
    pkeys: dict[int, int] = {}
    for pkey in port.pkeys or (0xFFFF,):
        if partition := pkey & PARTITION:
            pkeys[partition] = max(pkey, pkeys.get(partition, 0))  # full membership if we have it
    for row in _rows(port):
        for position, pkey in enumerate(pkeys.values()):
            interfaces = tuple(
                each
                for each in ipoib
                if (position == 0 if each.pkey is None else same_partition(each.pkey, pkey))
            )
            gid = canonical(row.gid)
            end = Endpoint("ib", gid, 64, gid_index=row.index, lid=port.lid, pkey=pkey)
            if end.family == 6:
                yield Candidate(replace(end, ipoib=tuple(subnets)[:MAX_ROUTES]), interfaces)


def _iwarp(inventory: Inventory, port: Port) -> Iterator[Candidate]:
    # Its one GID is a MAC. The connection manager goes by the netdev's addresses.
    index = min((row.index for row in port.gids), default=0)
    for interface in inventory.interfaces_of(port):
        for address in interface.addresses:
            if not parse_ip(address).is_link_local:
                end = _on(inventory, interface, "iwarp", address)
                yield Candidate(replace(end, gid_index=index), (interface,))
