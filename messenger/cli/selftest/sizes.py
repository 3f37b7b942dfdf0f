"""The sizes at which the protocol, a link or a card changes how it sends."""

from __future__ import annotations

from typing import NamedTuple

from ..._config.units import KIB, MIB
from ...protocols.endpoint import MTUS
from ...protocols.frames import BLOCK, MAX_INLINE, MAX_WHOLE, MIN_PIN, MIN_PULL, OVERHEAD, UNIT

_CARD_INLINE = 48, 64, 96, 220  # the limits that a link asks its card for
_SLOTS = 160, 16 * KIB, 40 * KIB  # and those that are MTUs too
_FRAMING = 4 + 32 + 13  # the headers of a SEND, a record and a frame
_TAGS = 2 * 16


def _around(*edges: int) -> set[int]:
    return {edge + step for edge in edges for step in (-1, 0, 1)}


def in_place(largest: int) -> list[int]:
    """Of messages between regions."""
    sizes = {0, 1, 1_000_003, 2 * BLOCK + UNIT + 1, largest}
    sizes |= _around(MAX_INLINE, MIN_PULL, MIN_PIN, BLOCK)
    return sorted(size for size in sizes if size <= largest)


def messages(largest: int, window: int, *, encrypted: bool) -> list[int]:
    framing = _FRAMING + _TAGS * encrypted
    sizes = {*in_place(largest), *_around(3 * UNIT, MAX_WHOLE)}
    sizes |= _around(*(edge - framing for edge in (*_CARD_INLINE, *MTUS, *_SLOTS)))
    sizes |= {window - OVERHEAD, window - OVERHEAD + 1}
    return sorted(size for size in sizes if 0 <= size <= largest)


class Scatter(NamedTuple):
    """A transfer of equal pieces. At the sink they lie in reverse, with gaps between."""

    size: int
    pieces: int = 1
    gap: int = 5

    @property
    def extent(self) -> int:
        return self.gap + self.pieces * (self.size + self.gap)

    def sources(self) -> list[int]:
        return [index * self.size for index in reversed(range(self.pieces))]

    def sinks(self) -> list[int]:
        return [self.gap + index * (self.size + self.gap) for index in range(self.pieces)]

    def result(self, source: int, sink: int) -> list[tuple[int, int]]:
        """The runs that the sink then holds, given the start of each region's before."""
        runs = [(sink, self.gap)]
        for here, there in zip(self.sources(), self.sinks(), strict=True):
            runs += [(source + here, self.size), (sink + there + self.size, self.gap)]
        return runs


def transfers(largest: int) -> list[Scatter]:
    """Pieces that are copied, written, and lent one by one, and more than one part can list."""
    shapes = [Scatter(61, 2049), Scatter(4 * KIB + 1, 64), Scatter(16 * KIB + 1, 32)]
    shapes += map(Scatter, (1, 64 * KIB - 1, 64 * KIB, MIB + 1, BLOCK + 1))
    return [each for each in shapes if each.extent <= largest]
