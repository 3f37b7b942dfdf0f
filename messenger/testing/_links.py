"""Simulated cards, and the sockets and queue pairs on them.

What is sent waits in transit until its time has come and the way is open. A socket outlasts any
loss, as TCP does. A queue pair gives up, and is as strict about keys and bounds as a card is.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import trio

from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from ..transports.link import Link, LinkError, StreamLink

_CAPACITY = 1 << 20
_SLOT = (64 << 10) - 4
_RETRY_TIME = 1.0
_RESET = Reason("link_reset", "the link was reset")
_RETRY_EXCEEDED = Reason("retry_exceeded", "the peer's card did not acknowledge")
_BAD_KEY = Reason("rdma_error", "a write used memory that is not registered")

Latency = Callable[[], float]
"""Draws that of the next packet."""


class Nic:
    """The state of one card, which its `Card` sets and its links obey."""

    def __init__(
        self, network: int, address: str, rdma: bool, rate: float, changed: Callable[[Nic], None]
    ) -> None:
        self.network, self.address, self.full_rate = network, address, rate
        self.name = f"eth{network}"
        self.device = f"sim{network}" if rdma else None
        self.links: dict[SimulatedLink, None] = {}
        self.busy_until = 0.0
        self.corrupt_next = False
        self._changed = changed
        self.clear_faults()

    def clear_faults(self) -> None:
        self.up = True
        self.stalled = self.deaf = self.mute = self.rdma_blocked = False
        self.rate = self.full_rate
        self.mtu = 4096

    def settle(self) -> None:
        """Deliver what is due, before a change that must not reach into the past."""
        for link in list(self.links):
            link.settle()

    def announce_link(self) -> None:
        self._changed(self)


def is_lossy(source: Nic, target: Nic) -> bool:
    if source.network != target.network:
        return True
    return source is not target and (not source.up or not target.up or source.mute or target.deaf)


class SimulatedRegion:
    def __init__(
        self, view: memoryview, table: dict[int, SimulatedRegion], key: int, lent: bool
    ) -> None:
        self.view: memoryview | None = view
        self.address, self.key, self.lent, self._table = key << 24, key, lent, table
        table[key] = self

    def close(self) -> None:
        self.view = None
        self._table.pop(self.key, None)


@dataclass(slots=True)
class _Packet:
    sent: float
    due: float
    size: int
    content: bytes | tuple[SimulatedRegion, int, int, int] | None
    """Data, a write (source, offset, address, key), or the end of the stream."""


class SimulatedLink(Link):
    """One end of a socket or queue pair. The two ends share their state freely."""

    peer: SimulatedLink
    mtu = 0
    """Only a queue pair has one."""

    def __init__(self, nic: Nic, latency: Latency, random: Random) -> None:
        self.nic, self._latency, self._random = nic, latency, random
        self._transit: deque[_Packet] = deque()  # towards this end
        self._arrived = bytearray()
        self._held = 0
        self._busy_until = 0.0
        self._ended = False
        self._failure: Reason | None = None
        self._waiters: list[trio.CancelScope] = []
        self._regions: dict[int, SimulatedRegion] = {}
        self._keys = 0
        nic.links[self] = None

    def _loses(self, size: int) -> bool:
        """Whether that many bytes would be lost on their way to this end."""
        nics = self.peer.nic, self.nic
        return is_lossy(*nics) or (
            self.mtu > 0 and any(c.rdma_blocked or min(size, self.mtu) > c.mtu for c in nics)
        )

    def _next_arrival(self) -> float:
        if not self._transit or self.nic.stalled or self.peer.nic.stalled:
            return math.inf
        packet = self._transit[0]
        return math.inf if self._loses(packet.size) else packet.due

    def _gives_up_at(self) -> float:
        peer = self.peer
        if not self.mtu or not peer._transit:
            return math.inf
        packet = peer._transit[0]
        unheard = peer._failure or peer._loses(packet.size)
        return packet.sent + _RETRY_TIME if unheard else math.inf

    def settle(self) -> None:
        """Bring both ends up to the present."""
        now = trio.current_time()
        for end in self, self.peer:
            while not end._failure and end._next_arrival() <= now:
                end._deliver(end._transit.popleft())
        for end in self, self.peer:
            if end._gives_up_at() <= now:
                end.fail(_RETRY_EXCEEDED)

    def _deliver(self, packet: _Packet) -> None:
        if packet.content is None:
            self._ended = True
        elif isinstance(packet.content, bytes):
            self._arrived += packet.content
        else:
            source, offset, address, key = packet.content
            target, start, size = self._regions.get(key), address - (key << 24), packet.size
            self._held -= size
            if not (source.view and target and target.view and target.lent) or not (
                0 <= start <= len(target.view) - size
            ):
                self.fail(_BAD_KEY)
                self.peer.fail(_BAD_KEY)
            else:
                target.view[start : start + size] = source.view[offset : offset + size]
        self.wake()

    def wake(self) -> None:
        for scope in self._waiters + self.peer._waiters:
            scope.cancel()

    def fail(self, reason: Reason) -> None:
        if not self._failure:
            self._failure = reason
            self._arrived.clear()
            if self.mtu:
                self.peer._transit.clear()
            for region in list(self._regions.values()):
                region.close()
            self.wake()

    def reset(self) -> None:
        self.fail(_RESET)
        self.peer.fail(_RESET)

    def vanish(self) -> None:
        """Its host has crashed, so the peer hears nothing until it next sends."""
        self.fail(_RESET)
        self.peer._transit.clear()

    def _check(self) -> None:
        self.settle()
        if self._failure:
            raise LinkError(self._failure)

    def _post(
        self, size: int, content: bytes | tuple[SimulatedRegion, int, int, int] | None
    ) -> None:
        now, nic, peer = trio.current_time(), self.nic, self.peer
        if peer._failure and not self.mtu:  # the other kernel answers with a reset
            self._transit.append(_Packet(now, now + 2 * self._latency(), 0, None))
        else:
            nic.busy_until = max(now, nic.busy_until) + size / nic.full_rate
            start = max(now, self._busy_until if peer._transit else now)
            self._busy_until = max(nic.busy_until, start + size / min(nic.rate, peer.nic.rate))
            # One that is due before the one ahead of it waits, as in any stream.
            peer._transit.append(_Packet(now, self._busy_until + self._latency(), size, content))
            peer._held += size
        self.wake()

    def send(self, *parts: bytes | memoryview) -> int:
        self._check()
        room = max(0, _CAPACITY - self.peer._held)
        data = b"".join([part[:room] for part in parts])[:room]
        if data and self.nic.corrupt_next and not self.mtu:
            self.nic.corrupt_next, at = False, self._random.randrange(len(data))
            data = data[:at] + bytes([data[at] ^ 1 << self._random.randrange(8)]) + data[at + 1 :]
        for start in range(0, len(data), 1 << 16):
            piece = data[start : start + (1 << 16)]
            self._post(len(piece), piece)
        return len(data)

    def receive_into(self, buffer: memoryview) -> int:
        self._check()
        count = min(len(buffer), len(self._arrived))
        if not count:
            if self._ended:
                raise LinkError(Reason("link_reset", "the other end closed the socket"))
            return 0
        if self._random.random() < 0.1:  # a stream may be cut anywhere
            count = self._random.randint(1, count)
        buffer[:count] = self._arrived[:count]
        del self._arrived[:count]
        self._held -= count
        self.wake()
        return count

    async def _wait(self, until: float) -> None:
        with trio.CancelScope(deadline=min(until, self._gives_up_at())) as scope:
            self._waiters.append(scope)
            try:
                await trio.sleep_forever()
            finally:
                self._waiters.remove(scope)

    def _is_readable(self) -> bool:
        return bool(self._arrived or self._ended or self._failure)

    async def wait_readable(self) -> None:
        self.settle()
        if self._is_readable():  # either way it takes one pass of the scheduler, as a socket does
            await trio.lowlevel.checkpoint()
        while not self._is_readable():
            await self._wait(self._next_arrival())
            self.settle()

    async def wait_writable(self) -> None:
        await trio.lowlevel.checkpoint()
        # As in a kernel, a little room is not enough. It would cut the stream ever finer.
        while self.peer._held > _CAPACITY * 3 // 4 and not self._failure:
            await self._wait(math.inf)
            self.settle()

    def is_unreachable(self) -> bool:
        return self._loses(0) or self.peer._loses(0)

    def close(self) -> None:
        if self in self.nic.links:
            del self.nic.links[self]
            if not self._failure and not self.mtu:
                self._post(0, None)
            self.settle()
            self.fail(Reason("link_closed", "this end closed the link"))


class Socket(SimulatedLink, StreamLink):
    def tie(self, endpoint: Endpoint) -> None:
        """A simulated socket never leaves its card."""

    def mark(self, traffic_class: int) -> None:
        """The simulated network has one class."""


class QueuePair(SimulatedLink):
    has_ring = True

    def reserve(self) -> memoryview:
        self._check()
        self._slot = memoryview(bytearray(max(0, min(_SLOT, _CAPACITY - self.peer._held))))
        return self._slot

    def commit(self, count: int) -> None:
        self.send(self._slot[:count])

    def register(self, buffer: memoryview, *, lend: bool) -> SimulatedRegion | None:
        self._keys += 1
        return None if self._failure else SimulatedRegion(buffer, self._regions, self._keys, lend)

    def write(self, source: object, offset: int, size: int, address: int, key: int) -> bool:
        self._check()
        assert isinstance(source, SimulatedRegion) and source.view is not None
        if self.peer._held >= _CAPACITY:
            return False
        self._post(size, (source, offset, address, key))
        return True
