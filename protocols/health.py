"""Tells a bad rail from a busy peer.

Silence alone proves nothing, for the peer's event loop may be busy or its process stopped. A rail
is blamed only on evidence: the peer answers on another rail, or the peer's kernel is silent too.
The first makes the rail *stalled*: its load moves elsewhere, and one confirmation restores it.
Only lasting silence makes it dead.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from .rail import Rail, Tier


@dataclass(frozen=True, slots=True)
class Timeouts:
    heartbeat: float
    rail: float
    peer: float
    reconnect: float


class Verdict(Enum):
    FINE = auto()
    NEEDS_WITNESS = auto()
    STALLED = auto()
    DEAD = auto()
    PEER_SILENT = auto()


def patience(rail: Rail) -> float:
    """How long a healthy rail may go without confirming anything."""
    # A queue pair reports its own failure, and one lost packet costs it a whole ACK timeout.
    least = 0.75 if rail.tier is Tier.RDMA else 0.1
    return least + min(8 * rail.rtt, 2.0)


def judge(rail: Rail, rails: list[Rail], timeouts: Timeouts, now: float) -> Verdict:
    """Judge a rail that has records in flight."""
    silence, allowed = now - rail.progress, patience(rail)
    if rail.stalled is not None:
        return Verdict.DEAD if now - rail.stalled > timeouts.rail + 2 * allowed else Verdict.FINE
    if silence <= allowed:
        return Verdict.FINE
    if rail.doubted is not None or any(each.proof >= rail.progress + allowed for each in rails):
        # A peer that has just woken answers its rails one by one, so wait a little more.
        if rail.doubted is None:
            rail.doubted = now
        return Verdict.STALLED if now - rail.doubted > allowed / 2 else Verdict.FINE
    if silence > timeouts.rail + allowed and rail.is_unreachable():
        return Verdict.DEAD
    return Verdict.PEER_SILENT if silence > timeouts.peer else Verdict.NEEDS_WITNESS


def excuse(rail: Rail, seconds: float, now: float) -> None:
    """This process was stopped for that long, and perhaps its whole machine."""
    rail.progress = min(rail.progress + seconds, now)
    rail.doubted = None
    if rail.stalled is not None:
        rail.stalled = min(rail.stalled + seconds, now)
