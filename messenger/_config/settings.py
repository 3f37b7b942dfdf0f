"""Every setting of a messenger: its default, its type, and the values that it takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

from .._errors import ConfigError
from ..fabric.address import Address, parse_address
from ..fabric.selectors import Selector, parse_rails, suggest
from ..protocols.handshake import MIN_WINDOW
from .secrets import parse_secrets, read_secret
from .units import GIB, KIB, MIB, boolean, choice, count, seconds, size

StrPath = str | os.PathLike[str]
CERTIFICATE_FILES = ("certificate_file", "key_file", "ca_file", "crl_file")


@dataclass(frozen=True, slots=True)
class Settings:
    listen: Address | None = None
    rails: tuple[Selector, ...] = ()
    rdma: Literal["prefer", "require", "off"] = "prefer"
    fallback: Literal["any", "rails"] = "any"

    secret: tuple[bytes, ...] = field(default=(), repr=False)
    secret_file: tuple[Path, ...] = field(default=(), compare=False)
    """Where `secret` was read from, to read it again."""
    certificate_file: Path | None = None
    key_file: Path | None = None
    ca_file: Path | None = None
    crl_file: Path | None = None
    insecure: bool = False
    encrypt: bool = True

    window: int = 16 * MIB
    max_message_size: int = GIB + MIB
    max_depth: int = 128
    max_elements: int = 1 << 23
    max_channels: int = 16384
    channel_backlog: int = 10000
    max_connections: int = 4096
    backlog: int = 1024
    max_handshakes: int = 1024
    max_handshake_size: int = 256 * KIB
    max_registered: int = GIB
    relaxed_ordering: bool = True

    connect_timeout: float = 15.0
    handshake_timeout: float = 15.0
    reconnect_timeout: float = 60.0
    close_timeout: float = 30.0
    peer_timeout: float = 20.0
    rail_timeout: float = 2.0
    heartbeat: float = 1.0
    spin: float = 500e-6
    tune_malloc: bool = True

    status: bool = True
    status_dir: Path | None = None

    @property
    def authenticates(self) -> bool:
        """Whether it has a secret or certificates."""
        return bool(self.secret) or any(getattr(self, key) for key in CERTIFICATE_FILES)

    @property
    def may_leave_loopback(self) -> bool:
        return self.authenticates or self.insecure


class Options(TypedDict, total=False):
    """The keywords of `open_messenger`. Sizes and times may be text, such as "16MiB" or "500ms"."""

    listen: str | None
    rails: str | Sequence[str] | None
    rdma: Literal["prefer", "require", "off"]
    fallback: Literal["any", "rails"]

    secret: bytes | str | Sequence[bytes | str] | None
    secret_file: StrPath | Sequence[StrPath] | None
    certificate_file: StrPath | None
    key_file: StrPath | None
    ca_file: StrPath | None
    crl_file: StrPath | None
    insecure: bool
    encrypt: bool

    window: int | str
    max_message_size: int | str
    max_depth: int
    max_elements: int
    max_channels: int
    channel_backlog: int
    max_connections: int
    backlog: int
    max_handshakes: int
    max_handshake_size: int | str
    max_registered: int | str
    relaxed_ordering: bool | str

    connect_timeout: float | str
    handshake_timeout: float | str
    reconnect_timeout: float | str
    close_timeout: float | str
    peer_timeout: float | str
    rail_timeout: float | str
    heartbeat: float | str
    spin: float | str
    tune_malloc: bool | str

    status: bool
    status_dir: StrPath | None


def _listen(value: Any) -> Address | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    return parse_address(value, listening=True)


def _rails(value: object) -> tuple[Selector, ...]:
    if not isinstance(value, str | list | tuple):
        raise ValueError("is not a selector, such as 'vlan=100', or a list of them")
    return parse_rails(value)


def parse_path(value: object, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):  # it may be a secret in the wrong place, so it is not shown
        raise ConfigError(f"{name} takes a path, not {type(value).__name__}")
    if not text.strip() or "\0" in text:
        raise ConfigError(f"{name} is empty, or is no path. Give one, or leave it out.")
    return Path(os.path.expanduser(text.strip()))


def _secret_files(value: object) -> tuple[Path, ...]:
    paths = value if isinstance(value, list | tuple) else [value]
    return tuple(parse_path(path, "secret_file") for path in paths or [""])


def _pem_file(value: object, name: str) -> Path:
    if "-----BEGIN" in str(path := parse_path(value, name)):  # it may be a key, so it is not shown
        raise ConfigError(f"{name} takes the path of a file, not the PEM itself.")
    return path


_DAY = 86400.0
PARSERS: dict[str, Callable[[Any], Any]] = {
    "listen": _listen,
    "rails": _rails,
    "rdma": partial(choice, among=("prefer", "require", "off")),
    "fallback": partial(choice, among=("any", "rails")),
    "secret": parse_secrets,
    "secret_file": _secret_files,
    **{key: partial(_pem_file, name=key) for key in CERTIFICATE_FILES},
    "insecure": boolean,
    "encrypt": boolean,
    "window": partial(size, least=MIN_WINDOW),
    "max_message_size": size,
    "max_depth": partial(count, most=500),  # msgpack recurses, and gives up at 511
    "max_elements": count,
    "max_channels": count,
    "channel_backlog": count,
    "max_connections": count,
    "backlog": count,
    "max_handshakes": count,
    "max_handshake_size": partial(size, least=16 * KIB, most=GIB),
    "max_registered": partial(size, least=0),
    "relaxed_ordering": boolean,
    "connect_timeout": seconds,
    "handshake_timeout": partial(seconds, most=_DAY),
    "reconnect_timeout": partial(seconds, zero=True),
    "close_timeout": seconds,
    "peer_timeout": seconds,
    "rail_timeout": partial(seconds, most=_DAY),
    "heartbeat": partial(seconds, most=_DAY),
    "spin": partial(seconds, zero=True, most=0.1),  # no other task runs meanwhile
    "tune_malloc": boolean,
    "status": boolean,
    "status_dir": partial(parse_path, name="status_dir"),
}


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check each option, and open no file. None is "not given", except that `listen` takes it."""
    values = {}
    for key, value in options.items():
        if key not in PARSERS:
            hint = suggest(key, PARSERS) or f" The settings are {', '.join(PARSERS)}."
            raise ConfigError(f"unknown setting {key!r}.{hint}")
        if value is not None or key == "listen":
            try:
                values[key] = PARSERS[key](value)
            except ConfigError:
                raise
            except ValueError as error:
                raise ConfigError(f"{key}={value!r} {error}.") from None
    if "secret" in values and "secret_file" in values:
        raise ConfigError("secret and secret_file are both set. Keep one: either takes a list.")
    return values


def build(parsed: Mapping[str, Any]) -> Settings:
    values = dict(parsed)
    if paths := values.get("secret_file"):
        values["secret"] = tuple(map(read_secret, paths))
    return Settings(**values)


def resolve(options: Mapping[str, Any]) -> Settings:
    """The settings that these options give alone, with no variables and no configuration file."""
    return build(parse(options))
