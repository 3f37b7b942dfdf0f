"""`reply` and `ttl`: the messages that are meant to be dropped."""

import copy
import dataclasses
import pickle
from dataclasses import dataclass

import pytest
import trio

import messenger
from messenger import dispatch
from messenger.protocols import features

from ..support import simulated
from .rig import MIB, Answer, Beat, Note, open_cluster, send_all, taking


@dispatch.message(1, ttl=1)
@dataclass
class Brief:
    """Its peer takes it for a `Note`."""

    number: int
    data: bytes = b""


async def ask(asker, daemon):
    """Return the sender that the daemon's handler is given."""
    senders = []

    async def keep(sender, note):
        senders.append(sender)

    daemon.after_note = keep
    await asker.send(daemon.name, Note(0))
    await asker.flush(daemon.name)
    return senders[0]


@simulated
async def test_a_reply_passes_a_full_queue_and_a_busy_handler(fabric):
    async with open_cluster(fabric) as cluster:
        a = await cluster.start("a", policies={"b": dispatch.Policy(max_queued=MIB)})
        b = await cluster.start("b")
        sender = await ask(b, a)
        b.after_note = b.after_answer = taking(100)
        with trio.move_on_after(1):
            await send_all(a, "b", range(100), 100_000)
        with trio.fail_after(0.1):
            for message in Answer(1), Answer(2), Beat(3):
                await sender.reply(message)
        await trio.sleep(0.1)
        assert set(b.heard("a")) == {"connect", 0, "answer 1", "beat 3"}


@pytest.mark.parametrize("agreed", [features.ALL, 0], ids=["new", "release 1"])
@pytest.mark.parametrize("fate", ["resumes", "restarts", "forgets"])
@simulated
async def test_a_reply_is_for_one_session(fabric, fate, agreed):
    async with open_cluster(fabric, features=agreed) as cluster:
        a = await cluster.start("a", policies={"b": dispatch.Policy(max_queued=MIB)})
        b = await cluster.start("b")
        sender = await ask(b, a)
        a.cut()
        await trio.sleep(30)
        await a.send("b", Note(1))
        async with trio.open_nursery() as nursery:
            for number in 2, 3:  # one is queued, and one waits for room
                nursery.start_soon(sender.reply, Answer(number, bytes(600_000)))
                await trio.sleep(1)
            if fate == "restarts":
                b.host.restart()
                b = await cluster.start("b")
            elif fate == "forgets":
                b.mark_down("a")
            fabric.heal()
        await sender.reply(Answer(4))
        await a.flush("b")
        assert (b.notes("a"), b.answers("a")) == ([1], [2, 3, 4] if fate == "resumes" else [])


@simulated
async def test_a_sender_is_still_a_plain_value(fabric):
    async with open_cluster(fabric) as cluster:
        a = await cluster.start("a")
        sender = await ask(a, a)
        await sender.reply(Answer(1))
        await a.flush("a")
        assert a.answers("a") == [1]
        made = dispatch.Sender("a", a.messenger.incarnation, 1)
        assert sender == made == pickle.loads(pickle.dumps(sender)) == copy.deepcopy(sender)
        assert dataclasses.astuple(sender) == ("a", a.messenger.incarnation, 1, False)
        with pytest.raises(messenger.ConfigError, match="that a handler was given"):
            await made.reply(Answer(2))
    with pytest.raises(messenger.ClosedError):
        await sender.reply(Answer(3))


@pytest.mark.parametrize("timeout", [2, 600], ids=["no connection", "no rail"])
@pytest.mark.parametrize("outage", ["cut", "blackhole"])
@simulated
async def test_what_cannot_leave_in_time_is_dropped(fabric, outage, timeout):
    async with open_cluster(fabric, reconnect_timeout=timeout) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        await ask(a, b)
        for card in a.host.cards:
            getattr(card, outage)()
        for number in range(1, 61):
            await a.send("b", (Brief if number % 10 else Note)(number, bytes(10_000)))
            await trio.sleep(0.5)
        await trio.sleep(1)
        assert a.peer("b").queued_bytes < 8 * 11_000
        fabric.heal()
        await a.flush("b")
        await a.send("b", Brief(61))
        await a.flush("b")
        left = [1] if outage == "blackhole" and timeout == 600 else []  # before there was a sign
        assert b.notes("a") == [0, *left, 10, 20, 30, 40, 50, 60, 61]


@simulated
async def test_a_message_that_can_leave_does_not_wait_for_its_sender_to_yield(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        await ask(a, b)
        await trio.sleep(0.1)
        await a.send("b", Note(1))
        await a.send("b", Brief(2))
        trio.lowlevel.current_clock().jump(5)  # as a long computation would
        await trio.testing.wait_all_tasks_blocked()
        assert b.notes("a") == [0, 1, 2]  # so they left before it


@simulated
async def test_flush_does_not_wait_out_an_outage_for_what_has_expired(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        await ask(a, b)
        a.cut()
        await a.send("b", Brief(1))
        with trio.fail_after(20):
            await a.flush("b")


@simulated
async def test_a_message_behind_bulk_data_on_a_slow_link_expires(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        await ask(a, b)
        for card in a.host.cards:
            card.slow(1e6)
        await a.send("b", Note(1, bytes(12 * MIB)))
        await a.send("b", Brief(2))
        await a.send("b", Note(3))
        await a.flush("b")
        assert b.notes("a") == [0, 1, 3]


@pytest.mark.parametrize("size", [0, 100_000, 5 * MIB])
@simulated
async def test_nothing_expires_while_all_is_well(fabric, size):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        count = 10 if size > MIB else 500
        for number in range(count):
            await a.send("b", Brief(number, bytes(size)))
        await a.flush("b")
        assert b.notes("a") == list(range(count))


@pytest.mark.parametrize("target", ["a", "b"])
@simulated
async def test_send_waits_for_room_no_longer_than_the_ttl(fabric, target):
    policies = {target: dispatch.Policy(max_queued=MIB)}
    async with open_cluster(fabric) as cluster:
        daemons = {name: await cluster.start(name, policies=policies) for name in "ab"}
        a, receiver = daemons["a"], daemons[target]
        receiver.after_note = taking(10)
        await send_all(a, target, range(2), MIB)
        with trio.fail_after(1.01):
            await a.send(target, Brief(2))
        await a.send(target, Note(3))
        await a.flush(target)
        assert receiver.notes("a") == [0, 1, 3]


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), "5s"])
def test_a_bad_ttl_is_named(ttl):
    with pytest.raises(messenger.ConfigError, match="ttl is a number of seconds"):
        dispatch.message(1, ttl=ttl)
