"""How faults are drawn.

Faults that are drawn one by one seldom take a quorum away, or follow a leader from host to host. So
most schedules have a long outage, or one outage after another.

The least value of every choice is the mildest, since hypothesis shrinks towards that, and a fault
can be dropped without moving any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from .._errors import ConfigError
from ._faults import CARD_FAULTS, KINDS, Fault, Kind

_STEPS = 50
_STYLES = ["scattered", *["long"] * 8, *["rolling"] * 5]
_WHOLE = ["alone", "from peers"]  # the partitions that cut one host off
_SHAPES = [*_WHOLE, "split", "bridge", "one way"]


def rough_times(seconds: float) -> st.SearchStrategy[int]:
    """Milliseconds, evenly spread. hypothesis would favour the low end of a wider range."""
    end = int(seconds * 1000)
    return st.integers(0, _STEPS).map(lambda steps: steps * end // _STEPS)


def times(seconds: float) -> st.SearchStrategy[int]:
    """Any number of milliseconds, which takes longer to shrink."""
    end = int(seconds * 1000)
    fine = st.integers(0, end // _STEPS)
    return st.builds(lambda rough, rest: min(rough + rest, end), rough_times(seconds), fine)


class FaultDrawer:
    """Draws faults of those kinds, for those hosts, that are over within `seconds`."""

    def __init__(
        self, hosts: Sequence[str], cards: int, seconds: float, kinds: Sequence[Kind]
    ) -> None:
        if not hosts or not all(isinstance(each, str) for each in hosts):
            raise ConfigError(f'hosts is a list of names, such as ["a", "b"], not {hosts!r}')
        if isinstance(kinds, str) or not kinds or not set(kinds) <= set(KINDS):
            raise ConfigError(f"kinds is a list of any of {', '.join(KINDS)}; not {kinds!r}")
        if not (cards >= 1 and 0 <= seconds < math.inf):
            raise ConfigError(f"cards is from 1 and seconds from 0, not {cards!r} and {seconds!r}")
        self._hosts, self._cards, self._seconds = list(dict.fromkeys(hosts)), cards, seconds
        self._of_hosts = [kind for kind in kinds if kind not in CARD_FAULTS]
        self._of_cards = [kind for kind in kinds if kind in CARD_FAULTS]

    def faults(self) -> st.SearchStrategy[Fault]:
        """With no times yet."""
        kinds = st.sampled_from(self._of_cards + self._of_hosts * 3)  # cards have many kinds

        @st.composite
        def fault(draw: st.DrawFn) -> Fault:
            return self._fault(draw, draw(kinds), draw(st.sampled_from(self._hosts)))

        return fault()

    def schedules(self, max_faults: int) -> st.SearchStrategy[list[Fault]]:
        at, lasting = times(self._seconds), times(self._seconds / 2)
        scattered = st.builds(self._timed, self.faults(), at, lasting)

        @st.composite
        def fault_schedules(draw: st.DrawFn) -> list[Fault]:
            style, faults = draw(st.sampled_from(_STYLES)), []
            if style == "rolling" and self._of_hosts:
                return self._rolling(draw, max_faults)
            if style == "long" and "partition" in self._of_hosts and max_faults:
                faults.append(self._long_partition(draw))
            faults += draw(st.lists(scattered, max_size=max_faults - len(faults)))
            return sorted(faults, key=lambda fault: fault.at)

        return fault_schedules()

    def _fault(self, draw: st.DrawFn, kind: Kind, host: str, shapes: list[str] = _SHAPES) -> Fault:
        fault = Fault(0.0, kind, host)
        if kind in CARD_FAULTS:
            return replace(fault, card=draw(st.integers(0, self._cards - 1)))
        if kind != "partition":
            return fault
        shape, peers = draw(st.sampled_from(shapes)), [each for each in self._hosts if each != host]
        if shape == "alone" or not peers:
            return replace(fault, one_way=shape == "one way")
        if shape == "from peers":  # hosts that are not listed, such as clients, reach both sides
            return replace(fault, apart_from=tuple(peers))
        far = sorted(draw(st.sets(st.sampled_from(peers), min_size=1)))
        near = () if shape == "bridge" else tuple(each for each in peers if each not in far)
        return replace(fault, beside=near, apart_from=tuple(far), one_way=shape == "one way")

    def _timed(self, fault: Fault, at: int, lasting: int) -> Fault:
        lasting = min(lasting, int(self._seconds * 1000) - at)
        return replace(fault, at=at / 1000, lasting=lasting / 1000)

    def _long_partition(self, draw: st.DrawFn) -> Fault:
        host = draw(st.sampled_from(self._hosts))
        fault = self._fault(draw, "partition", host, _WHOLE)
        # The longest of several is seldom short, and yet shrinks to nothing.
        lasting = max(draw(rough_times(self._seconds * 0.8)) for _ in range(4))
        return self._timed(fault, draw(rough_times(self._seconds * 0.2)), lasting)

    def _rolling(self, draw: st.DrawFn, count: int) -> list[Fault]:
        """Each begins as the last one ends, on another host."""
        # One kind alone finds what a mixture hides: a crash wipes out what a partition has set up.
        choices = [self._of_hosts, *([kind] for kind in self._of_hosts)]
        kinds = draw(st.sampled_from(choices + [["partition"]] * ("partition" in self._of_hosts)))
        lengths = rough_times(self._seconds * draw(st.sampled_from([0.25, 0.5])))

        @st.composite
        def step(draw: st.DrawFn, hosts: list[str]) -> tuple[str, int, Fault | None]:
            host, lasting = draw(st.sampled_from(hosts)), draw(lengths)
            if not draw(st.integers(0, 15)):  # this is how it is dropped
                return host, lasting, None
            return host, lasting, self._fault(draw, draw(st.sampled_from(kinds)), host, _WHOLE)

        faults, at, hosts = [], draw(rough_times(self._seconds / 5)), self._hosts
        for _ in range(count):  # all of them, or a shorter fault would call for more choices
            host, lasting, fault = draw(step(hosts))
            if fault and at <= self._seconds * 1000:
                faults.append(self._timed(fault, at, lasting))
            at, hosts = at + lasting, [each for each in self._hosts if each != host] or hosts
        return faults
