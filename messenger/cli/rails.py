"""Rails, as the commands wait for them and show them."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any

import trio
from rich.text import Text

from .._api.connection import Connection
from .._api.messenger import Messenger
from .._errors import ChannelBroken
from .._log import log
from .._statistics import RailStatistics
from ..protocols.errors import Reason, printable
from .output import print_findings, print_line, print_table, show_rate, show_time

Row = Mapping[str, Any]
"""A `RailStatistics` as JSON has it."""

HEADERS = ["Rail", "State", "Card", "VLAN", "Path"]
WORKING = "active", "standby"
_SETTLE_TIMEOUT = 20.0
_CLOSE_GRACE = 3.0
_HARMLESS = {
    "aborted",
    "drained",
    "loopback",
    "nothing_excluded",
    "outranked",
    "rdma_off",
    "replaced",
    "returned",
}
_COLOURS = {"active": "green", "probing": "yellow", "down": "red"}


async def connect(messenger: Messenger, address: str) -> Connection:
    """Connect, for a command that goes on to report the rails."""
    log.setLevel(logging.ERROR)  # the report says all that the warnings would
    connection = await messenger.connect(address)
    await settle(connection)
    return connection


@asynccontextmanager
async def connected(messenger: Messenger, address: str) -> AsyncIterator[Connection]:
    """As `connect`, for a command that sends no message, so that closing can lose none."""
    async with await connect(messenger, address) as connection:
        yield connection
        with trio.move_on_after(_CLOSE_GRACE), suppress(ChannelBroken):
            await connection.aclose()


async def settle(connection: Connection) -> None:
    """Wait until probing has shown which rails will be used."""
    events = connection.rail_events()
    with trio.move_on_after(_SETTLE_TIMEOUT):
        while any(map(_is_undecided, connection.statistics().rails)):
            if await anext(events, None) is None:
                return


def _is_undecided(rail: RailStatistics) -> bool:
    # A path that loses only full-size packets is tried again at once, with smaller ones.
    return rail.state == "probing" or (rail.state == "down" and rail.step == "mtu")


def peer_loss(connection: Connection) -> Reason | None:
    """Why the peer is out of reach, if no rail works. The connection itself would wait for it."""
    rails = rows_of(connection)
    if any(map(works, rails)):
        return None
    codes = ", ".join(sorted({reason.code for reason in reasons(rails)}))
    detail = f"every rail to {connection.peer.name} is down" + f" ({codes})" * bool(codes)
    return Reason("peer_lost", detail, "See whether it still runs, and its log. Then the network.")


def rows_of(connection: Connection) -> list[dict[str, Any]]:
    return [asdict(rail) for rail in connection.statistics().rails]


def works(rail: Row) -> bool:
    return rail["state"] in WORKING


def is_fault(reason: Reason) -> bool:
    return reason.code not in _HARMLESS


def kind_of(rail: Row) -> str:
    return f"RoCEv{rail['roce']}" if rail["roce"] else str(rail["transport"].upper())


def identity(rail: Row) -> tuple[object, ...]:
    """What tells a rail from the others of its connection."""
    keys = "transport", "device", "port", "roce", "netdev", "local", "remote"
    return tuple(rail[key] for key in keys)


def rdma_first(rails: Iterable[Row]) -> list[Row]:
    return sorted(rails, key=lambda rail: rail["transport"] != "rdma")


def describe(rail: Row) -> list[object]:
    """The cells under `HEADERS`. Some take two lines, so that a row fits 80 columns."""
    device = rail["device"] and f"{rail['device']}:{rail['port']}"
    if device and rail["gid_index"] is not None:
        device += f"#{rail['gid_index']}"
    return [
        kind_of(rail),
        Text(printable(rail["state"]), _COLOURS.get(rail["state"], "")),
        _lines(device, rail["netdev"]),
        rail["vlan"],
        _lines(rail["local"], f"to {rail['remote']}"),
    ]


def _lines(*lines: str | None) -> Text | None:
    return Text("\n".join(printable(line) for line in lines if line)) or None


def print_rails(rails: Sequence[Row], *, rate: str = "rate", scale: float = 1) -> None:
    """A table, and under it the reasons. `rate` is the key to show, in units of `scale` B/s."""
    print_table(
        [*HEADERS, "RTT", "Rate"],
        (
            [*describe(rail), show_time(rail["rtt"]), show_rate(rail[rate] and rail[rate] * scale)]
            for rail in rdma_first(rails)
        ),
    )
    if found := reasons(rails):
        print_line()
        print_findings(found)


def reasons(rails: Iterable[Row]) -> list[Reason]:
    return list(dict.fromkeys(Reason(**rail["reason"]) for rail in rails if rail["reason"]))
