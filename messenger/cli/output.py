"""How the commands print. No text is read as markup, since much of it comes from peers."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..protocols.errors import Reason, printable


def console(*, stderr: bool = False) -> Console:
    """A console on the current stream. It obeys NO_COLOR and COLUMNS, and a pipe is 80 wide."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_line(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style))


def print_wrapped(text: str, style: str = "") -> None:
    """Prose, whose later lines are indented. No word is broken."""
    out = console()
    out.print(Text(_wrapped(text, out.width), style), soft_wrap=True)


def _wrapped(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(
        printable(text),
        max(width, 20),
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Show progress, if stderr is a terminal. Call what it yields as each item is done."""
    terminal = console(stderr=True)
    if not terminal.is_terminal:
        yield lambda: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=terminal, transient=True, refresh_per_second=4) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))


def print_json(value: object) -> None:
    """Dataclasses, such as reasons and statistics, come out as objects."""
    click.echo(json.dumps(value, indent=2, default=_plain))


def _plain(value: Any) -> object:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    title: str | None = None,
    whole: Container[str] = (),
) -> None:
    """A cell that does not fit is folded, never cut. It may be a styled `Text`; None is a dash.

    The columns whose headers are in `whole` are the last to be folded.
    """
    if title:
        print_line(title, "bold")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    out = console()
    for header in headers:
        is_whole = header in whole and out.width >= 80  # in less, it might be cut
        table.add_column(Text(printable(header)), overflow="fold", no_wrap=is_whole)
    for row in rows:
        table.add_row(*map(_cell, row))
    out.print(table)


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text("-", "dim") if value is None else Text(printable(str(value)))


def print_findings(reasons: Iterable[Reason], *, stderr: bool = False) -> None:
    """Each reason with its remedy. A command stays on one line, so that it can be pasted."""
    out = console(stderr=stderr)
    for number, reason in enumerate(reasons):
        if number:
            out.print()
        heading = Text(_wrapped(f"{reason.code}: {reason.detail}", out.width))
        heading.stylize("bold yellow", 0, len(reason.code))
        out.print(heading, soft_wrap=True)
        for line in reason.remedy.splitlines():
            if line.startswith("$ "):
                out.print(Text(f"  {printable(line)}", "cyan"), soft_wrap=True)
            else:
                out.print(Text(_wrapped(line, out.width, "  ")), soft_wrap=True)


def print_failure(reason: Reason) -> None:
    click.echo("Error:", err=True)
    print_findings([reason], stderr=True)


def print_error(message: str) -> None:
    """To stderr. Prose is wrapped, and commands and indented rows are left whole."""
    width = max(console(stderr=True).width, 20)
    for line in map(printable, message.splitlines()):
        if not line.startswith((" ", "$ ")):
            line = textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
        click.echo(line, err=True)


def show_security(encrypted: bool, verified: bool) -> str:
    return "verified, " * verified + ("encrypted" if encrypted else "not encrypted")


def show_time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def show_rate(bytes_per_second: float | None) -> str | None:
    if bytes_per_second is None:
        return None
    megabytes = bytes_per_second / 1e6
    return f"{megabytes:.{0 if megabytes >= 100 else 2}f} MB/s"
