"""What many tests share."""

import functools
import inspect
from contextlib import asynccontextmanager
from random import Random
from types import SimpleNamespace

import msgpack
import trio

import messenger
from messenger._runtime.tasks import open_background
from messenger.testing import Fabric

KIB, MIB = 1 << 10, 1 << 20
SECRET = b"correct horse battery staple"


def noise(size, seed=0):
    block = Random(seed).randbytes(min(size, MIB + 1))  # a period that no chunk size divides
    return (block * (size // (MIB + 1) + 1))[:size]


def is_released(buffer):
    """Whether no view of a bytearray is left."""
    try:
        buffer.append(0)
    except BufferError:
        return False
    del buffer[-1]
    return True


def undecodable():
    """A value that no peer can unpack, such as one in another language might send."""
    value = msgpack.Timestamp(0)
    value.nanoseconds = 10**9
    return value


async def watchdog():
    """Not a deadline around the test, which its RPC calls would carry."""
    await trio.sleep(86400)
    raise AssertionError("the test is stuck")


def run_watched(fabric, test, *args, **fixtures):
    async def main():
        async with open_background() as nursery:
            nursery.start_soon(watchdog)
            await test(fabric, *args, **fixtures)

    fabric.run(main)


def simulated(test=None, **options):
    """Run an async test in virtual time, and give it the fabric as its first argument."""
    if test is None:
        return functools.partial(simulated, **options)

    def run(**fixtures):
        run_watched(Fabric(**options), test, **fixtures)

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    run.__name__ = test.__name__
    return run


@asynccontextmanager
async def connected(fabric=None, *, a=None, b=None, via=None, **both):
    """`a` dials `b`, over the fabric or else loopback. `ab` and `x` are a's; `ba` and `y` b's."""
    open_a = fabric.host("a").open_messenger if fabric else messenger.open_messenger
    open_b = fabric.host("b").open_messenger if fabric else messenger.open_messenger
    listen = "0.0.0.0:6800" if fabric else "127.0.0.1:0"
    async with (
        open_b("b", **{"listen": listen} | both | (b or {})) as listener,
        open_a("a", **both | (a or {})) as dialler,
    ):
        address = "b:6800" if fabric else listener.address
        ab = await dialler.connect(await via(address) if via else address)
        ba = await listener.accept()
        x = await ab.open_channel("data")
        y = await ba.accept_channel()
        yield SimpleNamespace(a=dialler, b=listener, ab=ab, ba=ba, x=x, y=y)


def rails(connection, transport=None, state=None):
    return [
        rail
        for rail in connection.statistics().rails
        if transport in (None, rail.transport) and state in (None, rail.state)
    ]


async def until(connection, condition):
    """Wait, on rail events, for `condition()`."""
    events = connection.rail_events()
    while not condition():
        await anext(events)


async def active(connection, transport, count):
    await until(connection, lambda: len(rails(connection, transport, "active")) == count)


def reset(fabric):
    """Break every rail of the dialler of `connected`."""
    for card in fabric.host("a").cards:
        card.reset()


async def transfer(sender, receiver, messages):
    """Send them all, and check that they arrive whole and in order."""

    async def send():
        for message in messages:
            await sender.send(message)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        for number, message in enumerate(messages):
            same = await receiver.receive() == message  # pytest would print all of a large one
            assert same, f"message {number} differs"


def mixed(count, large=4 * MIB):
    return [
        noise(large, n) if n % 4 == 3 else {"n": n, "data": noise(n * 37)} for n in range(count)
    ]
