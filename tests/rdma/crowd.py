"""A server on host b, and a crowd of peers in one process on host a, some of which are busy."""

import logging
from collections import Counter

import trio

import messenger

from ..lab import guest
from ..namespaces import MANAGEMENT
from ..puppet import PORT, Strings
from ..standin import Fabric
from ..support import noise, rails, until


class End:
    """Either process. Each public method is a command."""

    def __init__(self, m, nursery):
        self.m, self._nursery, self.connections = m, nursery, []
        self._loads, self._received = {}, 0

    async def serve(self):
        async def accept():
            async for connection in self.m:
                self.connections.append(connection)
                self._nursery.start_soon(receive_all, connection)

        async def receive_all(connection):
            while True:
                channel = await connection.accept_channel()
                payload = await channel.receive()
                async for message in channel:
                    assert message == payload
                    self._received += len(message)
                await channel.aclose()

        self._nursery.start_soon(accept)

    async def connect(self, count):
        """One after another, each once its probes have ended."""

        def is_settled():
            states = [rail.state for rail in rails(connection, "rdma")]
            return states and "probing" not in states

        for _ in range(count):
            self.connections.append(connection := await self.m.connect(f"{MANAGEMENT}:{PORT}"))
            await until(connection, is_settled)

    async def load(self, peers, size):
        """These peers send without end, and all others stop."""

        async def send(connection, scope):
            channel, payload = await connection.open_channel("load"), noise(size)
            with scope:
                for _ in range(10**8):
                    await channel.send(payload)
            await channel.aclose()

        for peer in set(self._loads) - set(peers):
            self._loads.pop(peer).cancel()
        for peer in set(peers) - set(self._loads):
            self._loads[peer] = trio.CancelScope()
            self._nursery.start_soon(send, self.connections[peer], self._loads[peer])

    async def until_on_rdma(self, peers, count):
        for connection in (self.connections[peer] for peer in peers):
            await until(connection, lambda c=connection: len(rails(c, "rdma", "active")) == count)

    async def rdma_rails(self):
        return [len(rails(connection, "rdma", "active")) for connection in self.connections]

    async def reasons(self):
        """Why payload is on TCP, with how many connections say so."""
        on_tcp = (rails(connection, "tcp", "active") for connection in self.connections)
        return Counter(active[0].reason for active in on_tcp if active)

    async def pinned(self):
        cards = (Fabric.current().card(self.m.name, f"mlx5_{n}") for n in (1, 2))
        return sum(card.pinned_bytes for card in cards)

    async def until_pinned(self, least, most):
        with trio.fail_after(60):
            while not least <= await self.pinned() <= most:  # noqa: ASYNC110 (it raises no event)
                await trio.sleep(0.05)

    async def measure(self, seconds):
        """The bytes received a second, and the most that was pinned meanwhile."""
        began, before, most = trio.current_time(), self._received, 0
        for _ in range(int(seconds / 0.05)):
            await trio.sleep(0.05)
            most = max(most, await self.pinned())
        return (self._received - before) / (trio.current_time() - began), most


async def run(name, options):
    logging.disable(logging.WARNING)
    async with messenger.open_messenger(name, **options) as m, trio.open_nursery() as nursery:
        end = End(m, nursery)
        guest.send(m.address)
        while command := await guest.receive():
            guest.send(await getattr(end, command[0])(*command[1]))


def start(hosts, count, *, server=None, **both):
    """The crowd, with so many connections, and the server."""
    both = {"insecure": "secret" not in both, "rails": ["mlx5_1", "mlx5_2"]} | both
    listening = {"listen": f"0.0.0.0:{PORT}"} | both | (server or {})
    jobs = hosts[0].start(run, "a", both), hosts[1].start(run, "b", listening)
    a, b = map(Strings, jobs)
    b.serve()
    a.connect(count)
    return a, b
