"""Every setting of a messenger, with its default."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .fabric.address import Address, parse_address
from .fabric.selectors import Selector, parse_rails

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True, slots=True)
class Settings:
    listen: Address | None = None
    rails: tuple[Selector, ...] = ()
    rdma: Literal["prefer", "require", "off"] = "prefer"
    fallback: Literal["any", "rails"] = "any"

    secret: tuple[bytes, ...] = field(default=(), repr=False)
    insecure: bool = False
    encrypt: bool = True

    window: int = 16 * MIB
    max_message_size: int = GIB + MIB
    max_depth: int = 128
    max_elements: int = 1 << 23
    max_channels: int = 16384
    channel_backlog: int = 10000
    max_connections: int = 4096
    backlog: int = 1024
    max_handshakes: int = 1024
    max_handshake_size: int = 256 * KIB
    max_registered: int = GIB

    connect_timeout: float = 15.0
    handshake_timeout: float = 15.0
    reconnect_timeout: float = 60.0
    close_timeout: float = 30.0
    peer_timeout: float = 20.0
    rail_timeout: float = 2.0
    heartbeat: float = 1.0
    spin: float = 100e-6


def resolve(options: Mapping[str, Any]) -> Settings:
    values = dict(options)
    if values.get("listen") is not None:
        values["listen"] = parse_address(values["listen"], listening=True)
    values["rails"] = parse_rails(values.get("rails") or ())
    secret = values.get("secret") or ()
    values["secret"] = (secret,) if isinstance(secret, bytes) else tuple(secret)
    return Settings(**values)
