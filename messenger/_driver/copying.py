"""Large copies, made a slice at a time so as not to hold up other tasks."""

from __future__ import annotations

import trio

from ..protocols.buffers import allocate
from ..protocols.errors import OutOfMemory
from ..protocols.frames import BLOCK


async def copy(target: memoryview, source: memoryview) -> None:
    for start in range(0, len(source), BLOCK):
        if start:
            await trio.lowlevel.checkpoint()
        end = min(start + BLOCK, len(source))
        target[start:end] = source[start:end]


async def snapshot(parts: list[memoryview]) -> list[memoryview]:
    """Return the same parts, with copies of those that their owners may change."""
    frozen, copied = parts[:], 0
    for number, part in enumerate(parts):
        if type(part.obj) is not bytes:
            if copied >= BLOCK:
                copied = 0
                await trio.lowlevel.checkpoint()
            try:
                data, target = allocate(len(part))
            except MemoryError:
                raise OutOfMemory(f"a copy of {len(part)} bytes does not fit") from None
            await copy(target, part)
            frozen[number], copied = memoryview(data), copied + len(part)
    return frozen
