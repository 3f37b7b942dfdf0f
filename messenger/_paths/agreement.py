"""What a connection's first handshake settles."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..fabric.address import Address
from ..protocols.handshake import Chains, Hello
from ..protocols.offer import Offer
from ..protocols.paths import Contact


@dataclass(frozen=True, slots=True)
class Dialled:
    """What a dialler needs in order to dial again."""

    address: Address
    keys: list[bytes]
    """The secret that last worked, or none. Each new rail sets it."""
    contact: Contact
    ports: dict[str, int]
    rtt: float


@dataclass(frozen=True, slots=True)
class Accepted:
    """What a listener needs in order to offer again."""

    make_offer: Callable[[], Awaitable[tuple[Offer, dict[str, int]]]]


@dataclass(frozen=True, slots=True)
class Agreement:
    """All that a `Connection` is made from. `dialler` and `acceptor` make these."""

    terms: Hello
    """The peer's identity, with the stricter of each limit."""
    ticket: bytes
    offers: tuple[Offer, Offer]
    """Ours and the peer's, as they were then."""
    loopback: bool
    """If so, our offer never changes."""
    side: Dialled | Accepted
    link_keys: list[bytes]
    """For its negotiated links: the key of its first secret, one from TLS, or none."""
    chains: Chains | None
    """If certificates verified it."""
