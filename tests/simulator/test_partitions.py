"""Partitions, and faults that are played."""

import pytest
import trio

import messenger
from messenger.testing import Fabric, Fault

from ..support import connected, simulated
from .rig import Note, dispatchers, said


async def reached(fabric, during):
    """Which ways a message crosses within half a second of `during`, and then after healing."""
    heard = set()
    async with dispatchers(fabric, "abc") as all_:
        for name, each in all_.items():
            each.handler(Note)(lambda sender, note, to=name: heard.add(sender.name + to))

        async def send_all():
            heard.clear()
            for source, each in all_.items():
                for target in sorted(set(all_) - {source}):
                    await each.send(target, Note(0))
            await trio.sleep(0.5)
            return " ".join(sorted(heard))

        await send_all()
        async with trio.open_nursery() as nursery:
            during(nursery)
            await trio.sleep(0.01)
            result = await send_all()
            await trio.sleep(5)
        fabric.heal()
        await trio.sleep(20)
        assert " ".join(sorted(heard)) == "ab ac ba bc ca cb"
        return result


@pytest.mark.parametrize(
    ("groups", "one_way", "ways"),
    [
        ([["a"], ["b", "c"]], False, "bc cb"),
        ([["a"], ["b"]], False, "ac bc ca cb"),
        (["a", "b", "c"], False, ""),
        ([["a"], ["b", "c"]], True, "ba bc ca cb"),
        ([["b", "c"], ["a"]], True, "ab ac bc cb"),
    ],
)
@simulated
async def test_a_partition_cuts_its_ways_and_no_others(fabric, groups, one_way, ways):
    assert await reached(fabric, lambda _: fabric.partition(*groups, one_way=one_way)) == ways


@pytest.mark.parametrize(
    ("options", "ways"),
    [
        ({}, "bc cb"),
        ({"apart_from": ("b",)}, "ac bc ca cb"),
        ({"beside": ("b",)}, "ab ba"),
        ({"one_way": True}, "ba bc ca cb"),
    ],
)
@simulated
async def test_a_partition_as_a_fault(fabric, options, ways):
    fault = Fault(0, "partition", "a", lasting=3, **options)
    assert await reached(fabric, lambda nursery: nursery.start_soon(fabric.play, [fault])) == ways


@simulated
async def test_no_connection_is_made_across_a_partition(fabric):
    a, b = fabric.host("a"), fabric.host("b")
    async with b.open_messenger("b", listen="0.0.0.0:1"), a.open_messenger("a") as m:
        fabric.partition(["b"], ["a"], one_way=True)
        with pytest.raises(messenger.ConnectError):
            await m.connect("b:1")
        fabric.heal()
        assert (await m.connect("b:1")).peer.name == "b"


@simulated
async def test_partitions_that_overlap_heal_one_by_one(fabric):
    faults = [Fault(0, "partition", "a", lasting=0.6), Fault(0.1, "partition", "b", lasting=0.1)]
    async with connected(fabric) as link, trio.open_nursery() as nursery:
        began = trio.current_time()
        nursery.start_soon(fabric.play, [*faults, Fault(0.1, "stall", "a", lasting=0.1)])
        await trio.sleep(0.01)
        await link.x.send("late")
        assert await link.y.receive() == "late"
        assert trio.current_time() - began == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize(("kind", "end"), [("crash", "a boots"), ("pause", "a resumes")])
def test_outages_that_overlap_last_until_the_last_ends(kind, end):
    fabric = Fabric()
    fabric.host("a")
    fabric.run(fabric.play, [Fault(1, kind, "a", lasting=3), Fault(2, kind, "a", lasting=0.5)])
    assert [line.split()[0] for line in fabric.trace if end in line] == ["4.000000"]


def test_a_restart_does_not_end_a_crash():
    fabric = Fabric()
    fabric.host("a")
    fabric.run(fabric.play, [Fault(1, "crash", "a", lasting=3), Fault(2, "restart", "a")])
    assert said(fabric) == ["a crashes", "a boots", "main returns None"]


@pytest.mark.parametrize(
    ("groups", "complaint"),
    [([["a", "b"]], "two groups"), ([["a"], ["z"]], "'z' is not"), ([["a"], ["a"]], "twice")],
)
def test_a_wrong_partition_is_refused(groups, complaint):
    fabric = Fabric()
    fabric.host("a"), fabric.host("b")
    with pytest.raises(messenger.ConfigError, match=complaint):
        fabric.partition(*groups)
    assert not fabric.trace


@pytest.mark.parametrize(
    "fault",
    [
        Fault(1, "flood", "a"),
        Fault(1, "crash", "z"),
        Fault(1, "cut", "a", card=3),
        Fault(1, "pause", "a", lasting=-1),
        Fault(1, "partition", "a", apart_from=("z",)),
        Fault(1, "partition", "a", beside="b"),
    ],
    ids=repr,
)
def test_a_wrong_fault_is_refused_before_any_is_inflicted(fault):
    fabric = Fabric()
    fabric.host("a")
    with pytest.raises(messenger.ConfigError):
        fabric.run(fabric.play, [Fault(0, "crash", "a"), fault])
    assert "a crashes" not in said(fabric)


def test_a_fault_prints_as_the_code_that_makes_it():
    plain = "Fault(at=1, kind='cut', host='a', card=0, lasting=1.0)"
    split = "Fault(at=1, kind='partition', host='a', card=0, lasting=1.0, beside=('b',))"
    assert [repr(eval(each)) for each in (plain, split)] == [plain, split]
