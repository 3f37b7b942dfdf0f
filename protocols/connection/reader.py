"""Cuts a rail's bytes into records."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ..buffers import allocate
from ..errors import ProtocolError
from ..records import CHUNK, MAX_BODY, Header, Record, Seal

Place: TypeAlias = Callable[["RecordReader", Header], memoryview | None]
"""May name where an unfinished body should land."""


class RecordReader:
    """One rail's reader. Read into `room`, then call `advance`.

    `scratch` may be shared by many readers: nothing is left in it between calls, and the bodies
    that `advance` returns must be used at once.
    """

    __slots__ = ("_filled", "_header", "_place", "_scratch", "_seal", "_spill", "_target", "room")

    def __init__(self, seal: Seal, scratch: memoryview, place: Place) -> None:
        self._seal, self._place = seal, place
        self.room = self._scratch = scratch
        self._spill = b""  # the start of a header
        self._header: Header | None = None  # of a body that is landing in _target
        self._target = scratch
        self._filled = 0

    def advance(self, count: int) -> list[Record]:
        """Return the records that `count` more bytes complete."""
        seal = self._seal
        if self._header is not None:
            return self._continue_body(self._header, count)
        data = self.room = self._scratch
        if self._spill:
            data = memoryview(self._spill + data[:count])
            count, self._spill = len(data), b""
        records, start = seal.decode_small(data, count)
        if start == count:
            return records
        head_size = seal.head_size
        while (middle := start + head_size) <= count:
            header = seal.decode_head(data[start:middle])
            if header[2] > MAX_BODY:
                raise ProtocolError(f"a record of {header[2]} bytes is over the limit")
            start = middle + header[2] + seal.tag_size
            if start > count:
                target = None if seal.tag_size else self._place(self, header)
                self._header, self._filled = header, count - middle
                self._read_into(target or allocate(start - middle)[1], data[middle:count])
                return records
            records.append((header, seal.decode_body(data[middle:start])))
        if start < count:
            self._spill = bytes(data[start:count])
        return records

    def divert(self, target: memoryview) -> None:
        """Stop using this memory that `place` gave, if it is still in use."""
        if target is self._target:
            self._read_into(allocate(len(self._target))[1], self._target[: self._filled])

    def _read_into(self, target: memoryview, so_far: memoryview) -> None:
        target[: self._filled] = so_far
        self._target, self.room = target, target[self._filled :]

    def _continue_body(self, header: Header, count: int) -> list[Record]:
        self._filled += count
        if count < len(self.room):
            self.room = self.room[count:]
            return []
        body, self._header, self._target = self._target, None, self._scratch
        # Another chunk is likely, and any of it that is read with its header is copied twice.
        self.room = self._scratch[:1024] if header[0] == CHUNK else self._scratch
        if self._seal.tag_size and (target := self._place(self, header)):
            self._seal.decode_into(body, target)
            return [(header, target)]
        return [(header, self._seal.decode_body(body))]
