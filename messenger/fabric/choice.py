"""What each selector yields on one host, and what to say when that is less than it asked for."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from .._errors import ConfigError
from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from .candidates import (
    Candidate,
    addressed_ports,
    in_range,
    interfaces_matching,
    is_card,
    link_down,
    port_fault,
    rdma_candidates,
    tcp_endpoints,
)
from .exclusions import Exclusions
from .inventory import Interface, Inventory
from .selectors import Selector, suggest

ANY = Selector()


@dataclass(frozen=True, slots=True)
class Choice:
    rdma: list[Endpoint]
    tcp: list[Endpoint]
    reason: Reason | None
    """Why no RDMA endpoint is ready for use."""
    exists: bool
    """Whether the selector names anything here, usable or not."""


class Chooser:
    """Applies selectors to one inventory, less what the `exclusions` among some take away."""

    def __init__(
        self,
        inventory: Inventory,
        addressed: Set[tuple[str, int]] = frozenset(),
        exclusions: Iterable[Selector] = (),
    ) -> None:
        self.inventory = inventory
        self.candidates = rdma_candidates(inventory)
        self._addressed = addressed | addressed_ports(inventory)
        self.exclusions = Exclusions(inventory, self.candidates, exclusions)

    def choose(self, selector: Selector) -> Choice:
        whole = self.choose_all(selector)
        rdma, tcp = (
            [e for e in ends if not self.exclusions.of(e)] for ends in (whole.rdma, whole.tcp)
        )
        reason = whole.reason
        if reason is None and all(end.reserve for end in rdma):
            reason = Reason(
                "excluded",
                f"'{self.exclusions}' excludes every usable GID row"
                + ("" if selector == ANY else f" that '{selector}' matches"),
                "`messenger gids` shows the rows that exist.",
            )
        return Choice(rdma, tcp, reason, whole.exists)

    def choose_all(self, selector: Selector) -> Choice:
        """As if nothing were excluded."""
        # A TCP rail can be named by the RDMA device whose card it shares.
        as_rdma = replace(selector, transport=None) if selector.transport == "tcp" else selector
        rows = [row for row in self.candidates if row.matches(as_rdma)]
        rdma = [
            self._marked(row.endpoint, selector)
            for row in rows
            if row.obstacle is None and selector.transport != "tcp"
        ]
        interfaces = self._interfaces(selector, rows)
        tcp = [
            end
            for interface in interfaces
            if selector.transport in (None, "tcp")
            for end in tcp_endpoints(self.inventory, interface)
            if in_range(selector, end.address)
            and (selector.gid in (None, end.address) or selector.transport is None)
            and (not end.link_local or selector != ANY)
        ]
        fault = self._fault(selector, rows, interfaces)
        ours = any(row.obstacle is None or row.interfaces for row in rows)
        waiting = fault is not None and fault.code != "foreign_gid"
        exists = ours or bool(interfaces) or waiting
        if any(not end.reserve for end in rdma):
            return Choice(rdma, tcp, None, exists)
        return Choice(rdma, tcp, self._why(selector, rdma, tcp, fault), exists)

    def _marked(self, end: Endpoint, selector: Selector) -> Endpoint:
        if selector.names_row:
            return replace(end, forced=True)
        if end.link_local and (end.device, end.port) in self._addressed:
            return replace(end, reserve=True)
        return end

    def _interfaces(self, selector: Selector, rows: list[Candidate]) -> list[Interface]:
        """Where the selector's TCP rails go: beside its RDMA rows, or on what it names."""
        found = dict.fromkeys(interface for row in rows for interface in row.interfaces)
        named = any((selector.name, selector.netdev, selector.vlan, selector.subnet))
        if selector.device is None and selector.port is None:
            plain = interfaces_matching(self.inventory, selector)
            if selector.gid is not None and (selector.transport == "tcp" or not self.candidates):
                found |= {each: None for each in plain if each.prefix_of(selector.gid) is not None}
            elif not selector.needs_rdma or (named and not self.inventory.ports):
                found |= {each: None for each in plain if named or is_card(each)}
        return list(found)

    def _fault(
        self, selector: Selector, rows: list[Candidate], interfaces: list[Interface]
    ) -> Reason | None:
        """What is down. Rows vanish with their link, so that may be why nothing matches."""
        obstacles = [row.obstacle for row in rows if row.obstacle]
        if obstacles and len(obstacles) == len(rows):
            return min(obstacles, key=lambda reason: reason.code == "foreign_gid")
        if rows:
            return None
        ports = [
            port
            for port in self.inventory.ports
            if selector.name in (None, port.device)
            and selector.device in (None, port.device)
            and selector.port in (None, port.port)
        ]
        placed = any((selector.netdev, selector.vlan, selector.subnet, selector.gid))
        if ports and not placed and all(map(port_fault, ports)):
            return port_fault(ports[0])
        named = interfaces or interfaces_matching(self.inventory, selector)
        if named and not any(interface.up for interface in named):
            return link_down(named[0])
        return None

    def _why(
        self, selector: Selector, rdma: list[Endpoint], tcp: list[Endpoint], fault: Reason | None
    ) -> Reason:
        if selector.transport == "tcp":
            return Reason("rdma_off", f"the selector '{selector}' asks for TCP")
        if not self.inventory.ports:
            return missing_rdma(self.inventory.problems)
        if fault:
            return fault
        if rdma:
            return Reason(
                "no_address",
                f"only the link-local row {rdma[0]} is left, and its port has had a better address",
                "Add the address or wait for it to return. "
                f"To use this row all the same, select gid_index={rdma[0].gid_index}.",
            )
        if selector == ANY:
            return Reason(
                "no_address",
                f"there is no usable GID on {', '.join(map(str, self.inventory.ports))}",
                "Give the card's interface an IP address.",
            )
        if tcp:
            return Reason(
                "no_rdma_behind",
                f"'{selector}' matches {tcp[0].netdev}, which has no RDMA, so that rail uses TCP",
                "`messenger gids` shows which interfaces have RDMA.",
            )
        return Reason(
            "no_match",
            f"'{selector}' matches no GID row and no address that can carry a rail",
            "`messenger gids` shows the rows that exist.",
        )


def missing_rdma(problems: Iterable[Reason]) -> Reason:
    """Why a host has no RDMA port."""
    return next(iter(problems), Reason("no_device", "no RDMA device was found"))


def shortfall(selector: Selector, choice: Choice, *, rdma: bool) -> Reason | None:
    """The warning for a selector that yields less than it asks for."""
    reason = choice.reason
    if choice.tcp and (not rdma or selector.transport == "tcp"):
        return None
    if reason and reason.code == "excluded":
        return None  # as the user asked
    if reason is None and rdma:
        return None
    if reason and reason.code in ("no_match", "no_rdma_behind"):
        return reason
    if reason is None or reason.code == "rdma_off" or not (rdma or choice.exists):
        return Reason(
            "no_match",
            f"'{selector}' matches no address that can carry a TCP rail",
            "Name an interface that is up and has an address.",
        )
    outcome = "uses TCP" if choice.tcp else "gives no rail"
    return replace(reason, detail=f"'{selector}' {outcome}: {reason.detail}")


def check_selectors(
    inventory: Inventory, selectors: Iterable[Selector], *, rdma: str
) -> list[Reason]:
    """Raise `ConfigError` for a configuration that cannot work here, or return its warnings."""
    selectors = tuple(selectors)
    chooser = Chooser(inventory, exclusions=selectors)
    selectors = tuple(each for each in selectors if not each.excludes)
    if rdma == "require" and not inventory.ports:
        raise ConfigError(f"rdma='require', but {missing_rdma(inventory.problems)}")
    if rdma == "require" and selectors and all(each.transport == "tcp" for each in selectors):
        raise ConfigError("rdma='require', but every rail has transport=tcp. Drop one or the other")
    warnings = chooser.exclusions.check()
    for selector in selectors:
        choice = chooser.choose(selector)
        # One configuration must serve a fleet in which some hosts have no RDMA. A bare name may
        # be that of a device on the others.
        excused = not inventory.ports and (
            rdma == "prefer" or selector.needs_rdma or selector.name is not None
        )
        if not (choice.exists or excused):
            raise ConfigError(_nothing_matches(chooser, selector))
        if warning := shortfall(selector, choice, rdma=rdma != "off"):
            warnings.append(warning)
    if chooser.exclusions.selectors and (lack := _nothing_left(chooser, selectors or (ANY,), rdma)):
        summary = f"'{chooser.exclusions}' leaves {lack}."
        raise ConfigError("\n".join([summary, *_listing(chooser)]))
    return warnings


def _nothing_left(chooser: Chooser, selectors: tuple[Selector, ...], rdma: str) -> str | None:
    """What the exclusions leave none of, though the selectors had some."""
    exclusions = chooser.exclusions
    wants_tcp = any(each.transport == "rdma" for each in exclusions.selectors)
    if rdma == "require" or (rdma == "prefer" and not wants_tcp):
        rows = [row for row in chooser.candidates if any(map(row.matches, selectors))]
        left = [end for each in selectors for end in chooser.choose(each).rdma if not end.reserve]
        # What is down may come up, and its rows may have vanished meanwhile.
        left += [row.endpoint for row in rows if row.obstacle and not exclusions.of(row.endpoint)]
        down = (port for port in chooser.inventory.ports if not (port.active or port.gids))
        if left or any(map(exclusions.spares, down)):
            return None
        if any(exclusions.of(row.endpoint) for row in rows):
            return "no GID row to use. Exclude less, or for TCP alone set rdma='off'"
    had = any(chooser.choose_all(each).tcp for each in selectors)
    if had and not any(chooser.choose(each).tcp for each in selectors):
        return "no address that can carry a rail. Exclude less"
    return None


def _nothing_matches(chooser: Chooser, selector: Selector) -> str:
    inventory = chooser.inventory
    devices = [port.device for port in inventory.ports]
    netdevs = [interface.name for interface in inventory.interfaces]
    hint = ""
    if selector.device in netdevs and selector.device not in devices:
        hint = f" Did you mean netdev={selector.device}?"
    elif selector.netdev in devices and selector.netdev not in netdevs:
        hint = f" Did you mean device={selector.netdev}?"
    else:
        names = [(selector.name, devices + netdevs), (selector.device, devices)]
        for typed, known in [*names, (selector.netdev, netdevs)]:
            if typed is not None and typed not in known:
                hint = suggest(typed, known)
    what = "GID row" if selector.needs_rdma else "GID row and no interface"
    summary = f"the rail selector '{selector}' matches no {what}.{hint}"
    return "\n".join([summary, *_listing(chooser)])


def _listing(chooser: Chooser) -> list[str]:
    rows = [
        f"  {row.endpoint}"
        + (f" vlan={row.endpoint.vlan}" if row.endpoint.vlan else "")
        + (f" pkey={row.endpoint.pkey:#06x}" if row.endpoint.pkey else "")
        + (f" [{row.obstacle.code}]" if row.obstacle else "")
        for row in chooser.candidates
    ]
    interfaces = [
        f"  {each.name} {' '.join(each.addresses)}".rstrip()
        + (f" vlan={each.vlan}" if each.vlan else "")
        + ("" if each.up else " [down]")
        for each in chooser.inventory.interfaces
    ]
    return [
        *(["GID rows (device:port#gid_index):", *rows] if rows else ["There are no GID rows."]),
        "Interfaces:",
        *interfaces,
    ]
