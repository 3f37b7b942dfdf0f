"""Visits to peers: connect, wait for probing to settle, note the rails, and leave.

Of many hosts, each is first only asked to authenticate, which takes one socket. Only those that
answer wait for one of the few places in which rails are made, so a dead host never holds one.
"""

from __future__ import annotations

import resource
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import trio

from .._api.connection import Connection
from .._api.messenger import Messenger
from .._api.visit import authenticate, scan_host
from .._config.settings import Settings
from .._errors import ConfigError, ConnectError
from ..fabric.doctor import memlock_limit
from ..protocols.errors import Reason
from ..protocols.offer import Offer
from .hostlist import Target
from .rails import Row, connected, rows_of

_MAX_DIALS = 256  # a quarter of the neighbour table that Linux has by default
_MAX_LINKS = 512  # more handshakes at once would only make each other late
_SPARE_DESCRIPTORS = 48
_PINNED_BY_A_LINK = 256 << 10


@dataclass(frozen=True, slots=True)
class Visit:
    peer: str | None
    error: Reason | None
    rails: list[Row] = field(default_factory=list)

    @classmethod
    def of(cls, connection: Connection) -> Visit:
        return cls(connection.peer.name, None, [*rows_of(connection)])


async def visit_all(
    messenger: Messenger,
    targets: Sequence[Target],
    settings: Settings,
    report: Callable[[Target, Visit], None],
) -> None:
    """Report each as it ends."""
    inventory, offer = await scan_host(messenger)
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    bounds = limits(offer, settings, descriptors, memlock_limit(inventory))
    dials, places = map(trio.Semaphore, bounds)
    mistakes = list[ConfigError]()

    async def check(target: Target) -> None:
        try:
            try:
                await authenticate(messenger, target.address)
            finally:
                dials.release()
            async with places, connected(messenger, target.address) as connection:
                report(target, Visit.of(connection))
        except ConnectError as error:
            report(target, Visit(None, error.reason))
        except ConfigError as error:  # such as having no secret, which is no fault of that host
            mistakes.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for target in targets:
            await dials.acquire()
            nursery.start_soon(check, target)
    if mistakes:
        raise mistakes[0]


def limits(
    offer: Offer, settings: Settings, descriptors: int, memlock: int | None
) -> tuple[int, int]:
    """How many hosts may be dialled at once, and how many may have rails at once."""
    cards = {(end.transport, end.group) for end in offer.endpoints}
    ports = sum(transport == "rdma" for transport, _ in cards)
    # A name's two addresses, or a card's two pairs, may be tried side by side.
    each = max(descriptors - _SPARE_DESCRIPTORS, 0) // 4
    places = min(each, _MAX_LINKS) // (len(cards) + 1)
    if ports:  # large pools take a quarter
        pinnable = settings.max_registered
        if memlock is not None:
            pinnable = min(pinnable, memlock)
        places = min(places, pinnable * 3 // 4 // (2 * ports * _PINNED_BY_A_LINK))
    half = settings.max_connections // 2
    return max(min(each, _MAX_DIALS, half), 1), max(min(places, half), 1)
