"""Compares visits to many hosts: which causes they share, and which hosts are odd."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocols.errors import Reason
from .hostlist import Target
from .rails import Row, is_fault, kind_of, reasons, works
from .visits import Visit

_TOKEN = re.compile(r"[\w:.#/%-]*\w")
_NOT_PARTICULAR = re.compile(r"\D+|\d+|(IP)?v\d")  # words, VLANs, MTUs and versions


class LocalCard(NamedTuple):
    """One of our cards: the end that a rail to any host has in common."""

    transport: str
    name: str

    @classmethod
    def of(cls, rail: Row) -> LocalCard:
        port = rail["device"] and f"{rail['device']}:{rail['port']}"
        return cls(rail["transport"], port or rail["netdev"] or rail["local"])


@dataclass(slots=True)
class Cause:
    """A fault that is the same on each of its hosts, but for their names and addresses."""

    reason: Reason
    """As the first host has it."""
    hosts: list[str] = field(default_factory=list)
    cards: list[LocalCard] = field(default_factory=list)


@dataclass(slots=True)
class HostReport:
    """One host's row of the table."""

    target: Target
    visit: Visit
    rails: dict[LocalCard, Row]
    """The best that each card has."""
    codes: list[str] = field(default_factory=list)
    marked: set[LocalCard] = field(default_factory=set)
    """The cards whose rails have a fault, or differ from other hosts'."""
    differences: list[str] = field(default_factory=list)
    """What makes it odd."""


@dataclass(frozen=True, slots=True)
class Comparison:
    cards: list[LocalCard]
    hosts: list[HostReport]
    causes: list[Cause]
    """The most widespread first."""
    unchecked: list[str]
    recovered: list[str]
    """Those that were odd at a first visit, but not at a second."""

    @property
    def is_well(self) -> bool:
        return not (self.causes or self.odd or self.unchecked)

    @property
    def odd(self) -> list[HostReport]:
        return [host for host in self.hosts if host.differences]

    @property
    def with_rdma_off(self) -> list[str]:
        """That is no fault, but it may be unmeant."""
        return [
            host.target.name
            for host in self.hosts
            if any(reason.code == "rdma_off" for reason in reasons(host.visit.rails))
        ]


def compare(
    targets: Sequence[Target], visits: Mapping[Target, Visit], suspects: Iterable[Target] = ()
) -> Comparison:
    """`suspects` are those that were odd at an earlier visit."""
    hosts = [HostReport(t, visits[t], _best_rails(visits[t])) for t in targets if t in visits]
    cards = _in_order({card for host in hosts for card in host.rails})
    causes = _group_causes(hosts)
    _compare_rails([host for host in hosts if not host.visit.error], cards)
    _compare_faults(hosts)
    odd = {host.target for host in hosts if host.differences}
    unchecked = [target.name for target in targets if target not in visits]
    recovered = [target.name for target in suspects if target not in odd]
    return Comparison(cards, hosts, causes, unchecked, recovered)


def show_cards(cards: Iterable[LocalCard]) -> str:
    names = [card.name for card in cards]
    return ", ".join(names if len(names) < 5 else [*names[:3], f"and {len(names) - 3} more"])


def _best_rails(visit: Visit) -> dict[LocalCard, Row]:
    # The dialled path may share a card with a rail, which knows the MTU of both ends.
    rails = sorted(visit.rails, key=lambda rail: (works(rail), -(rail["mtu"] or 0)))
    return {LocalCard.of(rail): rail for rail in rails}


def _in_order(cards: Iterable[LocalCard]) -> list[LocalCard]:
    """RDMA first, and mlx5_2 before mlx5_10."""

    def key(card: LocalCard) -> tuple[bool, str]:
        return card.transport != "rdma", re.sub(r"\d+", lambda run: run[0].zfill(9), card.name)

    return sorted(cards, key=key)


# Causes


def _group_causes(hosts: list[HostReport]) -> list[Cause]:
    # Every host's names are masked in every text, in case one of them is also a word.
    own = (f"{host.target.address} {host.visit.peer or ''}" for host in hosts)
    names = {part for text in own for word in _TOKEN.findall(text) for part in word.split(":")}
    causes: dict[object, Cause] = {}
    for host in hosts:
        for reason, card in _faults(host.visit):
            cause = causes.setdefault((reason.code, _masked(reason.detail, names)), Cause(reason))
            if cause.hosts[-1:] != [host.target.name]:
                cause.hosts.append(host.target.name)
            if card:
                host.marked.add(card)
                if card not in cause.cards:
                    cause.cards = _in_order([*cause.cards, card])
            if reason.code not in host.codes:
                host.codes.append(reason.code)
    return sorted(causes.values(), key=lambda cause: -len(cause.hosts))


def _faults(visit: Visit) -> Iterator[tuple[Reason, LocalCard | None]]:
    """Each with the card to blame, if there is one."""
    if visit.error:
        yield visit.error, None
    for rail in visit.rails:
        if rail["reason"] and is_fault(reason := Reason(**rail["reason"])):
            # An active TCP rail only passes on why RDMA is not in use.
            is_own = (rail["transport"], rail["state"]) != ("tcp", "active")
            yield reason, LocalCard.of(rail) if is_own else None


def _masked(detail: str, names: set[str]) -> str:
    """Without names, addresses, ports, cards and times."""

    def mask(token: re.Match[str]) -> str:
        if token[0].isdigit():
            return token[0]
        return token[0] if token[0] not in names and _NOT_PARTICULAR.fullmatch(token[0]) else "*"

    masked = _TOKEN.sub(mask, re.sub(r"\bport \d+", "port", detail))
    return re.sub(r"\*(?: \*| on [\w*]+)+", "*", masked)


# Odd hosts


def _compare_rails(hosts: list[HostReport], cards: list[LocalCard]) -> None:
    found = defaultdict[tuple[int, str, str], list[LocalCard]](list)
    for card in cards:
        up = {n: host.rails[card] for n, host in enumerate(hosts) if _has_rail(host, card)}
        if 2 * len(up) >= len(hosts):
            for number in set(range(len(hosts))) - set(up):
                found[number, f"no working {card.transport.upper()} rail", "one"].append(card)
        elif 2 * sum(card in host.rails for host in hosts) < len(hosts):
            for number in up:
                found[number, f"a working {card.transport.upper()} rail", "none"].append(card)
        traits: list[tuple[str, Mapping[int, object]]] = [
            ("{}", {number: kind_of(rail) for number, rail in up.items()}),
            ("MTU {}", {number: rail["mtu"] or 0 for number, rail in up.items()}),
            ("VLAN {}", {number: rail["vlan"] or 0 for number, rail in up.items()}),
        ]
        for form, values in traits:
            for number, value, usual in _unusual(values):
                shown = (form.format(each or "none") for each in (value, usual))
                found[number, next(shown), next(shown)].append(card)
    for (number, has, usual), where in found.items():
        hosts[number].marked.update(where)
        hosts[number].differences.append(f"{has} on {show_cards(where)}, where most have {usual}")


def _has_rail(host: HostReport, card: LocalCard) -> bool:
    return card in host.rails and works(host.rails[card])


def _unusual(values: Mapping[int, Any]) -> list[tuple[int, object, object]]:
    """Those that differ from what half or more have. Of two halves, the higher value is usual."""
    counts = Counter(values.values())
    usual = max(counts, key=lambda value: (counts[value], value), default=None)
    if 2 * counts[usual] < len(values):
        return []
    return [(number, value, usual) for number, value in values.items() if value != usual]


def _compare_faults(hosts: list[HostReport]) -> None:
    """For those whose rails do not show it."""
    counts = Counter(code for host in hosts for code in host.codes)
    failed = sum(bool(host.visit.error) for host in hosts)
    for host in hosts:
        if error := host.visit.error:
            if 2 * failed <= len(hosts):
                host.differences.append(f"no connection ({error.code}), where most have one")
        elif not host.differences:
            rare = (code for code in host.codes if 2 * counts[code] <= len(hosts) - failed)
            host.differences += [f"the fault {code}, which most do not have" for code in rare]
