"""Simulated TCP and RDMA: how their links come to be."""

from __future__ import annotations

import errno
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import trio

from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from ..transports.link import Link, LinkError, LinkListener, LinkUser, PendingLink, StreamLink
from ..transports.traits import RDMA, TCP
from ._links import Latency, SimulatedLink
from ._loop import Loop
from ._nic import Nic
from ._queue_pair import QueuePair, SimulatedDomain

_Listeners = dict[tuple[str, int], "SimulatedListener"]


@dataclass(slots=True)
class Network:
    """What the hosts of one `Fabric` share."""

    random: Random
    latency: float
    jitter: float
    bandwidth: float
    addresses: dict[str, str] = field(default_factory=dict)
    """Of each host's first card, by the host's name."""
    nics: dict[str, Nic] = field(default_factory=dict)
    listeners: dict[str, _Listeners] = field(default_factory=dict)
    """Each host's, under each of its addresses."""
    ports: Counter[str] = field(default_factory=Counter)
    """How many each host has picked for listeners."""
    queue_pairs: dict[int, QueuePair] = field(default_factory=dict)
    """Those that have yet to meet their other ends."""

    def add_host(self, name: str, rdma: Sequence[bool], loop: Loop) -> tuple[Nic, ...]:
        """Give it a card for each item of `rdma`."""
        number = len(self.addresses) + 1
        nics = tuple(
            Nic(index, f"10.{index}.{number >> 8}.{number & 255}", has, self.bandwidth, loop)
            for index, has in enumerate(rdma)
        )
        self.addresses[name] = nics[0].address
        self.nics.update((nic.address, nic) for nic in nics)
        return nics

    def resolve(self, name: str) -> str:
        return self.addresses.get(name, name)

    def draw_latency(self) -> Latency:
        """For one way of one link. Half the jitter is the link's, and half each packet's."""
        half, random = self.jitter / 2, self.random
        if not half:  # and draw nothing, which would change what a seed gives
            return lambda: self.latency
        least = self.latency + random.uniform(0, half)
        return lambda: least + random.uniform(0, half)


class Socket(SimulatedLink, StreamLink):
    def tie(self, endpoint: Endpoint) -> None:
        """A simulated socket never leaves its card."""

    def mark(self, traffic_class: int) -> None:
        """The simulated network has one class."""


class SimulatedListener(LinkListener):
    def __init__(self, table: _Listeners, address: tuple[str, int]) -> None:
        self._table, self.address = table, address
        self.incoming, self._waiting = trio.open_memory_channel[StreamLink](math.inf)
        table[address] = self

    async def accept(self) -> StreamLink:
        try:
            return self._waiting.receive_nowait()
        except trio.WouldBlock:
            return await self._waiting.receive()

    def close(self) -> None:
        if self._table.get(self.address) is self:
            del self._table[self.address]
        while self._waiting.statistics().current_buffer_used:
            self._waiting.receive_nowait().close()
        self._waiting.close()


class SimulatedTcp:
    """The `DialledTransport` of one simulated host, from a boot until it loses power."""

    traits = TCP

    def __init__(self, network: Network, name: str, nics: tuple[Nic, ...]) -> None:
        self._network, self._name, self._nics = network, name, nics
        self.listeners: _Listeners = {}
        self.is_dead = False
        network.listeners.update((nic.address, self.listeners) for nic in nics)

    async def listen(self, host: str, port: int) -> LinkListener:
        host = self._network.resolve(host)
        if host != "0.0.0.0" and all(nic.address != host for nic in self._nics):
            raise OSError(errno.EADDRNOTAVAIL, f"simulated host {self._name} has no such address")
        if not port:
            port = 32768 + self._network.ports[self._name]
            self._network.ports[self._name] += 1
        if any(port == taken and "0.0.0.0" in (host, ip) for ip, taken in self.listeners) or (
            (host, port) in self.listeners
        ):
            raise OSError(errno.EADDRINUSE, "Address already in use")
        return SimulatedListener(self.listeners, (host, port))

    async def dial(self, host: str, port: int, via: Endpoint | None = None) -> StreamLink:
        network = self._network
        host = network.resolve(self._name if host == "0.0.0.0" else host)
        if host not in network.nics:
            raise LinkError(Reason("unknown_host", f"no simulated host has the address {host}"))
        target = network.nics[host]
        source = self._nics[target.network]
        there, back = network.draw_latency(), network.draw_latency()
        await trio.sleep(there() + back())
        if not source.up:
            raise LinkError(Reason("no_route", f"{source.name} is down"))
        while self.is_dead or source.loses(target) or target.loses(source):  # noqa: ASYNC110
            await trio.sleep(1)  # as TCP repeats its SYN
        listeners = network.listeners[host]
        listener = listeners.get((host, port)) or listeners.get(("0.0.0.0", port))
        if listener is None:
            raise LinkError(Reason("refused", f"nothing listens on {host} port {port}"))
        ours, theirs = Socket(source, there, network.random), Socket(target, back, network.random)
        ours.peer, theirs.peer = theirs, ours
        ours.local = theirs.remote = source.address, 0
        ours.remote = theirs.local = host, port
        listener.incoming.send_nowait(theirs)
        return ours


class SimulatedRdma:
    """The `NegotiatedTransport` of one simulated messenger."""

    traits = RDMA

    def __init__(self, network: Network) -> None:
        self._network = network
        self._domains: dict[Nic, SimulatedDomain] = {}

    async def open(
        self,
        local: Endpoint,
        remote: Endpoint,
        *,
        mtu: int,
        dialler: bool,
        user: LinkUser | None = None,
        flow: int = 0,
    ) -> PendingLink:
        await trio.lowlevel.checkpoint()
        nic = self._network.nics[local.address]
        domain = SimulatedDomain(nic.has_windows)
        if nic.has_windows:
            domain = self._domains.setdefault(nic, domain)
        return _PendingQueuePair(self._network, nic, domain, mtu)

    def close(self) -> None:
        """Each queue pair frees itself."""


class _PendingQueuePair:
    def __init__(self, network: Network, nic: Nic, domain: SimulatedDomain, mtu: int) -> None:
        self._unmet = network.queue_pairs
        self._end = end = QueuePair(nic, network.draw_latency(), network.random, mtu, domain)
        end.peer = end
        self.token: dict[str, Any] = {"number": network.random.getrandbits(63)}
        self._owned = True
        self._unmet[self.token["number"]] = end

    async def meet(self, token: object) -> None:
        await trio.lowlevel.checkpoint()
        if self._end.peer is self._end:  # the listener joins both
            number = token.get("number") if isinstance(token, dict) else None
            other = self._unmet.get(number) if isinstance(number, int) else None
            if other is None:
                raise LinkError(Reason("rdma_error", "the other queue pair has gone"))
            self._end.peer, other.peer = other, self._end

    async def established(self) -> Link:
        self._owned = False
        return self._end

    def close(self) -> None:
        self._unmet.pop(self.token["number"], None)
        if self._owned:
            self._end.close()
