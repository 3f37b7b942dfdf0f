"""`selftest`: its options, its report's file and its exit status."""

from __future__ import annotations

import os
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import click
import msgspec

from ..._config import units
from ..._config.units import show_size
from ...fabric.address import parse_address
from ...protocols.frames import MIN_PULL
from .. import options
from ..bench import parse_size
from ..output import print_line
from ..running import run
from .display import Lines, print_summary
from .reasons import reason_of
from .report import Check, RailReport, Report
from .report_file import ReportFile
from .requests import MAX_SIZE, MAX_WAIT
from .suite import run_suite
from .trial import Effort


@click.command()
@click.argument("address")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Where to write the report.  [default: selftest-TIME-PID.json]",
)
@click.option(
    "--max-size",
    type=options.parsed(partial(parse_size, least=MIN_PULL, most=MAX_SIZE)),
    metavar="SIZE",
    default="32MiB",
    show_default=True,
    help=f"The largest message or transfer, from {show_size(MIN_PULL)} to {show_size(MAX_SIZE)}.",
)
@click.option(
    "--seconds",
    type=options.parsed(partial(units.seconds, zero=True, most=86400)),
    metavar="TIME",
    default="500ms",
    show_default=True,
    help="How long to take each rate for.",
)
@click.option(
    "--timeout",
    type=options.parsed(partial(units.seconds, most=MAX_WAIT)),
    metavar="TIME",
    default="30s",
    show_default=True,
    help="After which a step counts as hung.",
)
@options.connecting
@options.as_json
@click.pass_context
def selftest(
    context: click.Context,
    address: str,
    output: str | None,
    max_size: int,
    seconds: float,
    timeout: float,
    flags: options.Flags,
    as_json: bool,
) -> None:
    """Test each rail, and write a report to attach to a bug.

    ADDRESS is where `messenger serve` listens. Each rail by itself carries every size, zero copy,
    remote writes and reads, and encryption, and is drained and restored under load. Every byte is
    checked. Where both ends have pyverbs, it shows whether a failure is the fabric's or ours.

    To test both encryption and zero copy, give both ends --no-encrypt, and a secret or
    certificates.

    The report holds no secret or key. The exit status is 1 if a check fails.
    """
    parse_address(address)
    name, settings = flags.resolve("selftest", listen=None)
    effort = Effort(max_size, seconds, timeout)
    now, lines = datetime.now(UTC), Lines()
    started = now.isoformat(timespec="seconds")
    report = Report(started=started, address=address, options=msgspec.to_builtins(effort))
    path = f"selftest-{now:%Y%m%d-%H%M%S}-{os.getpid()}.json" if output is None else output
    file = context.with_resource(closing(ReportFile(path)))

    def progress(check: Check, rail: RailReport | None) -> None:
        if check.status == "running":
            file.draft(report)
        elif not as_json:
            lines.add(check, rail)

    finished = False
    try:
        run(run_suite, name, settings, effort, report, progress)
        finished = True
    except click.Abort:
        pass
    except Exception as error:
        report.checks.append(Check("run", "failed", reason=reason_of(error)))
        raise
    finally:
        report.conclude(finished=finished)
        problem = file.write(report)
    if as_json:
        click.echo(report.to_json(), nl=False)
    else:
        print_summary(report)
    if problem:
        raise click.ClickException(problem)
    if not as_json:
        print_line(f"The report is in {path}")
    context.exit(0 if report.status == "passed" else 1)
