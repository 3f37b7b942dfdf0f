import json
import math
import os
import resource
import socket
import stat
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

import pytest
import trio

from messenger import ConfigError, open_messenger, rpc
from messenger._admin.client import ask
from messenger._admin.server import serve_status
from messenger._runtime.tasks import open_background
from messenger.cli.status import _print
from messenger.testing import Fabric


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MESSENGER_STATUS_DIR", str(tmp_path / "s"))
    return tmp_path / "s"


async def dial(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return await trio.open_unix_socket(f"/proc/self/fd/{descriptor}/{os.listdir(folder)[0]}")
    finally:
        os.close(descriptor)


async def test_it_shows_peers_to_its_owner_alone_and_goes_with_the_messenger(folder):
    secret = "s3cret" * 4
    async with (
        open_messenger("a", listen="127.0.0.1:0", secret=secret) as a,
        open_messenger("b", secret=secret) as b,
    ):
        await b.connect(a.address)
        (reply,) = await ask(folder, "b", {})
        (connection,) = reply["connections"]
        assert (connection["peer"]["name"], connection["rails"][0]["state"]) == ("a", "active")
        assert secret not in json.dumps(reply)
        modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())]
        assert modes == [0o700, 0o600, 0o600]
    assert not os.listdir(folder)


async def test_it_can_be_off_and_is_never_simulated(folder):
    async with open_messenger("a", status=False):
        async with Fabric().host("h").open_messenger("b", status_dir=folder):
            assert not folder.exists()


@pytest.mark.parametrize("name", ["", "../../x/y", "\N{SNOWMAN}" * 255], ids=len)
async def test_any_name_in_any_directory(tmp_path, name):
    deep = tmp_path / ("d" * 200)
    async with open_messenger(name, status_dir=deep), open_messenger("other", status_dir=deep):
        assert [reply["name"] for reply in await ask(deep, name, {})] == [name]


async def test_a_crowd_may_share_a_name(folder):
    count = min(1000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    async with AsyncExitStack() as stack:
        for _ in range(count):
            await stack.enter_async_context(open_messenger("same"))
        assert [reply["error"] for reply in await ask(folder, "same", {})] == [None] * count


@pytest.mark.parametrize("trap", ["symlink", "writable", "foreign", "file"])
async def test_an_unsafe_directory_only_warns(folder, tmp_path, caplog, trap):
    real = tmp_path / "real" if trap in ("symlink", "file") else folder
    real.mkdir(0o700)
    if trap == "symlink":
        folder.symlink_to(real)
    elif trap == "file":
        folder.touch()
    elif trap == "writable":
        folder.chmod(0o777)
    elif os.geteuid():
        pytest.skip("only root can give a directory away")
    else:
        os.chown(folder, 12345, 12345)
    async with open_messenger("a"):
        assert not os.listdir(real)
    assert "Set status_dir" in caplog.text
    if trap != "foreign":  # root may look
        with pytest.raises(ConfigError, match="cannot look"):
            await ask(folder, None, {})


async def test_stale_sockets_are_removed_and_other_files_are_not(folder, monkeypatch):
    folder.mkdir(0o700)
    monkeypatch.chdir(folder)
    (folder / "notes").touch()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(f"{'0' * 12}-9999999-{'0' * 12}.sock")
    async with open_messenger("a"):
        assert len(os.listdir(folder)) == 2
    assert os.listdir(folder) == ["notes"]


async def test_a_forked_child_leaves_the_socket(folder, monkeypatch):
    with monkeypatch.context() as child:
        async with open_messenger("a"):
            child.setattr(os, "getpid", lambda: 1)
    assert len(os.listdir(folder)) == 1


async def test_stuck_clients_hold_up_neither_others_nor_closing(folder):
    with trio.fail_after(10):
        async with AsyncExitStack() as stuck, open_messenger("a"):
            for _ in range(40):
                await stuck.enter_async_context(await dial(folder))
            assert (await ask(folder, "a", {}))[0]["error"] is None


@pytest.mark.parametrize("line", [b"\xff\n", b"[" * 4096, b'{"drain": 5}\n', b"[]\n"], ids=len)
async def test_a_bad_request_is_refused(folder, line):
    async with open_messenger("a"), await dial(folder) as stream:
        await stream.send_all(line)
        assert "request" in json.loads(await stream.receive_some())["error"]


async def test_a_messenger_that_does_not_answer_is_reported(folder, monkeypatch, autojump_clock):
    folder.mkdir(0o700)
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as stopped:
        stopped.bind(f"{'0' * 12}-77-{'0' * 12}.sock")
        stopped.listen()
        (reply,) = await ask(folder, None, {})
    assert reply["pid"] == 77
    assert "does not answer" in reply["error"]


async def test_draining_and_restoring_in_mid_transfer_lose_nothing(folder, autojump_clock):
    fabric, messages = Fabric(), [bytes([n]) * (50_000 * (n % 7)) for n in range(120)]

    async def order(**request):
        (reply,) = await ask(folder, "b", request)
        await trio.sleep(1)
        return reply

    def rail(device):
        return next(each for each in connection.statistics().rails if each.device == device)

    async def send(batch):
        for message in batch:
            await sender.send(message)

    async def receive(batch):
        assert [await receiver.receive() for _ in batch] == batch

    with ExitStack() as stack:
        async with (
            fabric.host("a").open_messenger("a") as a,
            fabric.host("b").open_messenger("b", listen="0.0.0.0:1", status_dir=folder) as b,
        ):
            stack.enter_context(serve_status(b._runtime, b, b._describe))
            connection = await a.connect("b:1")
            sender = await connection.open_channel("data")
            receiver = await (await b.accept()).accept_channel()
            await trio.sleep(1)
            assert "Name one of" in (await order(drain="sim9"))["error"]

            await send(messages[:40])
            assert sender.statistics().acknowledged < 40
            assert (await order(drain="sim1"))["drained"] == ["sim1"]
            await receive(messages[:40])
            assert (rail("sim1").state, rail("sim1").reason.code) == ("standby", "drained")
            carried = rail("sim1").bytes_sent
            await send(messages[40:80])
            await receive(messages[40:80])
            assert rail("sim1").bytes_sent == carried

            assert (await order(restore="sim1"))["drained"] == []
            await send(messages[80:])
            await receive(messages[80:])
            assert rail("sim1").bytes_sent > carried


@asynccontextmanager
async def serving(folder, peer="a", method="work", **options):
    """Give a function that starts a call, which runs until its deadline and then 10 s more."""

    async def work():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(10)

    async def call(timeout):
        with trio.move_on_after(timeout):
            await client.call(method)

    fabric, service = Fabric(), rpc.Service()
    service.method(work, name=method)
    with ExitStack() as stack:
        async with (
            fabric.host("a").open_messenger(peer) as a,
            fabric.host("b").open_messenger("b", listen="0.0.0.0:1", status_dir=folder) as b,
            open_background() as nursery,
        ):
            stack.enter_context(serve_status(b._runtime, b, b._describe))
            await nursery.start(partial(rpc.serve, b, service, **options))
            async with rpc.open_client(await a.connect("b:1")) as client:
                async with open_background() as callers:
                    yield lambda timeout=math.inf: callers.start_soon(call, timeout)


@pytest.fixture
def show(capsys, monkeypatch):
    """The lines that `messenger status` prints about a reply's calls."""
    monkeypatch.setenv("COLUMNS", "80")

    def show(reply):
        json.dumps(reply, allow_nan=False)
        _print([reply], None, None)
        lines = "".join(capsys.readouterr().out.partition("Calls")[1:]).splitlines()
        assert all(line.isprintable() and len(line) <= 80 for line in lines)
        return [" ".join(line.split()) for line in lines]

    return show


async def test_running_calls_are_shown_oldest_first(folder, autojump_clock, show):
    async with serving(folder, max_concurrency=4) as start:
        for timeout, pause in (math.inf, 140), (1e300, 5), (2, 3), (30, 1), (30, 1):
            start(timeout)
            await trio.sleep(pause)
        (reply,) = await ask(folder, "b", {})
    about = partial(pytest.approx, abs=0.01)
    assert [(call["seconds"], call["seconds_left"]) for call in reply["calls"]["oldest"]] == [
        (about(150), None),
        (about(10), 1e300),
        (about(5), about(-3)),
        (about(2), about(28)),
    ]
    heading, _, _, *rows = show(reply)
    assert heading == "Calls: 4 running, 1 waiting"
    assert rows == [
        "a work 2.5 min -",
        "a work 10.0 s 1.16e+295 d",
        "a work 5.0 s overdue",
        "a work 2.0 s 28.0 s",
    ]


async def test_only_the_oldest_calls_are_listed(folder, autojump_clock, show):
    async with serving(folder) as start:
        for _ in range(50):
            start()
            await trio.sleep(1)
        (reply,) = await ask(folder, "b", {})
    assert [round(call["seconds"]) for call in reply["calls"]["oldest"]] == [*range(50, 30, -1)]
    assert show(reply)[-1] == "and 30 more running"


async def test_a_call_s_names_are_only_text(folder, autojump_clock, show):
    async with serving(folder, "[red]" + "p" * 200, "\x1b[2J\n" + "m" * 150) as start:
        start()
        await trio.sleep(1)
        (reply,) = await ask(folder, "b", {})
    reply["calls"]["oldest"][0]["peer"] += "\a"
    text = "".join(show(reply))
    assert "[red]" in text and r"\x1b[2J\n" in text and "1.0 s -" in text


async def test_nothing_is_said_of_calls_where_there_are_none(folder, autojump_clock, show):
    async with serving(folder):
        (reply,) = await ask(folder, "b", {})
    assert show(reply) == []
    assert reply.pop("calls") == {"running": 0, "waiting": 0, "oldest": []}
    assert show(reply) == []  # as release 1 sends it
