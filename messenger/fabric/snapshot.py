"""An inventory as JSON, so that a host's choice of paths can be replayed anywhere."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import ConfigError
from ..protocols import schema
from ..protocols.endpoint import MTUS
from ..protocols.ip import parse_ip, parse_subnet
from .inventory import Inventory

VERSION = 1
MAX_ENTRIES = 500_000
"""Of neighbours, and of routes in each family."""
_MAX_LIMIT = 256 << 20
_CURE = "Make a new one with: messenger snapshot > FILE"


def to_dict(inventory: Inventory) -> dict[str, Any]:
    return {"version": VERSION, **schema.dump(inventory)}


def to_json(inventory: Inventory) -> str:
    return json.dumps(to_dict(inventory), indent=2)


def read(path: str | os.PathLike[str]) -> Inventory:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_LIMIT + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_LIMIT:
        raise ConfigError(f"{path} is too large to be a snapshot. {_CURE}")
    return from_json(data, str(path))


def from_json(data: str | bytes, source: str = "the file") -> Inventory:
    if not data.strip():
        raise ConfigError(f"{source} is empty, so it is not a snapshot. {_CURE}")
    try:
        # Given bytes, json copes with UTF-16 and byte order marks by itself.
        value = json.loads(data.removeprefix("\ufeff") if isinstance(data, str) else data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{source} is not a snapshot, or is damaged: it is not JSON ({error}). {_CURE}"
        ) from None
    return from_dict(value, source)


def from_dict(value: object, source: str = "the file") -> Inventory:
    for key in "version", "interfaces", "ports":
        if not isinstance(value, dict) or key not in value:
            raise ConfigError(f"{source} is not a messenger snapshot: it has no {key!r}. {_CURE}")
        if type(value["version"]) is int and value["version"] != VERSION:
            raise ConfigError(
                f"{source} has snapshot version {value['version']}, and this messenger reads "
                f"version {VERSION}. Use the same release on both hosts"
            )
    try:
        inventory = schema.load(Inventory, value, "snapshot", most=1 << 20, longest=2000)
        _check_keys(value)
        _check(inventory)
    except ValueError as error:
        raise ConfigError(f"{source} is damaged: {error}. {_CURE}") from None
    return inventory


def _check_keys(value: Any) -> None:
    """These have defaults for inventories built in code. In a file, a default would be a guess."""

    def require(item: dict[str, Any], keys: str, where: str) -> None:
        for key in keys.split():
            if key not in item:
                raise ValueError(f"{where} has no {key!r}")

    if type(value["version"]) is not int:
        raise ValueError(f"its version must be the number {VERSION}")
    for interface in value["interfaces"]:
        require(interface, "up addresses", f"interface {interface['name']!r}")
    for port in value["ports"]:
        require(port, "port link_layer transport active mtu gids", f"a port of {port['device']!r}")
        for row in port["gids"]:
            require(row, "type", f"row {row['index']} of {port['device']!r}")


def _check(inventory: Inventory) -> None:
    _unique("interface", (interface.name for interface in inventory.interfaces))
    _unique("port", map(str, inventory.ports))
    for interface in inventory.interfaces:
        for address in interface.addresses:
            _parses(_prefixed, address, f"an address with a prefix length, on {interface.name}")
        if interface.kind == "vlan" and interface.vlan is None:
            raise ValueError(f"{interface.name} is a VLAN with no id")
        if (interface.vlan or 0) > 4094:
            raise ValueError(f"{interface.name} has VLAN id {interface.vlan}, which is over 4094")
    for port in inventory.ports:
        _unique(f"on {port}, GID index", (row.index for row in port.gids))
        if port.mtu not in MTUS and port.active:
            raise ValueError(f"{port} has MTU {port.mtu}, which is not one of {MTUS}")
        for row in port.gids:
            _parses(parse_ip, row.gid, f"a GID, in row {row.index} of {port}")
    for route in inventory.routes or ():
        _parses(parse_subnet, route.destination, "a route's subnet")
        _parses(parse_ip, route.gateway, "a route's gateway")
    for rule in inventory.rules:
        _parses(parse_subnet, rule.source, "a rule's subnet")
        _parses(parse_subnet, rule.destination, "a rule's subnet")
    for neighbour in inventory.neighbours:
        _parses(parse_ip, neighbour.address, "a neighbour's address")


def _prefixed(text: str) -> None:
    if not text.partition("/")[2].isdigit() or parse_subnet(text).version != parse_ip(text).version:
        raise ValueError


def _parses(parse: Callable[[str], object], text: str | None, what: str) -> None:
    try:
        if text is not None:
            parse(text)
    except ValueError:
        raise ValueError(f"{text!r} is not {what}") from None


def _unique(what: str, names: Iterable[object]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{what} {name} appears {count} times")
