"""Replicas of one service in the simulator, and a client of them all."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

import trio

from messenger import rpc
from messenger._runtime.tasks import open_background


class Ledger(Protocol):
    async def write(self, name: int, seconds: float = 0, padding: bytes = b"") -> str: ...

    @rpc.idempotent
    async def read(self, name: int, seconds: float = 0, padding: bytes = b"") -> str: ...

    async def dump(self, name: int, size: int) -> bytes: ...

    def follow(self, name: int, count: int, seconds: float = 0) -> AsyncIterator[int]: ...

    @rpc.idempotent
    def replay(self, name: int, seconds: float) -> AsyncIterator[str]: ...


class RecordingLedger:
    """Each call has a name of its own. `runs` lists the hosts on which it began."""

    def __init__(self, host, runs):
        self._host, self._runs = host, runs

    async def write(self, name, seconds=0, padding=b""):
        self._runs.setdefault(name, []).append(self._host)
        await trio.sleep(seconds)
        return self._host

    read = write

    async def dump(self, name, size):
        await self.write(name)
        return bytes(size)

    async def follow(self, name, count, seconds=0):
        await self.write(name)
        for number in range(count):
            await trio.sleep(seconds)
            yield number

    async def replay(self, name, seconds):
        yield await self.write(name, seconds)


class Cluster:
    def __init__(self, fabric, nursery, names, options):
        self.fabric, self.nursery, self._options = fabric, nursery, options
        self.hosts = {name: fabric.host(name) for name in names}
        self.runs, self.servers, self.messengers, self._exited = {}, {}, {}, {}

    async def start(self, name, **serving):
        await self.nursery.start(partial(self._run, name, **serving))

    async def _run(self, name, task_status, **serving):
        service = rpc.Service.of(Ledger, RecordingLedger(name, self.runs))
        exited = self._exited[name] = trio.Event()
        try:
            async with (
                self.hosts[name].open_messenger(name, listen="0.0.0.0:1", **self._options) as m,
                trio.open_nursery() as nursery,
            ):
                self.messengers[name] = m
                self.servers[name] = await nursery.start(partial(rpc.serve, m, service, **serving))
                task_status.started()
        finally:
            exited.set()

    async def stop(self, name, grace=30):
        await self.servers.pop(name).shutdown(grace)
        await self._exited[name].wait()

    async def kill(self, name):
        """As SIGKILL: its kernel lives, and resets its sockets."""
        for card in self.hosts[name].cards:
            card.reset()
        await self.cut_power(name)

    async def cut_power(self, name):
        del self.servers[name]
        self.hosts[name].restart()
        await self._exited[name].wait()

    def isolate(self, name):
        for card in self.hosts[name].cards:
            card.blackhole()

    def load(self):
        return Counter(host for hosts in self.runs.values() for host in hosts)


@asynccontextmanager
async def open_cluster(fabric, names="abc", *, started=None, addresses=None, **options):
    with trio.CancelScope() as everything:
        async with open_background() as nursery:
            cluster = Cluster(fabric, nursery, names, options)
            for name in names if started is None else started:
                await cluster.start(name)
            cluster.host = fabric.host("client")
            async with cluster.host.open_messenger("client", **options) as cluster.messenger:
                addresses = addresses or [f"{name}:1" for name in names]
                async with rpc.connect(cluster.messenger, addresses) as cluster.client:
                    cluster.ledger = cluster.client.stub(Ledger)
                    yield cluster
                everything.cancel()
