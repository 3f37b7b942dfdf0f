"""Python objects to and from the parts of a message.

A buffer is a raw message. Anything else is packed with msgpack, except that large buffers inside it
become further parts, so that they are never copied through the packer. Each leaves behind an
extension value that holds its number.

An object is measured first, since one whose parts are shared can be small in memory and yet take
for ever to pack. One that is shallow and holds only msgpack's own types goes through msgspec, which
gives the same bytes and values in half the time.
"""

from __future__ import annotations

import errno
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import msgspec

from .._bytes import ValueLimits, check_msgpack
from .._errors import DecodeError, EncodeError
from ..protocols import features
from ..protocols.frames import MAX_INLINE, MAX_PARTS, PACKED, RAW
from ..protocols.handshake import Hello
from ..protocols.shares import MARK, ShareHandle
from .views import flatten, release, sendable_view

_PART = 127  # then 1 and a part's number, 0 and the user's own extension 127, or a share's handle
_PACKABLE = (dict, list, tuple, int, str, float, type(None), msgpack.Timestamp)
_FAILURES = (TypeError, ValueError, OverflowError, BufferError, RecursionError)
_DECODING_FAILURES = (*_FAILURES, IndexError, msgpack.UnpackException, msgspec.MsgspecError)
_PLAIN = -1
_SHALLOW = 32  # msgspec recurses on Python's stack, of which the caller may have left little
_pack_into = msgspec.msgpack.Encoder().encode_into  # `encode` crashes if memory runs out
_unpack_plain = msgspec.msgpack.Decoder().decode
_FLAT = ValueLimits(1, sys.maxsize, sys.maxsize, MAX_INLINE, msgpack.ExtType)


def _new_packer() -> Any:
    return msgpack.Packer(buf_size=1024)


def _from_numpy(value: Any) -> Any:
    """The Python number or bool for a numpy scalar, and any other value as it is."""
    numpy = sys.modules.get("numpy")  # nobody has such a value without having imported it
    if numpy is None or not isinstance(value, numpy.generic) or isinstance(value, numpy.flexible):
        return value
    if value.dtype.kind in "biuf" and isinstance(number := value.item(), int | float):
        return number
    raise EncodeError(f"cannot send a numpy.{type(value).__name__}. Convert it to an int or float.")


class Codec:
    """Encodes and decodes within the limits that both ends agreed. Channels and layers call it."""

    def __init__(self, terms: Hello, on_share: Callable[[ShareHandle], Any] | None = None) -> None:
        """`on_share` makes what a handle arrives as. With none, this is no connection's codec."""
        self._on_share = on_share
        self.peer = terms.name
        """Whom it encodes for."""
        self._max_size, self._features = terms.max_message_size, terms.features
        self.max_parts = sys.maxsize if terms.features & features.MANY_PARTS else MAX_PARTS
        limits = terms.max_depth, terms.max_elements, terms.max_message_size
        depth, elements, size = [min(limit, sys.maxsize) for limit in limits]
        self._limits = depth, elements
        self._budget = ValueLimits(depth, elements, size, MAX_INLINE, msgpack.ExtType)
        self._plain = ValueLimits(min(depth, _SHALLOW), elements, size, MAX_INLINE, msgpack.ExtType)
        self._packer, self._buffer = _new_packer(), bytearray()

    def encode(self, message: object) -> tuple[bytes | list[memoryview], int]:
        """Encode anything but `bytes`: to `bytes`, or to views that may be the caller's memory."""
        try:
            if self._plain.measure(message) == _PLAIN:
                return self._packed_plain(message), PACKED
            if (verdict := self._budget.measure(message)) > 0:
                raise EncodeError(self._describe(verdict))
            return self._encode_mixed(message)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views of the caller's memory
            if isinstance(error, _FAILURES) and not isinstance(error, EncodeError):
                raise EncodeError(f"cannot encode the message: {error}") from error
            raise

    def _encode_mixed(self, message: object) -> tuple[bytes | list[memoryview], int]:
        message = _from_numpy(message)
        if not isinstance(message, _PACKABLE) and not hasattr(message, "__share__"):
            view = self._view(message)
            return [view] if view.nbytes > MAX_INLINE else view.tobytes(), RAW
        parts: list[memoryview] = []
        try:
            data = self._packed(self._lift(message, parts, escape=True))
        except BaseException:
            release(parts)
            raise
        if parts:
            return [memoryview(data), *parts], PACKED
        return self._packed(self._lift(message, parts, escape=False)), PACKED

    def check_size(self, size: int) -> None:
        if size > self._max_size:
            raise EncodeError(self._describe(errno.EMSGSIZE, f"of {size} bytes "))

    def _packed_plain(self, message: object) -> bytes:
        buffer = self._buffer
        try:
            _pack_into(message, buffer)
            return bytes(buffer)
        finally:
            if len(buffer) > MAX_INLINE:
                buffer.clear()  # which frees its memory

    def _packed(self, message: object) -> bytes:
        try:
            data: bytes = self._packer.pack(message)
        except MemoryError:
            self._packer.reset()  # or it would put this message before the next
            self._packer = _new_packer()
            raise
        if len(data) > MAX_INLINE:  # a packer's buffer never shrinks
            self._packer = _new_packer()
        if fault := check_msgpack(data, *self._limits):
            raise EncodeError(self._describe(fault))
        return data

    def _view(self, value: object) -> memoryview:
        try:
            return sendable_view(value)
        except EncodeError:
            raise
        except TypeError:
            raise EncodeError(
                f"cannot send a {type(value).__name__}. Send buffers, str, int, float, bool, None, "
                "handles from share, and lists, tuples and dicts of those."
            ) from None

    def _lift(self, value: Any, parts: list[memoryview], *, escape: bool) -> Any:
        """A copy of `value` that msgpack can pack, in which large buffers have moved to `parts`."""
        if isinstance(value, msgpack.ExtType):
            if value.code == _PART and value.data.startswith(MARK):
                raise EncodeError(f"extension {_PART} is reserved where it begins {MARK!r}")
            clashes = escape and value.code == _PART
            return msgpack.ExtType(_PART, b"\0" + value.data) if clashes else value
        if isinstance(value, dict | list | tuple):
            if _FLAT.measure(value) == _PLAIN:
                return value
            items = value.values() if isinstance(value, dict) else value
            lifted = [self._lift(item, parts, escape=escape) for item in items]
            if not isinstance(value, dict):
                return lifted
            return dict(zip([self._key(key, escape) for key in value], lifted, strict=True))
        if isinstance(value, _PACKABLE) or isinstance(value := _from_numpy(value), _PACKABLE):
            return value
        if share := getattr(value, "__share__", None):
            return self._lift_share(*share)
        view = self._view(value)
        if view.nbytes <= MAX_INLINE or len(parts) == self.max_parts - 1:
            return flatten(view)
        parts.append(view)
        return msgpack.ExtType(_PART, b"\1" + len(parts).to_bytes(4 if len(parts) >> 16 else 2))

    def _lift_share(self, handle: ShareHandle, codec: Codec) -> Any:
        if codec.peer != self.peer or (self._on_share is not None and codec is not self):
            raise EncodeError(
                "that region is shared with another connection. Share it with this one too."
            )
        return msgpack.ExtType(_PART, handle.to_wire())

    def _key(self, key: Any, escape: bool) -> Any:
        if isinstance(key, msgpack.ExtType):
            return self._lift(key, [], escape=escape)
        if isinstance(key, dict | list):
            raise EncodeError(f"cannot send a {type(key).__name__} as a key. Use a tuple.")
        if not isinstance(key, tuple):
            return _from_numpy(key)
        if not self._features & features.TUPLE_KEYS:
            raise EncodeError("the peer is too old to take a tuple as a key. Upgrade it.")
        return tuple([self._key(item, escape) for item in key])

    def _describe(self, fault: int, size: str = "") -> str:
        depth, elements = self._limits
        match fault:
            case errno.ELOOP:
                return f"the message nests more than {depth} deep. Flatten it, or raise max_depth."
            case errno.E2BIG:
                return (
                    f"the message has more than {elements} elements. "
                    "Send them as one buffer, or raise max_elements."
                )
            case errno.EMSGSIZE:
                return (
                    f"a message {size}is over the limit of {self._max_size} bytes. "
                    "Split it, or raise max_message_size at both ends."
                )
        return "the message is not well-formed msgpack"

    def decode(self, parts: Sequence[bytes]) -> Any:
        try:
            if self._plain.is_plain_msgpack(parts[0]):
                return _unpack_plain(parts[0])
            if not (fault := check_msgpack(parts[0], *self._limits)):
                try:
                    return self._unpack(parts)
                except TypeError:  # an array as a key, which is too rare to slow every map for
                    return self._unpack(parts, object_pairs_hook=_with_tuple_keys)
        except _DECODING_FAILURES as error:
            raise DecodeError(f"cannot decode a message: {error!r}") from error
        raise DecodeError(self._describe(fault))

    def _unpack(self, parts: Sequence[bytes], **options: Any) -> Any:
        def restore(code: int, body: bytes) -> Any:
            if code == _PART and body.startswith(MARK) and self._features & features.MEMORY:
                if self._on_share is None:
                    raise ValueError("a region that is shared with a peer was sent to another")
                return self._on_share(ShareHandle.from_wire(body))
            if code != _PART or len(parts) == 1:
                return msgpack.ExtType(code, body)
            return parts[int.from_bytes(body[1:])] if body[0] else msgpack.ExtType(code, body[1:])

        return msgpack.unpackb(parts[0], strict_map_key=False, ext_hook=restore, **options)


def _with_tuple_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_as_key(key): value for key, value in pairs}


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if type(key) is list else key
