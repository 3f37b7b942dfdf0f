"""Handlers that wait for each other."""

import random
from dataclasses import dataclass

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger import dispatch
from messenger.protocols import features
from messenger.testing import Fabric

from ..support import run_watched, simulated
from .rig import Answer, Note, open_cluster, send_all, taking

LIMIT = 200_000
SMALL = dict.fromkeys(["a", "b", "c", "client"], dispatch.Policy(max_queued=LIMIT))
RELEASE_1 = features.ALL & ~features.REPLIES


async def start(cluster, names, **options):
    return [await cluster.start(name, policies=SMALL, catch=True, **options) for name in names]


def answer_with(daemon, way, size, peaks):
    async def answer(sender, note):
        message = Answer(note.number, bytes(size))
        await (sender.reply(message) if way == "reply" else daemon.send(sender.name, message))
        peaks.append(daemon.peer(sender.name).queued_bytes)

    daemon.after_note = answer


async def flood(a, b, count, size):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_all, a, b.name, range(count), size)
        nursery.start_soon(send_all, b, a.name, range(count), size)
    await trio.sleep(1)


@pytest.mark.parametrize("way", ["reply", "send"])
@pytest.mark.parametrize(
    ("request_size", "answer_size"),
    [(30_000, 0), (30_000, 30_000), (0, 0), (150_000, 150_000), (900_000, 900_000)],
)
@pytest.mark.parametrize("agreed", [features.ALL, RELEASE_1], ids=["new", "release 1"])
@simulated
async def test_handlers_answer_each_other(fabric, way, request_size, answer_size, agreed):
    count, peaks = 30 if request_size else 1500, []
    async with open_cluster(fabric) as cluster:
        a, b = await start(cluster, "ab", features=agreed)
        for daemon in a, b:
            answer_with(daemon, way, answer_size, peaks)
        with trio.fail_after(1.3):  # so no poll was needed
            await flood(a, b, count, request_size)
        assert a.answers("b") == b.answers("a") == list(range(count))
        assert max(peaks) < 2 * LIMIT + 2 * request_size + 2000


@simulated
async def test_replies_may_be_far_larger_than_requests(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await start(cluster, "ab")
        for daemon in a, b:
            answer_with(daemon, "reply", 100_000, peaks := [])
        await flood(a, b, 200, 0)
        assert a.answers("b") == b.answers("a") == list(range(200))
        assert max(peaks) < 2 * LIMIT


@simulated
async def test_where_no_reserve_is_enough_an_error_names_the_cycle(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await start(cluster, "ab")
        for daemon in a, b:
            answer_with(daemon, "send", 100_000, peaks := [])
        await flood(a, b, 100, 0)
        assert a.notes("b") == b.notes("a") == list(range(100))
        for one, other in (a, b), (b, a):
            assert len(one.errors) + len(other.answers(one.name)) == 100
        assert max(peaks) < LIMIT + 5 * 101_000
    error = (a.errors + b.errors)[0]
    assert isinstance(error, dispatch.Deadlock) and error.reason.code == "deadlock"
    assert sorted(error.reason.detail.partition(": ")[2].split("; ")) == [
        "a, handling Note from b, waits to send Answer to b",
        "b, handling Note from a, waits to send Answer to a",
    ]


@simulated
async def test_a_ring_is_not_stopped_by_the_clients_that_feed_it(fabric):
    """Each note goes from a client round all three, and the clients' handlers fill every queue."""

    def forward(daemon, successor):
        async def handle(sender, note):
            if note.number:
                await daemon.send(successor.name, Note(note.number - 1, note.data))

        daemon.after_note = handle

    async with open_cluster(fabric) as cluster:
        ring = await start(cluster, "abc")
        (client,) = await start(cluster, ["client"])
        async with trio.open_nursery() as nursery:
            for daemon, successor in zip(ring, ring[1:] + ring[:1], strict=True):
                forward(daemon, successor)
                nursery.start_soon(send_all, client, daemon.name, [3] * 100, 30_000)
        await trio.sleep(1)
        for daemon, former in zip(ring[1:] + ring[:1], ring, strict=True):
            assert (daemon.errors, daemon.notes(former.name).count(0)) == ([], 100)


@pytest.mark.parametrize(
    ("names", "sizes", "hops"), [("abc", [20_000], 1), ("ab", [0, 20_000, 180_000], 4)]
)
@pytest.mark.parametrize("seed", [1, 2])
def test_the_reserve_suffices_where_cycles_overlap_or_sizes_differ(names, sizes, hops, seed):
    chance = random.Random(seed)

    async def keep_sending(daemon, peer):
        for _ in range(60):
            await daemon.send(peer, Note(hops, bytes(chance.choice(sizes))))

    def pass_on(daemon, others):
        async def handle(sender, note):
            if note.number:
                await daemon.send(chance.choice(others), Note(note.number - 1, note.data))

        daemon.after_note = handle

    async def main(fabric):
        async with open_cluster(fabric) as cluster:
            daemons = await start(cluster, names)
            async with trio.open_nursery() as nursery:
                for daemon in daemons:
                    pass_on(daemon, others := names.replace(daemon.name, ""))
                    for peer in others:
                        nursery.start_soon(keep_sending, daemon, peer)
            await trio.sleep(1)
            arrived = sum(what == 0 for daemon in daemons for _, what in daemon.log)
            assert arrived == 60 * len(names) * (len(names) - 1)

    run_watched(Fabric(seed, networks=["tcp"]), main)


@simulated
async def test_a_cycle_that_a_ttl_will_end_is_no_deadlock(fabric):
    @dispatch.message(3, ttl=0.01)
    @dataclass
    class BriefAnswer:
        number: int
        data: bytes

    async with open_cluster(fabric) as cluster:
        a, b = await start(cluster, "ab")
        a.after_note = lambda sender, note: a.send("b", BriefAnswer(0, bytes(100_000)))
        b.after_note = lambda sender, note: b.send("a", BriefAnswer(0, bytes(100_000)))
        await flood(a, b, 40, 0)
        assert a.errors == b.errors == [] and a.notes("b") == b.notes("a") == list(range(40))


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
@pytest.mark.parametrize("in_child", [False, True])
@simulated
async def test_handlers_that_flush_in_a_cycle_are_told(fabric, names, in_child):
    def flush_to(daemon, successor):
        async def handle(sender, note):
            await trio.sleep(0.1)
            await daemon.send(successor, Answer(0))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(daemon.flush, successor) if in_child else None
                await daemon.flush(successor) if not in_child else None

        daemon.after_note = handle

    async with open_cluster(fabric) as cluster:
        ring = await start(cluster, names)
        for daemon, successor in zip(ring, names[1:] + names[0], strict=True):
            flush_to(daemon, successor)
            await daemon.send(successor, Note(0))
        await trio.sleep(0.2)
        errors = [error for daemon in ring for error in daemon.errors]
        assert [str(error).count("waits to flush") for error in errors] == [len(names)]
        assert all(daemon.log[-1][1] == "answer 0" for daemon in ring)


@simulated
async def test_a_handler_may_send_to_its_own_full_queue(fabric):
    async with open_cluster(fabric) as cluster:
        (a,) = await start(cluster, "a")
        answer_with(a, "send", 30_000, [])
        await send_all(a, "a", range(100), 30_000)
        await trio.sleep(0.1)
        assert a.answers("a") == list(range(100))


@simulated
async def test_a_task_that_a_handler_has_left_behind_is_no_part_of_a_cycle(fabric):
    def answer_later(daemon):
        async def handle(sender, note):
            nursery.start_soon(daemon.send, sender.name, Answer(note.number, bytes(100_000)))
            await trio.sleep(0.01)

        daemon.after_note = handle

    async with open_cluster(fabric) as cluster, trio.open_nursery() as nursery:
        a, b = await start(cluster, "ab")
        answer_later(a)
        answer_later(b)
        await flood(a, b, 50, 0)
        assert a.answers("b") == b.answers("a") == list(range(50))


@simulated
async def test_a_slow_peer_gets_no_reserve_and_a_stuck_one_is_named(fabric, caplog):
    async with open_cluster(fabric) as cluster:
        a, b = await start(cluster, "ab")
        answer_with(a, "send", 30_000, peaks := [])
        b.after_answer = taking(3)
        await send_all(b, "a", range(30))
        await trio.sleep(30)
        assert max(peaks) <= LIMIT and "waits" not in caplog.text
        b.after_answer = taking(1000)
        await trio.sleep(15)
        assert a.errors == []
    assert "handling Note from b, waits to send Answer to b, which has taken nothing" in caplog.text


@simulated
async def test_a_cycle_is_found_though_its_probes_are_lost_with_a_connection(fabric):
    async def wait_then_flush(daemon, sender):
        await trio.sleep(5)
        await daemon.send(sender.name, Answer(0))
        await daemon.flush(sender.name)

    async with open_cluster(fabric) as cluster:
        a, b = await start(cluster, "ab")
        a.after_note = lambda sender, note: wait_then_flush(a, sender)
        b.after_note = lambda sender, note: wait_then_flush(b, sender)
        await flood(a, b, 1, 0)
        a.cut()
        await trio.sleep(30)
        fabric.heal()
        await trio.sleep(30)
        assert a.answers("b") == b.answers("a") == [0]


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("abc"), st.text("abcr", min_size=1, max_size=4), st.integers(1, 15)
        ),
        max_size=5,
    ),
    st.sampled_from([20_000, 70_000, 450_000]),
    st.integers(0, 9),
)
def test_no_routes_make_handlers_hang(flows, size, seed):
    """Each message follows its route, where "r" is a reply. It arrives, or a call raises."""
    arrived = []

    def relay(daemon):
        async def handle(sender, note):
            if not (route := note.number):
                return arrived.append(note)
            onward = Note(route[1:], note.data)
            return await (
                sender.reply(onward) if route[0] == "r" else daemon.send(route[0], onward)
            )

        daemon.after_note = handle

    async def main(fabric):
        async with open_cluster(fabric) as cluster:
            daemons = dict(zip("abc", await start(cluster, "abc"), strict=True))
            async with trio.open_nursery() as nursery:
                for daemon in daemons.values():
                    relay(daemon)
                for source, route, count in flows:
                    first = route[0].replace("r", source)
                    nursery.start_soon(send_all, daemons[source], first, [route[1:]] * count, size)
            await trio.sleep(1)
            errors = [error for daemon in daemons.values() for error in daemon.errors]
            assert all(isinstance(error, messenger.dispatch.Deadlock) for error in errors)
            assert len(arrived) + len(errors) == sum(count for *_, count in flows)

    run_watched(Fabric(seed, networks=["tcp"]), main)
