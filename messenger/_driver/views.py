"""Views of the caller's memory."""

from __future__ import annotations

import operator
import re
from contextlib import suppress
from typing import Any

from .._errors import BufferMismatch, EncodeError
from .._pieces import tagged_view

# In the formats of PEP 3118 and ctypes. "Zf" is a complex number, and ":O:" a field's name.
_POINTER = re.compile(r"[OPXz&]|Z(?![efdg])")
_FIELD_NAME = re.compile(r":[^:]*:")


def _holds_pointers(view: memoryview) -> bool:
    return view.format != "B" and bool(_POINTER.search(_FIELD_NAME.sub("", view.format)))


def sendable_view(buffer: Any) -> memoryview:
    """Its bytes. One that is not contiguous keeps its shape, until it is copied or flattened."""
    with memoryview(buffer) as view:
        if _holds_pointers(view):
            raise EncodeError(
                f"cannot send a {type(buffer).__name__} that holds pointers, as dtype=object does. "
                "Send a list of its values."
            )
        if not view.nbytes:
            return memoryview(b"")
        return view.cast("B") if view.c_contiguous else memoryview(view)


def flatten(view: memoryview) -> memoryview:
    if view.c_contiguous:
        return view
    with view:
        return memoryview(view.tobytes())


def is_frozen(view: memoryview) -> bool:
    """Whether it can be sent as it is, since it is flat and nobody can change it."""
    return type(view.obj) is bytes and view.c_contiguous


def whole_bytes(part: memoryview) -> bytes | None:
    """The `bytes` that it shows all of, if there is one."""
    return part.obj if type(part.obj) is bytes and len(part.obj) == len(part) else None


def as_bytes(part: memoryview) -> bytes:
    return whole_bytes(part) or part.tobytes()


def size_of(parts: list[memoryview]) -> int:
    return sum([part.nbytes for part in parts])


def writable_view(buffer: Any) -> memoryview:
    """Its bytes, to be received into."""
    with memoryview(buffer) as view:
        if not view.nbytes:
            return memoryview(b"")
        if view.readonly or not view.c_contiguous or _holds_pointers(view):
            raise BufferMismatch(
                "receive_into needs a writable, contiguous buffer that holds no pointers"
            )
        return view.cast("B")


def part_of(view: memoryview, offset: Any, size: Any) -> memoryview:
    """What `send_from` is asked to send."""
    try:
        start = operator.index(offset)
        end = len(view) if size is None else start + operator.index(size)
    except TypeError:
        raise EncodeError(f"a size and an offset are ints, not {size!r} and {offset!r}") from None
    if not 0 <= start <= end <= len(view):
        count = "" if size is None else f"{size} bytes "
        raise EncodeError(f"cannot send {count}from offset {start} of a buffer of {len(view)}")
    return view[start:end]


def region_view(buffer: Any, pins: object) -> memoryview:
    """Its bytes, as they lie in memory."""
    try:
        with memoryview(buffer) as view:
            is_contiguous, holds_pointers = view.contiguous, _holds_pointers(view)
    except (TypeError, ValueError, BufferError) as error:
        raise BufferMismatch(
            f"cannot register a {type(buffer).__name__}: {error}. "
            "Give a bytearray, an mmap or a numpy array, if need be viewed as uint8. "
            "For new memory, use allocate."
        ) from None
    if holds_pointers:
        raise BufferMismatch(
            "a region holds no pointers, as dtype=object does. Use a numeric type."
        )
    if not is_contiguous:
        raise BufferMismatch(
            "a region is contiguous. Register the whole array, and choose its parts by offsets."
        )
    return tagged_view(buffer, pins)


def release(data: bytes | list[memoryview]) -> None:
    """Let go of the caller's memory, which a traceback would otherwise keep exported.

    Frozen views are left, since those are what is sent.
    """
    for view in data if isinstance(data, list) else ():
        with suppress(ValueError):  # it is released already
            if not is_frozen(view):
                view.release()
