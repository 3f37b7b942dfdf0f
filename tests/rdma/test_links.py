"""Links on TCP, and on the stand-in with all C under ASan and UBSan."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from messenger.transports.tcp import TcpLink
from tests import conformance
from tests.standin import with_memlock

from .scenarios import SCENARIOS


@pytest.mark.parametrize("check", conformance.CHECKS)
async def test_tcp_conforms(check):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dialled = socket.create_connection(listener.getsockname())
        links = TcpLink(dialled), TcpLink(listener.accept()[0])
    try:
        async with trio.open_nursery() as nursery:
            for link, dialler in zip(links, (True, False), strict=True):
                nursery.start_soon(conformance.run, check, link, dialler)
    finally:
        for link in links:
            link.close()


@pytest.mark.standin
@pytest.mark.parametrize(
    ("arguments", "options"), SCENARIOS, ids=[":".join(arguments) for arguments, _ in SCENARIOS]
)
def test_on_the_standin(fabric, arguments, options):
    command = [sys.executable, "-m", "tests.rdma.scenarios", *arguments]
    if "memlock" in options:
        command = with_memlock(options["memlock"], command)
    environment = fabric.environment("a", sanitize=True, **options)
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=100)
