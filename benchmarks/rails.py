"""Striping, urgency and failover, on TCP rails between network namespaces."""

import socket
import statistics
import time
from dataclasses import replace

import trio

from tests.lab import guest
from tests.namespaces import MANAGEMENT, SUBNETS, two_hosts
from tests.puppet import pair

from .report import Row, bounded, ratio

MIB = 1 << 20
RAILS = ["eth1", "eth2"]


async def sink(protocol, seconds):
    with socket.socket(proto=protocol) as listener:
        listener.bind(("0.0.0.0", 0))
        listener.listen()
        guest.send(listener.getsockname()[1])
        sock, buffer = listener.accept()[0], bytearray(MIB)

        def read_for(seconds):
            began, total = time.monotonic(), 0
            while (now := time.monotonic()) < began + seconds:
                total += sock.recv_into(buffer)
            return total / (now - began) / 1e6

        read_for(1)
        return read_for(seconds)


async def source(protocol, address):
    with socket.socket(proto=protocol) as sock:
        sock.connect(address)
        data = bytes(4 * MIB)
        for _ in range(100_000):
            if sock.send(data, socket.MSG_NOSIGNAL) < len(data):
                break
    await guest.receive()


def plain_socket(a, b, card, seconds, protocol=0):
    receiver = b.start(sink, protocol, seconds)
    sender = a.start(source, protocol, (f"{SUBNETS[card]}.2", receiver.receive()))
    speed = receiver.result()
    sender.kill()
    return speed


def puppets(hosts, rails=RAILS):
    a, b = pair(*hosts, MANAGEMENT, rails=rails, quiet=True)
    for end in a, b:
        end.until("tcp", "active", len(rails))
        end.until("tcp", "standby", 1)
    return a, b


def striping(rates, seconds):
    title = f"4 MiB messages on rails of {' and '.join(f'{rate} Mb/s' for rate in rates)}"
    with two_hosts() as hosts:
        for card, rate in zip(RAILS, rates, strict=True):
            hosts[0].limit(card, f"{rate}mbit")
        total = sum(plain_socket(*hosts, card, seconds) for card in (1, 2))
        for host in hosts:
            host.sh("ip mptcp limits set subflows 2 add_addr_accepted 2")
        hosts[1].sh(f"ip mptcp endpoint add {SUBNETS[2]}.2 dev eth2 signal")
        mptcp = plain_socket(*hosts, 1, seconds, socket.IPPROTO_MPTCP)
        a, b = puppets(hosts)
        a.pour([4 * MIB])
        first, began = b.received(more=20), time.monotonic()
        count = b.received(more=int(seconds * total / 4)) - first
        ours = count * 4 * MIB / (time.monotonic() - began) / 1e6
    yield ratio(title, ours, "sum of the rails", total, "MB/s", 0.9)
    yield ratio(title, ours, "MPTCP", mptcp, "MB/s")


async def answer_urgently(puppet):
    async def take():
        await bulk.receive()
        await bulk.send("held")

    bulk, urgent = [await puppet.connection.accept_channel() for _ in range(2)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(take)
        async for message in urgent:
            await urgent.send(message)


async def ask_urgently(puppet):
    async def ask():
        for _ in range(10_000):
            await trio.sleep(0.005)
            began = time.perf_counter()
            await urgent.send(b"now")
            await urgent.receive()
            times.append(time.perf_counter() - began)

    times, bulk = [], await puppet.connection.open_channel("bulk")
    urgent = await puppet.connection.open_channel("urgent", priority=1)
    await bulk.send(bytes(1 << 30))
    async with urgent, trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        await bulk.receive()
        loaded = len(times)
        await trio.sleep(4)
        nursery.cancel_scope.cancel()
    return [statistics.quantiles(part, n=100) for part in (times[:loaded], times[loaded:])]


def urgency():
    with two_hosts() as hosts:
        hosts[0].limit("eth1", "1000mbit")
        a, b = puppets(hosts, ["eth1"])
        b.job.send(("apply", (answer_urgently,), {}))
        loaded, idle = a.apply(ask_urgently)
    title = "urgent round trip beside a 1 GiB message on 1 Gb/s"
    yield Row(f"{title}, median", f"{loaded[49] * 1e3:.2f} ms", f"idle: {idle[49] * 1e3:.2f}")
    yield replace(
        bounded(f"{title}, p99", loaded[98] * 1e3, "ms", 10), against=f"idle: {idle[98] * 1e3:.2f}"
    )


async def until_it_carries(puppet, netdev):
    def sent():
        return sum(r.bytes_sent for r in puppet.connection.statistics().rails if r.netdev == netdev)

    before = sent()
    with trio.fail_after(60):
        while sent() == before:  # noqa: ASYNC110 (payload raises no event)
            await trio.sleep(0.005)


def failover(fault, cure):
    """The longest pause in delivery, and how soon the healed rail carries payload."""
    with two_hosts() as hosts:
        for card in RAILS:
            hosts[0].limit(card, "1000mbit")
        a, b = puppets(hosts)
        a.pour([16 << 10, 256 << 10])
        b.received(more=1000)
        b.longest_pause()
        fault(hosts)
        a.until("tcp", "down", 1)
        b.received(more=2000)
        pause, began = b.longest_pause(), time.monotonic()
        cure(hosts)
        a.apply(until_it_carries, "eth1")
        return pause * 1e3, time.monotonic() - began


def run(options):
    for rates in (1000, 1000), (1000, 250):
        yield from striping(rates, 3 * options.seconds)
    yield from urgency()
    for title, most, fault, cure in [
        (
            "the sender's link goes down",
            50,
            lambda h: h[0].sh("ip link set eth1 down"),
            lambda h: h[0].sh("ip link set eth1 up"),
        ),
        (
            "the receiver's link goes down",
            50,
            lambda h: h[1].sh("ip link set eth1 down"),
            lambda h: h[1].sh("ip link set eth1 up"),
        ),
        (
            "a link drops everything",
            500,
            lambda h: [x.drop("iifname eth1") for x in h],
            lambda h: [x.heal() for x in h],
        ),
    ]:
        pauses, returns = zip(*(failover(fault, cure) for _ in range(options.repeat)), strict=True)
        yield bounded(f"longest pause when {title}", max(pauses), "ms", most)
        yield bounded("until that rail carries payload again", max(returns), "s", 3)
