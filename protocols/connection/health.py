"""Tells a bad rail from a busy peer.

Silence alone proves nothing, for the peer's event loop may be busy or its process stopped. A rail
is blamed only on evidence: the peer answers on another rail, or the peer's kernel is silent too.
The first makes the rail *stalled*: its load moves elsewhere, and one confirmation restores it.
Only lasting silence makes it dead, and a rail on which any bytes arrive is not silent: on a slow
path, one record or the confirmation behind it may take minutes.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from .rail import Rail


@dataclass(frozen=True, slots=True)
class Timeouts:
    heartbeat: float
    rail: float
    peer: float
    reconnect: float


class Health(Enum):
    FINE = auto()
    UNCERTAIN = auto()
    """It is silent, and only an answer on another rail can show whose fault that is."""
    STALLED = auto()
    DEAD = auto()
    PEER_SILENT = auto()


def assess(
    rail: Rail, rails: Iterable[Rail], timeouts: Timeouts, now: float, *, unreachable: bool
) -> Health:
    """Assess a rail that has records in flight. `unreachable` is what its link says."""
    silence, allowed = now - rail.progress, rail.patience + min(8 * rail.rtt, 2.0)
    if rail.stalled is not None:
        silence = now - max(rail.stalled, rail.heard)
        return Health.DEAD if silence > timeouts.rail + 2 * allowed else Health.FINE
    if silence <= allowed:
        return Health.FINE
    if rail.doubted is not None or any(each.answered >= rail.progress + allowed for each in rails):
        # A peer that has just woken answers its rails one by one, so wait a little more.
        if rail.doubted is None:
            rail.doubted = now
        return Health.STALLED if now - rail.doubted > allowed / 2 else Health.FINE
    silence = min(silence, now - rail.heard)
    if silence > timeouts.rail + allowed and unreachable:
        return Health.DEAD
    return Health.PEER_SILENT if silence > timeouts.peer else Health.UNCERTAIN


def allow_for_suspension(rail: Rail, seconds: float, now: float) -> None:
    """This process was stopped for that long, and perhaps its whole machine."""
    rail.progress = min(rail.progress + seconds, now)
    rail.doubted = None
    if rail.stalled is not None:
        rail.stalled = min(rail.stalled + seconds, now)
