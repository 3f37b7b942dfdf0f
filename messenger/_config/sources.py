"""Where settings come from: arguments, over `MESSENGER_*` variables, over one TOML file."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._errors import ConfigError
from .._log import log
from ..fabric.selectors import suggest
from .service_links import is_injected
from .settings import CERTIFICATE_FILES, PARSERS, Settings, StrPath, build, parse, parse_path
from .units import MIB, decode

Values = dict[str, Any]

_CONFIG = "MESSENGER_CONFIG"
_VARIABLES = {f"MESSENGER_{key.upper()}": key for key in PARSERS}
_SECRETS = ("secret", "secret_file")
_UNQUOTED = re.compile(
    r"^([ \t]*[\w-]+[ \t]*=[ \t]*)((?:[0-9.]+ ?)?[^\W\d]+)(?=[ \t]*(#.*)?$)", re.MULTILINE
)
_warned: set[str] = set()


@dataclass(frozen=True, slots=True)
class Configuration:
    settings: Settings
    sources: dict[str, str]
    """Where each setting came from, unless it has its default."""
    secret_files: tuple[Path, ...]
    tables: tuple[str, ...]
    """The name or pattern of every table in the file."""


def load(name: str | None, config: StrPath | None, options: Mapping[str, Any]) -> Configuration:
    """The settings of the messenger with this name. With no name, no table applies."""
    arguments, variables = parse(options), _read_variables()
    if config is None:
        config = os.environ.get(_CONFIG, "").strip() or None
    top, tables = ({}, {}) if config is None else _read_file(parse_path(config, "config"))
    layers = [("file", top)]
    if name is not None:
        patterns = [each for each in tables if each != name and fnmatchcase(name, each)]
        layers += [(_heading(each), tables[each]) for each in (*patterns, name) if each in tables]
    values: Values = {}
    sources = {}
    for source, layer in *layers, *variables, ("argument", arguments):
        for key, value in layer.items():
            if key in _SECRETS:  # two ways to give one setting
                values = {other: values[other] for other in values if other not in _SECRETS}
            values[key] = value
            sources["secret" if key in _SECRETS else key] = source
    return Configuration(build(values), sources, values.get("secret_file", ()), tuple(tables))


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def _read_variables() -> list[tuple[str, Values]]:
    layers = []
    for variable, text in os.environ.items():
        if key := _VARIABLES.get(variable):
            # An empty secret is more likely a failed `$(cat ...)` than a wish to have none.
            if text.strip() or key in _SECRETS:
                with _naming(variable):
                    value = text.split(os.pathsep) if key == "secret_file" else text
                    layers.append((variable, parse({key: value})))
        elif variable.upper().startswith("MESSENGER_") and variable != _CONFIG:
            _warn_of_unknown(variable)
    if sum(key in layer for _, layer in layers for key in _SECRETS) > 1:
        raise ConfigError("MESSENGER_SECRET and MESSENGER_SECRET_FILE are both set. Unset one.")
    return layers


def _warn_of_unknown(variable: str) -> None:
    if variable in _warned or is_injected(variable, os.environ):
        return
    _warned.add(variable)
    known = [each.removeprefix("MESSENGER_") for each in (*_VARIABLES, _CONFIG)]
    hint = suggest(variable.partition("_")[2], known).replace(" '", " 'MESSENGER_")
    log.warning("the variable %r is unknown, and is ignored.%s", variable, hint)


def _heading(pattern: str) -> str:
    return f"[messenger.{json.dumps(pattern)}]"


def _read_file(path: Path) -> tuple[Values, dict[str, Values]]:
    """Its defaults and its tables. All are checked, so that any host finds any mistake."""
    with _naming(str(path)):
        document = _normal_keys(_read_toml(path))
        named = document.pop("messenger", {})
        if not isinstance(named, dict):
            raise ConfigError('messenger is not a setting. Head a table [messenger."NAME"].')
        top, tables = _parse_table(document, path.parent), {}
        for pattern, table in named.items():
            if not isinstance(table, dict):
                cure = 'Move it above the first table, or under [messenger."NAME"].'
                raise ConfigError(f"{pattern!r} is directly under [messenger]. {cure}")
            with _naming(_heading(pattern)):
                tables[pattern] = _parse_table(_normal_keys(table), path.parent, f"{pattern}.")
    return top, tables


def _read_toml(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            data = file.read(16 * MIB + 1)
        if len(data) > 16 * MIB:
            raise ConfigError("it is over 16 MiB, so it is not a configuration. Check the path.")
        text = decode(data)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError("it is not UTF-8 text. Save it as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        # People paste no-break spaces, and leave the quotes off 16MiB and True.
        text = _UNQUOTED.sub(r'\1"\2"', text.replace("\N{NO-BREAK SPACE}", " "))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # The line is not shown, and nor is anything that tomllib quotes: it may be a secret.
        fault = re.sub(r"""\(?['"].{2,}['"],?\)? ?""", "", str(error))
        cure = 'Write each setting once, as key = "value", in straight quotes.'
        raise ConfigError(f"it is not TOML: {fault}. {cure}") from None


def _normal_keys(table: Values) -> Values:
    normal: Values = {}
    for typed, value in table.items():
        if (key := typed.strip().lower().replace("-", "_")) in normal:
            raise ConfigError(f"{key!r} is set twice. Keep one.")
        normal[key] = value
    return normal


def _parse_table(table: Values, folder: Path, prefix: str = "") -> Values:
    for key, value in table.items():
        if isinstance(value, dict) and key not in PARSERS:
            cure = f"For the messenger of that name, write {_heading(prefix + key)}."
            if not prefix and suggest(key, ["messenger"]):
                cure = 'Did you mean [messenger."NAME"]?'
            raise ConfigError(f"unknown table {key!r}. {cure} Defaults go above the first table.")
    values = parse(table)
    if "secret_file" in values:
        values["secret_file"] = tuple(folder / path for path in values["secret_file"])
    for key in values.keys() & {*CERTIFICATE_FILES, "status_dir"}:
        values[key] = folder / values[key]
    return values


def status_directory(config: StrPath | None, name: str | None) -> Path | None:
    """The `status_dir` that `load` would give, without needing to read any secret."""
    return load(name, config, {"secret": bytes(16)}).settings.status_dir
