"""The frozen snapshots that `statistics()` and `rail_events()` give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, final

from .protocols.control import Step
from .protocols.errors import Reason

State = Literal["probing", "active", "standby", "down"]


@final
@dataclass(frozen=True, slots=True)
class Peer:
    name: str
    incarnation: int
    """Random for each `open_messenger`."""
    verified: bool = False
    """Whether a certificate has proved its name."""


@final
@dataclass(frozen=True, slots=True)
class RailStatistics:
    transport: Literal["rdma", "tcp"]
    state: State
    device: str | None
    port: int | None
    gid_index: int | None
    roce: int | None
    vlan: int | None
    netdev: str | None
    mtu: int | None
    local: str
    remote: str
    bytes_sent: int
    """Of channels' traffic, over every life of the rail. Probes and heartbeats do not count."""
    bytes_received: int
    reason: Reason | None
    """What is wrong with it, or on an active TCP rail why RDMA is not in use."""
    step: Step | None
    """Where a rail that is down failed. "traffic" means that it had worked."""
    rtt: float | None
    """Seconds."""
    rate: float | None
    """Bytes a second, once bulk data has measured it."""


@final
@dataclass(frozen=True, slots=True)
class RailEvent:
    peer: Peer
    rail: RailStatistics
    previous: State | None
    """None for a new rail."""


@final
@dataclass(frozen=True, slots=True)
class ChannelStatistics:
    sent: int
    acknowledged: int
    credit: int
    """Bytes of the window that are free for sending."""
    waiting: int
    """Messages that have arrived and not been received."""


@final
@dataclass(frozen=True, slots=True)
class ConnectionStatistics:
    peer: Peer
    rails: tuple[RailStatistics, ...]
    channels: int
    encrypted: bool


@final
@dataclass(frozen=True, slots=True)
class MessengerStatistics:
    name: str
    address: str | None
    connections: tuple[ConnectionStatistics, ...]
