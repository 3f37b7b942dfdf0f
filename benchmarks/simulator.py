"""What the simulator costs beside release 1, and how soon it finds the bugs of examples/raft.py."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from hypothesis import Phase

from tests.release.install import install

from .report import Row, ratio

HERE = Path(__file__).parent
COSTS = {
    "An idle minute of five fully connected hosts": 10,
    "Raft on three hosts, 5 s with no faults": 5,
    "The same for 30 s": 5,
}
SCHEDULES = 200


def measure_costs(**environment):
    command = [sys.executable, HERE / "simulator_costs.py"]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def costs(repeat):
    with tempfile.TemporaryDirectory() as folder:
        site = install(Path(folder)).site
        turns = [(measure_costs(), measure_costs(PYTHONPATH=str(site))) for _ in range(repeat)]
    for number, (work, target) in enumerate(COSTS.items()):
        ours, theirs = (1000 * median(turn[side][number] for turn in turns) for side in (0, 1))
        yield ratio(work, ours, "release 1", theirs, "ms", target, lower_is_better=True)


def hunt(example, bug):
    """Schedules and seconds until the first failure, seconds to shrink it, and the faults left."""
    began, tried, failures = time.perf_counter(), 0, []

    def test(faults, seed):
        nonlocal tried
        tried += 1
        try:
            example.simulate(faults, seed, bug)
        except AssertionError:
            failures.append((tried, time.perf_counter(), len(faults)))
            raise

    try:
        example.search(test, 10_000)
    except AssertionError:
        (count, found, _), (_, shrunk, left) = failures[0], failures[-1]
        return count, found - began, shrunk - found, left
    raise SystemExit(f"{bug} was not found")


def run(options):
    yield from costs(options.repeat)
    sys.path.insert(0, str(HERE.parent / "examples"))
    import fuzz_raft

    logging.disable(logging.WARNING)
    began = time.perf_counter()
    fuzz_raft.search(fuzz_raft.simulate, SCHEDULES, [Phase.generate])
    yield Row("Raft under faults", f"{SCHEDULES / (time.perf_counter() - began):.1f} examples/s")
    for bug in fuzz_raft.BUGS:
        hunts = [hunt(fuzz_raft, bug) for _ in range(options.repeat)]
        counts, finding, shrinking, left = zip(*hunts, strict=True)
        yield Row(
            f"Finding {bug}",
            f"{median(finding):.0f} s ({min(finding):.0f} to {max(finding):.0f}), "
            f"{median(counts):.0f} schedules; {median(shrinking):.0f} s to shrink it, "
            f"to {min(left)} to {max(left)} faults",
        )
    logging.disable(logging.NOTSET)
