"""A simulated queue pair, which is as strict about keys, bounds and pins as a card is.

A write reads its source only when it arrives, so one that is late carries late bytes. Binding and
invalidating wait behind whatever was sent before them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from random import Random

import trio

from .._pieces import Pieces
from ..protocols.connection import TARGET
from ..protocols.errors import Reason
from ..transports.link import Link, Loan, Pin, Span
from ._links import Latency, SimulatedLink
from ._nic import Nic

_SLOT = (64 << 10) - 4
_PIN_RATE = 16e9
_BAD_KEY = Reason("rdma_error", "a write used memory that is not registered")


class SimulatedPin:
    def __init__(self, span: Span) -> None:
        self.span, self.is_open = span, True

    def close(self) -> None:
        self.is_open = False


class SimulatedDomain:
    def __init__(self, has_windows: bool) -> None:
        self.has_windows = has_windows

    def pin(self, span: Span) -> SimulatedPin:
        return SimulatedPin(span)

    async def pin_in_thread(self, span: Span) -> SimulatedPin:
        await trio.sleep(span.size / _PIN_RATE)
        return self.pin(span)


class QueuePair(SimulatedLink, Link):
    """One end of a simulated RDMA link."""

    has_ring = True
    peer: QueuePair

    def __init__(
        self, nic: Nic, latency: Latency, random: Random, mtu: int, domain: SimulatedDomain
    ) -> None:
        super().__init__(nic, latency, random, mtu)
        self._domain = domain
        self._lent: dict[int, tuple[SimulatedPin, Pieces]] = {}  # by key
        self._keys = self._issued = self._finished = self._watched = 0

    @property
    def domain(self) -> SimulatedDomain:
        return self._domain

    def reserve(self) -> memoryview:
        self._check()
        self._slot = memoryview(bytearray(min(_SLOT, self._room())))
        return self._slot

    def commit(self, count: int) -> None:
        self.send(self._slot[:count])

    def lend(self, pin: Pin, pieces: Pieces, *, with_gaps: bool) -> Loan | None:
        assert isinstance(pin, SimulatedPin) and pin.span.writable
        self.peer.settle()
        if self._failure:
            return None
        self._keys = key = self._keys + 1
        if self._domain.has_windows:
            self._in_turn(0, partial(self._lent.__setitem__, key, (pin, pieces)))
        else:
            self._lent[key] = pin, pieces
        return Loan(TARGET.pack(0, key, len(pieces)), key)

    def take_back(self, loan: Loan) -> int:
        self.peer.settle()
        if self._failure or not self._domain.has_windows:
            self._lent.pop(loan.handle, None)
            return 0
        self._in_turn(0, partial(self._lent.__delitem__, loan.handle))
        return self._issued

    def write(self, pin: Pin, pieces: Pieces, targets: bytes, offset: int) -> int:
        assert isinstance(pin, SimulatedPin)
        self._check()
        if not self._room():
            return 0
        address, key, _ = TARGET.unpack(targets)
        self._in_turn(len(pieces), partial(self._land, pin, pieces, address + offset, key))
        return len(pieces)

    def _land(self, source: SimulatedPin, pieces: Pieces, start: int, key: int) -> None:
        assert source.is_open, "a write's source was unpinned before it had finished"
        pin, target = self.peer._lent.get(key, (None, None))
        if pin is None or target is None or not pin.is_open or start + len(pieces) > len(target):
            self.fail(_BAD_KEY)
            self.peer.fail(_BAD_KEY)
        else:
            target[start : start + len(pieces)] = pieces.gather()

    def _in_turn(self, size: int, work: Callable[[], None]) -> None:
        def finish() -> None:
            work()
            self._finished += not self._failure
            self._has_completion = 0 < self._watched <= self._finished

        self._issued += 1
        if size or self.peer._transit:
            self._post(size, finish)
        else:
            finish()

    def ticket(self) -> int:
        return self._issued

    def has_finished(self, ticket: int) -> bool:
        self.peer.settle()
        is_closed = self not in self.nic.links
        self._watched = 0 if is_closed or self._finished >= ticket else ticket
        self._has_completion = False
        return not self._watched

    def fail(self, reason: Reason) -> None:
        super().fail(reason)
        self._lent.clear()
