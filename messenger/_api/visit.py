"""What `ping` and `doctor` may do beyond the public API, to test a peer and not disturb it."""

from __future__ import annotations

from dataclasses import replace

from .._driver.jobs import JobDriver
from .._errors import ConnectError
from ..fabric.inventory import Inventory
from ..protocols.offer import Offer
from .connection import Connection
from .messenger import Messenger

_NOBODY = "\0"  # a messenger's name is printable


def become_visitor(messenger: Messenger) -> None:
    """Have listeners keep its connections from their programs. Release 1 ignores that."""
    messenger._runtime.hello = replace(messenger._runtime.hello, visitor=True)


async def send_ping(connection: Connection) -> None:
    """Return once the peer's event loop has answered. Raises `ChannelBroken`."""
    job = JobDriver(connection._driver)
    await job.ping()
    if job.failure:
        raise connection._driver.error(job.failure)


async def authenticate(messenger: Messenger, address: str) -> None:
    """Raise as `connect` would unless a messenger with our secret answers. It makes no rail."""
    try:
        await messenger.connect(address, name=_NOBODY)
    except ConnectError as error:
        if error.reason.code != "wrong_peer":
            raise


async def scan_host(messenger: Messenger) -> tuple[Inventory, Offer]:
    """What its host has, and what it offers of that."""
    monitor = messenger._runtime.monitor
    await monitor.start()
    return monitor.inventory, monitor.offer()
