"""Memory that cards use for one connection, for as long as the core says that it is needed.

A region stays pinned where there are windows. Other memory is pinned for one block, on one rail,
and only if that costs less than to copy it. A pin lasts until the card has finished with it.
"""

from __future__ import annotations

from functools import partial

import trio

from .._pieces import Pieces
from .._runtime.runtime import Runtime
from ..protocols.connection import ConnectionCore, LoanWanted, Write
from ..protocols.errors import Reason
from ..protocols.frames import MIN_PIN
from ..transports.link import Domain, LinkError, Loan, Pin, Span
from .pins import PinTable, pins_of
from .rail import RailDriver, RemoteWrite

# For pieces that are smaller on average, a copy costs less than a WRITE, or a window, for each.
_MIN_WRITE = 4 << 10
_MIN_WINDOW = 16 << 10


class _Use:
    """A block that one rail's card writes from, or lets the peer write to."""

    def __init__(self, rail: RailDriver, pieces: Pieces, pin: Pin | None, is_own: bool) -> None:
        self.rail, self.pin = rail, pin
        self.pieces = pieces  # which keep the memory alive
        self.is_own = is_own
        """Whether the pin is for this block alone."""
        self.loan: Loan | None = None
        self.write: RemoteWrite | None = None  # the latest
        self.tag = 0

    def close(self) -> None:
        if self.is_own and self.pin is not None:
            self.pin.close()
        self.write = None


class _ZeroCopySend:
    def __init__(self, view: memoryview, pins: PinTable, released: trio.Event) -> None:
        self.view, self.pins, self.released = view, pins, released
        self.holds = 1  # the core's, and one for each block that a card may read


class RegionTable:
    """One connection's loans and sources. Its `ConnectionDriver` calls it for the core's events."""

    def __init__(self, runtime: Runtime, core: ConnectionCore) -> None:
        self._runtime, self._core = runtime, core
        self.domains: list[Domain] = []
        """Those with windows, of the rails that may write now."""
        self.bytes_written = 0
        """What the cards were given to write into the peer's memory, with no copy."""
        self.refusal: Reason | None = None
        """Why a block could not be pinned, the last time that one could not."""
        self._loans: dict[int, _Use] = {}
        self._sources: dict[int, _Use] = {}
        self._sends: dict[int, _ZeroCopySend] = {}
        self._tags = 0

    def pin_everywhere(self, pins: PinTable) -> None:
        """All at once, so that traffic which is under way never waits for another."""
        for domain in self.domains:
            pins.start(domain, self._runtime)

    def _use(self, rail: RailDriver, pieces: Pieces, least: int, writable: bool) -> _Use:
        """With no pin, the block is to be copied."""
        domain, count = rail.link.domain, pieces.count()
        if domain is None or len(pieces) < count * least:
            return _Use(rail, pieces, None, False)
        pins = pins_of(pieces.memory)
        if domain.has_windows and pins is not None:
            if (pin := pins.get(domain)) is None:
                self.pin_everywhere(pins)
                pin = pins.get(domain)
            if pin is not None or pins.is_pinning(domain):
                return _Use(rail, pieces, pin, False)
        if count > 1 or len(pieces) < MIN_PIN:
            return _Use(rail, pieces, None, False)
        try:
            pin = domain.pin(Span(pieces.address(), len(pieces), writable, True, pins is None))
        except LinkError as error:
            pin, self.refusal = None, error.reason
        return _Use(rail, pieces, pin, True)

    # Loans

    def lend(self, wanted: LoanWanted, rail: RailDriver) -> None:
        least = _MIN_WRITE if wanted.with_gaps else _MIN_WINDOW
        use = self._loans[wanted.block] = self._use(rail, wanted.pieces, least, True)
        if use.pin is not None:
            use.loan = rail.link.lend(use.pin, wanted.pieces, with_gaps=wanted.with_gaps)
        if use.loan is None:
            self._loans.pop(wanted.block).close()
            self._on_lent(wanted.block, b"")
        else:
            answer = partial(self._on_lent, wanted.block, use.loan.targets)
            rail.when_finished(rail.link.ticket(), answer)

    def _on_lent(self, block: int, targets: bytes) -> None:
        self._core.lend(block, targets, self._runtime.now())

    def end_loan(self, block: int) -> None:
        use = self._loans.get(block)
        if use is None or use.loan is None:
            self._core.on_loan_returned(block, self._runtime.now())
        else:
            ticket = use.rail.link.take_back(use.loan)
            use.rail.when_finished(ticket, partial(self._on_loan_returned, block))

    def _on_loan_returned(self, block: int) -> None:
        if (use := self._loans.pop(block, None)) is not None:
            use.close()
            self._core.on_loan_returned(block, self._runtime.now())

    # Sources

    def prepare(self, write: Write, tag: int, rail: RailDriver) -> RemoteWrite | None:
        """None means that the chunk is to be copied."""
        if (use := self._sources.get(write.source)) is None:
            use = self._sources[write.source] = self._use(rail, write.block, _MIN_WRITE, False)
            if (send := self._sends.get(tag)) is not None:
                use.tag = tag
                send.holds += 1
        if use.pin is None:
            return None
        pieces = write.block.cut(write.offset, write.offset + write.size)
        use.write = RemoteWrite(use.pin, pieces, write.targets, write.offset)
        self.bytes_written += write.size
        return use.write

    def release_source(self, source: int, is_whole: bool) -> None:
        use = self._sources.get(source)
        if use is None or use.write is None:
            self._on_source_returned(source)
        else:
            use.rail.when_written(use.write, partial(self._on_source_returned, source), is_whole)

    def _on_source_returned(self, source: int) -> None:
        tag = 0
        if (use := self._sources.pop(source, None)) is not None:
            use.close()
            tag, use = use.tag, None
        self._core.on_source_returned(source)
        self.release_send(tag)

    # Messages from a region

    def begin_send(self, view: memoryview, pins: PinTable, released: trio.Event) -> int:
        """Hold the region open until `release_send`, and return the tag for its message."""
        self._tags += 1
        send = self._sends[self._tags] = _ZeroCopySend(view, pins, released)
        pins.users.add(send)
        return self._tags

    def release_send(self, tag: int) -> None:
        if (send := self._sends.get(tag)) is not None:
            send.holds -= 1
            if send.holds <= 0:
                send.view.release()
                send.pins.leave(send)
                send.released.set()
                del self._sends[tag]

    def release_all(self) -> None:
        """The connection has ended, and its links are closed."""
        for uses in self._loans, self._sources:
            while uses:
                uses.popitem()[1].close()
        for tag in list(self._sends):
            self._sends[tag].holds = 0
            self.release_send(tag)
