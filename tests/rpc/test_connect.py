"""`rpc.connect`, in the simulator."""

import itertools
from contextlib import aclosing

import pytest
import trio

import messenger
from messenger import rpc
from messenger.protocols import features

from ..support import simulated
from .cluster import Ledger, open_cluster
from .rig import MIB

SIZES = pytest.mark.parametrize("padding", [0, 100_000, 2 * MIB])


async def timed(call):
    began = trio.current_time()
    try:
        outcome = await call
    except rpc.CallLost as error:
        outcome = error
    return outcome, trio.current_time() - began


async def fail_first_host(cluster, name, how):
    """Once the call of that name has begun somewhere, do this to that replica."""
    await trio.sleep(0.1)
    (host,) = cluster.runs[name]
    if how == "isolate":
        cluster.isolate(host)
    else:
        await getattr(cluster, how)(host)


@simulated
async def test_each_call_goes_where_fewest_are_open(fabric):
    async with open_cluster(fabric) as cluster, trio.open_nursery() as nursery:
        for name in range(30):
            await cluster.ledger.write(name)
        assert cluster.load() == {"a": 10, "b": 10, "c": 10}
        for name in 100, 101:
            nursery.start_soon(cluster.ledger.write, name, 10)
        await trio.sleep(1)
        (idle,) = set("abc") - {*cluster.runs[100], *cluster.runs[101]}
        assert {await cluster.ledger.write(name) for name in range(200, 210)} == {idle}


@SIZES
@simulated(latency=0.002)
async def test_a_rolling_restart_under_load_fails_no_call_and_repeats_none(fabric, padding):
    names, done = itertools.count(), trio.Event()

    async def load(kind):
        while not done.is_set():
            name = next(names)
            if kind == 0:
                await cluster.ledger.write(name, 0.03, bytes(padding))
            elif kind == 1:
                assert len(await cluster.ledger.dump(name, padding)) == padding
            elif kind == 2:
                assert [each async for each in cluster.ledger.follow(name, 2, 0.02)] == [0, 1]
            else:
                await cluster.client.notify("write", name, 0.03, bytes(padding))
            await trio.sleep(0.05 if padding else 0.003)

    async with open_cluster(fabric) as cluster:
        async with trio.open_nursery() as nursery:
            for kind in [0, 1, 2, 3] * 2:
                nursery.start_soon(load, kind)
            for name in "abc":
                await trio.sleep(0.2)
                _, seconds = await timed(cluster.stop(name))
                assert seconds < 0.5
                await cluster.start(name)
            done.set()
        await trio.sleep(3)
        assert {name: len(hosts) for name, hosts in cluster.runs.items()} == dict.fromkeys(
            range(next(names)), 1
        )
        assert {await cluster.ledger.write(-1) for _ in range(3)} == set("abc")


@SIZES
@pytest.mark.parametrize("how", ["kill", "cut_power", "isolate"])
@simulated
async def test_an_idempotent_call_is_repeated_within_two_seconds(fabric, how, padding):
    async with open_cluster(fabric) as cluster:
        cluster.nursery.start_soon(fail_first_host, cluster, 1, how)
        host, seconds = await timed(cluster.ledger.read(1, 0.2, bytes(padding)))
        assert cluster.runs[1][1:] == [host] and host != cluster.runs[1][0]
        assert seconds < 0.1 + 2 + 0.2


@simulated
async def test_the_server_says_which_methods_an_untyped_caller_may_repeat(fabric):
    async with open_cluster(fabric) as cluster:
        cluster.nursery.start_soon(fail_first_host, cluster, 1, "kill")
        assert await cluster.client.call("read", 1, 0.2) == cluster.runs[1][1]


@simulated
async def test_an_idempotent_stream_is_repeated_until_its_first_item(fabric):
    async with open_cluster(fabric) as cluster:
        cluster.nursery.start_soon(fail_first_host, cluster, 1, "kill")
        assert [host async for host in cluster.ledger.replay(1, 0.2)] == cluster.runs[1][1:]


@SIZES
@simulated
async def test_any_other_call_fails_soon_when_its_replica_dies(fabric, padding):
    async with open_cluster(fabric) as cluster:
        cluster.nursery.start_soon(fail_first_host, cluster, 1, "kill")
        error, seconds = await timed(cluster.ledger.write(1, 0.2, bytes(padding)))
        assert (error.may_have_run, error.reason.code) == (True, "replica_gone")
        assert seconds < 2 and len(cluster.runs[1]) == 1


@simulated
async def test_any_other_call_outlasts_an_outage_while_new_ones_go_elsewhere(fabric):
    async def outage():
        await fail_first_host(cluster, 1, "isolate")
        await trio.sleep(2)
        hosts = {await cluster.ledger.write(name) for name in range(10, 20)}
        assert hosts == set("abc") - set(cluster.runs[1])
        await trio.sleep(10)
        fabric.heal()

    async with open_cluster(fabric) as cluster, trio.open_nursery() as nursery:
        nursery.start_soon(outage)
        assert [await cluster.ledger.write(1, 0.2)] == cluster.runs[1]


@simulated
async def test_calls_that_wait_for_a_place_move_when_their_replica_fails(fabric):
    outcomes = []

    async def write(name):
        outcomes.append((await timed(cluster.ledger.write(name, 5)))[0])

    async with open_cluster(fabric, "ab", started="a") as cluster:
        async with trio.open_nursery() as nursery:
            for name in range(2100):
                nursery.start_soon(write, name)
            await trio.sleep(1)
            await cluster.start("b")
            await cluster.kill("a")
        assert outcomes.count("b") == 2100 - 2048
        assert all(len(hosts) == 1 for hosts in cluster.runs.values())


@simulated
async def test_a_call_that_kills_its_replica_is_repeated_only_so_often(fabric):
    async def kill_each():
        for turn in itertools.count():
            await trio.sleep(0.5)
            await cluster.kill(cluster.runs[1][turn])

    async with open_cluster(fabric, "abcdef") as cluster, trio.open_nursery() as nursery:
        with trio.move_on_after(2.2):
            nursery.start_soon(lambda: expect_lost(cluster.ledger.read(1, 100), True))
            await kill_each()
    assert len(cluster.runs[1]) == 4


async def expect_lost(call, may_have_run):
    with pytest.raises(rpc.CallLost) as caught:
        await call
    assert caught.value.may_have_run is may_have_run
    return caught.value


@simulated
async def test_with_no_replica_a_call_waits_and_then_says_why(fabric):
    async with open_cluster(fabric, "ab", started="", connect_timeout=5) as cluster:
        error, seconds = await timed(cluster.ledger.write(1))
        assert (error.may_have_run, error.reason.code) == (False, "no_replica")
        assert seconds == pytest.approx(5)
        assert str(error).count("nothing listens") == 2
        cluster.nursery.start_soon(cluster.start, "b")
        assert await cluster.ledger.write(2) == "b"
        cluster.nursery.start_soon(fail_first_host, cluster, 3, "kill")
        error = await expect_lost(cluster.ledger.read(3, 1), True)
        assert error.reason.code == "no_replica"


@simulated
async def test_a_replica_that_listens_and_does_not_serve_is_given_nothing(fabric):
    async with (
        fabric.host("b").open_messenger("b", listen="0.0.0.0:1"),
        open_cluster(fabric, "a", addresses=["a:1", "b:1"]) as cluster,
    ):
        assert {await cluster.ledger.write(name) for name in range(4)} == {"a"}


@simulated
async def test_a_name_is_resolved_to_every_address_and_again_later(fabric, monkeypatch):
    async def resolve(name):
        return [fabric.host(each).address for each in found] if name == "store" else [name]

    async def hosts():
        return {await cluster.ledger.write(0) for _ in range(6)}

    found = "ab"
    monkeypatch.setattr(fabric.host("client")._platform, "resolve", resolve)
    async with open_cluster(fabric, addresses="store:1") as cluster, trio.open_nursery() as nursery:
        assert await hosts() == {"a", "b"}
        for name in 1, 2:
            nursery.start_soon(cluster.ledger.write, name, 20)  # which a removal lets finish
        found = "bc"
        await trio.sleep(12)
        assert await hosts() - {"b"} == {"c"}
        found = ""  # the resolver is down
        await trio.sleep(12)
        assert await hosts() == {"b", "c"}
        assert not cluster.messengers["a"].statistics().connections


@simulated
async def test_one_task_s_notifications_start_in_order_across_replicas(fabric):
    async with open_cluster(fabric) as cluster:
        cluster.hosts["b"].cards[0].slow(1e5)
        for name in range(60):
            await cluster.client.notify("write", name, 0, bytes(100_000 if name % 7 == 6 else 9))
        await trio.sleep(30)
        assert list(cluster.runs) == list(range(60))


@simulated
async def test_leaving_closes_every_connection_and_delivers_notifications(fabric):
    async with open_cluster(fabric) as cluster:
        before = len(cluster.messenger.statistics().connections)
        async with rpc.connect(cluster.messenger, ["a:1", "b:1"]) as client:
            await client.notify("write", 1)
            unread = client.stub(Ledger).follow(2, 1000, 1)
            await anext(unread)
        await trio.sleep(1)
        assert 1 in cluster.runs and len(cluster.messenger.statistics().connections) == before
        async with aclosing(unread):
            for call in client.call("write", 3), anext(unread):
                with pytest.raises(messenger.ClosedError):
                    await call


@simulated
async def test_replicas_of_release_1_are_balanced_and_fail_over(fabric, monkeypatch):
    monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    async with open_cluster(fabric) as cluster:
        assert {await cluster.ledger.write(0) for _ in range(3)} == set("abc")
        cluster.nursery.start_soon(fail_first_host, cluster, 1, "kill")
        assert await cluster.ledger.read(1, 0.2) == cluster.runs[1][1]


@pytest.mark.parametrize(
    ("addresses", "words"),
    [([], "needs an address"), ("store", "port"), (6800, "text"), ("192.0.2.1:1", "secret")],
)
async def test_what_cannot_work_is_refused_at_once(addresses, words):
    async with messenger.open_messenger("client") as m:
        with pytest.raises(messenger.ConfigError, match=words):
            async with rpc.connect(m, addresses):
                pass


@simulated
async def test_notifications_outlive_a_client_that_leaves_during_an_outage(fabric):
    async with open_cluster(fabric, "a") as cluster:
        async with rpc.connect(cluster.messenger, "a:1") as client:
            cluster.isolate("a")
            await client.notify("write", 1)
            await trio.sleep(8)
        fabric.heal()
        await trio.sleep(20)
        assert cluster.runs == {1: ["a"]}


@simulated
async def test_a_large_call_that_waits_at_a_draining_replica_moves(fabric):
    async def replace():
        await trio.sleep(1)
        await cluster.start("b")
        await cluster.stop("a")

    async with open_cluster(fabric, "ab", started="") as cluster, trio.open_nursery() as nursery:
        await cluster.start("a", max_concurrency=1)
        nursery.start_soon(cluster.ledger.write, 1, 20)
        await trio.sleep(3)
        nursery.start_soon(replace)
        with trio.fail_after(5):
            assert await cluster.ledger.write(2, 0, bytes(2 * MIB)) == "b"


@simulated
async def test_a_call_that_silences_its_replica_is_repeated_only_once(fabric):
    async def silence_each():
        for turn in range(2):
            await trio.sleep(0.1 + 1.5 * turn)
            for card in cluster.hosts[cluster.runs[1][turn]].cards:
                card.stall()
        await trio.sleep(5)
        fabric.heal()

    async with open_cluster(fabric) as cluster:
        cluster.nursery.start_soon(silence_each)
        assert [await cluster.ledger.read(1, 1)] == cluster.runs[1][1:]


@simulated
async def test_a_replica_that_is_shutting_down_is_named_as_such(fabric):
    async with open_cluster(fabric, "a", connect_timeout=2) as cluster:
        async with rpc.open_client(await cluster.messenger.connect("a:1")) as other:
            cluster.nursery.start_soon(other.notify, "write", 1, 10)
            await trio.sleep(1)
        cluster.nursery.start_soon(cluster.stop, "a")
        await trio.sleep(0.1)
        assert "this end" not in str(await expect_lost(cluster.ledger.write(2), False))
