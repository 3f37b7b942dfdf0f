"""Which paths the dialler tries, when there may be far more than it can try at once.

A few are *favourites*: the first choices, those that it remembers, and those that have reached the
peer. The machine probes each of them by its own `RetryState`. All the others are *guesses*, which
take turns on the ports that no favourite has. Each is tried once before any is tried again, and
each time round is slower than the last.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Set

from ..errors import Reason
from .guesses import order_guesses
from .memory import PathMemory
from .path import Claim, Path, first_choices
from .ranked import PathList
from .retry import SHORTAGES

_MAX_AT_ONCE = 48
_MAX_QUEUE = 512
_MAX_FOUND = 128
_FEW = 8  # failed favourites, which leave room enough for guesses
_BURST = 512  # guesses that wait for nothing: enough for any cabling of sixteen cards
_GAPS = 0.1, 0.4, 1.6, 6.4, 15.0  # before any other guess, by how often it has failed
_REPEATS_PER_GAP = 256  # so many repeats lead to the next gap too, or a huge offer would take days
_NO_ROOM = {*SHORTAGES, "no_descriptors", "too_many_rails"}
_CHANGES, _CHANGE_GAP = 16, 600.0  # of the hosts, that are heeded: so many, and then so far apart


class PathSearch:
    """Chooses the favourites, and the next guess. It belongs to a `PathMachine`."""

    def __init__(self, ranked: PathList, memory: PathMemory, step_time: float) -> None:
        self._memory, self._step_time = memory, step_time
        self._found: dict[object, Path] = {}  # those that have reached the peer, oldest first
        self._failed: set[object] = set()  # favourites that have lately failed, and never worked
        self._open: dict[object, tuple[Path, float]] = {}  # guesses under way, and since when
        self._burst, self._guessed_at, self._heeded_at = _BURST, -math.inf, -math.inf
        self._at_once, self._refusals, self._repeats = _MAX_AT_ONCE, 0, 0
        self._ranked = ranked
        self._tries = bytearray()  # of each of those paths as a guess, once there has been one
        self._queue: list[int] = []  # the next guesses, by their places in `_ranked`
        self._queued_for: Set[Claim] | None = None  # what the rails had taken then
        self.on_ranked(ranked)

    def on_ranked(self, ranked: PathList) -> None:
        """An offer has changed. What is still untried stays ahead of what has failed."""
        tried = {self._ranked[place].key for place, count in enumerate(self._tries) if count}
        self._tries = bytearray(path.key in tried for path in ranked) if tried else bytearray()
        self._ranked, self._recalled = ranked, self._memory.recall(ranked)
        self._found = {key: new for key, old in self._found.items() if (new := ranked.find(old))}
        self._hurry()
        self._choose_favourites()

    def heed_change(self, now: float) -> bool:
        """A host has changed, but not its offer. Is that worth trying again what has failed?

        On a host that never stops changing, it seldom is.
        """
        heeded_at = max(self._heeded_at, now - _CHANGES * _CHANGE_GAP) + _CHANGE_GAP
        if is_heeded := heeded_at <= now:
            self._heeded_at = heeded_at
            self._hurry()
        return is_heeded

    def _hurry(self) -> None:
        self._tries, self._queued_for = bytearray(map(bool, self._tries)), None
        self._repeats = 0

    # Favourites

    def _choose_favourites(self) -> None:
        first, recalled = self._ranked.first_choices, self._recalled
        # What we remember may be stale, so it never goes before better rails, or more of them.
        fewer = _count(first) - _count(first_choices([*recalled, *first]))
        paths = [path for path in recalled if path.transport not in fewer]
        paths += *first, *recalled, *self._found.values()
        paths.sort(key=lambda path: (not path.local.on_port, path.quality))
        self._favourites = {path.key: path for path in paths}
        self._failed &= self._favourites.keys()
        self._queue, self._queued_for = [], None

    def favourites(self, live: Iterable[Path]) -> list[Path]:
        """Those that are worth a probe beside the rails, best first."""
        # A probe that gets no answer holds its place for seconds, and the untried need it more.
        is_busy = len(self._failed) > _FEW and self._queue and not self._gap(self._queue[0])
        skipped, taken = self._failed if is_busy else (), _claims(live)
        paths = (path for key, path in self._favourites.items() if key not in skipped)
        return [path for path in paths if taken.isdisjoint(path.claims)]

    def best(self, transport: str, most: int) -> Iterable[Path]:
        """The favourites of one transport, and then its other paths, up to `most`."""
        best = {key: path for key, path in self._favourites.items() if path.transport == transport}
        for path in self._ranked.of(transport):
            if len(best) >= most:
                break
            best.setdefault(path.key, path)
        return list(best.values())[:most]

    # Guesses

    def next_guess(self, live: list[Path], held: list[Path], now: float) -> Path | float:
        """A path to probe now, or else when to ask again if nothing happens first.

        It leaves alone the ports of the rails, and those that are `held` for a favourite.
        """
        taken, busy = _claims(live), _claims(live + held)
        free = {(transport, side) for transport, side, _ in self._ranked.claims - busy}
        if len(self._open) >= self._at_once or not any((t, 1 - side) in free for t, side in free):
            return math.inf
        if taken != self._queued_for:
            self._fill_queue(taken)
        soonest, head_start = math.inf, self._head_starts(now)
        for place in self._queue:
            if (due := self._guessed_at + self._gap(place)) > now:
                return min(soonest, due)
            if not busy.isdisjoint((path := self._ranked[place]).claims):
                continue
            if (due := head_start(path)) > now:
                soonest = min(soonest, due)
                busy.update(path.claims)  # or it might wait for ever
                continue
            self._queue.remove(place)
            self._repeats += bool(self._tries[place])
            self._tries[place] = min(self._tries[place] + 1, 255)
            self._open[path.key] = path, now
            self._burst, self._guessed_at = max(self._burst - 1, 0), now
            if self._burst % (2 * _MAX_AT_ONCE) == 0:
                self._failed.clear()  # a likely path may have failed by chance: it has another turn
            return path
        return soonest

    def _fill_queue(self, taken: Set[Claim]) -> None:
        ranked, worked = self._ranked, list(self._found.values())
        self._tries = self._tries or bytearray(len(ranked))
        places = order_guesses(ranked, self._tries, taken, worked, _MAX_QUEUE)
        others = self._favourites.keys() | self._open.keys()
        self._queue = [place for place in places if ranked[place].key not in others]
        self._queued_for = taken

    def _gap(self, place: int) -> float:
        tries = self._tries[place]
        level = max(tries, self._refusals, tries and 1 + self._repeats // _REPEATS_PER_GAP)
        return _GAPS[min(level, len(_GAPS) - 1)] if level or not self._burst else 0.0

    def _head_starts(self, now: float) -> Callable[[Path], float]:
        """Until when a path waits for better guesses on its ports. Equals race each other."""
        recent = defaultdict(list)
        for path, began in self._open.values():
            if (until := began + self._step_time) > now:
                for claim in path.claims:
                    recent[claim].append((path.quality, until))

        def head_start(path: Path) -> float:
            rivals = (rival for claim in path.claims for rival in recent[claim])
            return max((until for quality, until in rivals if quality < path.quality), default=0)

        return head_start

    def is_outranked(self, path: Path, rail: Path) -> bool:
        """Whether this is a guess that has lost a port to that rail, and can teach us nothing."""
        return path.key in self._open and path.conflicts(rail) and path.ports != rail.ports

    # Outcomes

    def on_joined(self, path: Path) -> None:
        self._end(path, had_room=True)
        if self._add_found(path):
            self._burst = _BURST
            self._hurry()
        if (found := self._found.get(path.key)) in self._ranked.first_choices:
            self._memory.forget(path)
        elif found:
            self._memory.remember(found)

    def on_failed(self, path: Path, failure: Reason, *, reached_peer: bool) -> bool:
        """Return whether it was a mere guess, of which the machine need keep nothing."""
        was_guess, had_room = path.key in self._open, failure.code not in _NO_ROOM
        self._end(path, had_room=had_room)
        if reached_peer:
            self._add_found(path)
        elif had_room and path.key in self._favourites and path.key not in self._found:
            self._failed.add(path.key)
            if self._memory.knows(path):
                self._memory.forget(path)
        return was_guess and path.key not in self._favourites

    def _end(self, path: Path, *, had_room: bool) -> None:
        if self._open.pop(path.key, None) and not self._queue:
            self._queued_for = None
        if had_room:
            self._at_once, self._refusals = min(self._at_once + 1, _MAX_AT_ONCE), 0
        else:  # which says nothing of the path, and would befall the next too
            self._at_once, self._refusals = max(len(self._open), 1), self._refusals + 1

    def _add_found(self, path: Path) -> bool:
        """Return whether it is news."""
        key = path.key
        if key in self._found or not (
            found := self._favourites.get(key) or self._ranked.find(path)
        ):
            return False
        self._found[key] = found
        self._failed.discard(key)
        if len(self._found) > _MAX_FOUND:
            del self._found[next(iter(self._found))]
        if key not in self._favourites:
            self._choose_favourites()
        return True


def _claims(paths: Iterable[Path]) -> set[Claim]:
    return {claim for path in paths for claim in path.claims}


def _count(paths: Iterable[Path]) -> Counter[str]:
    return Counter(path.transport for path in paths)
