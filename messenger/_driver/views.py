"""Views of the caller's memory."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from .._errors import BufferMismatch, EncodeError

# In the formats of PEP 3118 and ctypes. "Zf" is a complex number, and ":O:" a field's name.
_POINTER = re.compile(r"[OPXz&]|Z(?![efdg])")
_FIELD_NAME = re.compile(r":[^:]*:")


def _holds_pointers(view: memoryview) -> bool:
    return view.format != "B" and bool(_POINTER.search(_FIELD_NAME.sub("", view.format)))


def flat_view(buffer: Any) -> memoryview:
    """Its bytes, to be sent. They are copied only if they are not contiguous."""
    with memoryview(buffer) as view:
        if _holds_pointers(view):
            raise EncodeError(
                f"cannot send a {type(buffer).__name__} that holds pointers, as dtype=object does. "
                "Send a list of its values."
            )
        return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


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


def release(data: bytes | list[memoryview]) -> None:
    """Let go of the caller's memory, which a traceback would otherwise keep exported.

    Views of `bytes` are left, since those are what is sent.
    """
    for view in data if isinstance(data, list) else ():
        with suppress(ValueError):  # it is released already
            if type(view.obj) is not bytes:
                view.release()
