"""Frames: what a segment says about each channel."""

from __future__ import annotations

from typing import Any, Final, NamedTuple, TypeAlias

import msgpack

from .._bytes import frame_head
from .errors import ProtocolError
from .records import Body

# The payload is the message, or for a batch a msgpack array of them.
RAW: Final = 0
PACKED: Final = 1
BATCH: Final = 2  # added to RAW or PACKED
# The payload is a msgpack array. Readers ignore items beyond those that they know.
OPEN: Final = 4  # name, priority
ANNOUNCE: Final = 5  # message number, RAW or PACKED, sizes of its parts, its last block if pushed
GRANT: Final = 6  # grant number, message number, [rail, address, key] for each loan
DONE: Final = 7  # grant number
CREDIT: Final = 8  # cost consumed so far
WANT: Final = 9  # send CREDIT once this much is consumed
EOF: Final = 10  # nothing more will be sent
RESET: Final = 11  # reason: as EOF, but the sender gave up
STOP: Final = 12  # reason: nothing more will be read
SIZES: Final = 13  # `MAX_PARTS` sizes, which come before those in the next ANNOUNCE
PULL: Final = 14  # whether messages that are worth it should wait for the receiver's own buffer
READ: Final = 15  # as GRANT, of a part that is asked for, and then a share's token and its pieces
WRITE: Final = 16  # part number, a share's token, its pieces

RESERVED: Final = "messenger."
"""How the names of our own layers' channels begin."""
TRANSFERS: Final = 0
"""The channel of READ and WRITE. There DONE, RESET and STOP begin with a part's number."""

OVERHEAD: Final = 96
"""What each message costs of a window beyond its bytes: about what Python needs to hold it."""
MAX_INLINE: Final = 64 << 10
"""What a frame holds. A larger message is announced, and crosses in chunks."""
MAX_WHOLE: Final = 512 << 10
"""With PUSH, a message of up to this size may instead be a segment by itself."""
UNIT: Final = 32 << 10
"""Chunks start on a multiple of this."""
BLOCK: Final = 4 << 20
"""What one grant covers."""
PUSHED: Final = 1 << 62
"""Blocks that are pushed have numbers above this, and those that are granted below."""
MIN_PULL: Final = 256 << 10
"""For less, a copy costs less than to wait for the receiver's memory."""
MIN_PIN: Final = 1 << 20
"""For less, a copy costs less than to register memory for one message."""
OWN_WINDOW: Final = 256 << 10
"""What a channel may have unread when the window that it shares with others is full."""
MAX_COUNT: Final = 1 << 61
"""No size or count reaches this, so that sums of them fit in a machine word."""
MAX_PARTS: Final = 1024
"""How many parts one frame lists."""

Frame: TypeAlias = bytes | bytearray


class Sizes(NamedTuple):
    """What a connection's terms allow of one channel."""

    window: int
    max_inline: int
    """The largest message that goes in a frame."""
    max_message: int

    @classmethod
    def within(cls, window: int, max_message: int) -> Sizes:
        window, max_message = min(window, MAX_COUNT), min(max_message, MAX_COUNT)
        return cls(window, min(MAX_INLINE, window - OVERHEAD, max_message), max_message)


_packer = msgpack.Packer()


def pack(value: object) -> bytes:
    try:
        data: bytes = _packer.pack(value)
    except MemoryError:
        _packer.reset()  # or it would put this value before the next
        raise
    return data


def frame(kind: int, channel: int, *fields: object) -> bytes:
    payload = pack(fields)
    return frame_head(kind, channel, len(payload)) + payload


def unpack(payload: Body) -> Any:
    """Decode the protocol's own msgpack, which a peer wrote."""
    try:
        # A container may claim no more items than there are bytes, nor than any of ours needs.
        return msgpack.unpackb(payload, max_array_len=min(len(payload), 4096), max_map_len=256)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the peer sent malformed msgpack ({type(error).__name__})") from None


def cost_of(size: int, window: int) -> int:
    """A message too large for the window stands outside it, one at a time."""
    return size + OVERHEAD if size + OVERHEAD <= window else OVERHEAD


def blocks_of(sizes: list[int]) -> list[tuple[int, int, int]]:
    """The (part, start, end) of each block of a message, last first."""
    blocks = []
    for part, size in enumerate(sizes):
        start = 0
        while start < size:
            blocks.append((part, start, min(start + BLOCK, size)))
            start += BLOCK
    blocks.reverse()
    return blocks
