"""What a transport says of itself. The protocol decides by this, and never by its name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """The facts about a transport that the protocol needs. Each transport has one."""

    name: str
    """As in `Endpoint.transport`."""
    rank: int
    """Payload uses only the lowest rank that has a healthy rail."""
    needs_checksum: bool
    """Whether damaged bytes can get through."""
    remote_write: bool
    """Whether it can write into memory that the peer has lent. That is what RDMA means here."""
    patience: float
    """Seconds for which a healthy rail with no latency may confirm nothing."""
    min_chunk: int
    """The smallest piece of a large message that is worth sending. A multiple of 32 KiB."""
    negotiated: bool
    """Whether the ends make a link by swapping tokens over another rail, and not by dialling."""
    lingers: bool
    """Whether closing a busy link loses what is queued, so that it must wait for the peer."""
