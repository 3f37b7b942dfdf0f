"""Our own processor time on RDMA, with the stand-in playing the card."""

import statistics
import time

from tests import pages
from tests.namespaces import MANAGEMENT
from tests.puppet import pair
from tests.rdma.hosts import hosts_with_cards
from tests.standin import Fabric

from .report import Row

GIB, BULK, LINE_RATE = 1 << 30, 4 << 20, 100e9 / 8
PAGE, BATCH, RAILS = 32 << 10, 2048, 8


def spent(host):
    """This process's time, less what the card would do, plus what its firmware would cost us."""
    fabric = Fabric.current()
    cards = [fabric.card(host, f"mlx5_{n}") for n in range(1, 1 + RAILS)]
    return time.process_time() + sum(card.charged_ns - card.copy_ns for card in cards) / 1e9


async def spent_so_far(_, host):
    return spent(host)


async def open_channel(puppet, is_sender):
    opening = puppet.connection.open_channel if is_sender else puppet.connection.accept_channel
    puppet.bench = await (opening("bench") if is_sender else opening())
    puppet.buffer = puppet.m.allocate(BULK)


async def send(puppet, size, count, in_place):
    channel = puppet.bench
    send, message = (channel.send_from, puppet.buffer) if in_place else (channel.send, bytes(size))
    for _ in range(count):
        await send(message)
    await channel.flush()


async def receive(puppet, count, in_place):
    channel = puppet.bench
    for _ in range(count):
        await (channel.receive_into(puppet.buffer) if in_place else channel.receive())


def messages(size, in_place):
    def work(a, b, count):
        b.job.send(("apply", (receive, count, in_place), {}))
        a.apply(send, size, count, in_place)
        b.job.receive()

    return work


def transfers(call):
    def work(a, _, count):
        for _ in range(count):
            a.apply(pages.transfer, call, *(pages.choose(a, PAGE, BATCH) for _ in "ab"), PAGE)

    return work


def cost(ends, work, count):
    """Seconds at each end, for one of `count`."""
    for measured in count // 4, count:
        began = [end.apply(spent_so_far, host) for end, host in zip(ends, "ab", strict=True)]
        work(*ends, measured)
    ended = [end.apply(spent_so_far, host) for end, host in zip(ends, "ab", strict=True)]
    return [(after - before) / count for before, after in zip(began, ended, strict=True)]


# The size of one, and which end is a and which b.
WORKS = {
    "4 MiB, send_from and receive_into": (messages(BULK, True), BULK, "sender", "receiver"),
    "4 MiB, send and receive": (messages(BULK, False), BULK, "sender", "receiver"),
    "pages of 32 KiB, read": (transfers("read"), PAGE * BATCH, "reader", "owner"),
    "pages of 32 KiB, written": (transfers("write"), PAGE * BATCH, "writer", "owner"),
}


def connect(hosts, rails):
    # Spinning is spare time, not cost.
    names = [f"mlx5_{n}" for n in range(1, 1 + rails)]
    a, b = ends = pair(*hosts, MANAGEMENT, rails=names, rdma="require", spin=0, quiet=True)
    for end in ends:
        end.until("rdma", "active", rails)
        end.apply(open_channel, end is a)
    pages.share(a, b, 2 * PAGE * BATCH)
    return ends


def cost_of_a_gib(few, many, work, size, options):
    """For each end, with few rails and with many. They take turns."""
    count = int(4 * GIB * options.seconds) // size
    runs = [cost(few, work, count) + cost(many, work, count) for _ in range(options.repeat)]
    medians = [statistics.median(each) * GIB / size for each in zip(*runs, strict=True)]
    return zip(medians[:2], medians[2:], strict=True)


def run(options):
    with (
        Fabric() as fabric,
        hosts_with_cards(fabric, count=RAILS, late_completions=False) as hosts,
        Fabric() as other,
        hosts_with_cards(other, count=RAILS, late_completions=False) as other_hosts,
    ):
        few, many = connect(hosts, 1), connect(other_hosts, RAILS)
        small = cost(few, messages(64, False), 1_000_000)
        for end, seconds in zip(("sender", "receiver"), small, strict=True):
            yield Row(f"64 B message, {end}", f"{seconds * 1e6:.2f} µs")
        for name, (work, size, *roles) in WORKS.items():
            costs = cost_of_a_gib(few, many, work, size, options)
            for role, (one, all_) in zip(roles, costs, strict=True):
                yield Row(
                    f"Each GiB as {name}, {role}",
                    f"{RAILS} rails: {all_ * 1e3:.0f} ms",
                    f"1 rail: {one * 1e3:.0f} ms, {one * LINE_RATE / GIB:.0%} of a core at 100G",
                    f"{all_ / one:.2f}x",
                    "at most 1.25x",
                    all_ <= 1.25 * one,
                )
