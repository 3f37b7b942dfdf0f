"""`ping` and `doctor` work against any messenger, and do not disturb it."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys

import pytest
import trio

import messenger
from messenger import dispatch, rpc
from messenger._api.visit import become_visitor, send_ping
from messenger._runtime.tasks import open_background
from messenger.cli import doctor, ping
from messenger.testing import Fabric


@pytest.fixture(autouse=True)
def _a_sound_host(monkeypatch):
    monkeypatch.setattr(doctor, "_examine_host", lambda settings: [])


def visit(run, address):
    report = json.loads(run(f"ping {address} -c20 -i0 --json").stdout)
    assert report["latency"]["round_trips"] == 20
    run(f"doctor {address} --rdma off")
    run(f"doctor {address} {address} --rdma off")
    return report


PROGRAMS = {
    "idle": lambda m: trio.Event().wait(),
    "rpc": lambda m: rpc.serve(m, rpc.Service()),
    "dispatch": lambda m: dispatch.Dispatcher(m, {}).serve(),
}


@pytest.mark.parametrize("program", PROGRAMS)
async def test_any_program_answers_and_its_backlog_stays_empty(run, program):
    async with (
        messenger.open_messenger("daemon", listen="127.0.0.1:0", backlog=1) as daemon,
        open_background() as nursery,
    ):
        nursery.start_soon(PROGRAMS[program], daemon)
        assert (await trio.to_thread.run_sync(visit, run, daemon.address))["peer"] == "daemon"
        if program == "idle":
            async with messenger.open_messenger("client") as client:
                await client.connect(daemon.address)
                assert (await daemon.accept()).peer.name == "client"


def on_two_hosts(test):
    """Run it with a visitor on host a, and a daemon on b:1."""
    fabric = Fabric(latency=0.001)
    a, b = fabric.host("a"), fabric.host("b")

    async def main():
        async with b.open_messenger("b", listen="0.0.0.0:1") as daemon:
            async with a.open_messenger("a") as visitor:
                become_visitor(visitor)
                await test(visitor, daemon, a, b)

    fabric.run(main)


def test_a_visitor_s_faults_are_no_news_to_the_daemon(caplog):
    async def test(visitor, daemon, a, b):
        events = daemon.rail_events()
        b.cards[1].block_rdma()
        await visitor.connect("b:1")
        await trio.sleep(20)
        for card in a.cards:
            card.blackhole()
        with trio.move_on_after(200):
            await anext(events)
            raise AssertionError("the daemon's program heard of it")
        assert not daemon.statistics().connections

    caplog.set_level(logging.INFO, "messenger")
    on_two_hosts(test)
    told = [record for record in caplog.records if record.getMessage().startswith("b: ")]
    assert any("roce_filtered" in record.getMessage() for record in told)
    assert any("ended" in record.getMessage() for record in told)
    assert {record.levelname for record in told} == {"INFO"}


def test_a_ping_takes_one_round_trip_and_outlives_its_rail():
    async def test(visitor, daemon, a, b):
        connection = await visitor.connect("b:1")
        await trio.sleep(5.5)
        for _ in range(3):
            began = trio.current_time()
            await send_ping(connection)
            assert trio.current_time() - began == pytest.approx(0.002, rel=0.05)
        for card in b.cards[1:]:
            card.blackhole()
        with trio.fail_after(2):
            await send_ping(connection)

    on_two_hosts(test)


def test_ping_says_why_no_answer_came():
    async def test(visitor, daemon, a, b):
        connection = await visitor.connect("b:1")
        for card in b.cards:
            card.stall()
        with pytest.raises(messenger.MessengerError, match="peer_silent"):
            await ping._round_trip(connection)
        with pytest.raises(messenger.ConnectionLost, match="reconnect_timeout"):
            await send_ping(connection)

    on_two_hosts(test)


async def test_a_port_that_hangs_up_has_a_cure(run):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with open_background() as nursery:
        nursery.start_soon(trio.serve_listeners, lambda stream: stream.aclose(), [listener])
        line = f"ping 127.0.0.1:{listener.socket.getsockname()[1]} --json"
        result = await trio.to_thread.run_sync(lambda: run(line, status=1))
    assert "a messenger listens" in json.loads(result.stdout)["error"]["remedy"]


def test_ctrl_c_ends_doctor_with_what_it_has(start, serve):
    server = serve()
    with socket.create_server(("127.0.0.1", 0)) as hung:
        silent = f"127.0.0.1:{hung.getsockname()[1]}"
        process = start(f"doctor {silent} {server.address} --rdma off --json")
        while "ended" not in server.stderr.readline():
            assert server.poll() is None
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=10)
    report = json.loads(output)
    assert (process.returncode, errors, report["unchecked"]) == (1, "", [silent])
    assert [host["peer"] for host in report["hosts"]] == ["osd.0"]


def test_no_secret_is_one_mistake_and_not_a_fault_of_each_host(run, monkeypatch):
    async def resolve(self, name):
        return ["192.0.2.1"]

    monkeypatch.setattr("messenger._runtime.platform.Linux.resolve", resolve)
    assert run("doctor 127.0.0.[1-9]:1", status=2).stderr.count("--secret-file") == 1


RELEASED = """
import sys, trio, messenger
from messenger import dispatch, rpc

async def plain(m):
    async for connection in m:
        assert [channel async for channel in connection] == []

async def main():
    async with messenger.open_messenger("old", listen="127.0.0.1:0", status=False) as m:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: eval(sys.argv[1], globals(), {"m": m}))
            print(m.address, messenger.__file__, flush=True)
            await trio.lowlevel.wait_readable(0)
            nursery.cancel_scope.cancel()
        print(len(m.statistics().connections))

trio.run(main)
"""


@pytest.mark.release
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "program", ["plain(m)", "rpc.serve(m, rpc.Service())", "dispatch.Dispatcher(m, {}).serve()"]
)
def test_the_release_answers_and_logs_no_warning(run, release, program):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command, env = [sys.executable, "-c", RELEASED, program], {"PYTHONPATH": str(release.site)}
    with subprocess.Popen(command, env=os.environ | env, text=True, **pipes) as daemon:
        address, code = daemon.stdout.readline().split()
        assert code.startswith(str(release.site))
        visit(run, address)
        assert daemon.communicate() == ("0\n", "")
