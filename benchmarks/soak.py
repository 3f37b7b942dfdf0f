"""Ten minutes of random faults with 32 peers: python -m benchmarks.soak [MINUTES]. Needs root.

Peers send numbered messages to a hub that echoes them, over three cards between two network
namespaces, and now and then close or abort and start again. It fails if a message is wrong or
missing, or if memory or descriptors grow.
"""

import ctypes
import gc
import logging
import os
import statistics
import sys
import time
from random import Random

import trio

import messenger
from tests.lab import guest
from tests.namespaces import MANAGEMENT, two_hosts
from tests.support import SECRET, noise, transfer

from .scale import memory

PEERS = 32
DATA = noise(2 << 20)
OPTIONS = {"secret": SECRET, "window": 1 << 20, "encrypt": False}


async def answer_questions(counts):
    while await guest.receive():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the busiest moment so far would look like growth
        descriptors = len(os.listdir("/proc/self/fd"))
        guest.send((memory(), descriptors, sys.getallocatedblocks(), sum(counts)))


async def hub():
    async def echo(connection):
        try:
            async with connection, await connection.accept_channel() as channel:
                async for message in channel:
                    await channel.send(message)
        except messenger.ConnectionLost:
            pass  # the peer aborted, on purpose

    logging.disable(logging.WARNING)
    async with (
        messenger.open_messenger("hub", listen="0.0.0.0:6800", **OPTIONS) as m,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(answer_questions, [])
        guest.send("listening")
        async for connection in m:
            nursery.start_soon(echo, connection)


async def peer(number, counts):
    random, options = Random(number), OPTIONS | {"encrypt": number % 2 == 0}
    for _ in range(10_000):
        with trio.CancelScope() as life:
            async with messenger.open_messenger(f"peer.{number}", **options) as m:
                try:
                    connection = await m.connect(f"{MANAGEMENT}:6800")
                except messenger.ConnectError:
                    await trio.sleep(1)
                    continue
                channel = await connection.open_channel("soak")
                for _ in range(random.randrange(10, 200)):
                    sizes = random.choices(
                        [0, 100, 5000, 100_000, len(DATA)], [5, 5, 5, 2, 0.2], k=8
                    )
                    messages = [[counts[number] + n, DATA[:size]] for n, size in enumerate(sizes)]
                    with trio.fail_after(55):
                        await transfer(channel, channel, messages)
                    counts[number] += len(messages)
                    await trio.sleep(random.random() / 2)
                if random.random() < 0.3:
                    life.cancel()


async def crowd():
    logging.disable(logging.WARNING)
    counts = [0] * PEERS
    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer_questions, counts)
        for number in range(PEERS):
            nursery.start_soon(peer, number, counts)


def inflict(random, host):
    cards = random.sample(["eth0", "eth1", "eth2"], random.choice([1, 1, 2, 3]))
    kind = random.choice(["down", "drop", "reset", "slow"])
    for card in cards:
        match kind:
            case "down":
                host.sh(f"ip link set {card} down")
            case "slow":
                host.limit(card, "2mbit")
            case _:
                verdict = "drop" if kind == "drop" else "reject with tcp reset"
                host.drop(f"iifname {card} meta l4proto tcp", verdict)
    time.sleep(random.uniform(0.1, 4))
    for card in cards:
        host.sh(f"ip link set {card} up; tc qdisc del dev {card} root 2>/dev/null || true")
    if kind in ("drop", "reset"):
        host.heal()
    time.sleep(random.uniform(0.1, 4))


def main(minutes):
    random, samples = Random(0), {"hub": [], "peers": []}
    with two_hosts() as hosts:
        jobs = {"hub": hosts[1].start(hub)}
        jobs["hub"].receive()
        jobs["peers"] = hosts[0].start(crowd)
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            inflict(random, random.choice(hosts))
            for name, job in jobs.items():
                job.send("how are you?")
                samples[name].append(job.receive())
    print(f"{len(samples['hub'])} faults, {samples['peers'][-1][-1]:,} messages echoed intact")
    flat = True
    for name, series in samples.items():
        quarter = len(series) // 4  # the first is warm-up
        for column, (what, unit) in enumerate(
            [("MiB", 1 << 20), ("descriptors", 1), ("objects", 1)]
        ):
            early, late = (
                statistics.median(sample[column] / unit for sample in part)
                for part in (series[quarter : 2 * quarter], series[-quarter:])
            )
            print(f"{name}: {early:.0f} {what} in the second quarter, {late:.0f} in the last")
            flat &= late <= 1.15 * early
    print("flat" if flat else "GROWING")
    return 0 if flat else 1


if __name__ == "__main__":
    from benchmarks import soak  # so that the jobs' functions have a module to be found in

    sys.exit(soak.main(float(sys.argv[1]) if sys.argv[1:] else 10))
