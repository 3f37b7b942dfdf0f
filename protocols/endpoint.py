"""One end of a possible rail."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, Final, Literal, NamedTuple

from . import schema
from .errors import ProtocolError
from .ip import is_reachable, parse_ip, parse_subnet

Kind = Literal["roce1", "roce2", "ib", "iwarp", "tcp"]
TransportName = Literal["rdma", "tcp"]


class KindInfo(NamedTuple):
    label: str
    transport: TransportName
    on_port: bool
    """Whether such an endpoint is a row of a device's port, with an MTU from `MTUS`."""


KINDS: Final = {  # best first
    "roce2": KindInfo("RoCE v2", "rdma", on_port=True),
    "roce1": KindInfo("RoCE v1", "rdma", on_port=True),
    "ib": KindInfo("InfiniBand", "rdma", on_port=True),
    "iwarp": KindInfo("iWARP", "rdma", on_port=True),
    "tcp": KindInfo("TCP", "tcp", on_port=False),
}
MTUS: Final = (256, 512, 1024, 2048, 4096)
MAX_ROUTES: Final = 16
MAX_LANES: Final = 8

_WIRE_FIELDS = {  # each key of wire version 1, and the field that it holds
    "kind": "kind",
    "address": "address",
    "prefix": "prefix",
    "netdev": "netdev",
    "vlan": "vlan",
    "mac": "mac",
    "device": "device",
    "port": "port",
    "gid_index": "gid_index",
    "mtu": "mtu",
    "lid": "lid",
    "pkey": "pkey",
    "traffic_class": "traffic_class",
    "sl": "sl",
    "slot": "group",
    "rail": "selector",
    "forced": "forced",
    "reserve": "reserve",
    "routes": "routes",
    "rivals": "rivals",
    "members": "members",
    "tunnel": "tunnel",
    "ipoib": "ipoib",
}
_LIMITS = {
    "vlan": 4094,
    "port": 255,
    "gid_index": 255,
    "lid": 0xFFFF,
    "pkey": 0xFFFF,
    "traffic_class": 255,
    "sl": 15,
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An address on one card, as a host offers it to its peer."""

    kind: Kind
    address: str
    """An IP address (IPv4 is dotted, never mapped), or an InfiniBand GID."""
    prefix: int = 0
    netdev: str | None = None
    vlan: int | None = None
    mac: str | None = None
    device: str | None = None
    port: int | None = None
    gid_index: int | None = None
    """Where the row stood at the last scan. For display: it is looked up again at each connect."""
    mtu: int | None = None
    """On RDMA the most that the port and the selector allow, 256 to 4096. On TCP the netdev's."""
    lid: int | None = None
    pkey: int | None = None
    traffic_class: int = 0
    """The whole TOS byte: DSCP << 2."""
    sl: int = 0
    group: str = ""
    """The endpoints of one group are alternatives: a connection uses one of them at a time."""
    selector: int = 0
    """Which selector chose it, counted from 1. 0 where the choice was automatic."""
    forced: bool = False
    """A selector named this very row."""
    reserve: bool = False
    """A link-local row that is used only if the peer forces one of its own."""
    routes: tuple[str, ...] | None = None
    """The subnets that its netdev has a route to, or None if that is not known."""
    rivals: tuple[str, ...] = ()
    """Other cards in its subnet that may answer or send in its place."""
    members: int = 1
    """How many ports its card has, if that is a bond."""
    tunnel: bool = False
    """An RDMA row whose interface is a tunnel, or lies on one."""
    ipoib: tuple[str, ...] = ()
    """On InfiniBand, the subnets of its port's IP interfaces."""

    @property
    def transport(self) -> TransportName:
        return KINDS[self.kind].transport

    @property
    def on_port(self) -> bool:
        return KINDS[self.kind].on_port

    @property
    def roce(self) -> int | None:
        return {"roce1": 1, "roce2": 2}.get(self.kind)

    @property
    def family(self) -> int:
        return 6 if ":" in self.address else 4

    @property
    def link_local(self) -> bool:
        """Whether it stops at the first router. InfiniBand's usual fe80:: GIDs do not count."""
        return self.kind != "ib" and parse_ip(self.address).is_link_local

    @property
    def key(self) -> tuple[object, ...]:
        """What stays the same when the row moves to another index."""
        return self.kind, self.address, self.netdev, self.device, self.port, self.pkey, self.group

    def __str__(self) -> str:
        where = f"{self.address} on {self.netdev}" if self.netdev else self.address
        if not self.on_port:
            return where
        return f"{self.device}:{self.port}#{self.gid_index} ({where}, {KINDS[self.kind].label})"

    def to_wire(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {
            key: schema.dump(value)
            for key, name in _WIRE_FIELDS.items()
            if (value := getattr(self, name)) != _DEFAULTS[name]
        }

    @classmethod
    def from_wire(cls, value: object) -> Endpoint:
        """Read a peer's endpoint, trusting none of it. Raises only `ProtocolError`."""
        if isinstance(value, dict):
            value = {name: value[key] for key, name in _WIRE_FIELDS.items() if key in value}
        try:
            end = schema.load(cls, value, "endpoint", most=MAX_ROUTES, longest=128)
            ip = parse_ip(end.address)
            if not is_reachable(ip):
                raise ValueError(f"{ip} is not the address of a card")
            for name, limit in (*_LIMITS.items(), ("prefix", ip.max_prefixlen)):
                if (getattr(end, name) or 0) > limit:
                    raise ValueError(f"its {name} is over {limit}")
            if end.on_port and not (end.device and end.port and end.mtu in MTUS):
                raise ValueError("it lacks a device, a port or a valid MTU")
            for subnet in (*(end.routes or ()), *end.ipoib):
                parse_subnet(subnet)
        except ValueError as error:
            raise ProtocolError(f"the peer sent a malformed endpoint: {error}") from None
        return replace(end, address=str(ip))


_DEFAULTS = {field.name: field.default for field in fields(Endpoint)}
