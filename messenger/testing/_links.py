"""Simulated links.

What is sent waits in transit until its time has come and the way is open. A socket outlasts any
loss, as TCP does. A queue pair gives up.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from random import Random
from typing import TypeAlias

import trio

from .._runtime.timer import Callback, Failed
from ..protocols.errors import Reason
from ..transports.link import LinkError
from ._events import current_events
from ._nic import Nic

_CAPACITY = 1 << 20
_MAX_PACKET = 1 << 16
_RETRY_TIME = 1.0
_RESET = Reason("link_reset", "the link was reset")
_RETRY_EXCEEDED = Reason("retry_exceeded", "the peer's card did not acknowledge")

Latency = Callable[[], float]
"""Draws that of the next packet."""
Content: TypeAlias = "bytes | Callable[[], None] | None"
"""Data, what the cards do when it arrives, or the end of the stream."""


class SimulatedLink:
    """What a socket and a queue pair have in common. The two ends share their state freely."""

    peer: SimulatedLink

    def __init__(self, nic: Nic, latency: Latency, random: Random, mtu: int = 0) -> None:
        """Only a queue pair has an `mtu`."""
        self.nic, self._latency, self._random, self.mtu = nic, latency, random, mtu
        self._events, self._loop = current_events(), nic.loop
        self._clock = self._events.clock
        self._transit: deque[tuple[float, float, int, Content]] = deque()
        """Towards this end: when each packet was sent, when it is due, and its size."""
        self._arrived = bytearray()
        self._held = 0
        self._busy_until = 0.0
        self._settles_at = math.inf
        self._ended = self._has_completion = False
        self._failure: Reason | None = None
        self._waiters = trio.lowlevel.ParkingLot()
        self._waiting = 0
        self._reader: tuple[Callback, Failed] | None = None
        self._is_read_due = False
        nic.links[self] = None

    # Packets

    def _loses(self, size: int) -> bool:
        """Whether that many bytes would be lost on their way to this end."""
        return self.peer.nic.loses(self.nic, min(size, self.mtu) if self.mtu else None)

    def settle(self) -> None:
        """Bring what is on its way to this end up to the present."""
        transit, now = self._transit, self._clock.now()
        while transit:
            sent, due, size, content = transit[0]
            if self._failure or self._loses(size):
                if self.mtu and sent + _RETRY_TIME <= now:
                    self.peer.fail(_RETRY_EXCEEDED)
                elif self.mtu:
                    self._settle_at(sent + _RETRY_TIME)
                return
            if self.nic.stalled or self.peer.nic.stalled:
                return
            if due > now:
                self._settle_at(due)
                return
            transit.popleft()
            self._deliver(size, content)

    def _settle_at(self, when: float) -> None:
        if when < self._settles_at:
            self._settles_at = when
            self._events.call_at(when, self._on_due)

    def _on_due(self) -> None:
        if self._settles_at <= self._clock.now():
            self._settles_at = math.inf
            self.settle()

    def _deliver(self, size: int, content: Content) -> None:
        if isinstance(content, bytes):
            self._arrived += content
        elif content is None:
            self._ended = True
        else:
            self._held -= size
            content()
            self.peer.wake()
        self.wake()

    def _post(self, size: int, content: Content) -> None:
        now, nic, peer = self._clock.now(), self.nic, self.peer
        if peer._failure and not self.mtu:
            self._expect_reset(now)
            return
        nic.busy_until = max(now, nic.busy_until) + size / nic.full_rate
        start = max(now, self._busy_until) if peer._transit else now
        self._busy_until = max(nic.busy_until, start + size / min(nic.rate, peer.nic.rate))
        due = self._busy_until + self._latency()
        if not peer._transit:  # one that is due before the one ahead of it waits, as in any stream
            peer._settle_at(min(due, now + _RETRY_TIME))
        peer._transit.append((now, due, size, content))
        peer._held += size

    def _expect_reset(self, now: float) -> None:
        """The other kernel does not know this socket, and will say so."""
        due = now + 2 * self._latency()
        self._transit.append((now, due, 0, None))
        self._settle_at(due)

    # Failures

    def fail(self, reason: Reason) -> None:
        if not self._failure:
            self._failure = reason
            self._arrived.clear()
            if self.mtu:
                self.peer._transit.clear()
                self.settle()
            self.wake()

    def reset(self) -> None:
        self.fail(_RESET)
        self.peer.fail(_RESET)

    def vanish(self) -> None:
        """Its host has crashed, so the peer hears nothing until it next sends, or sends again."""
        # TCP's acknowledgements are lost with the packets that would have carried them, and a
        # sender probes a window that is full.
        is_repeated = bool(self._transit or self.peer._transit) or self._held > _CAPACITY // 2
        self.fail(_RESET)
        self.peer._transit.clear()
        if is_repeated and not self.mtu:
            self.peer._expect_reset(self._clock.now())

    def _check(self) -> None:
        if self._failure:
            raise LinkError(self._failure)

    def is_unreachable(self) -> bool:
        return self._loses(0) or self.peer._loses(0)

    def close(self) -> None:
        if self in self.nic.links:
            del self.nic.links[self]
            if not self._failure and not self.mtu:
                self._post(0, None)
            self.peer.settle()
            self.settle()
            self.fail(Reason("link_closed", "this end closed the link"))

    # The stream. Even a task that is not the host's moves no bytes while the host is paused.

    def _room(self) -> int:
        return 0 if self._loop.is_paused else max(0, _CAPACITY - self.peer._held)

    def send(self, *parts: bytes | memoryview) -> int:
        self._check()
        room = self._room()
        data = b"".join([part if len(part) <= room else part[:room] for part in parts])[:room]
        if data and self.nic.corrupt_next and not self.mtu:
            self.nic.corrupt_next, at = False, self._random.randrange(len(data))
            data = data[:at] + bytes([data[at] ^ 1 << self._random.randrange(8)]) + data[at + 1 :]
        for start in range(0, len(data), _MAX_PACKET):
            piece = data[start : start + _MAX_PACKET]
            self._post(len(piece), piece)
        return len(data)

    def receive_into(self, buffer: memoryview) -> int:
        if self._transit:  # a task may run before the events that are due
            self.settle()
        self._check()
        count = min(len(buffer), len(self._arrived))
        if self._loop.is_paused:
            return 0
        if not count:
            if self._ended:
                raise LinkError(Reason("link_reset", "the other end closed the socket"))
            return 0
        if self._random.random() < 0.1:  # a stream may be cut anywhere
            count = self._random.randint(1, count)
        buffer[:count] = self._arrived[:count]
        del self._arrived[:count]
        self._held -= count
        if self.peer._waiting:
            self.peer.wake()
        return count

    # Waiting

    def _is_readable(self) -> bool:
        if self._loop.is_paused:
            return False
        return bool(self._arrived or self._ended or self._failure or self._has_completion)

    def wake(self) -> None:
        """Something has changed for whoever reads or writes this end."""
        if self._waiting:
            self._waiters.unpark_all()
        if self._reader is not None and not self._is_read_due and self._is_readable():
            self._is_read_due = True
            self._loop.call_soon(self._events, self._call_reader)

    def watch(self, on_readable: Callback, failed: Failed) -> bool:
        self._reader = on_readable, failed
        self.wake()
        return True

    def unwatch(self) -> None:
        self._reader = None

    def _call_reader(self) -> None:
        if (reader := self._reader) is not None and self._is_readable():
            try:
                reader[0]()
            except Exception as error:
                reader[1](error)
        self._is_read_due = False
        if self._is_readable():
            self.wake()

    async def _wait(self) -> None:
        self._waiting += 1
        try:
            await self._waiters.park()
        finally:
            self._waiting -= 1

    async def wait_readable(self) -> None:
        if self._is_readable():  # either way it takes one pass of the scheduler, as a socket does
            await trio.lowlevel.checkpoint()
        while not self._is_readable():
            await self._wait()

    async def wait_writable(self) -> None:
        await trio.lowlevel.checkpoint()
        # As in a kernel, a little room is not enough. It would cut the stream ever finer.
        while self._room() < _CAPACITY // 4 and not self._failure:
            await self._wait()
