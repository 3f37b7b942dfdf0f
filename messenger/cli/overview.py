"""Prints a comparison of hosts: a table of hosts by rails, the causes, and the odd hosts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby, islice
from typing import Any

from rich.text import Text

from ..protocols.errors import Reason, printable
from .comparison import Comparison, HostReport, LocalCard, show_cards
from .hostlist import fold
from .output import console, print_findings, print_line, print_table, print_wrapped
from .rails import works

_MAX_ROWS = 40  # past this, hosts that are alike share a row
_MAX_NAMES = 24
_MARKS = {  # what a cell says, its short form, and its style
    "ok": ("+", "green"),
    "odd": ("!", "bold yellow"),
    "down": ("x", "bold red"),
    "probing": ("?", "yellow"),
    "none": ("-", "dim"),
}


def as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "hosts": [
            {"host": host.target.name, "address": host.target.address}
            | asdict(host.visit)
            | {"faults": host.codes, "differences": host.differences}
            for host in comparison.hosts
        ],
        "causes": [
            asdict(cause.reason)
            | {"hosts": cause.hosts, "cards": [card.name for card in cause.cards]}
            for cause in comparison.causes
        ],
        "odd": [host.target.name for host in comparison.odd],
        "recovered": comparison.recovered,
        "unchecked": comparison.unchecked,
    }


def print_overview(comparison: Comparison, findings: list[Reason]) -> None:
    """`findings` are this host's own. What matters most comes last, where a terminal shows it."""
    if hosts := comparison.hosts:
        _print_hosts(comparison)
    if findings:
        print_line()
        print_line("This host:", "bold")
        print_findings(findings)
    _print_causes(comparison)
    print_line()
    sound = sum(not (host.codes or host.differences) for host in hosts)
    print_line(f"Hosts checked: {len(hosts)}. With nothing wrong: {sound}.")
    _print_verified(hosts)
    if names := comparison.with_rdma_off:
        print_wrapped(f"On TCP, as one end asks (rdma_off): {_show_hosts(names)}", "yellow")
    if names := comparison.recovered:
        print_wrapped(f"Odd at first, but not when checked again: {_show_hosts(names)}", "yellow")
    if names := comparison.unchecked:
        print_wrapped(f"Interrupted, with {len(names)} not checked: {_show_hosts(names)}", "yellow")
    _print_odd_hosts(comparison)
    if comparison.is_well and not findings:
        print_line("Nothing is wrong with this host or its paths.", "green")


def _print_verified(hosts: Sequence[HostReport]) -> None:
    if count := sum(host.visit.verified for host in hosts):
        print_line(f"Verified by a certificate: {count}.")
        if names := [h.target.name for h in hosts if not (h.visit.verified or h.visit.error)]:
            print_wrapped(f"Not verified: {_show_hosts(names)}", "yellow")


def _print_hosts(comparison: Comparison) -> None:
    cards, hosts = comparison.cards, comparison.hosts
    alike = defaultdict[object, list[HostReport]](list)
    for number, host in enumerate(hosts):
        looks = *(_state(host, card) for card in cards), *host.codes, *host.differences
        alike[looks if len(hosts) > _MAX_ROWS else number].append(host)
    names = [_show_hosts([host.target.name for host in row]) for row in alike.values()]
    faults = [" ".join(row[0].codes) or None for row in alike.values()]
    room = console().width - _widest(["Host", *names]) - _widest(["Faults", *faults]) - 2
    is_short = sum(max(len(card.name), 4) + 2 for card in cards) > room
    if is_short:
        columns = [list(group) for _, group in groupby(cards, lambda card: card.transport)]
    else:
        columns = [[card] for card in cards]
    headers = [each[0].transport.upper() if is_short else each[0].name for each in columns]
    show = _marks if is_short else _word
    rows = (
        [Text(printable(name), "bold" if host.differences else "")]
        + [show(host, column) for column in columns]
        + [codes]
        for name, (host, *_), codes in zip(names, alike.values(), faults, strict=True)
    )
    print_table(["Host", *headers, "Faults"], rows, whole=headers)
    if is_short and cards:
        print_line()
        print_line("   ".join(f"{mark} {word}" for word, (mark, _) in _MARKS.items()))
        for header, column in zip(headers, columns, strict=True):
            fours = (" ".join(card.name for card in four) for four in _fours(column))
            print_wrapped(f"{header}, from the left: {', '.join(fours)}")


def _print_causes(comparison: Comparison) -> None:
    for cause in comparison.causes:
        cards = f", from {show_cards(cause.cards)}" if cause.cards else ""
        example = f". For example, {cause.hosts[0]}" if len(cause.hosts) > 1 else ""
        print_line()
        print_wrapped(f"{_show_hosts(cause.hosts)}{cards}{example}:", "bold")
        print_findings([cause.reason])


def _print_odd_hosts(comparison: Comparison) -> None:
    alike = defaultdict[str, list[str]](list)
    for host in comparison.odd:
        alike["; and ".join(host.differences)].append(host.target.name)
    for differences, names in alike.items():
        heading = f"Odd host{'s' * (len(names) > 1)}: {_show_hosts(names)}"
        print_wrapped(f"{heading} {'have' if len(names) > 1 else 'has'} {differences}.", "bold red")


def _show_hosts(names: Sequence[str]) -> str:
    folded = list(islice(fold(names), _MAX_NAMES + 1))
    return " ".join(folded[:_MAX_NAMES]) + f" ({len(names)} in all)" * (len(folded) > _MAX_NAMES)


def _widest(cells: Iterable[str | None]) -> int:
    return max(len(word) for cell in cells for word in (cell or "-").split())


def _state(host: HostReport, card: LocalCard) -> str:
    if (rail := host.rails.get(card)) is None:
        return "none"
    if works(rail):
        return "odd" if card in host.marked else "ok"
    return str(rail["state"])


def _word(host: HostReport, cards: Sequence[LocalCard]) -> Text:
    state = _state(host, cards[0])
    return Text("-" if state == "none" else state, _MARKS[state][1])


def _marks(host: HostReport, cards: Sequence[LocalCard]) -> Text:
    fours = (Text.assemble(*(_MARKS[_state(host, c)] for c in four)) for four in _fours(cards))
    return Text(" ").join(fours)


def _fours(cards: Sequence[LocalCard]) -> list[Sequence[LocalCard]]:
    return [cards[start : start + 4] for start in range(0, len(cards), 4)]
