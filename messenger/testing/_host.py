"""A simulated host."""

from __future__ import annotations

import errno
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

import trio

from .._messenger import Messenger, open_on
from .._settings import resolve
from ..fabric.endpoint import Endpoint
from ..fabric.inventory import GidRow, Interface, Inventory, Port
from ..protocols.errors import Reason
from ..transports.link import Link, LinkError, Listener, PendingLink, StreamLink
from ._card import Card
from ._links import QueuePair, Socket, is_lossy

if TYPE_CHECKING:
    from ._fabric import Fabric

_NO_DEVICE = Reason("no_device", "this simulated host has no RDMA device")


@final
class Host:
    """A machine with one card on each of the fabric's networks. See `Fabric.host`."""

    def __init__(self, fabric: Fabric, name: str, number: int, rdma: bool) -> None:
        self.name = name
        self._machine = machine = Machine(fabric, name)
        self.cards = machine.cards = tuple(
            Card(
                network,
                f"10.{network}.{number >> 8}.{number & 255}",
                rdma and kind == "rdma",
                fabric._bandwidth,
                machine.on_link_change,
            )
            for network, kind in enumerate(fabric._networks)
        )
        self._programs: list[trio.CancelScope] = []

    @property
    def address(self) -> str:
        """The IP address of its first card."""
        return self.cards[0].address

    def __repr__(self) -> str:
        return f"<Host {self.name} {self.address}>"

    @asynccontextmanager
    async def open_messenger(self, name: str, **options: Any) -> AsyncIterator[Messenger]:
        """As `messenger.open_messenger`, but it needs no secret and reads no environment.

        If the host restarts, the body is cancelled and the block ends quietly.
        """
        if not options.get("secret"):
            options.setdefault("insecure", True)
        settings = replace(resolve(options), spin=0.0)
        with trio.CancelScope() as program:
            async with open_on(self._machine, name, settings) as messenger:
                self._programs.append(program)
                try:
                    yield messenger
                finally:
                    self._programs.remove(program)

    def restart(self) -> None:
        """Lose power and come straight back. Its messengers vanish without a word."""
        for card in self.cards:
            for end in list(card._ends):
                end.vanish()
        self._machine.listeners.clear()
        for program in self._programs:
            program.cancel()


class Door(Listener):
    def __init__(self, machine: Machine, address: tuple[str, int]) -> None:
        self._machine, self.address = machine, address
        self.knock, self._waiting = trio.open_memory_channel[StreamLink](math.inf)

    async def accept(self) -> StreamLink:
        return await self._waiting.receive()

    def close(self) -> None:
        if self._machine.listeners.get(self.address) is self:
            del self._machine.listeners[self.address]
        while self._waiting.statistics().current_buffer_used:
            self._waiting.receive_nowait().close()
        self._waiting.close()


class Machine:
    """What a messenger sees of a `Host`."""

    cards: tuple[Card, ...]

    def __init__(self, fabric: Fabric, name: str) -> None:
        self._fabric, self._name = fabric, name
        self.listeners: dict[tuple[str, int], Door] = {}
        self._watchers: list[Callable[[int | None], None]] = []
        self._ports = 32767
        self._work = 0.0

    def clock(self) -> float:
        self._work += 10e-6
        return self._work

    def random(self, size: int) -> bytes:
        return self._fabric._random.randbytes(size)

    async def resolve(self, name: str) -> list[str]:
        host = self._fabric._hosts.get(name)
        return [host.address if host else name]

    async def listen(self, host: str, port: int) -> Listener:
        (host,) = await self.resolve(host)
        if host != "0.0.0.0" and all(card.address != host for card in self.cards):
            raise OSError(errno.EADDRNOTAVAIL, f"simulated host {self._name} has no such address")
        if not port:
            port = self._ports = self._ports + 1
        if any(port == taken and "0.0.0.0" in (host, ip) for ip, taken in self.listeners) or (
            (host, port) in self.listeners
        ):
            raise OSError(errno.EADDRINUSE, "Address already in use")
        door = self.listeners[host, port] = Door(self, (host, port))
        return door

    async def dial(self, host: str, port: int, via: Endpoint | None = None) -> StreamLink:
        fabric = self._fabric
        (host,) = await self.resolve(self._name if host == "0.0.0.0" else host)
        if host not in fabric._cards:
            raise LinkError(Reason("unknown_host", f"no simulated host has the address {host}"))
        machine, target = fabric._cards[host]
        source = self.cards[target._network]
        await trio.sleep(2 * fabric._latency)
        if not source._up:
            raise LinkError(Reason("no_route", f"{source.name} is down"))
        while is_lossy(source, target) or is_lossy(target, source):  # noqa: ASYNC110
            await trio.sleep(1)  # as TCP repeats its SYN
        door = machine.listeners.get((host, port)) or machine.listeners.get(("0.0.0.0", port))
        if door is None:
            raise LinkError(Reason("refused", f"nothing listens on {host} port {port}"))
        ours, theirs = (Socket(card, fabric._latency, fabric._random) for card in (source, target))
        ours.peer, theirs.peer = theirs, ours
        ours.local = theirs.remote = source.address, 0
        ours.remote = theirs.local = host, port
        door.knock.send_nowait(theirs)
        return ours

    async def scan(self, *, rdma: bool) -> Inventory:
        await trio.sleep(0.001)
        interfaces = tuple(
            Interface(card.name, up=card._up, addresses=(f"{card.address}/16",), index=number)
            for number, card in enumerate(self.cards, 1)
        )
        ports = tuple(
            Port(
                card.device,
                active=card._up,
                gids=(GidRow(1, f"::ffff:{card.address}", netdev=card.name),),
            )
            for card in self.cards
            if card.device and rdma
        )
        return Inventory(interfaces, ports, () if ports else (_NO_DEVICE,), self._name)

    async def rdma_problems(self) -> list[Reason]:
        return list((await self.scan(rdma=True)).problems)

    async def watch(
        self, changed: Callable[[int | None], None], *, task_status: trio.TaskStatus[None]
    ) -> None:
        self._watchers.append(changed)
        try:
            task_status.started()
            await trio.sleep_forever()
        finally:
            self._watchers.remove(changed)

    def on_link_change(self, card: Card) -> None:
        for changed in self._watchers:
            changed(None if card._up else card._network + 1)

    def rdma(
        self, nursery: trio.Nursery, max_registered: int, changed: Callable[[], None]
    ) -> Verbs:
        return Verbs(self._fabric)


class Verbs:
    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric

    async def open(
        self, local: Endpoint, remote: Endpoint, *, mtu: int, dialler: bool
    ) -> PendingLink:
        await trio.lowlevel.checkpoint()
        return HalfPair(self._fabric, local.address, mtu)

    def close(self) -> None:
        """Each queue pair frees itself."""


class HalfPair:
    def __init__(self, fabric: Fabric, address: str, mtu: int) -> None:
        self._fabric = fabric
        self._end = end = QueuePair(fabric._cards[address][1], fabric._latency, fabric._random)
        end.peer, end.mtu = end, mtu
        self.token: dict[str, Any] = {"number": fabric._random.getrandbits(63)}
        self._owned = True
        fabric._queue_pairs[self.token["number"]] = end

    async def meet(self, token: object) -> None:
        await trio.lowlevel.checkpoint()
        if self._end.peer is self._end:  # the listener joins both
            number = token.get("number") if isinstance(token, dict) else None
            other = self._fabric._queue_pairs.get(number) if isinstance(number, int) else None
            if other is None:
                raise LinkError(Reason("rdma_error", "the other queue pair has gone"))
            self._end.peer, other.peer = other, self._end

    async def established(self) -> Link:
        self._owned = False
        return self._end

    def close(self) -> None:
        self._fabric._queue_pairs.pop(self.token["number"], None)
        if self._owned:
            self._end.close()
