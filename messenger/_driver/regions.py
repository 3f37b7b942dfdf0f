"""Memory that is registered with links, for as long as the core says that it is needed."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import trio

from ..protocols.connection import LoanWanted, Write
from ..protocols.frames import BLOCK
from ..transports.link import Region
from .rail import RailDriver


class RegionCache:
    """The registrations of one `Buffer`, which last until it is closed."""

    def __init__(self) -> None:
        self.sends: set[trio.Event] = set()
        """One for each message that is being sent from it."""
        self._regions: WeakKeyDictionary[RailDriver, dict[int, Region]] = WeakKeyDictionary()

    def get(self, rail: RailDriver, memory: mmap.mmap, start: int) -> Region | None:
        """Find or register the block that starts there."""
        regions = self._regions.setdefault(rail, {})
        if start not in regions:
            block = memoryview(memory)[start : start + BLOCK]
            if region := rail.link.register(block, lend=False):
                regions[start] = region
        return regions.get(start)

    def clear(self) -> None:
        while self._regions:
            for region in self._regions.popitem()[1].values():
                region.close()


class _ZeroCopySend:
    def __init__(
        self, memory: mmap.mmap, view: memoryview, cache: RegionCache, released: trio.Event
    ) -> None:
        self.memory, self.view, self.cache, self.released = memory, view, cache, released


class RegionTable:
    """One connection's registrations. Its `ConnectionDriver` calls it for the core's events."""

    def __init__(self) -> None:
        self._loans: dict[int, list[Region]] = {}
        self._sources: dict[int, dict[RailDriver, Region | None]] = {}
        self._sends: dict[int, _ZeroCopySend] = {}
        self._tags = 0

    def lend(
        self, wanted: LoanWanted, rails: Mapping[int, RailDriver]
    ) -> list[tuple[int, int, int]]:
        """Register a block wherever that can be done, and return each rail, address and key."""
        loans = []
        for number in wanted.rails:
            if region := rails[number].link.register(wanted.view, lend=True):
                self._loans.setdefault(wanted.block, []).append(region)
                loans.append((number, region.address, region.key))
        return loans

    def end_loan(self, block: int) -> None:
        for region in self._loans[block]:
            region.close()
        del self._loans[block]

    def source(self, write: Write, tag: int, rail: RailDriver) -> Region | None:
        """Find or register the block to write from. None means that it cannot be done now."""
        if send := self._sends.get(tag):
            return send.cache.get(rail, send.memory, write.start)
        regions = self._sources.setdefault(write.source, {})
        if rail not in regions:
            regions[rail] = rail.link.register(write.block, lend=False)
        return regions[rail]

    def release_source(self, source: int) -> None:
        for region in self._sources.get(source, {}).values():
            if region:
                region.close()
        self._sources.pop(source, None)

    def begin_send(
        self, memory: mmap.mmap, view: memoryview, cache: RegionCache, released: trio.Event
    ) -> int:
        """Hold a `Buffer` open until `end_send`, and return the tag for its message."""
        self._tags += 1
        self._sends[self._tags] = _ZeroCopySend(memory, view, cache, released)
        cache.sends.add(released)
        return self._tags

    def end_send(self, tag: int) -> None:
        """Safe twice."""
        if send := self._sends.get(tag):
            send.view.release()
            send.released.set()
            send.cache.sends.discard(send.released)
            del self._sends[tag]

    def release_all(self) -> None:
        """The connection has ended."""
        for block in list(self._loans):
            self.end_loan(block)
        for source in list(self._sources):
            self.release_source(source)
        for tag in list(self._sends):
            self.end_send(tag)
