"""This code against the release: they talk to each other, and its programs still run."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import messenger

pytestmark = [pytest.mark.release, pytest.mark.timeout(600)]
PEER = Path(__file__).with_name("peer.py")
HERE = Path(messenger.__file__).parents[1]
EXPECTED = {
    "channels": ({"end": "closed"}, {"end": "closed"}),
    "values": ({"end": "closed"}, {"end": "closed"}),
    "memory": ({"end": "closed"}, {"end": "closed"}),
    "calls": ({"end": "closed"}, {"raised": ["KeyError", "'missing'"]}),
    "daemons": ({"in_order": True}, {"in_order": True}),
}


def using(site):
    return os.environ | {"PYTHONPATH": str(site)}


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("released", ["listener", "dialler"])
@pytest.mark.parametrize("work", EXPECTED)
def test_it_talks_to_the_release(release, work, released, encrypted):
    options = json.dumps({"secret": "the same in both releases"} if encrypted else {})
    sites = {"listener": HERE, "dialler": HERE} | {released: release.site}
    with ExitStack() as stack:

        def start(role, address):
            command = [sys.executable, PEER, role, work, address, options]
            process = subprocess.Popen(command, env=using(sites[role]), stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        listener = start("listener", "127.0.0.1:0")
        dialler = start("dialler", listener.stdout.readline().strip())
        for process in dialler, listener:
            assert process.wait(60) == 0
        reports = [json.load(process.stdout) for process in (listener, dialler)]
    for report, site, expected in zip(reports, sites.values(), EXPECTED[work], strict=True):
        assert Path(report.pop("code")).parents[1] == site
        assert report == expected | {"encrypted": encrypted}


EXAMPLES = {
    "demo.py": ([], 0, "'written': 100000000"),
    "fuzz_replication.py": ([], 1, "kind='restart'"),
    "kv.py": ([], 0, "scanned fruit/pear 10\nthe server raised KeyError"),
    "store.py": (["--grace", "1.5"], 0, "50 of 50 objects read back"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_release_s_example_runs_on_this_code(release, name, tmp_path):
    examples = release.source / "examples"
    assert {path.name for path in examples.glob("*.py")} == set(EXAMPLES)
    arguments, status, expected = EXAMPLES[name]
    command = [sys.executable, examples / name, *arguments]
    done = subprocess.run(command, env=using(HERE), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and expected in done.stdout, done.stdout + done.stderr
