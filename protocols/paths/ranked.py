"""Every path that two offers allow."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Final

from .path import Distance, Path, first_choices

_ROW = struct.Struct("BBBB")  # an offer has at most 256 endpoints
_DISTANCES = tuple(Distance)
_SHARES: Final = (None, "local", "remote")


class PathList:
    """Paths, best first, in four bytes each: two large offers make tens of thousands.

    It never changes, so connections may share one.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.first_choices = tuple(first_choices(paths))
        self._first_ports = {path.ports for path in self.first_choices}
        self.claims = frozenset(claim for path in paths for claim in path.claims)
        self.ours = tuple({id(path.local): path.local for path in paths}.values())
        self.theirs = tuple({id(path.remote): path.remote for path in paths}.values())
        ours, theirs = ({id(e): n for n, e in enumerate(ends)} for ends in (self.ours, self.theirs))
        self._rows = b"".join(
            _ROW.pack(ours[id(p.local)], theirs[id(p.remote)], p.distance, _SHARES.index(p.shares))
            for p in paths
        )

    def __len__(self) -> int:
        return len(self._rows) // _ROW.size

    def __getitem__(self, index: int) -> Path:
        return self._path(*_ROW.unpack_from(self._rows, index * _ROW.size))

    def __iter__(self) -> Iterator[Path]:
        return (self._path(*row) for row in _ROW.iter_unpack(self._rows))

    def of(self, transport: str) -> Iterator[Path]:
        wanted = [end.transport == transport for end in self.ours]
        return (self._path(*row) for row in _ROW.iter_unpack(self._rows) if wanted[row[0]])

    def find(self, path: Path) -> Path | None:
        """The newest form of a path, if it is still on offer."""
        ours = {n for n, end in enumerate(self.ours) if end.key == path.local.key}
        theirs = {n for n, end in enumerate(self.theirs) if end.key == path.remote.key}
        rows = (row for row in _ROW.iter_unpack(self._rows) if row[0] in ours and row[1] in theirs)
        return next((self._path(*row) for row in rows), None)

    def is_unlikely(self, path: Path) -> bool:
        """Whether no first choice joins its two ports, so that its failure is no news."""
        return not path.is_dialled and path.ports not in self._first_ports

    def _path(self, local: int, remote: int, distance: int, shares: int) -> Path:
        return Path(self.ours[local], self.theirs[remote], _DISTANCES[distance], _SHARES[shares])
