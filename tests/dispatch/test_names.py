"""Whom a name belongs to."""

import pytest
import trio

from messenger import dispatch

from ..support import simulated
from .rig import Answer, Note, greet, open_cluster, send_all, taking


@pytest.mark.parametrize("lossy", [False, True], ids=["lossless", "lossy"])
@pytest.mark.parametrize("dialler", ["a", "b"])
@pytest.mark.parametrize("former", ["dies", "vanishes", "lives"])
@simulated
async def test_a_new_address_is_used_at_once(fabric, former, dialler, lossy):
    policies = {"b": dispatch.Policy(lossy=lossy)}
    async with open_cluster(fabric, reconnect_timeout=60) as cluster:
        a, old = await cluster.start("a", policies=policies), await cluster.start("b")
        await (greet(a, old) if dialler == "a" else greet(old, a))
        if former == "dies":
            old.host.restart()
        elif former == "vanishes":
            old.cut()
        new = await cluster.start("b", host="elsewhere")
        await send_all(a, "b", range(20))
        await trio.sleep(0.1)
        assert new.heard("a") == ["connect", *range(20)]
        assert [each for each in a.heard("b") if each != -1] == ["connect", "restart", "connect"]


@pytest.mark.parametrize("outage", [3, 100], ids=["while it resumes", "while it dials"])
@simulated
async def test_a_queue_follows_the_map_with_no_further_send(fabric, outage):
    async with open_cluster(fabric, reconnect_timeout=60) as cluster:
        a, old = await cluster.start("a"), await cluster.start("b")
        await greet(a, old)
        old.cut()
        await trio.sleep(10)
        await send_all(a, "b", range(3))
        await trio.sleep(outage)
        new = await cluster.start("b", host="elsewhere")
        await trio.sleep(1)
        assert new.notes("a") == [0, 1, 2]


@simulated
async def test_messages_wait_for_the_process_at_the_new_address(fabric):
    async with open_cluster(fabric) as cluster:
        a, old = await cluster.start("a"), await cluster.start("b")
        await greet(a, old)
        cluster.addresses["b"] = f"{fabric.host('elsewhere').address}:1"
        await send_all(a, "b", range(3))
        await trio.sleep(30)
        new = await cluster.start("b", host="elsewhere")
        await a.flush("b")
        assert (old.notes("a"), new.notes("a")) == ([-1], [0, 1, 2])


@pytest.mark.parametrize("lossy", [False, True], ids=["lossless", "lossy"])
@simulated
async def test_another_address_of_the_same_process_loses_nothing(fabric, lossy):
    policies = dict.fromkeys("ab", dispatch.Policy(lossy=lossy))
    async with open_cluster(fabric) as cluster:
        a, b = [await cluster.start(name, policies=policies) for name in "ab"]
        a.after_note = b.after_note = taking(0.01)
        for first in range(0, 90, 30):
            cluster.addresses["b"] = f"{b.host.cards[first // 30].address}:1"
            await send_all(a, "b", range(first, first + 30), 100_000)
            await send_all(b, "a", range(first, first + 30), 100_000)
            await trio.sleep(0.1)
        await a.flush("b")
        await b.flush("a")
        assert a.heard("b") == b.heard("a") == ["connect", *range(90)]
        assert a.downs == b.downs == []


@simulated
async def test_a_peer_that_enters_the_map_keeps_its_connection_and_is_lossless(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b", mapped=False)
        await greet(b, a)
        (connection,) = a.messenger._connections
        cluster.addresses["b"] = "b:1"
        await greet(a, b, 0)
        assert list(a.messenger._connections) == [connection]
        a.cut()
        await a.send("b", Note(1))
        await trio.sleep(30)
        fabric.heal()
        await a.flush("b")
        assert b.notes("a") == [0, 1]


@pytest.mark.parametrize("owner", ["connected", "idle", "unknown"])
@simulated
async def test_a_name_in_the_map_is_not_taken_while_its_owner_answers(fabric, owner, caplog):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        if owner != "unknown":
            await greet(b, a)
        if owner == "idle":
            a.cut()
            await trio.sleep(30)
            fabric.heal()
        other = await cluster.start("b", host="laptop", listen=False)
        await other.send("a", Note(1))
        await trio.sleep(30)
        await greet(a, b, 2)
        assert (b.notes("a"), other.heard("a"), other.downs) == ([2], [], ["a"])
        assert 1 not in a.heard("b") and "restart" not in a.heard("b")
        assert sum("[name_taken]" in line for line in caplog.messages) == 2

        b.host.restart()
        await other.flush("a")
        await greet(a, other, 3)
        assert (a.notes("b")[-1], other.notes("a")) == (1, [3])

        b = await cluster.start("b")
        await trio.sleep(1)
        await greet(a, b, 4)
        assert (b.notes("a"), other.notes("a")) == ([4], [3])


@simulated
async def test_an_owner_that_is_busy_keeps_its_name(fabric):
    async with open_cluster(fabric, peer_timeout=60) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        await greet(b, a)
        b.host.slow(3)
        other = await cluster.start("b", host="laptop", listen=False)
        await other.send("a", Note(1))
        await trio.sleep(15)
        b.host.slow(0)
        assert a.heard("b") == ["connect", -1]


@simulated
async def test_a_peer_that_cannot_be_dialled_at_its_address_is_served(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b", listen=False)
        cluster.addresses["b"] = "b:1"
        await greet(b, a)
        for number in range(5):
            with trio.fail_after(0.01):
                await greet(a, b, number)
            await trio.sleep(0.7)
        assert a.heard("b") == ["connect", -1] and a.downs == []


@pytest.mark.parametrize("lossy", [False, True], ids=["lossless", "lossy"])
@pytest.mark.parametrize("way", ["reply", "send", "task"])
@simulated
async def test_clients_with_one_name_each_get_their_own_answers(fabric, way, lossy):
    async def answer(sender, note):
        await trio.sleep(0.1)
        if way == "reply":
            await sender.reply(Answer(note.number))
        elif way == "send":
            await server.send(sender.name, Answer(note.number))
        else:
            nursery.start_soon(server.send, sender.name, Answer(note.number))

    async with open_cluster(fabric) as cluster, trio.open_nursery() as nursery:
        server = await cluster.start("server", policies={"twin": dispatch.Policy(lossy=lossy)})
        server.after_note = answer
        twins = [await cluster.start("twin", host=host, listen=False) for host in "xyz"]
        for number in range(30):
            await twins[number % 3].send("server", Note(number))
        await trio.sleep(1.1)  # so they were served side by side
        for first, twin in enumerate(twins):
            assert twin.heard("server") == [
                "connect",
                *(f"answer {n}" for n in range(first, 30, 3)),
            ]
        assert [each for each in server.heard("twin") if type(each) is str] == ["connect"] * 3

        twins[0].host.restart()
        twins[2].host.restart()
        await trio.sleep(30)
        await greet(server, twins[1], 99)
        assert twins[1].notes("server") == [99]
        assert "reset" not in server.heard("twin") and server.downs == []


@pytest.mark.parametrize("end", ["restart", "cut"])
@simulated
async def test_a_client_that_restarts_is_no_twin(fabric, end):
    async with open_cluster(fabric, reconnect_timeout=60) as cluster:
        server = await cluster.start("server", policies={"client": dispatch.Policy()})
        old = await cluster.start("client", listen=False)
        await greet(old, server)
        old.host.restart() if end == "restart" else old.cut()
        new = await cluster.start("client", listen=False, host="elsewhere")
        await greet(new, server, 0)
        assert server.heard("client") == ["connect", -1, "restart", "connect", 0]


@simulated
async def test_of_twins_whose_name_enters_the_map_the_owner_stays(fabric):
    async with open_cluster(fabric) as cluster:
        server = await cluster.start("server")
        twins = [await cluster.start("twin", host=host, mapped=False) for host in "xy"]
        for twin in twins:
            await greet(twin, server)
        cluster.addresses["twin"] = "x:1"
        await send_all(server, "twin", range(3))
        await trio.sleep(1)
        assert [twin.notes("server") for twin in twins] == [[0, 1, 2], []]


@simulated
async def test_a_twin_that_has_gone_holds_up_no_other_and_its_answer_goes_to_none(fabric):
    async def answer(sender, note):
        await trio.sleep(note.number)
        await server.send(sender.name, Answer(note.number))

    async with open_cluster(fabric) as cluster:
        server = await cluster.start("server")
        server.after_note = answer
        x, y, z = [await cluster.start("twin", host=host, listen=False) for host in "xyz"]
        await greet(x, server, 60)
        await greet(y, server, 0)
        x.host.restart()
        await trio.sleep(20)
        with trio.fail_after(1):
            await greet(z, server, 1)
        await trio.sleep(60)
        assert (y.answers("server"), z.answers("server")) == ([0], [1])


@simulated
async def test_a_lossless_twin_that_is_cut_off_keeps_its_session(fabric):
    async with open_cluster(fabric) as cluster:
        server = await cluster.start("server", policies={"twin": dispatch.Policy()})
        x, y, z = [await cluster.start("twin", host=host, listen=False) for host in "xyz"]
        await greet(y, server)
        await greet(x, server)
        x.cut()
        await server.send("twin", Note(0))
        await trio.sleep(30)
        await greet(z, server)
        fabric.heal()
        await trio.sleep(30)
        assert (x.heard("server"), z.heard("server")) == (["connect", 0], ["connect"])


@simulated
async def test_an_owner_that_refuses_is_dialled_at_a_slow_pace(fabric):
    asked = []
    async with open_cluster(fabric) as cluster:
        a, other = await cluster.start("a"), await cluster.start("b", host="laptop", listen=False)
        cluster.addresses["b"] = "b:1"
        await greet(other, a)
        await cluster.start("b", admit=asked.append)
        await trio.sleep(10)
        assert 1 < len(asked) < 30


@simulated
async def test_a_twin_that_returns_does_not_overtake_its_own_messages(fabric):
    async with open_cluster(fabric) as cluster:
        server = await cluster.start("server")
        x, y = [await cluster.start("twin", host=host, listen=False) for host in "xy"]
        await greet(y, server)
        server.after_note = taking(5)
        await send_all(x, "server", range(3))
        await trio.sleep(1)
        x.mark_down("server")
        await greet(x, server, 3)
        assert server.notes("twin") == [-1, 0, 1, 2, 3]
