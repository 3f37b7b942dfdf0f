"""A served connection in the simulator."""

import functools
from contextlib import asynccontextmanager
from types import SimpleNamespace

import trio

from messenger import rpc
from messenger._runtime.tasks import open_background

MIB = 1 << 20


@asynccontextmanager
async def connected(fabric, **options):
    near, far = fabric.host("near"), fabric.host("far")
    async with (
        far.open_messenger("server", listen="0.0.0.0:1", **options) as server,
        near.open_messenger("client", **options) as dialler,
        open_background() as nursery,
    ):
        ours = await dialler.connect("far:1")
        theirs = await server.accept()
        yield SimpleNamespace(near=near, far=far, ours=ours, theirs=theirs, nursery=nursery)
        fabric.heal()


@asynccontextmanager
async def served(fabric, service, max_concurrency=1024, **options):
    async with connected(fabric, **options) as rig:
        serve = functools.partial(rpc.serve, max_concurrency=max_concurrency)
        rig.server = await rig.nursery.start(serve, rig.theirs, service)
        async with rpc.open_client(rig.ours) as rig.client:
            yield rig


class Sample:
    """A service that records what becomes of its handlers."""

    def __init__(self, **options):
        self.service = rpc.Service(**options)
        self.started, self.stopped, self.yielded = [], [], 0
        self.gate = trio.Event()
        for method in self.echo, self.later, self.wait, self.fail, self.count, self.blob:
            self.service.method(method)

    def echo(self, /, *args, **kwargs):
        return [args, kwargs]

    async def later(self, value, seconds=0):
        self.started.append(value)
        await trio.sleep(seconds)
        return value

    async def wait(self, name, padding=None):
        self.started.append(name)
        try:
            await self.gate.wait()
        finally:
            self.stopped.append(name)
        return name

    async def fail(self, text):
        raise ValueError(text)

    async def count(self, stop, padding=0):
        try:
            for number in range(stop):
                self.yielded += 1
                yield [number, bytes(padding)] if padding else number
        finally:
            self.stopped.append("count")

    def blob(self, size):
        return bytes(size)
