"""Beside other libraries, over loopback TCP."""

import functools
import importlib.util
import os
import statistics
import subprocess
import sys
from contextlib import contextmanager

from . import peers
from .harness import BULK, SMALL, run_once
from .report import Row, ratio

SIZES = [4**power for power in range(3, 13)]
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
    ucxx = {peers.UcxxPolling: 1} if importlib.util.find_spec("ucxx") else {}
    rivals = {peers.UvloopStream: 1, peers.RawSocket: 1, peers.TrioStream: None}
    yield from compare("64 B round trip, median", "rtt", SMALL, "rtt_p50_us", "µs", rivals)
    rivals = {peers.ZmqBlocking: 1, peers.UvloopStream: None}
    yield from compare("64 B messages", "rate", SMALL, "rate_per_s", "/s", rivals)
    rivals = {peers.RawSocket: 0.85, peers.ZmqBlocking: 1, **ucxx}
    yield from compare("4 MiB messages", "rate", BULK, "mb_per_s", "MB/s", rivals)
    yield from compare(
        "RPC, plain handler", "rpc", SMALL, "rpc_per_s", "/s", {peers.UvloopStream: 1}
    )
    title, rivals = "RPC, async handler and deadline", {peers.Grpc: 7}
    yield from compare(title, "rpc", SMALL, "rpc_per_s", "/s", rivals, ours=peers.MessengerAsync)


def encryption(options):
    kinds = [peers.MessengerEncrypted, peers.Messenger]
    sealed, plain = medians(kinds, "rate", BULK, "mb_per_s", options).values()
    yield ratio("4 MiB messages", sealed, "plain", plain, "MB/s", round(min(1000 / plain, 0.5), 2))
    sealed, plain = medians(kinds, "rtt", SMALL, "rtt_p50_us", options).values()
    yield ratio("64 B round trip", sealed, "plain", plain, "µs", lower_is_better=True)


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


def plot(options):
    from matplotlib import pyplot

    kinds = [
        peers.Messenger,
        peers.RawSocket,
        peers.ZmqBlocking,
        peers.UvloopStream,
        peers.TrioStream,
    ]
    points = {size: medians(kinds, "rate", size, "mb_per_s", options) for size in SIZES}
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for kind in kinds:
        speeds = [points[size].get(kind) for size in SIZES]
        axes.loglog(SIZES, speeds, ".-", label=kind.name, linewidth=3 if kind is kinds[0] else 1)
    axes.set(xlabel="message size (bytes)", ylabel="MB/s", title="One way, over loopback TCP")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(options.plot, dpi=110)
    for size, figures in points.items():
        best = max(figures.keys() - kinds[:1], key=figures.get)
        yield ratio(f"{size:,} B", figures[kinds[0]], best.name, figures[best], "MB/s")
