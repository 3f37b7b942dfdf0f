"""The bits of a hello's `features`. An end uses only those that both have set."""

from __future__ import annotations

from typing import Final

SEEN: Final = 1
"""A listener's hello says where it accepted the link, and from which address."""
RECUT: Final = 2
"""A chunk may be sent again in smaller pieces, so chunks may overlap."""
MANY_PARTS: Final = 8
"""A message may have more parts than one frame lists."""
TUPLE_KEYS: Final = 16
"""An array that is a map's key is decoded, as a tuple."""
PUSH: Final = 32
"""The chunks of a message that fits the window may follow its announcement with no grant."""
MEMORY: Final = 64
"""An end may share memory, which the other reads and writes by frames on channel 0."""
LANES: Final = 128
"""A path may have several links side by side, as one over a bond does."""
POOLS: Final = 256
"""An RDMA link's slots may be small, and may change their size."""
CALLS: Final = 512
"""RPC has metadata and error codes, and a server says when a call starts and when it stops."""
CERTIFICATE: Final = 1024
"""The sender has a certificate. It is not in `ALL`, since that depends on its settings."""

ALL: Final = SEEN | RECUT | MANY_PARTS | TUPLE_KEYS | PUSH | MEMORY | LANES | POOLS | CALLS
