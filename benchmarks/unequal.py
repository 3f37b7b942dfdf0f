"""Four RDMA cards beside a slow one, in the simulator's virtual time."""

import logging

from tests.striping import measure, pages, round_trips, stream
from tests.support import KIB, MIB, SECRET

from .report import Row

RATIOS = (2, 4, 16, 100)
WORKS = {
    "16 KiB messages": (stream(16 * KIB, 96 * MIB), {}),
    "256 KiB messages": (stream(256 * KIB, 256 * MIB), {}),
    "1 MiB messages": (stream(MIB, 256 * MIB), {}),
    "4 MiB messages, encrypted": (stream(4 * MIB, 256 * MIB), {"secret": SECRET}),
    "32 MiB messages": (stream(32 * MIB, 384 * MIB), {}),
    "Pages of 32 KiB, read": (pages("read"), {}),
    "Pages of 32 KiB, written": (pages("write"), {}),
    "64 B round trips": (round_trips(64), {}),
    "4 KiB round trips": (round_trips(4 * KIB), {}),
    "4 KiB round trips beside bulk": (round_trips(4 * KIB, beside=256 * KIB), {}),
}


def run(_):
    logging.disable(logging.WARNING)
    for name, (work, options) in WORKS.items():
        alone = measure(work, 4, **options)
        gains = [measure(work, 4, ratio, **options) / alone for ratio in RATIOS]
        yield Row(
            f"{name}, with a fifth card at 1/{', 1/'.join(map(str, RATIOS))}",
            ", ".join(f"{gain:.2f}x" for gain in gains),
            f"without: {alone:,.0f} /s" if "trips" in name else f"without: {alone / 1e6:,.0f} MB/s",
            f"{min(gains):.2f}x",
            "0.95x",
            min(gains) >= 0.95,
        )
    logging.disable(logging.NOTSET)
