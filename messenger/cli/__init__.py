"""The `messenger` command. It exits with 0 if all is well, 1 on a fault, and 2 on bad usage."""

from __future__ import annotations

from typing import Any

import click

from .._config.certificates import BadFile
from .._errors import ConfigError, Explained
from ..protocols.errors import MessengerError
from . import bench, call, config, doctor, fabric, ping, serve, status
from .cert import command as cert_command
from .output import print_error, print_failure, print_json
from .running import command_environment
from .selftest import command as selftest_command

_FLAGS = (
    "As flags, those are --secret-file FILE; --certificate-file, --key-file and --ca-file; "
    "and --insecure."
)


class _Main(click.Group):
    """Shows our own errors as messages, not as tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with command_environment():
                return super().invoke(ctx)
        except (Explained, BadFile) as error:
            if ctx.meta.get("json"):
                print_json({"error": error.reason})
            print_failure(error.reason)
            ctx.exit(2 if isinstance(error, BadFile) else 1)
        except MessengerError as error:
            print_error(f"Error: {error}")
            if "insecure=True" in str(error):
                print_error(_FLAGS)
            ctx.exit(2 if isinstance(error, ConfigError) else 1)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trio-messenger", prog_name="messenger")
def main() -> None:
    """Inspect, test and explain RDMA and TCP paths.

    The exit status is 0 if all is well, 1 if a fault was found, and 2 for bad usage or
    configuration.
    """


main.add_command(bench.bench)
main.add_command(call.call)
main.add_command(cert_command.cert)
main.add_command(config.config)
main.add_command(config.keygen)
main.add_command(doctor.doctor)
main.add_command(fabric.gids)
main.add_command(fabric.plan)
main.add_command(fabric.snapshot)
main.add_command(ping.ping)
main.add_command(selftest_command.selftest)
main.add_command(serve.serve)
main.add_command(status.status)
