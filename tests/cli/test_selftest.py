"""`selftest` and `serve` on loopback."""

import json
import signal
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger import open_messenger
from messenger._api.layer import LayerChannel, open_background
from messenger._errors import Explained
from messenger.cli.selftest import pattern, pyverbs_process, requests
from messenger.cli.selftest.server import MAX_CHECKS
from messenger.cli.serve import answer

from ..selftest import ALL_PASS, QUICK, checks, failures, statuses

ONE_TCP_RAIL = ALL_PASS | {"zero_copy": "skipped", "drain": "skipped"}


def test_a_host_with_only_tcp_passes_and_its_report_holds_no_secret(run, serve):
    run("keygen key")
    flags = "--secret-file=key", "--no-encrypt"
    output = run(f"selftest {serve(*flags).address} --seconds 0 --max-size 17M", *flags).stdout
    (path,) = Path().glob("selftest-*.json")
    assert path.name in output
    assert Path("key").read_text().strip() not in path.read_text() + output
    report = json.loads(path.read_text())
    assert (report["status"], statuses(report)["rdma"]) == ("passed", "skipped")
    assert statuses(report["rails"][0]) == ONE_TCP_RAIL | {"encryption": "passed"}
    assert [host["name"] for host in report["hosts"].values()] == ["selftest", "osd.0"]
    assert (
        report["counters"]["local"]["lo"]["tx_bytes"] > checks(report["rails"][0])["write"]["sent"]
    )


def test_ctrl_c_and_a_crash_each_leave_a_report(serve, start):
    server = serve()
    runs = {
        number: start(f"selftest {server.address} --max-size 1M --seconds 1h -o {number.name}")
        for number in (signal.SIGINT, signal.SIGKILL)
    }
    for (number, process), status in zip(runs.items(), ["interrupted", "running"], strict=True):
        while not process.stdout.readline().startswith("rdma"):
            assert process.poll() is None
        process.send_signal(number)
        assert process.wait(20) in (1, -signal.SIGKILL)
        report = json.loads(Path(number.name).read_text())
        assert (report["status"], statuses(report)["connect"]) == (status, "passed")
        assert "Traceback" not in process.stderr.read()
    server.terminate()
    assert server.wait(20) == 0


def test_a_connection_that_fails_is_reported(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = f"selftest 127.0.0.1:{closed.getsockname()[1]} --json -o report"
        report = json.loads(run(line, *QUICK, status=1).stdout)
        assert "No space" in run(line, "-o", "/dev/full", status=1).stderr
    assert report == json.loads(Path("report").read_text())
    assert [check["reason"]["code"] for check in failures(report)] == ["refused"]
    assert report["hosts"]["local"]["software"]["kernel"]


def test_only_an_earlier_report_is_overwritten(run):
    run("keygen key")
    secret = Path("key").read_bytes()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = f"selftest 127.0.0.1:{closed.getsockname()[1]} --secret-file key -o"
        assert "is not a report" in run(line, "key", status=2).stderr
        for _ in range(2):
            run(line, "report", status=1)
    assert Path("key").read_bytes() == secret


def test_it_stops_as_soon_as_serve_is_killed(serve, start):
    server = serve()
    process = start(f"selftest {server.address} --seconds 1h --timeout 10min -o report")
    while not process.stdout.readline().startswith("rdma"):
        assert process.poll() is None
    server.kill()
    assert process.wait(60) == 1
    assert failures(json.loads(Path("report").read_text()))[0]["reason"]["code"] == "peer_lost"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("127.0.0.1", "needs a host and a port"),
        ("127.0.0.1:1 --max-size 1G", "The most is 128MiB"),
        ("127.0.0.1:1 --timeout 0", "too short"),
        ("127.0.0.1:1 -o missing/report", "--output"),
        ("127.0.0.1:1 -o -", "--json"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_done(run, flags, words):
    assert words in " ".join(run(f"selftest {flags}", status=2).stderr.split())
    assert not list(Path().iterdir())


@asynccontextmanager
async def connected_to_serve():
    async with open_messenger("b", listen="127.0.0.1:0") as server, open_background() as nursery:
        nursery.start_soon(answer, server)
        async with open_messenger("a") as client:
            yield await client.connect(server.address)


async def ask(connection, *messages):
    """On a new channel. Returns that, and the last answer."""
    channel = LayerChannel.open(connection, requests.CHANNEL).public
    for message in messages:
        await channel.send(message)
        reply = await channel.receive()
    return channel, reply


async def test_serve_refuses_what_is_out_of_bounds_and_carries_on():
    region, too_much = {"type": "allocate", "size": 100}, requests.MAX_SIZE + 1
    async with connected_to_serve() as connection:
        for messages in [
            [b"not a request"],
            [{"type": "of a later release"}],
            [region | {"size": too_much}],
            [region | {"size": 0}],
            [{"type": "fill", "start": 0, "size": too_much}],
            [region, {"type": "fill", "start": 0, "size": 101}],
            [{"type": "verify", "runs": [[0, 1]] * 8193}],
            [{"type": "open_pairs", "pairs": []}],
        ]:
            assert (await ask(connection, *messages))[1]["refused"][0] == "selftest_refused"

        held = [await ask(connection, region) for _ in range(MAX_CHECKS)]
        assert [reply["result"].size for _, reply in held] == [100] * MAX_CHECKS
        assert "running already" in (await ask(connection, region))[1]["refused"][1]
        await held[0][0].send_eof()
        assert await anext(held[0][0], None) is None
        assert (await ask(connection, {"type": "greet"}))[1] == {"result": None}


@pytest.fixture
def mock_pyverbs(monkeypatch):
    """Takes the text of its module `qp`. Our own Python finds it, and the system's is not there."""

    def install(text):
        Path("pyverbs").mkdir()
        Path("pyverbs/__init__.py").touch()
        Path("pyverbs/qp.py").write_text(text)
        monkeypatch.setenv("PYTHONPATH", ".")
        monkeypatch.syspath_prepend(Path.cwd())

    monkeypatch.setattr(pyverbs_process, "SYSTEM_PYTHON", "missing")
    return install


async def test_serve_lets_pyverbs_send_only_from_what_it_offers(mock_pyverbs):
    mock_pyverbs("print('a provider complains', end='')")
    end = {"kind": "roce2", "address": "192.0.2.1", "device": "mlx5_0", "port": 1, "mtu": 1024}
    pairs = {"type": "open_pairs", "pairs": [[end, end, 1024]]}
    async with connected_to_serve() as connection:
        _, reply = await ask(connection, {"type": "start_pyverbs"}, pairs)
        assert reply["refused"][0] == "not_offered"


async def test_a_pyverbs_that_is_broken_says_why(mock_pyverbs):
    mock_pyverbs("raise ImportError('undefined symbol')")
    with pytest.raises(Explained, match="does not run: ImportError: undefined symbol"):
        async with pyverbs_process.open_pyverbs():
            pass


@given(st.integers(0, 1 << 31), st.integers(1, 3 * pattern.PERIOD), st.data())
def test_any_wrong_byte_or_length_is_found(start, size, data):
    filled = memoryview(bytearray(size))
    pattern.fill(filled, start)
    assert filled.tobytes() == pattern.make(start, size)
    cut = data.draw(st.integers(0, size - 1))
    pattern.verify(filled, [(start, cut), (start + cut, size - cut)])
    with pytest.raises(Explained, match=f"{cut} bytes came"):
        pattern.verify(filled[:cut], [(start, size)])
    filled[cut] ^= 1
    with pytest.raises(Explained, match=f"byte {cut} of"):
        pattern.verify(filled, [(start, size)])
