"""Large copies, made a slice at a time so as not to hold up other tasks."""

from __future__ import annotations

import trio

from .._bytes import allocate
from ..protocols.errors import OutOfMemory
from ..protocols.frames import BLOCK
from .views import is_frozen


async def copy(target: memoryview, source: memoryview) -> None:
    """`target` is flat, and `source` may have any shape."""
    row = source.nbytes // len(source) if len(source) else 1
    step = max(BLOCK // row, 1)
    for start in range(0, len(source), step):
        if start:
            await trio.lowlevel.checkpoint()
        end = min(start + step, len(source))
        with source[start:end] as piece:
            target[start * row : end * row] = piece if source.c_contiguous else piece.tobytes()


async def snapshot(parts: list[memoryview]) -> list[memoryview]:
    """Return the same parts, with flat copies of those that are not frozen."""
    frozen, copied = parts[:], 0
    for number, part in enumerate(parts):
        if not is_frozen(part):
            if copied >= BLOCK:
                copied = 0
                await trio.lowlevel.checkpoint()
            try:
                data, target = allocate(part.nbytes)
            except MemoryError:
                raise OutOfMemory(f"a copy of {part.nbytes} bytes does not fit") from None
            await copy(target, part)
            frozen[number], copied = memoryview(data), copied + len(data)
    return frozen
