"""What the core's calls return. All are copies or views: none leads back into the core."""

from __future__ import annotations

import struct
from enum import Enum, auto
from typing import Any, Final, NamedTuple, TypeAlias

from ..._pieces import Pieces
from ..errors import Reason
from .states import ReceiveState, SendState

Message: TypeAlias = bytes | tuple[bytes, ...]
"""A raw message, or the parts of a packed one."""


TARGET: Final = struct.Struct("<QII")
"""The address, key and size of some memory that is lent. A loan is an array of these."""


class Write(NamedTuple):
    """Another way to send a chunk: write it into the peer's memory, and then send `notice`."""

    source: int
    """Names `block`, which is written on one rail only, and is needed until `SourceReleased`."""
    block: Pieces
    offset: int
    """Of the chunk in the block."""
    size: int
    targets: bytes
    """Where the whole block goes."""
    notice: bytes


Record: TypeAlias = tuple[int, list[Any], int, Write | None]
"""A rail, the parts to send on it, and the tag of any message whose memory they hold, or 0.

The last part may be an `Encryption`, or `Pieces` to be gathered at once. A `Write` may be carried
out in place of them all.
"""


class Head(NamedTuple):
    """The next message of a channel."""

    size: int
    packed: bool
    data: bytes | None
    """A raw message that is whole, unless it has landed in the receiver's own buffer."""


class Release(Enum):
    """How far `release_buffer` has got."""

    LENT = auto()
    """The peer may be writing to the buffer. Wait for `ChannelReady`, or force it."""
    AGAIN = auto()
    """Handle the events, and call again."""
    DONE = auto()


class ChannelStatus(NamedTuple):
    sending: SendState
    receiving: ReceiveState
    stop_reason: Reason | None
    """Why the peer reads no more."""
    failure: Reason | None
    """Why what has come is not everything."""
    sent: int
    acknowledged: int
    """How many messages, from the first on, the peer holds whole."""
    finished: bool
    """Whether nothing of ours, not even the end, is left to deliver."""
    credit: int


class RailStatus(NamedTuple):
    number: int
    carries: bool
    """Whether payload uses it now."""
    stalled: bool
    drained: bool
    bytes_sent: int
    bytes_received: int
    rtt: float
    rate: float | None
    answered: float
    """When we sent the last record that the peer has confirmed."""


class LastRecord(NamedTuple):
    """What to send on a rail before closing it."""

    rail: RailStatus
    data: bytes
    busy: bool
    """Whether much is still on its way ahead of this."""
