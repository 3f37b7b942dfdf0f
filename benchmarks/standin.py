"""Our own processor time on RDMA, with the stand-in playing the card."""

import time

from tests.namespaces import MANAGEMENT
from tests.puppet import pair
from tests.rdma.hosts import hosts_with_cards
from tests.standin import Fabric

from .report import Row

BULK, LINE_RATE = 4 << 20, 100e9 / 8


def spent(host):
    """This process's time, less the stand-in's copying, which a card does by DMA."""
    return time.process_time() - Fabric.current().card(host, "mlx5_1").copy_ns / 1e9


async def send(puppet, size, count):
    channel = await puppet.connection.open_channel("bench")
    send, message = (
        (channel.send_from, puppet.m.allocate(size))
        if size == BULK
        else (channel.send, bytes(size))
    )
    for measured in count // 10, count:
        began = spent("a")
        for _ in range(measured):
            await send(message)
        await channel.flush()
    return (spent("a") - began) / count


async def receive(puppet, size, count):
    channel, buffer = await puppet.connection.accept_channel(), puppet.m.allocate(size)
    for measured in count // 10, count:
        began = spent("b")
        for _ in range(measured):
            await (channel.receive_into(buffer) if size == BULK else channel.receive())
    return (spent("b") - began) / count


def run(options):
    with Fabric() as fabric, hosts_with_cards(fabric, late_completions=False) as hosts:
        # Spinning is spare time, not cost.
        a, b = pair(*hosts, MANAGEMENT, rails=["mlx5_1"], rdma="require", spin=0, quiet=True)
        costs = {}
        for size, count in (64, 1_000_000), (BULK, 4000):
            b.job.send(("apply", (receive, size, count), {}))
            costs[size] = a.apply(send, size, count), b.job.receive()
    for end, small, bulk in zip(("sender", "receiver"), costs[64], costs[BULK], strict=True):
        yield Row(f"{end}, each 64 B message", f"{small * 1e6:.2f} µs")
        share = bulk / (BULK / LINE_RATE)
        yield Row(
            f"{end}, each GiB of 4 MiB zero-copy messages",
            f"{bulk * 256e3:.0f} ms",
            "one core at 100 Gb/s",
            f"{share:.0%} of it",
            "at most 40%",
            share <= 0.4,
        )
