"""Work on simulated RDMA cards of 10 Gb/s, perhaps beside a slow one. Each gives a rate."""

from random import Random
from statistics import mean

import trio

from messenger.testing import Fabric

from .support import KIB, MIB, active, connected, run_watched

FAST = 1.25e9


def measure(work, fast, ratio=None, **options):
    """With a `ratio`, the first RDMA card is one more, and is so many times slower."""
    count, results = fast + bool(ratio), []
    fabric = Fabric(seed=2, networks=("tcp",) + ("rdma",) * count, bandwidth=FAST)

    async def main(_):
        for name in "ab" if ratio else "":
            fabric.host(name).cards[1].slow(FAST / ratio)
        async with connected(fabric, **options) as link:
            link.fabric = fabric
            for connection in link.ab, link.ba:
                await active(connection, "rdma", count)
            results.append(await work(link))

    run_watched(fabric, main)
    return results[0]


async def rate_of(step, count):
    """Steps a second, after a third of them have warmed up."""
    times = []
    for _ in range(count):
        await step()
        times.append(trio.current_time())
    return (count - 1 - count // 3) / (times[-1] - times[count // 3])


async def keep_sending(channel, message):
    for _ in range(10**6):
        await channel.send(message)


def stream(size, total):
    async def work(link):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_sending, link.x, bytes(size))
            rate = size * await rate_of(link.y.receive, total // size)
            nursery.cancel_scope.cancel()
        return rate

    return work


def pages(call, size=64 * MIB):
    async def work(link):
        offsets = range(0, size, 32 * KIB)
        with link.b.allocate(size) as theirs, link.a.allocate(size) as ours:
            async with link.ba.share(theirs, "rw") as handle:
                await link.y.send(handle)
                move = getattr(await link.x.receive(), call)
                return size * await rate_of(lambda: move(ours, offsets, offsets, 32 * KIB), 3)

    return work


def round_trips(size, *, beside=0):
    """Perhaps while another channel sends messages of that size."""

    async def receive_all(channel, *, echo):
        async for message in channel:
            if echo:
                await channel.send(message)

    async def work(link):
        async def round_trip():
            await trio.sleep(random.uniform(0, 0.0003))  # or it falls into step with the bulk
            began = trio.current_time()
            await link.x.send(bytes(size))
            await link.x.receive()
            return trio.current_time() - began

        random = Random(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: receive_all(link.y, echo=True))
            if beside:
                nursery.start_soon(keep_sending, await link.ab.open_channel("bulk"), bytes(beside))
                bulk = await link.ba.accept_channel()
                nursery.start_soon(lambda: receive_all(bulk, echo=False))
            times = [await round_trip() for _ in range(45)]
            nursery.cancel_scope.cancel()
        return 1 / mean(times[15:])

    return work
