"""This code against the release: they talk to each other, and its programs still run."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import permutations
from pathlib import Path

import pytest

import messenger

from ..authority import Authority

pytestmark = [pytest.mark.release, pytest.mark.timeout(600)]
PEER = Path(__file__).with_name("peer.py")
HERE = Path(messenger.__file__).parents[1]
SECRET = {"secret": "the same in both releases"}
EXPECTED = {
    "channels": ({"end": "closed"}, {"end": "closed"}),
    "values": ({"end": "closed"}, {"end": "closed"}),
    "memory": ({"end": "closed"}, {"end": "closed"}),
    "calls": ({"end": "closed"}, {"raised": ["KeyError", "'missing'"]}),
    "daemons": ({"in_order": True}, {"in_order": True}),
}


def using(site):
    return os.environ | {"PYTHONPATH": str(site)}


@contextmanager
def start_both(sites, work, options):
    """The listener and the dialler. `sites` and `options` are by role."""
    with ExitStack() as stack:

        def start(role, address):
            command = [sys.executable, PEER, role, work, address, json.dumps(options[role])]
            process = subprocess.Popen(command, env=using(sites[role]), stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        listener = start("listener", "127.0.0.1:0")
        yield listener, start("dialler", listener.stdout.readline().strip())


def check_talk(release, work, released, secret, ours):
    sites = {"listener": HERE, "dialler": HERE} | {released: release.site}
    options = {role: secret | ({} if role == released else ours) for role in sites}
    with start_both(sites, work, options) as (listener, dialler):
        for process in dialler, listener:
            assert process.wait(60) == 0
        reports = [json.load(process.stdout) for process in (listener, dialler)]
    for report, site, expected in zip(reports, sites.values(), EXPECTED[work], strict=True):
        assert Path(report.pop("code")).parents[1] == site
        assert report == expected | {"encrypted": bool(secret)}


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("released", ["listener", "dialler"])
@pytest.mark.parametrize("work", EXPECTED)
def test_it_talks_to_the_release(release, work, released, encrypted):
    check_talk(release, work, released, SECRET if encrypted else {}, {})


def certificates(folder, name):
    return {setting: str(path) for setting, path in Authority().files(folder, name).items()}


@pytest.mark.parametrize(("released", "ours"), [*permutations(["listener", "dialler"])])
def test_with_certificates_too_it_uses_the_secret(release, released, ours, tmp_path):
    check_talk(release, "channels", released, SECRET, certificates(tmp_path, ours))


@pytest.mark.parametrize(
    ("released", "ours", "code"),
    [("listener", "dialler", "certificate_missing"), ("dialler", "listener", "secret_missing")],
)
def test_with_certificates_alone_the_dialler_is_told(
    release, released, ours, code, tmp_path, capfd
):
    sites = {ours: HERE, released: release.site}
    options = {ours: certificates(tmp_path, ours), released: SECRET}
    with start_both(sites, "channels", options) as (_, dialler):
        assert dialler.wait(60) == 1
    assert re.search(rf"ConnectError: .*\[{code}\]\. Give both ends", capfd.readouterr().err)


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
