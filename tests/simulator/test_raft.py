"""The Raft example. Its long searches are in benchmarks/simulator.py."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings

from messenger.testing import Fault, check_determinism

EXAMPLES = Path(__file__).parents[2] / "examples"
SEEDS = range(400)


def in_turn(kind, hosts, at, lasting):
    return [Fault(at + n * lasting, kind, host, lasting=lasting) for n, host in enumerate(hosts)]


BUGS = {
    "stale-read": (in_turn("partition", "abc", 2, 2), "read . of . entries"),
    "unsynced-vote": ([Fault(0.35, "crash", host, lasting=0) for host in "abc"], "both lead term"),
    "commit-by-counting": (in_turn("partition", "abab", 0.4, 0.8), "has committed .* in place of"),
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("fuzz_raft")


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_few_faults_show_each_bug_and_do_no_harm_without_it(example, bug):
    faults, complaint = BUGS[bug]
    with pytest.raises(AssertionError, match=complaint):
        for seed in SEEDS:
            example.simulate(faults, seed, bug)
    example.simulate(faults, seed)


def test_the_correct_one_survives_and_repeats(example):
    @settings(max_examples=8, phases=[Phase.generate])
    @given(example.SCHEDULES)
    def survives(faults):
        check_determinism(example.simulate, faults, len(faults))

    survives()


def test_a_seed_repeats_in_another_process():
    program = """if True:
        from fuzz_raft import *
        from messenger.testing import Fault
        Fabric.run = lambda self, *a, run=Fabric.run, **k: (run(self, *a, **k), print(self.trace))
        kinds = "partition", "crash", "reset", "pause", "block_rdma"
        simulate([Fault(n / 2, kind, NODES[n % 3], card=1) for n, kind in enumerate(kinds)], 5)
    """
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(EXAMPLES)},
        )
        for seed in "12"
    )
    assert first == second and b"leads term" in first


def test_the_command_says_when_it_finds_nothing(tmp_path):
    command = [sys.executable, EXAMPLES / "fuzz_raft.py", "--examples", "3"]
    assert subprocess.check_output(command, cwd=tmp_path) == b"No bug found in 3 schedules.\n"
