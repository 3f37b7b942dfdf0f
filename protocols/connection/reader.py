"""Cuts a rail's bytes into records."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ..._bytes import Header, allocate, cut
from ..errors import ProtocolError
from ..records import CHUNK, MAX_BODY, Body, Seal

Place: TypeAlias = Callable[["RecordReader", Header], memoryview | None]
"""May name where a chunk should land."""
_LARGE, _AFTER_LARGE = 96 << 10, 1024


class RecordReader:
    """One rail's reader. Read into `room`, call `feed`, and then `next_body` until it gives None.

    `scratch` may be shared by many readers: nothing is left in it by then, and each body must be
    used before the next is asked for.
    """

    def __init__(self, seal: Seal, scratch: memoryview, place: Place) -> None:
        self._seal, self._place = seal, place
        self.header = Header()
        """Of the last body."""
        self.room = self._scratch = scratch
        self._start = self._end = 0  # of what is unread in `scratch`
        self._spill = b""  # the start of a header
        self._target: memoryview | None = None  # where an unfinished body is landing
        self._own: bytes | None = None  # that memory, unless `place` gave it
        self._filled = 0

    def feed(self, count: int) -> None:
        if self._target is not None:
            self._filled += count
            self.room = self.room[count:]
            return
        self.room, self._start, self._end = self._scratch, 0, len(self._spill) + count
        if self._spill:
            self._scratch[: len(self._spill)], self._spill = self._spill, b""

    def next_body(self) -> Body | None:
        if self._target is not None:
            return None if self.room else self._finish_body()
        seal, header, scratch, start = self._seal, self.header, self._scratch, self._start
        middle = start + seal.head_size
        if middle > self._end:
            if start < self._end:
                self._spill = bytes(scratch[start : self._end])
                self.room = scratch[len(self._spill) :]
            return None
        seal.decode_head(header, scratch, start)
        if header.size > MAX_BODY:
            raise ProtocolError(f"a record of {header.size} bytes is over the limit")
        self._start = end = middle + header.size + seal.tag_size
        if end <= self._end:
            return self._decode(cut(scratch, middle, end))
        target = self._place(self, header) if header.kind == CHUNK and not seal.tag_size else None
        self._start = self._end
        self._read_into(target, end - middle, scratch[middle : self._end])
        return None

    def divert(self, target: memoryview) -> None:
        """Stop using this memory that `place` gave, if it is still in use."""
        if target is self._target:
            self._read_into(None, len(target), target[: self._filled])

    def _read_into(self, target: memoryview | None, size: int, so_far: memoryview) -> None:
        if target is None:
            self._own, target = allocate(size)
        self._filled = len(so_far)
        target[: self._filled] = so_far
        self._target, self.room = target, target[self._filled :]

    def _finish_body(self) -> Body:
        body = self._own or self._target  # as `bytes`, it can be a message with no further copy
        self._own, self._target, self.room = None, None, self._scratch
        assert body is not None
        if self.header.size >= _LARGE:
            # Another is likely, and any of it that is read with its header is copied twice.
            self.room = self._scratch[:_AFTER_LARGE]
        return self._decode(body)

    def _decode(self, body: Body) -> Body:
        seal, header = self._seal, self.header
        if seal.tag_size and header.kind == CHUNK and (target := self._place(self, header)):
            seal.decode_into(body, target)
            return target
        return seal.decode_body(header, body)
