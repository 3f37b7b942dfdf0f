"""The bits of a hello's `features`. An end uses only those that both have set."""

from __future__ import annotations

from typing import Final

SEEN: Final = 1
"""A listener's hello says where it accepted the link, and from which address."""
RECUT: Final = 2
"""A chunk may be sent again in smaller pieces, so chunks may overlap."""
FRAGMENTS: Final = 4
"""A large message may follow its announcement in frames, with no grant."""
MANY_PARTS: Final = 8
"""A message may have more parts than one frame lists."""
TUPLE_KEYS: Final = 16
"""An array that is a map's key is decoded, as a tuple."""

ALL: Final = SEEN | RECUT | FRAGMENTS | MANY_PARTS | TUPLE_KEYS
