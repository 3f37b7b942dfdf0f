"""Memory that messages are sent from and land in."""

from __future__ import annotations

import mmap
from typing import final
from weakref import WeakKeyDictionary

import trio

from ._bytes import new_bytes
from ._native import ffi
from .protocols.frames import BLOCK
from .protocols.rail import Rail, Region


def allocate(size: int) -> tuple[bytes, memoryview]:
    """A new `bytes`, and a view through which to fill it before anyone else sees it.

    This is how C code builds one, and it spares a large message its last copy.
    """
    data = new_bytes(size)
    return data, memoryview(ffi.buffer(ffi.from_buffer(data)))


async def copy(target: memoryview, source: memoryview) -> None:
    """Copy a slice at a time, so as not to hold up other tasks."""
    for start in range(0, len(source), BLOCK):
        if start:
            await trio.lowlevel.checkpoint()
        piece = source[start : start + BLOCK]
        target[start : start + len(piece)] = piece


async def snapshot(parts: list[memoryview]) -> list[memoryview]:
    """The same, with copies of those that their owners may change."""
    frozen, copied = parts[:], 0
    for number, part in enumerate(parts):
        if type(part.obj) is not bytes:
            if copied >= BLOCK:
                copied = 0
                await trio.lowlevel.checkpoint()
            data, target = allocate(len(part))
            await copy(target, part)
            frozen[number], copied = memoryview(data), copied + len(part)
    return frozen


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
