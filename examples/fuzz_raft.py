"""Search raft.py for a bug, shrink the schedule that shows it, and print its timeline.

python examples/fuzz_raft.py                      # finds nothing in 1,000 schedules
python examples/fuzz_raft.py --bug stale-read
"""

import argparse
import logging
import sys
from functools import partial

import trio
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from raft import BUGS, NODES, History, serve

from messenger.testing import Fabric, Stuck, strategies


def simulate(faults, seed, bug=None):
    """One run, which raises if Raft breaks a promise."""
    fabric, history = Fabric(seed, jitter=0.01), History()
    for name in NODES:
        fabric.host(name).start(partial(serve, history, bug))

    async def main():
        await fabric.play(faults)
        history.grown = trio.Event()
        await history.grown.wait()  # all has healed, so it must commit again

    fabric.run(main, limit=60)


SCHEDULES = strategies.fault_schedules(NODES, kinds=[*strategies.NETWORK_FAULTS, "crash", "pause"])


def search(test, examples, phases=(Phase.generate, Phase.shrink)):
    """Give `test` schedules and seeds, until it fails."""
    options = settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )

    @options
    @given(SCHEDULES, st.integers(0, 255))
    def raft(faults, seed):
        test(faults, seed)

    raft()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search for a bug in Raft.")
    parser.add_argument("--bug", choices=BUGS, help="plant this one")
    parser.add_argument("--examples", type=int, help="schedules to try (1000, or 10000 with a bug)")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    examples = arguments.examples or (10_000 if arguments.bug else 1000)
    try:
        search(partial(simulate, bug=arguments.bug), examples)
    except (AssertionError, Stuck) as error:
        print(f"Found a bug: {error}", *error.__notes__, sep="\n")
        sys.exit(1)
    print(f"No bug found in {examples} schedules.")
