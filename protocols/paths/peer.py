"""Tells a peer that has restarted from another replica that answers in its place.

Behind a name with several addresses, or a balancer, both look like a new incarnation. Only one that
listens where the peer did proves that the peer has gone. In doubt it is taken for a replica, since
that costs a wait, and the other mistake costs messages.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..handshake import Place
from ..offer import Offer


@dataclass(frozen=True, slots=True)
class Contact:
    """Where a dialled link led."""

    reached: tuple[str, int]
    """The address and port that were dialled, which may be a balancer's."""
    place: Place | None
    """Where the listener says that it accepted it. Release 1 does not say."""


def is_same_place(
    first: Contact, now: Contact, offer: Offer, ports: Mapping[str, int], *, is_known_path: bool
) -> bool:
    """Whether `now` led to where the peer of `first` listened, with that offer and those ports.

    `is_known_path` says that the peer has answered at this very address before.
    """
    address, port = now.reached
    if is_known_path and ports == {address: port}:
        return True  # a host's only address is its own, though a new container has a new name
    if first.place and now.place:
        socket = now.place.address, now.place.port
        # Behind proxies, replicas may share a host name and a private address.
        if now.place.host != first.place.host or (
            socket != now.reached and now.place.host_id != first.place.host_id
        ):
            return False
        return socket == (first.place.address, first.place.port) or socket in ports.items()
    is_own = not offer.addresses or address in offer.addresses
    return ports.get(address) == port or (now.reached == first.reached and is_own)
