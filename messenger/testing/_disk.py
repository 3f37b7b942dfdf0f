"""A simulated disk."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, MutableMapping
from random import Random
from typing import final

import trio

_SYNC_TIME = 0.001
_LOSS = 0.75  # the kernel may have written it back by itself


@final
class Disk(MutableMapping[str, bytes]):
    """A host's files, by name. A crash may undo any change that was not synced."""

    def __init__(
        self, random: Random, record: Callable[[str], None], has_crashed: Callable[[], bool]
    ) -> None:
        """`has_crashed` says whether the caller is a task that a crash has yet to unwind."""
        self._random, self._record, self._has_crashed = random, record, has_crashed
        self._files: dict[str, bytes] = {}
        self._durable: dict[str, bytes] = {}
        self._syncs_begun = self._last_synced = self._crashes = 0

    def __repr__(self) -> str:
        return f"<Disk {list(self._files)}>"

    def __getitem__(self, name: str) -> bytes:
        return self._files[name]

    def __setitem__(self, name: str, data: bytes) -> None:
        if not isinstance(name, str) or not isinstance(data, bytes | bytearray | memoryview):
            given = f"{type(name).__name__} to {type(data).__name__}"
            raise TypeError(f"a disk maps str to bytes, not {given}. Encode it first.")
        if not self._has_crashed():
            self._files[name] = bytes(data)

    def __delitem__(self, name: str) -> None:
        if not self._has_crashed():
            del self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def clear(self) -> None:
        for name in list(self):  # the inherited one loops until it is empty
            del self[name]

    async def sync(self) -> None:
        """Make every change before this call durable. It takes a millisecond."""
        self._syncs_begun = number = self._syncs_begun + 1
        files, crashes = self._files.copy(), self._crashes
        await trio.sleep(_SYNC_TIME)
        if crashes != self._crashes or self._has_crashed():
            raise OSError(errno.EIO, "the host crashed before the sync had finished")
        if number > self._last_synced:
            self._durable, self._last_synced = files, number

    def _lose_power(self) -> None:
        files, durable = self._files, self._durable
        changed = [name for name in files | durable if files.get(name) != durable.get(name)]
        # To keep them all would test no more than a crash after a sync does.
        lost = [name for name in changed if self._random.random() < _LOSS] or changed
        for name in lost:
            if name in durable:
                files[name] = durable[name]
            else:
                del files[name]
        self._durable, self._crashes = files.copy(), self._crashes + 1
        if lost:
            self._record(f"loses unsynced changes to {', '.join(map(repr, lost))}")
