"""The bytes that are sent: runs of one endless sequence, each known by where it starts.

The sequence repeats with a prime period, so bytes that land a page or a chunk away do not match.
"""

from __future__ import annotations

import functools
import hashlib
import random
from collections.abc import Iterable

from ..._errors import Explained
from ...protocols.errors import Reason
from .reasons import REPORT_IT

PERIOD = 262_139

Run = tuple[int, int]
"""A start and a size."""


@functools.cache
def _two_periods() -> bytes:
    return 2 * hashlib.shake_128(b"messenger selftest").digest(PERIOD)


def _period(start: int, most: int) -> memoryview:
    return memoryview(_two_periods())[start % PERIOD :][: min(PERIOD, most)]


def any_start() -> int:
    """So that what an earlier step left in memory does not pass for the next one's bytes."""
    return random.randrange(PERIOD)


def next_start(start: int) -> int:
    return (start + 104_729) % PERIOD


def make(start: int, size: int) -> bytes:
    return b"".join([_period(start, size - offset) for offset in range(0, size, PERIOD)])


def fill(view: memoryview, start: int) -> None:
    for offset in range(0, len(view), PERIOD):
        view[offset : offset + PERIOD] = _period(start, len(view) - offset)


def verify(view: memoryview, runs: Iterable[Run]) -> None:
    """Raise unless it holds exactly these runs, one after another."""
    end = 0
    for start, size in runs:
        begin, end = end, end + size
        for offset in range(begin, min(end, len(view)), PERIOD):
            piece = view[offset : min(offset + PERIOD, end)]
            if not _two_periods().startswith(piece, start % PERIOD):  # as fast as memcmp
                raise _wrong(_first_difference(piece, start, offset, len(view)))
    if end != len(view):
        raise _wrong(f"{len(view)} bytes came in place of {end}")


def _first_difference(piece: memoryview, start: int, offset: int, total: int) -> str:
    pairs = enumerate(zip(piece, _period(start, len(piece)), strict=True), offset)
    index, (found, due) = next((index, pair) for index, pair in pairs if pair[0] != pair[1])
    return f"byte {index} of {total} is {found:#04x}, not {due:#04x}"


def _wrong(detail: str) -> Explained:
    return Explained(Reason("wrong_bytes", detail, REPORT_IT))
