"""Many connections, many channels and huge messages."""

import gc
import resource
import time
from pathlib import Path

import trio

from tests.puppet import Process, Strings, play

from .report import bounded

MIB = 1 << 20
IDLE = 50  # seconds: as long as the heartbeat of a crowded messenger


def memory(field="VmRSS"):
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


async def connections(puppet, count, address=None):
    """Seconds taken, and bytes held, by connections that each carry one message."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    before, began = memory(), time.perf_counter()
    for _ in range(count):
        if address:
            await (await (await puppet.m.connect(address)).open_channel("data")).send(b"hello")
        else:
            await (await (await puppet.m.accept()).accept_channel()).receive()
    return time.perf_counter() - began, memory() - before


async def channels(puppet, count, opening):
    before = memory()
    for _ in range(count):
        if opening:
            await (await puppet.connection.open_channel("data")).send(b"hello")
        else:
            await (await puppet.connection.accept_channel()).receive()
    return (memory() - before) / count


async def idle(puppet, seconds):
    await trio.sleep(3)
    began = time.process_time()
    await trio.sleep(seconds)
    return 100 * (time.process_time() - began) / seconds


async def huge(puppet, size, sending):
    """Seconds taken, and the growth of peak memory."""
    channel = puppet.channel
    if sending:
        message = b"\1" * size
        await channel.send("ready")
        await channel.send(message)
        return await channel.flush()
    await channel.receive()
    before, began = memory(), time.perf_counter()
    assert len(await channel.receive()) == size
    return time.perf_counter() - began, memory("VmHWM") - before


def at_both(*steps):
    """Run the steps at both ends of a fresh pair. Each gives (the listener's, the dialler's)."""
    here = Process()
    try:
        b = Strings(here.start(play, "b", {"listen": "127.0.0.1:0", "quiet": True}))
        a = Strings(here.start(play, "a", {"quiet": True}))
        a.connect(b.address)
        b.accept()
        results = []
        for function, theirs, ours in steps:
            a.job.send(("apply", (function, *[b.address if x is ... else x for x in ours]), {}))
            results.append((b.apply(function, *theirs), a.job.receive()))
        return results
    finally:
        here.kill_jobs()


def run(options):
    ((few, _),) = at_both((connections, [100], [100, ...]))
    (many, _), quiet = at_both((connections, [1000], [1000, ...]), (idle, [IDLE], [IDLE]))
    yield bounded("1,000 idle connections, CPU", max(quiet), "% of a core", 2)
    yield bounded("memory for each", many[1] / 1000 / 1024, "KiB", 100)
    yield bounded("time to make 1,000, over that for 100", many[0] / few[0], "x", 10)
    yield bounded("memory for 1,000, over that for 100", many[1] / few[1], "x", 10)
    each, quiet = at_both((channels, [10_000, False], [10_000, True]), (idle, [5], [5]))
    yield bounded("10,000 idle channels, CPU", max(quiet), "% of a core", 2)
    yield bounded("memory for each", max(each) / 1024, "KiB", 100)
    small, large = (
        min(at_both((huge, [size, False], [size, True]))[0][0] for _ in range(options.repeat))
        for size in (100 * MIB, 1024 * MIB)
    )
    yield bounded("time for 1 GiB, over that for 100 MiB", large[0] / small[0], "x", 10.24)
    yield bounded("memory to receive 1 GiB", large[1] / (1024 * MIB), "GiB", 1.05)
