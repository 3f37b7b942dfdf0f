"""Memory that messages are sent from and land in."""

from __future__ import annotations

import ctypes
import mmap
from typing import final
from weakref import WeakKeyDictionary

import trio

from ._native import ffi, lib
from .protocols.frames import BLOCK
from .protocols.rail import Rail, Region

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_crc32c, _pointer = lib.msgr_crc32c, ffi.from_buffer


def crc32c(data: bytes | memoryview) -> int:
    return _crc32c(data if type(data) is bytes else _pointer(data), len(data))  # type: ignore[no-any-return]


def allocate(size: int) -> tuple[bytes, memoryview]:
    """A new `bytes`, and a view through which to fill it before anyone else sees it.

    This is how C code builds one, and it spares a large message its last copy.
    """
    data: bytes = _new_bytes(None, size)
    return data, memoryview(ffi.buffer(_pointer(data)))


async def snapshot(view: memoryview) -> memoryview:
    """A copy of memory that its owner may change, made without holding up other tasks."""
    if type(view.obj) is bytes:
        return view
    data, target = allocate(len(view))
    for start in range(0, len(view), BLOCK):
        if start:
            await trio.lowlevel.checkpoint()
        target[start : start + BLOCK] = view[start : start + BLOCK]
    return memoryview(data)


@final
class Buffer(mmap.mmap):
    """Memory from `Messenger.allocate`, for `Channel.send_from` and `Channel.receive_into`.

    It is an `mmap`: slice it, or wrap it in a `memoryview`. Each rail registers it on first use,
    and that lasts until it is closed.
    """

    _regions: WeakKeyDictionary[Rail, dict[int, Region]]
    _sends: int

    @classmethod
    def _create(cls, size: int) -> Buffer:
        buffer = cls(-1, size, flags=mmap.MAP_PRIVATE)
        buffer._regions, buffer._sends = WeakKeyDictionary(), 0
        return buffer

    def _pin(self, rail: Rail, start: int) -> Region | None:
        regions = self._regions.setdefault(rail, {})
        if start not in regions and rail.register:
            block = memoryview(self)[start : start + BLOCK]
            if region := rail.register(block, lend=False):
                regions[start] = region
        return regions.get(start)

    def close(self) -> None:
        """Unregister and free it. Like any `mmap`, it refuses while a view or a send uses it."""
        if self._sends:
            raise BufferError("cannot close a buffer until the event from send_from is set")
        while self._regions:
            for region in self._regions.popitem()[1].values():
                region.close()
        super().close()

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self.close()
        except BufferError:
            if kind is None:  # otherwise its last user frees it, and the first error stands
                raise
