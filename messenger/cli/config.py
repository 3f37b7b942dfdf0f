"""`config` and `keygen`: the files that a cluster shares."""

from __future__ import annotations

import math
import os
from dataclasses import fields
from typing import Any

import click
from rich.text import Text

from .._admin.directory import locate
from .._config.secrets import generate
from .._config.settings import Settings
from .._config.sources import Configuration, load
from .._config.units import show_seconds, show_size
from .._errors import ConfigError
from . import options
from .output import print_json, print_line, print_table

_SIZES = {"window", "max_message_size", "max_handshake_size", "max_registered"}


@click.command()
@click.argument("file", required=False)
@click.option("--name", help="Apply the tables that match this messenger's name.")
@options.as_json
def config(file: str | None, name: str | None, as_json: bool) -> None:
    """Check a file, and print each setting with its source.

    FILE defaults to $MESSENGER_CONFIG. MESSENGER_* variables override it, as they would in a
    daemon. Every table is checked, and no secret is shown.
    """
    loaded = load(name, file, {})
    settings = {
        key: {"value": _value(loaded, key), "source": loaded.sources.get(key, "default")}
        for key in (field.name for field in fields(Settings) if field.name != "secret_file")
    }
    if as_json:
        print_json({"name": name, "tables": loaded.tables, "settings": settings})
        return
    print_table(
        ["Setting", "Value", "Source"],
        (
            [key, _show(key, each["value"]), _source(each["source"])]
            for key, each in settings.items()
        ),
    )
    if loaded.tables and name is None:
        print_line()
        print_line(f"Give --name to apply the tables for: {', '.join(loaded.tables)}")


def _value(loaded: Configuration, key: str) -> Any:
    """As JSON can hold it."""
    value = getattr(loaded.settings, key)
    match key:
        case "secret":
            files = [f"(hidden, in {path})" for path in loaded.secret_files]
            return files or ["(hidden)"] * len(value)
        case "listen" if value and value.selectors:
            return f"msgr://{value}?{';'.join(map(str, value.selectors))}"
        case "listen":
            return value and str(value)
        case "rails":
            return [str(selector) for selector in value]
        case "status_dir":
            return str(locate(value))
        case _ if isinstance(value, os.PathLike):
            return str(value)
    return "inf" if value == math.inf else value


def _show(key: str, value: Any) -> str:
    match value:
        case []:
            return "automatic" if key == "rails" else "none"
        case list():
            return "; ".join(value)
        case bool() | None:
            return str(value).lower()
        case float():
            return show_seconds(value)
    return show_size(value) if key in _SIZES else str(value)


def _source(source: str) -> Text | str:
    return Text(source, "dim") if source == "default" else source


@click.command()
@click.argument("file", required=False)
def keygen(file: str | None) -> None:
    """Make a secret for a cluster.

    It goes to FILE, which only you may read, or else to stdout. An existing file is never
    overwritten. Copy it to every host, and name it with --secret-file or secret_file.
    """
    if file in (None, "-"):
        click.echo(generate())
        return
    assert file is not None
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        cure = "Choose another name: a secret in use must not be lost."
        raise ConfigError(f"{file} already exists. {cure}") from None
    except OSError as error:
        raise ConfigError(f"cannot create {file}: {error.strerror}. Check the path.") from None
    try:
        with open(descriptor, "w") as stream:
            os.fchmod(descriptor, 0o600)  # whatever the umask
            stream.write(f"{generate()}\n")
    except OSError as error:
        os.unlink(file)
        raise ConfigError(f"cannot write {file}: {error.strerror}.") from None
    print_line(f"Wrote a new secret to {file}")
