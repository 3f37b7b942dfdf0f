"""One end of a possible rail."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["roce1", "roce2", "ib", "iwarp", "tcp"]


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

    @property
    def transport(self) -> Literal["rdma", "tcp"]:
        return "tcp" if self.kind == "tcp" else "rdma"

    @property
    def roce(self) -> int | None:
        return {"roce1": 1, "roce2": 2}.get(self.kind)

    @property
    def key(self) -> tuple[object, ...]:
        """What stays the same when the row moves to another index."""
        return self.kind, self.address, self.netdev, self.device, self.port, self.slot
