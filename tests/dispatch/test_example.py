"""examples/store.py."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

STORE = [sys.executable, Path(__file__).parents[2] / "examples" / "store.py"]


def test_one_command_runs_it_all_and_loses_a_daemon():
    output = subprocess.check_output([*STORE, "--grace", "1.5"], text=True, timeout=60)
    assert output.splitlines() == [
        "map 1: osd.0 osd.1 osd.2",
        "map 2: osd.0 osd.1",
        "50 of 50 objects read back",
    ]


def test_each_role_starts_apart(tmp_path):
    secret = tmp_path / "secret"
    secret.touch(0o600)
    secret.write_text(os.urandom(32).hex())
    command = [*STORE, "--secret-file", secret, "--grace", "10"]
    with ExitStack() as stack:

        def start(*arguments):
            arguments = [*command, *arguments, "--listen", "127.0.0.1:0"]
            process = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        monitor = start("mon").stdout.readline().split()[-1]
        for number in range(3):
            start(f"osd.{number}", "--monitor", monitor)
        client = [*command, "client.0", "--monitor", monitor]
        assert "50 of 50" in subprocess.check_output(client, text=True, timeout=60)
