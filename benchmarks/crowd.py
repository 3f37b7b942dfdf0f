"""A server with a thousand peers on two RDMA rails, on the stand-in."""

import statistics
from contextlib import ExitStack

from tests.rdma import crowd
from tests.rdma.hosts import hosts_with_cards
from tests.standin import Fabric, with_memlock
from tests.support import KIB, MIB

from .report import Row, bounded, ratio

PEERS, BUSY = 1000, 16
SIZES = {"16 KiB": 16 * KIB, "256 KiB": 256 * KIB, "4 MiB": 4 * MIB}


def start(stack, count, memlock=None):
    fabric = stack.enter_context(Fabric())
    hosts = stack.enter_context(hosts_with_cards(fabric, late_completions=False))
    if memlock:
        hosts[1].env = fabric.environment("b", memlock=memlock)
        hosts[1].prefix += with_memlock(memlock, [])
    return crowd.start(hosts, count, spin=0), range(count - BUSY, count)


def measure(ends, busy, size, seconds):
    a, b = ends
    a.load(busy, size)
    b.measure(seconds)
    result = b.measure(2 * seconds)
    a.load([], 0)
    while b.measure(0.1)[0]:
        pass
    return result


def run(options):
    with ExitStack() as stack:
        many, few = start(stack, PEERS), start(stack, BUSY)
        a, b = many[0]
        b.measure(3)
        yield bounded(
            f"Pinned for {sum(a.rdma_rails()):,} idle rails", b.pinned() / MIB, "MiB", 128
        )
        for name, size in SIZES.items():
            runs = [
                [measure(*each, size, options.seconds) for each in (many, few)]
                for _ in range(options.repeat)
            ]
            ours, alone = (statistics.median(run[n][0] for run in runs) / 1e6 for n in (0, 1))
            work = f"{BUSY} of {PEERS:,} peers send {name} messages"
            yield ratio(work, ours, "with no others", alone, "MB/s", 0.95)
            ours, alone = (max(run[n][1] for run in runs) / MIB for n in (0, 1))
            against = f"with no others: {alone:.0f}"
            yield bounded("The most pinned meanwhile", ours, "MiB", 128, against)
    with ExitStack() as stack:
        (a, b), busy = start(stack, PEERS, 8 * MIB)
        a.load(busy, 16 * KIB)
        b.measure(10 * options.seconds)
        rails = a.rdma_rails()
        on_rdma = sum(rails[peer] > 0 for peer in busy)
        explained = sum(count for reason, count in a.reasons().items() if reason.code == "memlock")
        yield Row(
            "With 8 MiB of memlock: busy peers on RDMA",
            f"{on_rdma} of {BUSY}",
            f"{explained} of the {rails.count(0)} on TCP say memlock",
            target="all",
            met=on_rdma == BUSY,
        )
