"""`selftest` on a simulated fabric, with each kind of fault that it is there to find."""

import ctypes
import json
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from messenger import Channel, ChannelBroken, RemoteRegion
from messenger._api.inspection import drain_only
from messenger._api.messenger import open_on
from messenger._runtime.tasks import open_background
from messenger.cli.selftest import command, crosscheck, pyverbs_process, server, suite
from messenger.cli.selftest.rail import ChosenRail
from messenger.cli.selftest.requests import PairEnd
from messenger.cli.selftest.trial import Steps
from messenger.cli.serve import answer
from messenger.testing import Fabric
from messenger.testing._queue_pair import QueuePair

from ..selftest import ALL_PASS, QUICK, checks, failures, rails, statuses, zero_copy
from ..support import SECRET


@pytest.fixture
def rig(run, monkeypatch):
    """`rig.selftest()` runs it on host a, against `rig.daemon` on b:1, and returns the report."""
    Path("key").touch(0o600)
    Path("key").write_bytes(SECRET)
    fabric = Fabric(networks=["rdma", "rdma"])
    rig = SimpleNamespace(a=fabric.host("a"), b=fabric.host("b"), daemon=answer, options={})

    @asynccontextmanager
    async def open_here(name, settings):
        settings = replace(settings, insecure=True, spin=0.0)
        async with open_on(rig.a._platform, name, settings) as rig.client:
            yield rig.client

    async def main(function, *args):
        async with rig.b.open_messenger("b", listen="0.0.0.0:1", **rig.options) as rig.server:
            async with open_background() as nursery:
                nursery.start_soon(rig.daemon, rig.server)
                await function(*args)

    async def without_a_thread(function, *args, abandon_on_cancel):
        return function(*args)

    def selftest(flags="--rdma require", status=0):
        result = run(f"selftest b:1 -o report.json {flags}", *QUICK, status=status)
        rig.output = " ".join(result.stdout.split())
        return json.loads(Path("report.json").read_text())

    def at_step(text, action):
        """Do it once, as that step first begins."""
        begin, due = Steps.begin, [action]

        def begin_and_act(steps, step):
            begin(steps, step)
            if text in step and due:
                due.pop()()

        monkeypatch.setattr(Steps, "begin", begin_and_act)

    monkeypatch.setattr(suite, "open_here", open_here)
    monkeypatch.setattr(command, "run", lambda *args: fabric.run(main, *args))
    monkeypatch.setattr(trio.to_thread, "run_sync", without_a_thread)
    monkeypatch.setattr(pyverbs_process, "_commands", list)
    rig.selftest, rig.at_step = selftest, at_step
    return rig


def causes(report):
    return {(check["name"], check["reason"]["code"]) for check in failures(report)}


def test_each_rail_passes_alone_in_the_clear_and_encrypted(rig):
    rig.options = {"secret": SECRET, "encrypt": False}
    report = rig.selftest("--secret-file key --no-encrypt")
    rdma, tcp = rails(report, "rdma"), rails(report, "tcp")
    assert len(rdma) == len(tcp) == 2
    for rail in rdma.values():
        assert statuses(rail) == ALL_PASS | {"encryption": "passed"}
        assert [zero_copy(rail, name) for name in ("zero_copy", "write", "read")] == [{1}] * 3
        assert zero_copy(rail, "encryption") == {0}
    for rail in tcp.values():
        assert statuses(rail) == ALL_PASS | {"encryption": "passed", "zero_copy": "skipped"}
    assert checks(report)["pyverbs"]["reason"]["code"] == "no_pyverbs"


def test_a_serve_that_encrypts_is_never_talked_to_in_the_clear(rig):
    rig.options = {"secret": SECRET}
    report = rig.selftest("--secret-file key --no-encrypt --rdma require --rail sim0")
    (rail,) = rails(report, "rdma").values()
    assert report["encrypted"] and "messages" not in checks(rail)
    assert (statuses(rail)["encryption"], statuses(rail)["zero_copy"]) == ("passed", "skipped")
    assert "--no-encrypt here and to `messenger serve`" in rig.output


@pytest.mark.parametrize("sender", ["selftest", "b"])
def test_one_wrong_byte_in_a_message_is_caught(rig, monkeypatch, sender):
    send = Channel.send

    async def damaging(channel, value):
        if channel._driver.runtime.name == sender and type(value) is bytes and len(value) == 65537:
            value = value[:-1] + bytes([value[-1] ^ 1])
        await send(channel, value)

    monkeypatch.setattr(Channel, "send", damaging)
    report = rig.selftest("--rdma require --rail sim0", status=1)
    (check,) = failures(report)
    assert (check["name"], check["step"]) == ("messages", "a message of 65537 bytes each way")
    assert "byte 65536 of 65537" in check["reason"]["detail"]
    assert check["reason"]["detail"].startswith("on b") == (sender == "selftest")


def test_a_card_that_writes_one_wrong_byte_is_caught(rig, monkeypatch):
    write = QueuePair.write

    def damaging(link, pin, pieces, *where):
        if type(pieces.memory.obj) is not bytes:
            ctypes.c_uint8.from_address(pieces.address() + 9).value ^= 0x10
        return write(link, pin, pieces, *where)

    monkeypatch.setattr(QueuePair, "write", damaging)
    report = rig.selftest("--rdma require --rail sim0", status=1)
    assert causes(report) == {(name, "wrong_bytes") for name in ("zero_copy", "write", "read")}


def test_a_write_that_runs_past_its_piece_is_caught(rig, monkeypatch):
    write = RemoteRegion.write

    async def too_long(remote, region, there, here, size):
        await write(remote, region, there, here, size + (size == 61))

    monkeypatch.setattr(RemoteRegion, "write", too_long)
    assert causes(rig.selftest("--rail sim0 --rdma require", 1)) == {("write", "wrong_bytes")}


def test_bytes_that_take_another_rail_are_noticed(rig):
    rig.at_step("a message of 65535 bytes each way", lambda: drain_only(rig.client, ()))
    report = rig.selftest(status=1)
    assert causes(report) == {("messages", "wrong_rail")}


def test_a_rail_that_breaks_fails_though_every_byte_arrives(rig):
    rig.at_step("a message of 65535 bytes each way", rig.a.cards[0].reset)
    report = rig.selftest(status=1)
    assert statuses(rails(report, "rdma")["sim0"])["messages"] == "failed"
    assert statuses(rails(report, "rdma")["sim1"]) == ALL_PASS


def test_copying_with_no_cause_is_a_failure(rig, monkeypatch):
    monkeypatch.setattr(QueuePair, "lend", lambda *args, **options: None)
    report = rig.selftest("--rdma require --rail sim0", status=1)
    assert causes(report) == {(name, "not_zero_copy") for name in ("zero_copy", "write", "read")}


def test_a_drain_that_does_nothing_is_a_step_that_hangs(rig, monkeypatch):
    drain = ChosenRail.drain
    monkeypatch.setattr(ChosenRail, "drain", lambda rail, others=False: drain(rail, others=True))
    for card in rig.a.cards:
        card.slow(50e6)  # so that little is sent while it waits
    report = rig.selftest("--rdma require --timeout 500ms", status=1)
    assert causes(report) == {("drain", "step_timeout")}
    assert "waiting for payload to leave the drained rail" in rig.output


@pytest.mark.parametrize("step", ["a message of 65535 bytes each way", "loading the rail"])
def test_a_sound_card_is_not_blamed_when_the_only_other_breaks(rig, step):
    rig.at_step(step, rig.b.cards[0 if "message" in step else 1].block_rdma)
    rdma = rails(rig.selftest(status=1), "rdma")
    assert statuses(rdma["sim1" if "message" in step else "sim0"]) == ALL_PASS | {
        "drain": "skipped"
    }


def test_rails_that_were_not_tried_are_not_blamed_when_the_peer_is_lost(rig):
    rig.options = {"secret": SECRET, "encrypt": False}
    rig.at_step("a message of 65535 bytes each way", lambda: [c.cut() for c in rig.b.cards])
    report = rig.selftest("--secret-file key --no-encrypt", status=1)
    assert failures(report)[0]["reason"]["code"] == "peer_lost"
    blamed = ["failed" in statuses(rail).values() for rail in report["rails"]]
    assert blamed == [True, False, False, False]


def test_the_operator_s_drain_is_respected(rig):
    rig.at_step("reading this host's cards", lambda: rig.server.drain("sim1"))
    rdma = rails(rig.selftest(), "rdma")
    assert checks(rdma["sim1"])["payload"]["reason"]["code"] == "drained"
    assert statuses(rdma["sim0"]) == ALL_PASS | {"drain": "skipped"}


def test_small_limits_are_kept_to(rig):
    rig.options = {"max_message_size": "100KiB", "window": "64KiB"}
    (rail,) = rails(rig.selftest("--rdma require --rail sim0"), "rdma").values()
    assert statuses(rail) == ALL_PASS | {"zero_copy": "skipped", "drain": "skipped"}
    assert "max_message_size at both ends" in rig.output


def test_another_daemon_is_named_and_is_handed_no_channel(rig):
    handed = []

    async def daemon(messenger):
        with suppress(ChannelBroken):
            handed.append(await (await messenger.accept()).accept_channel())

    rig.daemon = daemon
    assert causes(rig.selftest(status=1)) == {("connect", "no_selftest")}
    assert not handed


LOST = {"error": "retry exceeded\x1b[2J", "on_wire": True}


@pytest.mark.parametrize(
    ("outcome", "blame"), [(LOST, "fabric"), ({}, "messenger"), ({"error": "EPERM"}, "unknown")]
)
def test_pyverbs_tries_the_pair_that_failed_too_and_places_the_fault(
    rig, monkeypatch, outcome, blame
):
    class Pyverbs:
        description = "a mock"

        async def open(self, pairs):
            self.ends = [PairEnd(**outcome if end.device == "sim1" else {}) for end, *_ in pairs]
            return self.ends

        async def advance(self, theirs):
            return self.ends

    for module in crosscheck, server:
        monkeypatch.setattr(module, "open_pyverbs", lambda: nullcontext(Pyverbs()))
    rig.b.cards[1].block_rdma()
    report = rig.selftest(status=1)
    assert [pair["blame"] for pair in report["pairs"]] == [None, blame]
    ours = {("pyverbs", "pyverbs_works")} if blame == "messenger" else set()
    assert causes(report) == {("probe", "roce_filtered")} | ours
    assert "\x1b" not in rig.output
