"""The `messenger` command. It exits with 0 if all is well, 1 on a fault, and 2 on bad usage."""

from __future__ import annotations

from typing import Any

import click

from .._errors import ConfigError
from ..protocols.errors import MessengerError, printable
from . import doctor, fabric


class _Main(click.Group):
    """Shows our own errors as messages, not as tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MessengerError as error:
            message = "\n".join(map(printable, str(error).splitlines()))
            click.echo(f"Error: {message}", err=True)
            ctx.exit(2 if isinstance(error, ConfigError) else 1)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trio-messenger", prog_name="messenger")
def main() -> None:
    """Inspect, test and explain RDMA and TCP paths."""


for command in fabric.gids, fabric.snapshot, fabric.plan, doctor.doctor:
    main.add_command(command)
