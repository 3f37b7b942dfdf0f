"""Ten minutes of random faults with 32 peers: python -m benchmarks.soak [MINUTES]. Needs root.

Peers send numbered messages to a hub that echoes them, between two network namespaces, and now and
then close or abort and start again. Most have three cards. Every fourth has one card, with delay.
Cards fail, the delay changes, the hub gets busy, and every socket is reset time after time.

It fails if a connection is lost, a peer stops making progress, a message is wrong or missing, or
memory or descriptors grow.
"""

import ctypes
import gc
import logging
import os
import statistics
import sys
import time
from dataclasses import dataclass, field
from random import Random

import trio

import messenger
from tests.lab import guest
from tests.namespaces import MANAGEMENT, two_hosts
from tests.release.peer import reset_sockets
from tests.support import SECRET, noise, transfer

from .cable import delayed_cable
from .scale import memory

PEERS = 32
DATA = noise(2 << 20)
OPTIONS = {"secret": SECRET, "window": 1 << 20, "encrypt": False}
NEAR_CARDS, FAR_CARD, FAR_SUBNET = ["eth0", "eth1", "eth2"], "eth3", "198.18.0"
STUCK = 55  # seconds, just under reconnect_timeout


@dataclass
class Progress:
    echoed: int = 0
    at: float = field(default_factory=time.monotonic)
    lost: str | None = None


async def obey(peers):
    """Carry out each order of the main process, and then report."""
    while order := await guest.receive():
        match order:
            case "be busy", seconds, pass_time:
                with trio.move_on_after(seconds):
                    while True:
                        time.sleep(pass_time)  # noqa: ASYNC251
                        await trio.lowlevel.checkpoint()
            case "reset", pauses:
                for pause in pauses:
                    reset_sockets()
                    await trio.sleep(pause)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the busiest moment so far would look like growth
        usage = memory(), len(os.listdir("/proc/self/fd")), sys.getallocatedblocks()
        failures = [
            f"peer.{number}: {each.lost or 'its progress has stopped'}"
            for number, each in enumerate(peers)
            if each.lost or time.monotonic() - each.at > STUCK
        ]
        guest.send((usage, sum(each.echoed for each in peers), failures))


async def hub():
    async def echo(connection):
        try:
            async with connection, await connection.accept_channel() as channel:
                async for message in channel:
                    await channel.send(message)
        except (messenger.ConnectionLost, trio.EndOfChannel):
            pass  # the peer aborted on purpose, or else it says that it lost the connection

    logging.disable(logging.WARNING)
    async with (
        messenger.open_messenger("hub", listen="0.0.0.0:6800", **OPTIONS) as m,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(obey, [])
        guest.send("listening")
        async for connection in m:
            nursery.start_soon(echo, connection)


async def talk(connection, random, progress):
    channel = await connection.open_channel("soak")
    for _ in range(random.randrange(10, 200)):
        sizes = random.choices([0, 100, 5000, 100_000, len(DATA)], [5, 5, 5, 2, 0.2], k=8)
        messages = [[progress.echoed + n, DATA[:size]] for n, size in enumerate(sizes)]
        await transfer(channel, channel, messages)
        progress.echoed, progress.at = progress.echoed + len(messages), time.monotonic()
        await trio.sleep(random.random() / 2)


async def peer(number, progress):
    random, is_far = Random(number), number % 4 == 0
    options = OPTIONS | {"encrypt": number % 3 == 0, "rails": FAR_CARD if is_far else NEAR_CARDS}
    address = f"{FAR_SUBNET}.2" if is_far else MANAGEMENT
    for _ in range(10_000):
        with trio.CancelScope() as life:
            try:
                async with messenger.open_messenger(f"peer.{number}", **options) as m:
                    await talk(await m.connect(f"{address}:6800"), random, progress)
                    if random.random() < 0.3:
                        life.cancel()
            except* messenger.ConnectError:
                await trio.sleep(1)
            except* messenger.ChannelBroken as group:
                progress.lost = str(group.exceptions[0])


async def crowd():
    logging.disable(logging.WARNING)
    peers = [Progress() for _ in range(PEERS)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(obey, peers)
        for number, progress in enumerate(peers):
            nursery.start_soon(peer, number, progress)


def break_cards(random, host):
    cards = random.sample([*NEAR_CARDS, FAR_CARD], random.choice([1, 1, 2, 4]))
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


def inflict(random, hosts, cable, jobs):
    """Inflict one round of faults, which may overlap, and return what each job then reports."""
    cable.delay = random.choice([0.001, 0.01, 0.01, 0.025, 0.05])
    busy = "be busy", random.uniform(1, 5), random.choice([0.01, 0.1, 0.5])
    storm = "reset", [random.choice([0.005, 0.03, 0.2]) for _ in range(random.randrange(1, 20))]
    for job, order in (jobs["hub"], busy), (jobs["peers"], storm):
        job.send(order if random.random() < 0.3 else "report")
    break_cards(random, random.choice(hosts))
    time.sleep(random.uniform(0.1, 4))
    return {name: job.receive() for name, job in jobs.items()}


def main(minutes):
    random, samples = Random(0), {"hub": [], "peers": []}
    with two_hosts() as hosts, delayed_cable(hosts, FAR_CARD, FAR_SUBNET, 0.01) as cable:
        jobs = {"hub": hosts[1].start(hub)}
        jobs["hub"].receive()
        jobs["peers"] = hosts[0].start(crowd)
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            reports = inflict(random, hosts, cable, jobs)
            for name, (usage, _, _) in reports.items():
                samples[name].append(usage)
            _, echoed, failures = reports["peers"]
            if failures:
                print(*failures, sep="\n")
                return 1
    print(f"{len(samples['hub'])} rounds of faults, {echoed:,} messages echoed intact")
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
