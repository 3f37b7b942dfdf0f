"""IP addresses and subnets from text. Parsing is slow and the same few recur, so it is cached."""

from __future__ import annotations

import ipaddress
from functools import lru_cache

IP = ipaddress.IPv4Address | ipaddress.IPv6Address
Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network


@lru_cache(maxsize=4096)
def parse_ip(text: str) -> IP:
    """An address without its prefix or zone. A mapped IPv4 address comes back as IPv4."""
    ip = ipaddress.ip_address(text.partition("/")[0].partition("%")[0])
    return ip.ipv4_mapped or ip if ip.version == 6 else ip


@lru_cache(maxsize=4096)
def parse_subnet(text: str) -> Subnet:
    """The subnet of "ip/prefix", whatever its host bits."""
    return ipaddress.ip_network(text, strict=False)


def is_reachable(ip: IP) -> bool:
    """Whether it could stand for one card to another host."""
    return not (ip.is_loopback or ip.is_multicast or ip.is_unspecified)


@lru_cache(maxsize=4096)
def canonical(text: str) -> str:
    return str(parse_ip(text))
