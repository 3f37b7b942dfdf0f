"""The trace, the timeline of a failure, and the check that a seed repeats."""

import gc
import os
import random
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from typing import Protocol

import numpy as np
import pytest
import trio

import messenger
from messenger import rpc
from messenger._bytes import crc32c
from messenger._runtime.tasks import open_background
from messenger.testing import Fabric, Fault, _trace, check_determinism

from ..support import KIB, connected, simulated
from .rig import Note, answers, dial, dispatchers, echo, said


def test_a_trace_tells_of_faults_connections_and_messages_in_order():
    async def main():
        async with fabric.host("a").open_messenger("a") as m:
            channel = await dial(m, "b")
            await trio.sleep(0.1)
            await fabric.play([Fault(0, "block_rdma", "b", lasting=0)])
            fabric.host("b").cards[0].block_rdma()
            await answers(channel, 5)
            fabric.host("a").log("has its answer")
            fabric.host("b").crash()
            return 7

    fabric = Fabric(networks=["rdma"])
    fabric.host("b").start(echo)
    fabric.run(main)
    wanted = [
        "b connects with a",
        "a reaches b by RDMA",
        "b eth0 loses RDMA packets",
        "b eth0 heals",
        "a sends to b on echo: 'ping'",
        "a reaches b by TCP (path_stopped)",
        "b receives from a on echo: 'ping'",
        "a receives from b on echo: 'ping'",
        "a has its answer",
        "b crashes",
        "main returns 7",
    ]
    lines = iter(said(fabric))
    assert [each for each in wanted if each not in lines] == [], fabric.trace
    assert str(fabric.trace).splitlines() == fabric.trace


@simulated
async def test_calls_and_dispatch_messages_are_shown_as_the_user_wrote_them(fabric):
    service = rpc.Service()

    @service.method
    def add(x, y):
        return x + y

    async with dispatchers(fabric, "cd") as all_, connected(fabric) as link:
        all_["d"].handler(Note)(lambda *_: None)
        await all_["c"].send("d", Note([1, "two"]))
        await all_["c"].flush("d")
        async with trio.open_nursery() as nursery, rpc.open_client(link.ab) as client:
            await nursery.start(rpc.serve, link.ba, service)
            await client.call("add", 1, y=2)
            nursery.cancel_scope.cancel()
    assert [line for line in said(fabric) if ":" in line] == [
        "c sends to d: Note(text=[1, 'two'])",
        "d handles from c: Note(text=[1, 'two'])",
        "a calls b: add(1, y=2)",
        "b runs for a: add(1, y=2)",
        "b answers add for a: 3",
    ]


@simulated
async def test_lines_are_short_and_printable_whatever_is_sent(fabric):
    large, target = bytearray(100 * KIB), bytearray(100 * KIB)
    values = [
        large,
        {"data": large},
        "\x1b[2J\n" * 500,
        list(range(9999)),
        {(1, 2): 3},
        np.eye(9).T,
    ]
    async with connected(fabric) as link, dispatchers(fabric, "c") as all_:
        all_["c"].handler(Note)(lambda *_: None)
        for value in values:
            await link.x.send(value)
            await link.y.receive()
            await all_["c"].send("c", Note(value))
        await link.x.send(large)
        await link.y.receive_into(target)
        fabric.host("a").log("one\ntwo")
    large.append(0), target.append(0)  # the trace holds no view of them
    assert all(line.isprintable() and len(line) < 200 for line in fabric.trace)
    line = f"b receives from a on data: <102400 bytes, CRC {crc32c(bytes(100 * KIB)):08x}>"
    assert said(fabric).count(line) == 2


def test_a_failure_has_the_seed_the_faults_and_the_last_lines(monkeypatch):
    async def main():
        async with connected(fabric) as link:
            await fabric.play([Fault(1, "partition", "a")])
            for number in range(300):
                fabric.host("a").log("works")
                await link.x.send(number)
            raise KeyError

    monkeypatch.setattr(_trace, "_KEPT", 100)
    fabric = Fabric(seed=12)
    with pytest.raises(KeyError) as caught:
        fabric.run(main)
    (note,) = caught.value.__notes__
    assert note.startswith("Timeline of Fabric(seed=12):") and len(note.splitlines()) < 120
    assert "partition a | b" in note and "data: 299" in note and "data: 200" not in note
    assert len(fabric.trace) <= 200 and "earlier lines were dropped" in fabric.trace[0]


FAILING = """
from hypothesis import given, strategies as st
from messenger.testing import Fabric, Fault

@given(st.integers(0, 99))
def test_after_the_run(seed):
    fabric = Fabric(seed)
    fabric.host("a")
    fabric.run(fabric.play, [Fault(1, "crash", "a")])
    assert seed < 5

def test_in_the_run():
    async def main():
        fabric.host("a").pause()
        assert False

    fabric = Fabric(77)
    fabric.run(main)
"""


def test_pytest_shows_the_timeline(tmp_path):
    (tmp_path / "test_it.py").write_text(FAILING)
    command = [sys.executable, "-m", "pytest", "-q", "-r", "N"]
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert text.count("Timeline of") == 2, text
    assert all(each in text for each in ["(seed=5):", "a crashes", "(seed=77):", "a pauses"])


def chat(delay=lambda host: host.random.random(), text=lambda host: "hello"):
    async def main():
        async with dispatchers(fabric, "ab") as all_:
            all_["b"].handler(Note)(lambda *_: None)
            await trio.sleep(delay(fabric.host("a")))
            await all_["a"].send("b", Note(text(fabric.host("a"))))
            await all_["a"].flush("b")

    fabric = Fabric(3, jitter=0.001)
    fabric.run(main)
    return "done"


def test_a_run_that_repeats_passes_the_check_and_a_failure_that_repeats_is_raised():
    assert check_determinism(chat) == "done"
    with pytest.RaisesGroup(ZeroDivisionError):
        check_determinism(chat, delay=lambda host: 1 / 0)
    with pytest.raises(messenger.ConfigError, match="makes a Fabric"):
        check_determinism(int)


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ({"delay": lambda host: random.random()}, "a task wakes in main, at "),
        ({"text": lambda host: time.perf_counter_ns()}, "a sends to b: Note(text="),
        ({"text": lambda host: bytes(1000) + os.urandom(8)}, "a sends to b: Note(text=<1008"),
    ],
    ids=["chance", "a real clock", "deep in a buffer"],
)
def test_the_check_shows_the_first_difference(options, where):
    with pytest.raises(AssertionError, match="two runs of one seed differ") as caught:
        check_determinism(chat, **options)
    first, second = str(caught.value).splitlines()[-2:]
    assert first.startswith(" first:") and where in first and where in second


def test_earlier_runs_in_the_process_change_nothing():
    def run():
        fabric = Fabric(networks=["tcp"])

        async def main():
            async with dispatchers(fabric, "ab") as all_:
                await all_["a"].send("b", Note(0))
                await all_["a"].flush("b")
                return all_["a"]._sessions.find("b")._cookie

        return fabric.run(main)

    assert run() == run()


def test_the_collector_s_timing_changes_nothing_for_a_stream_that_has_ended():
    class Numbers(Protocol):
        def count(self) -> AsyncIterator[int]: ...

    class Counting:
        async def count(self):
            yield 1

    async def main():
        async with connected(fabric) as link, open_background() as nursery:
            await nursery.start(rpc.serve, link.ba, rpc.Service.of(Numbers, Counting()))
            async with rpc.open_client(link.ab) as client:
                streams = [client.stub(Numbers).count()]
                assert [each async for each in streams[0]] == [1]
                streams.clear()
                gc.collect()
                return trio.lowlevel.current_statistics().run_sync_soon_queue_size

    fabric = Fabric()
    assert fabric.run(main) == 0
