"""How faults are drawn.

Every choice is made so that its least value is the mildest, since hypothesis shrinks each towards
that. Times are absolute, so that to delete one fault moves no other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from .._errors import ConfigError
from ._faults import CARD_FAULTS, KINDS, Fault, Kind


def check_choices(hosts: Sequence[str], cards: int, seconds: float, kinds: Sequence[Kind]) -> None:
    if isinstance(hosts, str) or not hosts or not all(isinstance(each, str) for each in hosts):
        raise ConfigError(f'hosts is a list of names, such as ["a", "b"], not {hosts!r}')
    if isinstance(kinds, str) or not kinds or not set(kinds) <= set(KINDS):
        raise ConfigError(f"kinds is a list of any of {', '.join(KINDS)}; not {kinds!r}")
    if not (cards >= 1 and 0 <= seconds < math.inf):
        raise ConfigError(f"cards is from 1, and seconds from 0, not {cards!r} and {seconds!r}")


def milliseconds(seconds: float) -> st.SearchStrategy[int]:
    return st.integers(0, int(seconds * 1000))


@st.composite
def targets(draw: st.DrawFn, hosts: Sequence[str], cards: int, kinds: Sequence[Kind]) -> Fault:
    """A fault with no times yet. Those of whole hosts and those of one card are equally likely."""
    groups = [k for k in kinds if k not in CARD_FAULTS], [k for k in kinds if k in CARD_FAULTS]
    kind = draw(st.sampled_from(draw(st.sampled_from([each for each in groups if each]))))
    host = draw(st.sampled_from(hosts))
    if kind in CARD_FAULTS:
        return Fault(0.0, kind, host, draw(st.integers(0, cards - 1)))
    return draw(_partitions(hosts, host)) if kind == "partition" else Fault(0.0, kind, host)


@st.composite
def _partitions(draw: st.DrawFn, hosts: Sequence[str], host: str) -> Fault:
    fault, others = Fault(0.0, "partition", host), [each for each in hosts if each != host]
    shape = draw(st.sampled_from(["alone", "peers", "split", "bridge", "one way"]))
    if shape == "alone" or not others:
        return replace(fault, one_way=shape == "one way")
    if shape == "peers":  # hosts that were not listed, such as clients, reach both sides
        return replace(fault, apart_from=tuple(others))
    others = draw(st.permutations(others))
    count = draw(st.integers(0, len(others) - 1))
    near, far = tuple(sorted(others[:count])), tuple(sorted(others[count:]))
    if shape == "bridge":
        return replace(fault, apart_from=far)
    return replace(fault, beside=near, apart_from=far, one_way=shape == "one way")


def schedules(
    hosts: Sequence[str], cards: int, seconds: float, kinds: Sequence[Kind], max_faults: int
) -> st.SearchStrategy[list[Fault]]:
    check_choices(hosts, cards, seconds, kinds)
    end = int(seconds * 1000)

    def timed(fault: Fault, at: int, lasting: int) -> Fault:
        return replace(fault, at=at / 1000, lasting=min(lasting, end - at) / 1000)

    fault = st.builds(
        timed, targets(hosts, cards, kinds), milliseconds(seconds), milliseconds(seconds / 2)
    )
    return st.lists(fault, max_size=max_faults).map(lambda all_: sorted(all_, key=lambda f: f.at))
