"""The report. Its fields are the keys of the JSON, which docs/selftest.md describes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ..._statistics import RailStatistics
from ...protocols.errors import Reason
from .host import HostFacts

Verdict = Literal["running", "passed", "skipped", "failed", "interrupted"]
Blame = Literal["fabric", "messenger", "host", "unknown"]


class Rate(Struct):
    size: int
    bits_per_s: float
    zero_copy: float
    """The share of its bytes that a card wrote straight from one end's memory to the other's."""


class Check(Struct):
    name: str
    status: Verdict = "running"
    step: str | None = None
    """What it was doing, unless it finished."""
    reason: Reason | None = None
    seconds: float = 0.0
    sent: int = 0
    """Bytes of payload, which the rail must have carried."""
    received: int = 0
    rates: dict[str, Rate] = {}
    traceback: str | None = None

    def end(self, status: Verdict, reason: Reason | None = None) -> Check:
        self.status, self.reason = status, reason
        return self


class RailReport(Struct):
    rail: RailStatistics
    remote_card: str | None
    port_bits_per_s: int | None
    """The slower end's speed."""
    checks: list[Check] = []


class PairReport(Struct):
    local: str
    remote: str
    mtu: int
    messenger: Reason | None
    """Why it failed for us, if it did."""
    pyverbs: str | None
    """Likewise."""
    blame: Blame | None


class Report(Struct, kw_only=True):
    format: int = 1
    status: Verdict = "running"
    started: str
    address: str
    options: dict[str, Any]
    encrypted: bool | None = None
    hosts: dict[str, HostFacts] = {}
    """Under "local" and "peer"."""
    checks: list[Check] = []
    """Those of no one rail."""
    rails: list[RailReport] = []
    pairs: list[PairReport] = []
    counters: dict[str, dict[str, dict[str, int]]] = {}
    """How far each host's have moved."""

    def all_checks(self) -> Iterator[Check]:
        yield from self.checks
        for rail in self.rails:
            yield from rail.checks

    def conclude(self, *, finished: bool) -> None:
        for check in self.all_checks():
            if check.status == "running":
                check.status = "interrupted"
        failed = any(check.status == "failed" for check in self.all_checks())
        self.status = "failed" if failed else "passed" if finished else "interrupted"

    def to_json(self) -> str:
        """In ASCII, so that a peer's text stays text when the file is shown."""
        return msgspec.json.format(json.dumps(msgspec.to_builtins(self))) + "\n"
