"""What one end knows of each path."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from ..control import Step
from ..endpoint import Endpoint
from ..errors import Reason
from .path import Path

_MAX_ENTRIES = 300
_CAUSE_LAG = 10.0  # how long after a link fails its host may say why
_ROOT_CAUSES = {"link_down", "address_gone", "device_lost"}


@dataclass(eq=False, slots=True)
class PathEntry:
    """One path, through every life of its rail. Only the machine changes it."""

    path: Path
    mtu: int | None
    rail: int | None = None
    newest: int = 0
    """The number of its latest rail."""
    reason: Reason | None = None
    """Why it is down, or a remark on it while it is up."""
    step: Step | None = None
    lost_at: float = -math.inf
    drained_here: bool = False
    drained_by_peer: bool = False

    @property
    def knows_root_cause(self) -> bool:
        return self.reason is not None and self.reason.code in _ROOT_CAUSES

    def mark_down(self, reason: Reason, step: Step | None, now: float) -> None:
        if self.rail is not None:
            self.lost_at = now
        elif step == "traffic" and self.knows_root_cause:
            return  # the peer is telling us the symptom
        self.rail, self.reason, self.step = None, reason, step


class PathTable:
    """The paths that have been tried, oldest first. It belongs to a `PathMachine`."""

    def __init__(self) -> None:
        self._entries: dict[object, PathEntry] = {}

    def __iter__(self) -> Iterator[PathEntry]:
        return iter(self._entries.values())

    def entry(self, path: Path) -> PathEntry:
        """Find or add a path. While it has no rail, it takes the newest form of its endpoints."""
        if path.key not in self._entries:
            if len(self._entries) >= _MAX_ENTRIES:
                down = {key: each for key, each in self._entries.items() if each.rail is None}
                # The oldest of those that have failed and never worked, if there is one.
                key = min(
                    down, key=lambda k: (down[k].newest > 0, not down[k].reason), default=None
                )
                self._entries.pop(key, None)
            self._entries[path.key] = PathEntry(path, path.mtu)
        entry = self._entries[path.key]
        if entry.rail is None:
            entry.path = path
        return entry

    def rails(self) -> dict[int, PathEntry]:
        """The entries that have a rail, by its number."""
        return {entry.rail: entry for entry in self if entry.rail is not None}

    def explain_loss(self, number: int, cause: Reason) -> None:
        for entry in self:
            if entry.rail is None and entry.newest == number:
                entry.reason = cause

    def notable(self, is_unlikely: Callable[[Path], bool]) -> list[PathEntry]:
        """The entries, but for failures that show only which ports are not cabled to which.

        Other rails have taken both the ports of such a path, or one if it was unlikely anyway.
        """
        joined = {entry.path.ports for entry in self.rails().values()}
        ours, theirs = {ports[0] for ports in joined}, {ports[1] for ports in joined}

        def is_explained(path: Path) -> bool:
            taken = (path.local.group in ours) + (path.remote.group in theirs)
            return path.ports not in joined and taken + is_unlikely(path) >= 2

        return [
            each for each in self if each.newest or not (each.reason and is_explained(each.path))
        ]

    def explain_losses(self, ends: Container[Endpoint], cause: Reason, now: float) -> None:
        """A link may fail before its host says why. Give the cause to those that just did."""
        for entry in self:
            just_lost = entry.rail is None and entry.lost_at > now - _CAUSE_LAG
            if just_lost and not entry.knows_root_cause and entry.path.local in ends:
                entry.reason = cause
