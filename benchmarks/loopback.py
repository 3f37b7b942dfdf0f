"""Beside other libraries, over loopback TCP."""

import functools
import importlib.util
import os
import statistics
import subprocess
import sys
from contextlib import contextmanager

from . import peers
from .harness import BULK, CROWD, SMALL, run_once
from .report import Row, ratio

SPINNER = "import time\nend = time.monotonic() + 300\nwhile time.monotonic() < end: pass"


def medians(kinds, work, size, key, options):
    """The peers take turns, so that a noisy spell falls on all alike."""
    runs = {kind: [] for kind in kinds}
    for _ in range(options.repeat):
        for kind in kinds:
            result = run_once(kind, work, size, options.seconds)
            if isinstance(result, str):
                print(f"{kind.name}, {work}: {result}", file=sys.stderr)
            else:
                runs[kind].append(result[key])
    return {kind: statistics.median(values) for kind, values in runs.items() if values}


def contest(title, work, size, key, unit, targets, options, ours=peers.Messenger):
    figures = medians([ours, *targets], work, size, key, options)
    for kind, target in targets.items():
        if kind in figures:
            yield ratio(
                title,
                figures[ours],
                kind.name,
                figures[kind],
                unit,
                target,
                lower_is_better=work == "rtt",
            )
        else:
            yield Row(title, "", f"{kind.name}: did not run")


def run(options):
    compare = functools.partial(contest, options=options)
    trip = "rtt", SMALL, "rtt_p50_us", "µs"
    rivals = {peers.RawSocket: 1.25, peers.UvloopStream: None, peers.TrioStream: None}
    yield from compare("64 B round trip, median", *trip, rivals)
    rivals = {peers.TrioStream: 1}
    yield from compare("the same with spin=0", *trip, rivals, ours=peers.MessengerNoSpin)
    rivals = {peers.ZmqBlocking: 2.5, peers.UvloopStream: None}
    yield from compare("64 B messages", "rate", SMALL, "rate_per_s", "/s", rivals)
    ucxx = {peers.UcxxPolling: None} if importlib.util.find_spec("ucxx") else {}
    rivals = {peers.ZmqBlocking: 1, peers.RawSocket: 0.8, **ucxx}
    yield from compare("4 MiB messages", "rate", BULK, "mb_per_s", "MB/s", rivals)


def encryption(options):
    compare = functools.partial(contest, options=options, ours=peers.MessengerEncrypted)
    rival = peers.TlsSocket
    yield from compare("64 B round trip, median", "rtt", SMALL, "rtt_p50_us", "µs", {rival: 1.25})
    yield from compare("64 B messages", "rate", SMALL, "rate_per_s", "/s", {rival: None})
    yield from compare("4 MiB messages", "rate", BULK, "mb_per_s", "MB/s", {rival: 2})


def calls(options):
    compare = functools.partial(contest, key="rpc_per_s", unit="/s", options=options)
    title = "64 in flight, plain handler"
    yield from compare(title, "rpc", SMALL, targets={peers.UvloopStream: 1.75})
    title = "64 in flight, async handler and deadline"
    yield from compare(title, "rpc", SMALL, targets={peers.Grpc: 12}, ours=peers.MessengerAsync)
    title = "typed, through rpc.connect, plain handler"
    yield from compare(
        title, "rpc", SMALL, targets={peers.Messenger: 0.7}, ours=peers.MessengerTyped
    )
    title = "typed, through rpc.connect, async handler and deadline"
    rivals = {peers.MessengerAsync: 0.7, peers.Grpc: None}
    yield from compare(title, "rpc", SMALL, targets=rivals, ours=peers.MessengerTypedAsync)
    title = f"{CROWD} connections, each with a 4 KiB call in flight"
    yield from compare(title, "crowd", 4096, targets={peers.UvloopStream: 1})


def sizes(options):
    for size in (4096 << power for power in range(15)):
        title = f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
        yield from contest(title, "rate", size, "mb_per_s", "MB/s", {peers.RawSocket: 0.8}, options)


@contextmanager
def busy_cores(count):
    spinners = [subprocess.Popen([sys.executable, "-c", SPINNER]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def spinning(options):
    rivals = {peers.MessengerNoSpin: None}
    yield from contest(
        "64 B round trip, idle cores", "rtt", SMALL, "rtt_mean_us", "µs", rivals, options
    )
    with busy_cores(os.cpu_count()):
        rivals = {peers.MessengerNoSpin: 1}
        yield from contest(
            "the same, every core busy", "rtt", SMALL, "rtt_mean_us", "µs", rivals, options
        )
