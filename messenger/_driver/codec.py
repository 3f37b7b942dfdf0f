"""Python objects to and from the parts of a message.

A buffer is a raw message. Anything else is packed with msgpack, except that large buffers inside it
become further parts, so that they are never copied through the packer. Each leaves behind an
extension value that holds its number.
"""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import Any

import msgpack

from .._bytes import check_msgpack, is_plain
from .._errors import DecodeError, EncodeError
from ..protocols.frames import MAX_INLINE, MAX_PARTS, PACKED, RAW
from ..protocols.handshake import Hello

_PART = 127  # then 1 and a part's number, or 0 and the user's own extension 127
_PACKABLE = (dict, list, tuple, int, str, float, type(None), msgpack.Timestamp)
_FAILURES = (TypeError, ValueError, OverflowError, BufferError, RecursionError)


def flat_view(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _new_packer() -> Any:
    return msgpack.Packer(buf_size=1024).pack


class Codec:
    """Encodes and decodes within the limits that both ends agreed. Channels and layers call it."""

    def __init__(self, terms: Hello) -> None:
        self._max_size = terms.max_message_size
        self._limits = terms.max_depth, terms.max_elements
        self._harmless = min(self._limits)  # so few bytes can break neither limit
        self._pack = _new_packer()

    def encode(self, message: object) -> tuple[bytes | list[memoryview], int]:
        """Encode anything but `bytes`: to `bytes`, or to views that may be the caller's memory."""
        try:
            if is_plain(message, self._limits[0], MAX_INLINE):
                return self._packed(message), PACKED
            if not isinstance(message, _PACKABLE):
                view = self._view(message)
                return [view] if len(view) > MAX_INLINE else view.tobytes(), RAW
            parts: list[memoryview] = []
            data = self._packed(self._lift(message, parts, self._limits[0], escape=True))
            if parts:
                return [memoryview(data), *parts], PACKED
            return self._packed(self._lift(message, parts, self._limits[0], escape=False)), PACKED
        except EncodeError:
            raise
        except _FAILURES as error:
            raise EncodeError(f"cannot encode the message: {error}") from error

    def check_size(self, size: int) -> None:
        if size > self._max_size:
            raise EncodeError(
                f"a message of {size} bytes is over the limit of {self._max_size}. "
                "Split it, or raise max_message_size at both ends."
            )

    def _packed(self, message: object) -> bytes:
        data: bytes = self._pack(message)
        if len(data) > self._harmless:
            if len(data) > MAX_INLINE:  # a packer's buffer never shrinks
                self._pack = _new_packer()
            if fault := self._fault(data):
                raise EncodeError(fault)
        return data

    def _view(self, value: object) -> memoryview:
        try:
            return flat_view(value)
        except TypeError:
            raise EncodeError(
                f"cannot send a {type(value).__name__}. Send buffers, str, int, float, bool, None, "
                "and lists, tuples and dicts of those."
            ) from None

    def _lift(self, value: Any, parts: list[memoryview], depth: int, *, escape: bool) -> Any:
        """A copy of `value` in which large buffers have moved to `parts`."""
        if isinstance(value, msgpack.ExtType):
            clashes = escape and value.code == _PART
            return msgpack.ExtType(_PART, b"\0" + value.data) if clashes else value
        if isinstance(value, dict | list | tuple):
            if not depth:
                raise EncodeError(self._too_deep())
            if is_plain(value, 1, MAX_INLINE):
                return value
            items = value.values() if isinstance(value, dict) else value
            lifted = [self._lift(item, parts, depth - 1, escape=escape) for item in items]
            return dict(zip(value, lifted, strict=True)) if isinstance(value, dict) else lifted
        if isinstance(value, _PACKABLE):
            return value
        view = self._view(value)
        if len(view) <= MAX_INLINE or len(parts) == MAX_PARTS - 1:
            return view
        parts.append(view)
        return msgpack.ExtType(_PART, b"\1" + len(parts).to_bytes(2))

    def _too_deep(self) -> str:
        return (
            f"the message nests more than {self._limits[0]} deep. Flatten it, or raise max_depth."
        )

    def _fault(self, data: bytes) -> str | None:
        match check_msgpack(data, *self._limits):
            case 0:
                return None
            case errno.ELOOP:
                return self._too_deep()
            case errno.E2BIG:
                return (
                    f"the message has more than {self._limits[1]} elements. "
                    "Send them as one buffer, or raise max_elements."
                )
        return "the message is not well-formed msgpack"

    def decode(self, parts: Sequence[bytes]) -> Any:
        data = parts[0]
        if len(data) > self._harmless and (fault := self._fault(data)):
            raise DecodeError(fault)
        try:
            if len(parts) == 1:
                return msgpack.unpackb(data, strict_map_key=False)

            def restore(code: int, body: bytes) -> Any:
                if code != _PART:
                    return msgpack.ExtType(code, body)
                return (
                    parts[int.from_bytes(body[1:])] if body[0] else msgpack.ExtType(code, body[1:])
                )

            return msgpack.unpackb(data, strict_map_key=False, ext_hook=restore)
        except (*_FAILURES, IndexError, msgpack.UnpackException) as error:
            raise DecodeError(f"cannot decode a message: {error!r}") from error
