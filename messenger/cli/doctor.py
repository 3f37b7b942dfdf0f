"""`doctor`: what is wrong, and the commands that cure it."""

from __future__ import annotations

import click

from ..fabric import scan
from ..fabric.doctor import examine, memlock_limit
from ..fabric.selectors import parse_rails
from ..protocols.errors import Reason
from . import options
from .output import print_findings, print_json, print_line


@click.command()
@options.rails
@options.rdma
@options.as_json
@click.pass_context
def doctor(context: click.Context, rails: tuple[str, ...], rdma: str, as_json: bool) -> None:
    """Find what is wrong with this host, and print the cure.

    It changes nothing. The exit status is 1 if it finds a fault.
    """
    findings = examine_host(rails, rdma)
    if as_json:
        print_json({"findings": findings})
    elif findings:
        print_findings(findings)
    else:
        print_line("Nothing is wrong with this host.", "green")
    context.exit(1 if findings else 0)


def examine_host(rails: tuple[str, ...], rdma: str) -> list[Reason]:
    selectors = parse_rails(rails)
    inventory = scan.scan(rdma=rdma != "off")
    return examine(inventory, selectors, rdma=rdma != "off", memlock=memlock_limit(inventory))
