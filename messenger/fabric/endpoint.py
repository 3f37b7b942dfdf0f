"""One end of a possible rail."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .ip import parse_ip

Kind = Literal["roce1", "roce2", "ib", "iwarp", "tcp"]
KIND_NAMES = {
    "roce2": "RoCE v2",
    "roce1": "RoCE v1",
    "ib": "InfiniBand",
    "iwarp": "iWARP",
    "tcp": "TCP",
}


@dataclass(frozen=True, slots=True)
class Endpoint:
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
    slot: str = ""
    """Endpoints that share a slot are alternatives: a connection uses one of them at a time."""
    rail: int = 0
    """Which selector chose it, counted from 1. 0 where the choice was automatic."""
    forced: bool = False
    """A selector named this very row."""
    reserve: bool = False
    """A link-local row that is used only if the peer forces one of its own."""
    routes: tuple[str, ...] | None = None
    """The subnets that its netdev has a route to, or None if that is not known."""
    rivals: tuple[str, ...] = ()
    """Other cards in its subnet that may answer or send in its place."""

    @property
    def transport(self) -> Literal["rdma", "tcp"]:
        return "tcp" if self.kind == "tcp" else "rdma"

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
        return self.kind, self.address, self.netdev, self.device, self.port, self.pkey, self.slot

    def __str__(self) -> str:
        where = f"{self.address} on {self.netdev}" if self.netdev else self.address
        if self.kind == "tcp":
            return where
        return f"{self.device}:{self.port}#{self.gid_index} ({where}, {KIND_NAMES[self.kind]})"
