"""What a job can call, inside a guest."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import trio

from . import wire

HOST = os.environ.get("HOST")
"""Which guest this is: "a" or "b"."""
FABRICS = Path(__file__).parent / "fabrics"
pipe = -1  # to the agent, which sets it in each job


def send(value):
    """Tell the test something. It arrives at `job.receive()`."""
    wire.write(pipe, ("message", value))


def receive_blocking():
    """Wait for the test's next `job.send()`."""
    return wire.read(pipe)


async def receive():
    await trio.lowlevel.wait_readable(pipe)
    return wire.read(pipe)


def shell(script):
    """Run bash, with the fabric's functions, to the first error. Returns status and output."""
    prelude = f"set -e; . {FABRICS}/common.sh; [ ! -e /run/fabric ] || . /run/fabric\n"
    done = subprocess.run(
        ["bash", "-c", prelude + script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return done.returncode, done.stdout


def cli(arguments, environment):
    """Run the `messenger` command in this process. Returns its exit status."""
    from messenger.cli import main

    os.environ.update(environment)
    sys.argv = ["messenger", *arguments]
    try:
        return main() or 0
    except SystemExit as exit:
        return exit.code or 0


def become_nobody(memlock):
    """Give up root, and keep `memlock` bytes of locked memory. Import what you need first."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)


def counters(pattern):
    return {path.name: int(path.read_text()) for path in Path("/sys/class").glob(pattern)}
