"""The order in which paths are tried once the first choices have failed.

A failure may mean that the two ports are not joined, or that such rows do not pass: a filter on one
family, or a VLAN that a switch lacks. So each is followed by something unlike it. The best rows
between other ports take turns with other rows between the best ports, and the rest come after.

A success shows how the hosts correspond, and its likes go to the front.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set

from ..endpoint import Endpoint
from .path import Claim, Path
from .ranked import PathList


def order_guesses(
    ranked: PathList, tries: Sequence[int], taken: Set[Claim], worked: Sequence[Path], most: int
) -> list[int]:
    """The places in `ranked` of the next paths to try, of those that claim nothing `taken`."""
    likeness, turns = _Likeness(ranked, worked), _Turns()
    keys = []
    for place, path in enumerate(ranked):
        if taken.isdisjoint(claims := path.claims):
            unlike = -likeness.score(path) if worked else 0
            keys.append((tries[place], unlike, path.distance, *sorted(turns.take(claims)), place))
    return [key[-1] for key in heapq.nsmallest(most, keys)]


class _Turns:
    """Deals out paths, best first, so that no port has two partners in one round."""

    def __init__(self) -> None:
        self._rounds: dict[tuple[Claim, Claim], int] = {}
        self._busy: defaultdict[Claim, int] = defaultdict(int)  # a bit for each round
        self._rows: Counter[tuple[Claim, Claim]] = Counter()

    def take(self, ports: tuple[Claim, Claim]) -> tuple[int, int]:
        """The round in which these two ports meet, and how many of their paths came before."""
        if ports not in self._rounds:
            busy = self._busy[ports[0]] | self._busy[ports[1]]
            first_free = ~busy & (busy + 1)
            self._rounds[ports] = first_free.bit_length() - 1
            for port in ports:
                self._busy[port] |= first_free
        self._rows[ports] += 1
        return self._rounds[ports], self._rows[ports] - 1


class _Likeness:
    """How much a path has in common with those that have worked."""

    def __init__(self, ranked: PathList, worked: Sequence[Path]) -> None:
        self._ours, self._theirs = _number(ranked.ours), _number(ranked.theirs)
        self._cards = {(p.local.netdev, p.remote.netdev) for p in worked if p.local.netdev}
        self._rows = {_kind_of_rows(path) for path in worked}
        self._patterns = Counter(each for path in worked for each in self._patterns_of(path))

    def score(self, path: Path) -> int:
        # Two cards that carry one transport most likely carry the other, whatever the pattern.
        is_joined = (path.local.netdev, path.remote.netdev) in self._cards
        # A pattern that fits many beats several that each fit one by chance.
        cabling = sum(self._patterns[each] ** 2 for each in self._patterns_of(path))
        return (is_joined << 24 | cabling) << 1 | (_kind_of_rows(path) in self._rows)

    def _patterns_of(self, path: Path) -> list[tuple[object, ...]]:
        """The regular ways of numbering two hosts' ports in which these two would be joined."""
        transport = path.transport
        one, ours = self._ours[transport, path.local.group]
        other, theirs = self._theirs[transport, path.remote.group]
        count = max(ours, theirs)
        return [
            (transport, "rotated", (other - one) % count),
            (transport, "reversed", (other + one) % count),
            (transport, "swapped", other ^ one),  # in pairs, say, or between two sockets
        ]


def _kind_of_rows(path: Path) -> tuple[object, ...]:
    one, other = path.local, path.remote
    return path.quality, one.vlan, other.vlan, one.pkey


def _number(ends: Iterable[Endpoint]) -> dict[tuple[str, str], tuple[int, int]]:
    """For each group, its place among its transport's, and how many those are."""
    groups = defaultdict(set)
    for end in ends:
        groups[end.transport].add(end.group)
    return {
        (transport, group): (place, len(names))
        for transport, names in groups.items()
        # Shorter names come first, so that mlx5_2 is before mlx5_10.
        for place, group in enumerate(sorted(names, key=lambda name: (len(name), name)))
    }
