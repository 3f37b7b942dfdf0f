"""Simulated cards, and the links on them.

What is sent waits in transit until its time has come and the way is open. A socket outlasts any
loss, as TCP does. A queue pair gives up.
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
_RETRY_TIME = 1.0
_RESET = Reason("link_reset", "the link was reset")
_RETRY_EXCEEDED = Reason("retry_exceeded", "the peer's card did not acknowledge")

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
        self.has_windows = True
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


@dataclass(slots=True)
class _Packet:
    sent: float
    due: float
    size: int
    content: bytes | Callable[[], None] | None
    """Data, what the cards do when it arrives, or the end of the stream."""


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
            self._held -= packet.size
            packet.content()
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

    def _post(self, size: int, content: bytes | Callable[[], None] | None) -> None:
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

    def _room(self) -> int:
        return max(0, _CAPACITY - self.peer._held)

    def send(self, *parts: bytes | memoryview) -> int:
        self._check()
        room = self._room()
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

    def _next_news(self) -> float:
        return self._next_arrival()

    async def wait_readable(self) -> None:
        self.settle()
        if self._is_readable():  # either way it takes one pass of the scheduler, as a socket does
            await trio.lowlevel.checkpoint()
        while not self._is_readable():
            await self._wait(self._next_news())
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
