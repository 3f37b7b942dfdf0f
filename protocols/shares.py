"""How a share is named in a message. It holds no address or key, so it outlives every rail."""

from __future__ import annotations

import struct
from typing import Final, NamedTuple

from .frames import MAX_COUNT

TOKEN_SIZE: Final = 16
ACCESSES: Final = ("r", "w", "rw")
MARK: Final = b"\2region"
"""Begins the extension value. A message with parts has only 0 or 1 there."""
_FIELDS = struct.Struct(f"<{len(MARK)}x {TOKEN_SIZE}s Q B")


class ShareHandle(NamedTuple):
    token: bytes
    """Random, so that one from another connection names nothing."""
    size: int
    access: str

    def to_wire(self) -> bytes:
        fields = _FIELDS.pack(self.token, self.size, ACCESSES.index(self.access))
        return MARK + fields[len(MARK) :]

    @classmethod
    def from_wire(cls, body: bytes) -> ShareHandle:
        """Raises ValueError."""
        if len(body) >= _FIELDS.size:
            token, size, access = _FIELDS.unpack_from(body)
            if size < MAX_COUNT and access < len(ACCESSES):
                return cls(token, size, ACCESSES[access])
        raise ValueError("the handle of a region is malformed")
