"""What the selectors that begin with `^` take away from one host."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import replace

from .._errors import ConfigError
from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from .candidates import Candidate, in_range, tcp_endpoints
from .inventory import Inventory, Port
from .selectors import UNTAGGED, Selector, suggest


class Exclusions:
    """Applies them to one inventory. A card that is named loses both its RDMA and its TCP."""

    def __init__(
        self, inventory: Inventory, rows: list[Candidate], selectors: Iterable[Selector]
    ) -> None:
        self._inventory, self._rows = inventory, rows
        self.selectors = tuple(each for each in selectors if each.excludes)
        self._excluded = {end.key: each for each in self.selectors for end in self._match(each)}

    def __str__(self) -> str:
        return ",".join(map(str, self.selectors))

    def of(self, end: Endpoint) -> Selector | None:
        """The one that excludes it."""
        return self._excluded.get(end.key)

    def check(self) -> list[Reason]:
        """Raise `ConfigError` for a name that is misspelt, or warn of any other surprise.

        One list may serve hosts that differ, so a name that is merely absent is no error.
        """
        return [warning for each in self.selectors if (warning := self._check(each))]

    def _check(self, selector: Selector) -> Reason | None:
        typed = selector.name or selector.device or selector.netdev
        in_vain = Reason("nothing_excluded", f"'{selector}' excludes nothing on this host")
        if typed is None:
            return None if self._match(selector) else in_vain
        devices = [] if selector.netdev else [port.device for port in self._inventory.ports]
        netdevs = [] if selector.device else [each.name for each in self._inventory.interfaces]
        known = list(dict.fromkeys(devices + netdevs))
        named = [name for name in known if selector.names(name)]
        if not named and (meant := _misspelling_of(typed, known)):
            raise ConfigError(f"'{selector}' excludes nothing. Did you mean {meant!r}?")
        if not named:
            # To follow a suggestion with another number would take away a card that works.
            alike = [name for name in known if _numbers(name)[-1:] == _numbers(typed)[-1:]]
            return replace(in_vain, remedy=suggest(typed, alike).strip())
        if selector.port and not self._ports(selector):
            return in_vain
        others = [name for name in named if name.removeprefix(typed)[:1].isdigit()]
        if typed in named and others:
            return Reason(
                "wide_exclusion",
                f"'{selector}' is a prefix, as in NCCL, so it also excludes {', '.join(others)}",
                f"For {typed} alone, write '^={str(selector)[1:]}'.",
            )
        return None

    def spares(self, port: Port) -> bool:
        """Whether none of them names its device."""
        return not any(port in self._ports(each) for each in self.selectors)

    def _match(self, selector: Selector) -> list[Endpoint]:
        inventory = self._inventory
        tcp = [end for each in inventory.interfaces for end in tcp_endpoints(inventory, each)]
        if not _names_card(selector):
            rows = [row.endpoint for row in self._rows if row.matches(selector)]
            if selector.family:  # an InfiniBand GID only looks like an IPv6 address
                rows = [end for end in rows if end.kind != "ib"]
            return rows + [end for end in tcp if _fits(selector, end)]
        ports, named = self._ports(selector), self._interfaces(selector)
        netdevs = named | {each.name for port in ports for each in inventory.interfaces_of(port)}
        groups = {str(port) for port in ports + self._beneath_ipoib(named)}
        return [end for end in tcp if end.netdev in netdevs] + [
            row.endpoint
            for row in self._rows
            if row.endpoint.group in groups or any(each.name in named for each in row.interfaces)
        ]

    def _interfaces(self, selector: Selector) -> set[str]:
        """Those that it names, and all that lie on them."""
        return {
            each.name
            for each in (() if selector.device else self._inventory.interfaces)
            if any(selector.names(below.name) for below in self._inventory.stack(each.name))
        }

    def _beneath_ipoib(self, netdevs: set[str]) -> list[Port]:
        """A port's own IPoIB interface stands for all its partitions, though some have none."""
        return [
            port
            for port in self._inventory.ports
            for each in self._inventory.interfaces_of(port)
            if port.link_layer == "infiniband" and each.name in netdevs and not each.parent
        ]

    def _ports(self, selector: Selector) -> list[Port]:
        """Those that it names by their device or number."""
        return [
            port
            for port in self._inventory.ports
            if _names_card(selector)
            and not selector.netdev
            and selector.port in (None, port.port)
            and (selector.names(port.device) or not (selector.name or selector.device))
        ]


def _names_card(selector: Selector) -> bool:
    names = selector.name, selector.device, selector.netdev, selector.port
    return any(names) and not selector.gid


def _fits(selector: Selector, end: Endpoint) -> bool:
    """Whether a selector that names no card matches this TCP endpoint."""
    if selector.gid is not None:
        return selector.gid == end.address and selector.netdev in (None, end.netdev)
    return (
        not selector.needs_rdma
        and selector.vlan in (None, end.vlan or UNTAGGED)
        and in_range(selector, end.address)
    )


def _misspelling_of(typed: str, names: list[str]) -> str | None:
    """The name that is a slip of the finger away. One with other numbers is another card."""

    def shape(name: str) -> tuple[int, list[str]]:
        return len(name), _numbers(name)

    alike = {name.lower(): name for name in names if shape(name) == shape(typed)}
    close = difflib.get_close_matches(typed.lower(), alike, n=1, cutoff=0.8)
    return alike[close[0]] if close else None


def _numbers(name: str) -> list[str]:
    return re.findall("[0-9]+", name)
