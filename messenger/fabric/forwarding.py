"""The kernel's routes, rules and neighbours: listed where they are few, and else looked up."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator, Mapping
from typing import Self

from ..protocols.ip import IP
from . import netlink
from .inventory import Interface, Neighbour, Route, Rule
from .netlink import FAMILIES, attributes, number

Names = Mapping[int, str]
"""Of interfaces, by index."""

RTM_NEWROUTE, RTM_DELROUTE, _RTM_GETROUTE, _RTM_GETNEIGH, _RTM_GETRULE = 24, 25, 26, 30, 34
# struct rtmsg, and fib_rule_hdr: family, the two prefix lengths, table, type or action, flags
_ROUTE = struct.Struct("=BBBxB2xBI")
_NEXT_HOP = struct.Struct("=H2xi")  # struct rtnexthop: length, index
_NEIGHBOUR = struct.Struct("=B3xiH2x")  # struct ndmsg: family, index, state
_INDEX = struct.Struct("=i")

_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY = 1, 2, 4, 5, 6
_RTA_MULTIPATH, _RTA_TABLE = 9, 15
_RTM_F_CLONED, _RTM_F_LOOKUP_TABLE, _RTM_F_FIB_MATCH = 0x200, 0x1000, 0x2000
_RTN_UNICAST, _RTN_REFUSING = 1, (6, 7, 8)  # blackhole, unreachable, prohibit
_LOCAL_TABLE = 255

_FRA_DST, _FRA_SRC, _FRA_PRIORITY, _FRA_SUPPRESS_PREFIXLEN, _FRA_TABLE = 1, 2, 6, 14, 15
_FRA_PAD, _FRA_PROTOCOL = 18, 21
_PLAIN_RULE = {_FRA_DST, _FRA_SRC, _FRA_PRIORITY, _FRA_TABLE, _FRA_PAD, _FRA_PROTOCOL}
_FR_ACT_TO_TBL, _FIB_RULE_INVERT = 1, 0x2

_NDA_DST, _NDA_LLADDR = 1, 2
_NUD_VALID = 0x9E  # reachable, stale, delay, probe or permanent

_FAMILY_OF = {version: family for family, version in FAMILIES.items()}
_ANYWHERE: dict[int, bytes] = {socket.AF_INET: bytes(4), socket.AF_INET6: bytes(16)}


def list_routes(names: Names, most: int) -> tuple[list[Route], bool]:
    """Up to `most` of each family, and whether that left some out."""
    found, truncated = [], False
    for family in FAMILIES:
        bodies = netlink.dump(_RTM_GETROUTE, _ROUTE.pack(family, 0, 0, 0, 0, 0), most)
        # Asked for a family that it lacks, the kernel lists all the others.
        routes = [route for body in bodies if body[0] == family for route in _routes(body, names)]
        found += routes[:most]
        truncated |= max(len(bodies), len(routes)) >= most
    return found, truncated


def _routes(body: bytes, names: Names) -> Iterator[Route]:
    """One for each next hop."""
    family, length, _, table, kind, flags = _ROUTE.unpack_from(body)
    if kind not in (_RTN_UNICAST, *_RTN_REFUSING) or flags & _RTM_F_CLONED:
        return
    fields = attributes(body, _ROUTE.size)
    destination = f"{socket.inet_ntop(family, fields.get(_RTA_DST, _ANYWHERE[family]))}/{length}"
    table, metric = number(fields.get(_RTA_TABLE)) or table, number(fields.get(_RTA_PRIORITY))
    if kind != _RTN_UNICAST:
        yield Route(destination, None, None, table, metric)
    elif table != _LOCAL_TABLE:
        for index, gateway in _next_hops(fields):
            if index in names:  # or its link came after the links were listed
                via = socket.inet_ntop(family, gateway) if gateway else None
                yield Route(destination, names[index], via, table, metric)


def _next_hops(fields: dict[int, bytes]) -> Iterator[tuple[int, bytes | None]]:
    if not (hops := fields.get(_RTA_MULTIPATH)):
        yield number(fields.get(_RTA_OIF)), fields.get(_RTA_GATEWAY)
    while hops:
        length, index = _NEXT_HOP.unpack_from(hops)
        yield index, attributes(hops[:length], _NEXT_HOP.size).get(_RTA_GATEWAY)
        hops = hops[length:]


def destination_of(body: bytes) -> tuple[bytes, int]:
    """The packed address and the prefix length of a route that was announced."""
    return attributes(body, _ROUTE.size).get(_RTA_DST) or _ANYWHERE[body[0]], body[1]


def list_rules() -> list[Rule]:
    bodies = netlink.dump(_RTM_GETRULE, bytes(_ROUTE.size))
    return [rule for body in bodies if body[0] in FAMILIES and (rule := _rule(body))]


def _rule(body: bytes) -> Rule | None:
    family, destination_length, source_length, table, action, flags = _ROUTE.unpack_from(body)
    fields = attributes(body, _ROUTE.size)
    # Every rule carries this, as -1 where it is not set.
    suppresses = fields.pop(_FRA_SUPPRESS_PREFIXLEN, b"").strip(b"\xff")
    conditions = fields.keys() - _PLAIN_RULE
    if action != _FR_ACT_TO_TBL or conditions or suppresses or flags & _FIB_RULE_INVERT:
        return None

    def subnet(key: int, length: int) -> str | None:
        return f"{socket.inet_ntop(family, fields[key])}/{length}" if key in fields else None

    return Rule(
        number(fields.get(_FRA_PRIORITY)),
        number(fields.get(_FRA_TABLE)) or table,
        FAMILIES[family],
        subnet(_FRA_SRC, source_length),
        subnet(_FRA_DST, destination_length),
    )


def list_neighbours(names: Names, most: int) -> tuple[list[Neighbour], bool]:
    """About `most` at most, and whether that left some out."""
    bodies = netlink.dump(_RTM_GETNEIGH, bytes(_NEIGHBOUR.size), most)
    return [each for body in bodies if (each := _neighbour(body, names))], len(bodies) >= most


def _neighbour(body: bytes, names: Names) -> Neighbour | None:
    family, index, state = _NEIGHBOUR.unpack_from(body)
    if family not in FAMILIES or not state & _NUD_VALID or index not in names:
        return None
    fields = attributes(body, _NEIGHBOUR.size)
    if not (mac := fields.get(_NDA_LLADDR)):
        return None
    return Neighbour(socket.inet_ntop(family, fields[_NDA_DST]), names[index], mac.hex(":"))


class KernelLookup:
    """Asks for single entries. Each takes microseconds, however many the kernel holds."""

    def __init__(self) -> None:
        self._socket = netlink.open_socket()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def route_by(self, interface: Interface, source: IP, destination: IP) -> Route | None:
        """The route of a packet that is tied to `interface`."""
        names = {interface.index: interface.name}
        keys = {_RTA_OIF: _INDEX.pack(interface.index)}
        route = self._route(destination, names, keys | {_RTA_SRC: source.packed})
        if route is None and destination.version == 6:
            # Given a source, IPv6 takes the interface as a mere preference.
            return self._route(destination, names, keys)
        return route

    def route_from(self, source: IP, destination: IP, names: Names) -> Route | None:
        """The route of a packet that is tied to no interface."""
        return self._route(destination, names, {_RTA_SRC: source.packed})

    def _route(self, destination: IP, names: Names, keys: dict[int, bytes]) -> Route | None:
        bits, flags = destination.max_prefixlen, _RTM_F_FIB_MATCH | _RTM_F_LOOKUP_TABLE
        header = _ROUTE.pack(_FAMILY_OF[destination.version], bits, 0, 0, 0, flags)
        keys = keys | {_RTA_DST: destination.packed}
        body = netlink.get(self._socket, _RTM_GETROUTE, header, keys)
        return next(_routes(body, names), None) if body else None

    def neighbour(self, interface: Interface, address: IP) -> Neighbour | None:
        header = _NEIGHBOUR.pack(_FAMILY_OF[address.version], interface.index, 0)
        body = netlink.get(self._socket, _RTM_GETNEIGH, header, {_NDA_DST: address.packed})
        return _neighbour(body, {interface.index: interface.name}) if body else None
