"""examples/store.py."""

import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest
import trio

import messenger
from examples import store
from messenger._runtime.tasks import open_background

from ..support import MIB, simulated

STORE = [sys.executable, Path(__file__).parents[2] / "examples" / "store.py"]


def test_one_command_runs_it_all():
    output = subprocess.check_output(STORE, text=True, timeout=60)
    assert output.splitlines() == [
        "map 1: osd.0 osd.1 osd.2",
        "map 2: osd.0 osd.1",
        "map 3: osd.0 osd.1 (osd.2)",
        "map 4: osd.0 osd.1 osd.2",
        "osd.2 is back, and holds 50 objects",
        "50 of 50 objects read back",
        "a client that poses as osd.1 is refused: certificate_wrong_name",
    ]


def test_each_role_starts_apart_and_a_killed_daemon_returns(tmp_path):
    def cli(*arguments):
        command = [sys.executable, "-m", "messenger", *arguments]
        return subprocess.check_output(command, text=True, timeout=60, cwd=tmp_path)

    cli("cert", "init", ".")
    cli("cert", "issue", ".", "mon", "osd.0", "osd.1", "osd.2", "client.0")
    command = [*STORE, "--certificates", tmp_path]
    with ExitStack() as stack:

        def start(*arguments):
            arguments = [*command, *arguments, "--listen", "127.0.0.1:0", "127.0.0.2:0"]
            process = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process, process.stdout.readline().split()[-1]

        monitor, address = start("mon", "--grace", "600")
        daemons = [start(f"osd.{number}", "--monitor", address)[0] for number in range(3)]
        client = [*command, "client.0", "--monitor", address]
        assert "50 of 50" in subprocess.check_output(client, text=True, timeout=60)
        daemons[0].kill()
        assert [monitor.stdout.readline() for _ in range(2)][1] == "map 2: osd.1 osd.2\n"
        _, returned = start("osd.0", "--monitor", address)
        assert [monitor.stdout.readline() for _ in range(2)][1] == "map 4: osd.0 osd.1 osd.2\n"
        files = "--certificate-file=client.0.crt", "--key-file=client.0.key", "--ca-file=ca.crt"
        assert '"objects": 50' in cli("call", returned, "status", *files)


@asynccontextmanager
async def open_store(open_role, monitor):
    async def run(name, task_status):
        async with open_role(name) as m:
            role = store.Monitor(m) if name == "mon" else store.Daemon(m, monitor(roles))
            roles[name] = m, role
            task_status.started()
            await role.run(60)

    roles = {}
    async with open_background() as nursery:
        for name in "mon", "osd.0", "osd.1", "osd.2":
            await nursery.start(run, name)
        async with open_role("client.0") as m, store.open_client(m, monitor(roles)) as client:
            yield client, roles, lambda name: nursery.start(run, name)


def open_simulated_store(fabric):
    def open_role(name):
        return fabric.host(name).open_messenger(name, listen=f"{fabric.host(name).address}:1")

    return open_store(open_role, lambda roles: "mon:1")


@simulated
async def test_only_a_daemon_may_replicate(fabric, capsys):
    async with open_simulated_store(fabric) as (client, _, _):
        await client.request("key", b"true")
        for name in client.map.osds:
            await client.dispatcher.send(name, store.Copy("key", b"forged"))
            await client.dispatcher.send(name, store.Map(99, {}))
        assert await client.request("key") == b"true"
    assert "Copy from client.0: PermissionError" in capsys.readouterr().err


@pytest.mark.parametrize("downtime", [0, 0.5, 20])
@simulated(networks=["tcp"], bandwidth=1e6)
async def test_daemons_that_restart_in_turn_lose_no_write(fabric, downtime):
    async with open_simulated_store(fabric) as (client, roles, start):
        for turn, name in enumerate(["osd.0", "osd.1", "osd.2"]):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(
                    store.write_all, client, range(20 * turn, 20 * turn + 20), 50_000
                )
                await trio.sleep(0.5)
                fabric.host(name).restart()
                await trio.sleep(downtime)
                await start(name)
            latest = roles[name][0].incarnation
            await client.until(
                lambda n=name, i=latest: (
                    n in client.map.ready() and client.map.osds[n].incarnation == i
                )
            )
        expected = {f"object-{n}": store.contents(n, 50_000) for n in range(60)}
        assert all(roles[name][1].objects == expected for name in client.map.osds)


@pytest.mark.slow
async def test_it_takes_500_writes_of_4_mib_at_once():
    """To ten keys, or the replicas would hold 6 GiB."""

    def open_role(name):
        return messenger.open_messenger(name, listen="127.0.0.1:0")

    data = store.contents(7, 4 * MIB)
    async with open_store(open_role, lambda roles: roles["mon"][0].address) as (client, roles, _):
        async with trio.open_nursery() as nursery:
            for number in range(500):
                nursery.start_soon(client.request, f"object-{number % 10}", data)
        assert next(client.numbers) == 500, "some had to be made again"
        assert all(list(roles[name][1].objects.values()) == [data] * 10 for name in client.map.osds)
