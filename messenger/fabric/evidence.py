"""What two endpoints show of whether they can reach each other. Their order never matters."""

from __future__ import annotations

from functools import lru_cache

from ..protocols.endpoint import Endpoint
from ..protocols.ip import parse_ip, parse_subnet
from ..protocols.paths import Distance
from .candidates import same_partition

_NO_ROUTE = -1
_BY_SPECIFIC_ROUTES = Distance.DEFAULT_ROUTE, Distance.HALF_ROUTED, Distance.ROUTED


def distance(one: Endpoint, other: Endpoint) -> Distance | None:
    """How far apart two endpoints of one kind, family and scope are. None if they cannot meet."""
    found = _by_address(one, other)
    if found is not None and (one.tunnel or other.tunnel):
        return max(found, Distance.TUNNEL)
    return found


def _by_address(one: Endpoint, other: Endpoint) -> Distance | None:
    if one.kind == "ib":
        full_member = ((one.pkey or 0) | (other.pkey or 0)) & 0x8000
        if not (full_member and same_partition(one.pkey, other.pkey)):
            return None
    elif one.link_local:
        unwanted = (one.reserve or other.reserve) and not (one.forced or other.forced)
        apart = one.vlan and other.vlan and one.vlan != other.vlan
        return None if unwanted or apart else Distance.LINK_LOCAL
    if same_subnet(one, other):
        return Distance.SAME_SUBNET
    if one.kind == "roce1":
        return None  # it has no IP header for a router to read
    there, back = _route_length(one, other), _route_length(other, one)
    if one.kind == "tcp" and (one.routes is None or other.routes is None):
        return None
    if _NO_ROUTE in (there, back):
        return None if one.kind == "tcp" else Distance.NO_ROUTE
    return _BY_SPECIFIC_ROUTES[(there > 0) + (back > 0)]


def doubts(one: Endpoint, other: Endpoint) -> tuple[int, ...]:
    """The order of pairs of one quality, likeliest first.

    Hosts tend to be built alike, so like is most often cabled to like. Someone chose the addresses
    and often the interfaces' names, while devices are numbered as the kernel meets them.
    """
    if one.kind == "ib":
        network = _by_ipoib(one, other)
    elif same_subnet(one, other):
        network = 0, 0  # host numbers that are close say nothing about cables
    else:
        routes = _route_length(one, other) + _route_length(other, one)
        network = -routes, -_common_prefix(one.address, other.address)
    return (
        *network,
        one.vlan != other.vlan,
        one.netdev != other.netdev,
        one.device != other.device,
        one.port != other.port,
    )


def _by_ipoib(one: Endpoint, other: Endpoint) -> tuple[int, int]:
    """Separate fabrics often keep the default GID prefix, but seldom share an IP subnet."""
    if not (one.ipoib and other.ipoib):
        return 1, 0
    if not set(one.ipoib).isdisjoint(other.ipoib):
        return 0, 0
    return 2, -_common_prefix(one.ipoib[0], other.ipoib[0])


def same_subnet(one: Endpoint, other: Endpoint) -> bool:
    """Whether each takes the other for a neighbour."""
    return _common_prefix(one.address, other.address) >= max(one.prefix, other.prefix)


def has_route(source: Endpoint, destination: Endpoint) -> bool | None:
    """Whether `source`'s own card has a route there. None if its routes are not known."""
    return None if source.routes is None else _route_length(source, destination) != _NO_ROUTE


def _route_length(source: Endpoint, destination: Endpoint) -> int:
    """The prefix length of the best route by `source`'s card. Unknown routes count as a default."""
    if source.routes is None:
        return 0
    width, bits = _bits(destination.address)
    for length, network in _networks(source.routes, width):
        if (bits ^ network) >> (width - length) == 0:
            return length
    return _NO_ROUTE


def _common_prefix(one: str, other: str) -> int:
    """How many leading bits two addresses share, or -1 if their families differ."""
    (width, ours), (other_width, theirs) = _bits(one), _bits(other)
    return width - (ours ^ theirs).bit_length() if width == other_width else -1


# Two large offers make tens of thousands of pairs, so addresses are compared as integers.


@lru_cache(maxsize=4096)
def _bits(address: str) -> tuple[int, int]:
    ip = parse_ip(address)
    return ip.max_prefixlen, int(ip)


@lru_cache(maxsize=1024)
def _networks(routes: tuple[str, ...], width: int) -> list[tuple[int, int]]:
    subnets = (each for each in map(parse_subnet, routes) if each.max_prefixlen == width)
    return sorted(((each.prefixlen, int(each.network_address)) for each in subnets), reverse=True)
