"""`doctor`: what is wrong, and the commands that cure it."""

from __future__ import annotations

from dataclasses import asdict, dataclass

import click

from .._api.messenger import open_here
from .._config.settings import Settings
from .._errors import ConnectError
from ..fabric import scan
from ..fabric.doctor import examine, memlock_limit
from ..protocols.errors import Reason
from . import options
from .output import print_findings, print_json, print_line, print_table
from .rails import HEADERS, Row, connect, describe, identity, rdma_first, reasons, rows_of
from .running import run

_HARMLESS = {"rdma_off", "loopback", "outranked", "replaced", "returned", "drained", "aborted"}


@dataclass(frozen=True, slots=True)
class Visit:
    peer: str | None
    error: Reason | None
    rails: list[Row]


@click.command()
@click.argument("address", required=False)
@options.connecting
@options.as_json
@click.pass_context
def doctor(
    context: click.Context, address: str | None, flags: options.Flags, as_json: bool
) -> None:
    """Find what is wrong, and print the commands that cure it.

    It examines this host. Given the ADDRESS of any messenger, it also tries every pair of cards,
    and shows the step at which each failed and the likely cause.

    It changes nothing. The exit status is 1 if it finds a fault.
    """
    settings = flags.settings("doctor", listen=None)
    findings, visit = _examine_host(settings), None
    if address is not None:
        visit = run(_visit, address, settings)
        found = filter(None, (visit.error, *reasons(visit.rails)))
        findings += [each for each in found if each.code not in _HARMLESS]
    findings = list(dict.fromkeys(findings))
    if as_json:
        print_json({"findings": findings} | (asdict(visit) if visit else {}))
    else:
        if visit:
            _print_visit(visit, address)
        print_findings(findings)
        if not findings:
            print_line(f"Nothing is wrong with this host{' or its paths' * bool(visit)}.", "green")
    context.exit(1 if findings else 0)


def _examine_host(settings: Settings) -> list[Reason]:
    rdma = settings.rdma != "off"
    inventory = scan.scan(rdma=rdma)
    return examine(inventory, settings.rails, rdma=rdma, memlock=memlock_limit(inventory))


async def _visit(address: str, settings: Settings) -> Visit:
    async with open_here("doctor", settings) as messenger:
        events = messenger.rail_events()
        try:
            connection = await connect(messenger, address)
        except ConnectError as error:
            failure = error.reason
        else:
            return Visit(connection.peer.name, None, [*rows_of(connection)])
    # With rdma="require" pairs were tried all the same, and only the events tell of them.
    peer, latest = None, dict[object, Row]()
    async for event in events:
        peer, rail = event.peer.name, asdict(event.rail)
        if not (event.rail.reason and event.rail.reason.code == "aborted"):
            latest[identity(rail)] = rail
    return Visit(peer, failure, list(latest.values()))


def _print_visit(visit: Visit, address: str | None) -> None:
    if visit.error:
        print_line(f"Cannot connect to {address}.", "bold red")
    else:
        print_line(f"Connected to {visit.peer} at {address}.", "bold")
    if visit.rails:
        print_line()
        print_table(
            [*HEADERS, "Failed at", "Cause"],
            (
                [*describe(rail), rail["step"], rail["reason"] and rail["reason"]["code"]]
                for rail in rdma_first(visit.rails)
            ),
        )
    print_line()
