"""Memory that messages land in."""

from __future__ import annotations

from .._bytes import new_bytes
from .._native import ffi


def allocate(size: int) -> tuple[bytes, memoryview]:
    """Make a `bytes`, and a view through which to fill it before anyone else sees it.

    This is how C code builds one, and it spares a large message its last copy.
    """
    data = new_bytes(size)
    return data, memoryview(ffi.buffer(ffi.from_buffer(data)))
