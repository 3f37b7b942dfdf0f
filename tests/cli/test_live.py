"""The commands against real processes on loopback."""

import json
import os
import pty
import re
import signal
import socket
from pathlib import Path

import pytest
import trio

from messenger import open_messenger
from messenger.cli import doctor


def test_flags_that_are_not_given_leave_the_file_in_force(run, serve, monkeypatch):
    run("keygen key")
    Path("c.toml").write_text('secret_file = "key"\nrdma = "off"\nlisten = "127.0.0.1:1"')
    address = serve("--secret-file=key", "--no-encrypt").address
    report = json.loads(run(f"ping {address} -c2 -i0 --config c.toml --json").stdout)
    assert (report["peer"], report["encrypted"]) == ("osd.0", True)
    assert report["latency"]["round_trips"] == 2
    assert report["rails"][0]["reason"]["code"] == "rdma_off"
    assert "not encrypted" in run(f"ping {address} -c1 --config c.toml --no-encrypt").stdout
    refused = run(f"ping {address} --json", status=1)
    assert json.loads(refused.stdout)["error"]["code"] == "secret_missing"


def test_bench_at_every_size(run, serve):
    address = serve().address
    for size in 0, 1, 5 << 20:
        for mode in "", "--zero-copy":
            line = f"bench {address} --size {size} --seconds 50ms --json {mode}"
            report = json.loads(run(line).stdout)
            payload = report["messages"] * size / report["seconds"] / 1e6
            assert report["mb_per_s"] == pytest.approx(payload)
            assert sum(rail["mb_per_s"] for rail in report["rails"]) > payload
    assert "messages/s of 4KiB" in run(f"bench {address} --size 4k --seconds 50ms").stdout


def test_bench_starts_its_own_peer_and_leaves_nothing(run):
    Path("messenger.py").write_text("raise SystemExit('not this one')")
    run("keygen key")
    report = json.loads(run("bench --seconds 0.1 --secret-file key --json").stdout)
    assert report["encrypted"]
    assert report["mb_per_s"] > 0
    assert not os.listdir("status")


def test_bench_shows_progress_without_colour_and_stops_on_sigterm(start, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as terminal, open(theirs, "wb", 0) as stderr:
        process, shown = start("bench --seconds 60", stderr=stderr), b""
        while b"Measuring" not in shown:
            shown += terminal.read(4096)
        process.terminate()
        assert process.wait(20) == 1
        shown += terminal.read(65536)
    assert b"Traceback" not in shown
    assert not re.search(rb"\x1b\[[0-9;]*3[0-8][0-9;]*m", shown)
    assert not os.listdir("status")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_serve_survives_bad_peers_and_closes_cleanly(serve, number):
    server = serve()
    host, port = server.address.split(":")
    async with await trio.open_tcp_stream(host, int(port)) as stream:
        await stream.send_all(b"GET / HTTP/1.0\r\n\r\n")
        await stream.receive_some()
    async with open_messenger("client") as client:
        with pytest.raises(KeyError):
            async with await client.connect(server.address) as connection:
                for messages in ["x"], [1 << 50], [4, b"too long"], [4, {}], []:
                    channel = await connection.open_channel("bench.sink")
                    for message in messages:
                        await channel.send(message)
                await (echo := await connection.open_channel("echo")).send(1)
                await echo.receive()
                raise KeyError
        connection = await client.connect(server.address)
        await (channel := await connection.open_channel("any")).send({"a": 1})
        assert await channel.receive() == {"a": 1}
        server.send_signal(number)
        assert (await connection.wait_closed()).code == "closed"
    assert server.wait(20) == 0
    assert "Traceback" not in server.stderr.read()
    assert not os.listdir("status")


def test_status_shows_two_daemons_and_drains(run, serve, start):
    assert "No messenger" in run("status").stdout
    server = serve()
    pinger = start(f"ping {server.address} -c 1000")
    while not pinger.stdout.readline().startswith("Reply"):
        assert pinger.poll() is None
    assert re.search(r"(?s)Peer ping.*active.*Peer osd\.0", run("status").stdout)
    assert "drained" not in run("status osd.0").stdout.lower()
    assert "Drained: 127.0.0.1" in run("status osd.0 --drain 127.0.0.1").stdout
    (restored,) = json.loads(run("status osd.0 --restore 127.0.0.1 --json").stdout)["messengers"]
    assert (restored["pid"], restored["drained"]) == (server.pid, [])
    run("status osd.0 --drain nonesuch", status=2)
    assert "Did you mean 'osd.0'?" in " ".join(run("status osd0", status=1).stderr.split())

    watcher = start("status --watch --json")
    assert len(json.loads(watcher.stdout.readline())["messengers"]) == 2
    for process in watcher, pinger:
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
    assert "Round trip: min" in pinger.stdout.read()

    server.kill()
    server.wait()
    run("status osd.0", status=1)
    assert not os.listdir("status")


def test_doctor_blames_only_a_connection_that_fails(run, serve, monkeypatch):
    monkeypatch.setattr(doctor, "_examine_host", lambda settings: [])
    assert "Nothing is wrong" in run(f"doctor {serve().address} --rdma off").stdout
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run(f"doctor 127.0.0.1:{closed.getsockname()[1]} --json", status=1)
    assert json.loads(result.stdout)["error"]["code"] == "refused"
