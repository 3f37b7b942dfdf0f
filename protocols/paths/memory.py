"""What one connection's search leaves for the next."""

from __future__ import annotations

from ..endpoint import Endpoint
from .path import Path, first_choices
from .ranked import PathList

_MAX_REMEMBERED = 1 << 14  # a thousand hosts of sixteen cards


class PathMemory:
    """The paths that have worked where the first choice did not, for all of a messenger's peers.

    A path is known by its ends alone, so the memory outlives the peer's process and its boot.
    """

    def __init__(self) -> None:
        self._ours: dict[object, object] = {}  # for each of theirs, the least lately used first

    def remember(self, path: Path) -> None:
        self._ours.pop(theirs := _row(path.remote), None)
        self._ours[theirs] = _row(path.local)
        if len(self._ours) > _MAX_REMEMBERED:
            del self._ours[next(iter(self._ours))]

    def forget(self, path: Path) -> None:
        """Forget whatever leads to the peer's end of it."""
        self._ours.pop(_row(path.remote), None)

    def recall(self, ranked: PathList) -> list[Path]:
        """Those of `ranked` that it knows, and that can all be rails at once."""
        if not any(_row(end) in self._ours for end in ranked.theirs):
            return []
        return first_choices(filter(self.knows, ranked))

    def knows(self, path: Path) -> bool:
        return self._ours.get(_row(path.remote)) == _row(path.local)


def _row(end: Endpoint) -> object:
    """Its key, but for the group, which depends on the selectors."""
    return end.kind, end.address, end.netdev, end.device, end.port, end.pkey
