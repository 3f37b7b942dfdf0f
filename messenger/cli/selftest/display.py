"""The report as people read it: a line for each check as it ends, and then the causes."""

from __future__ import annotations

from collections import Counter

from rich.text import Text

from ...protocols.errors import Reason, printable
from ..output import console, print_findings, print_line
from .report import Check, PairReport, RailReport, Rate, Report

_COLOURS = {"passed": "green", "skipped": "yellow", "failed": "bold red"}
_ARROWS = {"sent": "out", "received": "in"}
_FEW = 4  # sixteen cards may have hundreds of pairs that were never meant to work
_BLAME = {
    "fabric": "It fails for pyverbs too, so the fault is the fabric's.",
    "messenger": "It works for pyverbs, so the fault is ours, unless only load brings it out.",
    "host": "A limit of one of the hosts stopped us, and not the fabric.",
    "unknown": "pyverbs could not try it, so the fault may be either's.",
}


class Lines:
    """Prints checks as they end, under the name of their rail."""

    def __init__(self) -> None:
        self._rail: RailReport | None = None

    def add(self, check: Check, rail: RailReport | None) -> None:
        if _is_spare(check):
            return
        if rail is not self._rail:
            self._rail = rail
            print_line()
            if rail:
                print_line(_heading(rail), "bold")
        speed = rail.port_bits_per_s if rail else None
        notes = [f"{_ARROWS[way]} {_show_rate(rate, speed)}" for way, rate in check.rates.items()]
        notes += [f"[{check.reason.code}]"] if check.reason else []
        line = Text(f"{'  ' * bool(rail)}{check.name.replace('_', ' ')}".ljust(12) + " ")
        line.append(check.status.ljust(8), _COLOURS.get(check.status, ""))
        line.append(printable("  ".join(notes)))
        line.rstrip()
        console().print(line)


def _is_spare(check: Check) -> bool:
    return (check.name, check.status) == ("probe", "skipped")


def _heading(entry: RailReport) -> str:
    rail, speed = entry.rail, entry.port_bits_per_s
    kind = f"RoCEv{rail.roce}" if rail.roce else rail.transport.upper()
    card = f"{rail.device}:{rail.port}" if rail.device else rail.netdev
    heading = " ".join(filter(None, (kind, card, rail.local, "to", entry.remote_card, rail.remote)))
    return f"{heading}, port {_show_bits(speed)}" if speed else heading


def _show_rate(rate: Rate, speed: int | None) -> str:
    return _show_bits(rate.bits_per_s) + (f" ({rate.bits_per_s / speed:.0%})" if speed else "")


def _show_bits(bits_per_s: float) -> str:
    number, unit = (bits_per_s / 1e9, "Gb/s") if bits_per_s >= 1e9 else (bits_per_s / 1e6, "Mb/s")
    return f"{number:.0f} {unit}" if number >= 100 else f"{number:.3g} {unit}"


def print_summary(report: Report) -> None:
    checks = list(report.all_checks())
    failures = [check.reason for check in checks if check.status == "failed"]
    spares = [check.reason for check in checks if _is_spare(check)]
    remarks = [check.reason for check in checks]
    remarks += [each.rail.reason for each in report.rails if each.rail.state == "active"]
    unshown = {*failures, *spares[_FEW:]}
    _print_reasons("Skipped, or worth knowing", [each for each in remarks if each not in unshown])
    if more := len(spares[_FEW:]):
        print_line(f"The report has {more} more pairs that failed and were not needed.")
    _print_reasons("Failed", failures)
    if report.pairs:
        works = sum(not (pair.messenger or pair.pyverbs) for pair in report.pairs)
        print_line()
        print_line(f"{works} of {len(report.pairs)} pairs of GIDs work for us and pyverbs", "bold")
    for pair in report.pairs:
        is_expected = pair.blame == "fabric" and pair.messenger in spares[_FEW:]
        if (pair.messenger or pair.pyverbs) and not is_expected:
            _print_pair(pair)
    counts = Counter(check.status for check in checks)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    print_line()
    print_line(f"{report.status.title()}: {tally}.", _COLOURS.get(report.status, ""))


def _print_reasons(title: str, reasons: list[Reason | None]) -> None:
    if distinct := dict.fromkeys(filter(None, reasons)):
        print_line()
        print_line(title, "bold")
        print_findings(distinct)


def _print_pair(pair: PairReport) -> None:
    print_line(pair.local)
    print_line(f"to {pair.remote}")
    print_line(f"  messenger: {pair.messenger.code if pair.messenger else 'works'}")
    print_line(f"  pyverbs: {pair.pyverbs or 'works'}")
    if pair.blame:
        print_line(f"  {_BLAME[pair.blame]}", "bold")
