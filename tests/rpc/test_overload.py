import contextlib
import random
import tracemalloc
import weakref
from functools import partial

import pytest
import trio

from messenger import rpc
from messenger.protocols import features
from messenger.protocols.connection import channels
from messenger.rpc import _large

from .. import support
from ..support import KIB, simulated
from .rig import MIB, Sample, connected, served


def compute(host, seconds):
    """As a handler that never yields, on both of a simulated host's clocks."""
    trio.lowlevel.current_clock().jump(seconds)
    host._platform._work += seconds


def bytes_sent(connection):
    return sum(rail.bytes_sent for rail in connection.statistics().rails)


async def offer(clients, args, rate, seconds, deadline):
    """Make calls at a rate, whatever becomes of them. Return how many ended in time."""
    done = 0

    async def call(client, due):
        nonlocal done
        with trio.move_on_at(due + deadline):
            await client.call(*args)
            done += trio.current_time() <= due + deadline

    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        for number in range(int(rate * seconds)):
            due = began + number / rate // (deadline / 50) * (deadline / 50)  # a few at a time
            if due > trio.current_time():
                await trio.sleep_until(due)
            nursery.start_soon(call, clients[number % len(clients)], due)
    return done


@pytest.mark.parametrize(
    ("limit", "work", "deadline", "padding", "seconds"),
    [
        (4, 0.02, 0.1, 0, 1),
        (2, 0.06, 0.1, 0, 2),  # little time to spare
        (2, 0.02, 0.1, 70_000, 1),
        (400, 0.5, 1.0, 0, 1.5),  # so many that they wait at the client
    ],
)
@simulated(networks=["tcp"], latency=0.001)
async def test_at_ten_times_its_capacity_a_server_still_does_its_work(
    fabric, limit, work, deadline, padding, seconds
):
    service = rpc.Service()

    @service.method
    async def run(_):
        await trio.sleep(work)

    async with served(fabric, service, limit) as rig:
        capacity = limit / work
        done = await offer([rig.client], ("run", bytes(padding)), 10 * capacity, seconds, deadline)
        assert done >= 0.8 * capacity * seconds


@pytest.mark.parametrize(("kind", "padding"), [("plain", 0), ("async", 0), ("plain", 70_000)])
@simulated(networks=["tcp"])
async def test_so_does_one_that_computes_for_many_connections(fabric, kind, padding):
    service, far = rpc.Service(), fabric.host("far")
    service.method(lambda _: compute(far, 0.005), name="plain")

    @partial(service.method, name="async")
    async def run(_):
        compute(far, 0.005)

    async with (
        far.open_messenger("server", listen="0.0.0.0:1") as server,
        fabric.host("near").open_messenger("client") as near,
        trio.open_nursery() as nursery,
    ):

        async def hold(task_status):
            async with rpc.open_client(await near.connect("far:1")) as client:
                task_status.started(client)
                await trio.sleep_forever()

        await nursery.start(rpc.serve, server, service)
        clients = [await nursery.start(hold) for _ in range(30)]
        assert await offer(clients, (kind, bytes(padding)), 2000, 1, 0.1) >= 0.8 * 200
        nursery.cancel_scope.cancel()


@simulated
async def test_a_queue_that_can_meet_its_deadlines_keeps_its_order(fabric):
    async def caller(name):
        for _ in range(3):
            with trio.fail_after(1):
                await rig.client.call("later", name, 0.01)

    sample = Sample()
    async with served(fabric, sample.service, 1) as rig, trio.open_nursery() as nursery:
        for name in range(80):
            nursery.start_soon(caller, name)
    assert sample.started == sample.started[:80] * 3


@simulated
async def test_a_deadline_runs_from_arrival_and_an_expired_call_never_starts(fabric):
    service, starts = rpc.Service(), []

    @service.method
    def run():
        starts.append(rpc.current_call().deadline)
        assert trio.current_time() < starts[-1]
        compute(rig.far, 0.002)

    async with served(fabric, service) as rig:
        with trio.move_on_after(0.1) as scope:
            async with trio.open_nursery() as nursery:
                for _ in range(500):
                    nursery.start_soon(rig.client.call, "run")
        await trio.sleep(5)
    assert 40 < len(starts) < 60
    assert max(starts) < scope.deadline + 0.02


@pytest.mark.parametrize("padding", [0, 50_000, 100_000])
@simulated
async def test_a_call_that_is_cancelled_during_an_outage_never_starts(fabric, padding):
    sample = Sample()
    async with served(fabric, sample.service) as rig:
        for card in rig.near.cards:
            card.cut()
        await trio.sleep(1)
        before = bytes_sent(rig.ours)
        with trio.move_on_after(1):
            await rig.client.call("wait", 1, bytes(padding))
        fabric.heal()
        await rig.client.call("later", 2)
        assert sample.started == [2] and bytes_sent(rig.ours) - before < KIB


@pytest.mark.parametrize("padding", [0, 100_000, 2 * MIB])
@pytest.mark.parametrize("is_old", [False, True])
@simulated
async def test_what_never_left_this_host_has_not_run(fabric, padding, is_old, monkeypatch):
    async def stream():
        async with rig.client.stream("wait", 1, bytes(padding)) as items:
            await items.receive()

    async def expect_unsent(call):
        with pytest.raises(rpc.CallLost) as caught:
            await call()
        assert not caught.value.may_have_run

    if is_old:
        monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    async with served(fabric, Sample().service, reconnect_timeout=5) as rig:
        for card in rig.near.cards:
            card.cut()
        await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expect_unsent, partial(rig.client.call, "wait", 1, bytes(padding)))
            nursery.start_soon(expect_unsent, stream)


class Argument(bytearray):
    """One whose freeing can be seen."""


@pytest.mark.parametrize("size", [60_000, 256 * KIB])
@simulated(networks=["tcp"])
async def test_cancelled_arguments_are_freed_and_not_sent(fabric, size):
    alive = weakref.WeakValueDictionary()
    async with served(fabric, Sample().service, peer_timeout=100) as rig:
        await rig.client.call("echo")
        rig.far.cards[0].stall()
        for number in range(300):
            with trio.move_on_after(0.01):
                await rig.client.call("wait", number, alive.setdefault(number, Argument(size)))
        assert len(alive) < 10 and rig.ours.statistics().channels <= 1 + 32
        fabric.heal()
        await rig.client.call("echo", bytes(size))
        assert bytes_sent(rig.ours) < 2 * MIB


@pytest.mark.parametrize(
    ("limits", "running"), [({"max_concurrency": 2}, 2), ({"max_memory": "9MiB"}, 5)]
)
@simulated
async def test_arguments_cross_only_when_their_call_can_run(fabric, limits, running):
    sample, data = Sample(), bytes(2 * MIB)
    async with connected(fabric) as rig, rpc.open_client(rig.ours) as client:
        await rig.nursery.start(partial(rpc.serve, rig.theirs, sample.service, **limits))
        async with trio.open_nursery() as nursery:
            for name in range(12):
                nursery.start_soon(client.call, "wait", name, data)
            await trio.sleep(5)
            assert len(sample.started) == running == bytes_sent(rig.ours) // len(data)
            assert await client.call("echo") == [[], {}]
            sample.gate.set()
        assert len(await client.call("later", bytes(20 * MIB))) == 20 * MIB


@simulated
async def test_many_middling_arguments_wait_at_the_client_unencoded(fabric):
    sample, data = Sample(), "x" * 60_000
    async with served(fabric, sample.service, 1) as rig, trio.open_nursery() as nursery:
        tracemalloc.start()
        try:
            for name in range(2500):
                nursery.start_soon(rig.client.call, "wait", name, data)
            await trio.sleep(5)
            assert tracemalloc.get_traced_memory()[0] < 110 * MIB  # of 143 MiB, at both ends
        finally:
            tracemalloc.stop()
        assert bytes_sent(rig.ours) < 10 * MIB
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("size", [50_000, MIB])
@simulated(networks=["tcp"])
async def test_results_that_cannot_be_delivered_hold_up_only_their_like(fabric, size):
    sample, made = Sample(), []

    @sample.service.method
    def make():
        made.append(size)
        return bytes(size)

    async with connected(fabric, window=MIB) as rig, rpc.open_client(rig.ours) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(20 * MIB // size):
                nursery.start_soon(client.call, "make")
            await trio.sleep(0.1)
            await client.notify("later", "small")
            await trio.sleep(0.1)
            rig.near.cards[0].stall()
            await rig.nursery.start(
                partial(rpc.serve, rig.theirs, sample.service, max_memory="4MiB")
            )
            await trio.sleep(1)
            assert 4 * MIB <= sum(made) < 6 * MIB and sample.started == ["small"]
            fabric.heal()
        assert len(made) == 20 * MIB // size


@simulated
async def test_a_client_that_holds_all_the_memory_does_not_stop_another(fabric):
    sample = Sample()
    async with (
        fabric.host("far").open_messenger("server", listen="0.0.0.0:1") as server,
        fabric.host("near").open_messenger("client") as near,
        rpc.open_client(await near.connect("far:1")) as greedy,
        rpc.open_client(await near.connect("far:1")) as other,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(partial(rpc.serve, server, sample.service, max_memory=MIB))
        for name in range(3):
            nursery.start_soon(greedy.call, "wait", name, bytes(2 * MIB))
        await trio.sleep(1)
        assert await other.call("later", bytes(2 * MIB)) == bytes(2 * MIB)
        assert len(sample.started) == 2
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(("crowd", "one"), [(60_000, 70_000), (60_000, MIB), (MIB, 60_000)])
@pytest.mark.parametrize("method", ["take", "blob"])
@simulated(networks=["tcp"], bandwidth=5e6)
async def test_no_size_of_call_starves_another(fabric, method, crowd, one):
    async def call(size):
        await rig.client.call(method, bytes(size) if method == "take" else size)

    async def keep_calling():
        while True:
            await call(crowd)

    sample = Sample()
    sample.service.method(len, name="take")
    async with served(fabric, sample.service) as rig, trio.open_nursery() as nursery:
        for _ in range(32):
            nursery.start_soon(keep_calling)
        await trio.sleep(1)
        with trio.fail_after(2):
            await call(one)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("method", ["append", "later"])
@pytest.mark.parametrize("is_old", [False, True])
@simulated(networks=["tcp"], bandwidth=5e6)
async def test_notifications_keep_their_order_whatever_their_sizes(
    fabric, method, is_old, monkeypatch
):
    """The link is slow and the window small, so a large one would find small ones waiting."""
    if is_old:
        monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    sample = Sample()
    sample.service.method(lambda value: sample.started.append(value), name="append")
    sizes = [*[30_000] * 30, 70_000, 0, MIB, *[60_000] * 10, 70_000, 70_000, 0]
    async with served(fabric, sample.service) as rig:
        for number, size in enumerate(sizes):
            await rig.client.notify(method, [number, bytes(size)])
        await trio.sleep(5)
    assert [number for number, _ in sample.started] == list(range(len(sizes)))


@pytest.mark.parametrize(
    "limits",
    [
        {"a": {"max_channels": 24}},
        {"b": {"max_channels": 24}},
        {"b": {"channel_backlog": 4}},
    ],
)
@simulated(networks=["tcp"])
async def test_a_burst_of_streams_and_large_calls_waits_for_channels(fabric, limits):
    async def stream():
        async with client.stream("count", 2) as items:
            assert [item async for item in items] == [0, 1]

    async def call():
        assert await client.call("later", bytes(70_000), 0.01) == bytes(70_000)
        assert await client.call("blob", 70_000) == bytes(70_000)

    async with support.connected(fabric, **limits) as link, trio.open_nursery() as outer:
        await outer.start(rpc.serve, link.ba, Sample().service)
        async with rpc.open_client(link.ab) as client, trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(stream)
                nursery.start_soon(call)
        outer.cancel_scope.cancel()


@simulated(networks=["tcp"], latency=0.001)
async def test_so_do_bursts_from_both_ends_at_once(fabric):
    async def use(client):
        async with client.stream("count", 2) as items:
            assert [item async for item in items] == [0, 1]
        assert await client.call("blob", 70_000) == bytes(70_000)

    async with connected(fabric, max_channels=24) as rig:
        for connection in rig.ours, rig.theirs:
            await rig.nursery.start(rpc.serve, connection, Sample().service)
        async with (
            rpc.open_client(rig.ours) as ours,
            rpc.open_client(rig.theirs) as theirs,
            trio.open_nursery() as nursery,
        ):
            for client in [ours, theirs] * 100:
                nursery.start_soon(use, client)


@simulated(networks=["tcp"], bandwidth=5e6)
async def test_one_client_does_not_starve_another_on_its_connection(fabric):
    async def keep_calling():
        while True:
            await rig.client.call("blob", 60_000)

    async with (
        served(fabric, Sample().service) as rig,
        rpc.open_client(rig.ours) as other,
        trio.open_nursery() as nursery,
    ):
        for _ in range(32):
            nursery.start_soon(keep_calling)
        await trio.sleep(1)
        with trio.fail_after(0.3):
            await other.call("echo")
        nursery.cancel_scope.cancel()


@simulated
async def test_a_server_keeps_nothing_of_a_result_that_it_has_delivered(fabric):
    service, data = rpc.Service(), bytearray(8 * MIB)

    @service.method
    async def read():
        return data

    async with served(fabric, service) as rig:
        await rig.client.call("read")
        await trio.sleep(1)
        assert support.is_released(data)


@pytest.mark.parametrize(("overload", "padding"), [(2, 0), (10, 0), (10, 70_000)])
@simulated(networks=["tcp"])
async def test_handlers_that_share_a_pool_are_throttled_until_the_overload_ends(
    fabric, overload, padding
):
    service, pool = rpc.Service(), trio.Semaphore(4)
    args = "run", True, bytes(padding)

    @service.method
    async def run(needs_pool, _=None):
        async with pool if needs_pool else contextlib.nullcontext():
            await trio.sleep(0.04)

    async with served(fabric, service) as rig:
        await offer([rig.client], args, 100 * overload, 1, 0.3)  # which it learns from
        assert await offer([rig.client], args, 100 * overload, 1, 0.3) >= 0.8 * 100
        await trio.sleep(2)
        assert await offer([rig.client], ("run", False), 3000, 0.1, 0.3) == 300


@simulated(networks=["tcp"])
async def test_long_polls_that_time_out_are_not_throttled(fabric):
    service, waiting, chance = rpc.Service(), set(), random.Random(0)

    @service.method
    async def poll():
        waiting.add(call := rpc.current_call())
        try:
            await trio.sleep(chance.expovariate(1 / 60))
        finally:
            waiting.remove(call)

    async def keep_polling():
        while True:
            with trio.move_on_after(30):
                await rig.client.call("poll")

    async with served(fabric, service) as rig, trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(keep_polling)
        for _ in range(20):
            await trio.sleep(10.1)
            assert len(waiting) == 100
        nursery.cancel_scope.cancel()


@simulated(networks=["tcp"])
async def test_room_is_kept_for_the_results_of_handlers_that_are_running(fabric):
    sample = Sample()

    @sample.service.method
    async def make(name):
        await sample.later(name, 1)
        return bytes(MIB)

    async with connected(fabric) as rig, rpc.open_client(rig.ours) as client:
        await rig.nursery.start(partial(rpc.serve, rig.theirs, sample.service, max_memory="4MiB"))
        await client.call("make", "first")
        async with trio.open_nursery() as nursery:
            for name in range(12):
                nursery.start_soon(client.call, "make", name)
            await trio.sleep(0.5)
            assert len(sample.started) == 1 + 4


@simulated(networks=["tcp"])
async def test_a_client_fetches_only_so_many_results_at_once(fabric, monkeypatch):
    monkeypatch.setattr(_large, "_MAX_SIZE", 3 * MIB)
    async with served(fabric, Sample().service) as rig, trio.open_nursery() as nursery:
        rig.far.cards[0].slow(MIB)
        for _ in range(10):
            nursery.start_soon(rig.client.call, "blob", MIB)
        await trio.sleep(1)
        assert rig.ours.statistics().channels == 1 + 3


@pytest.mark.parametrize("way", ["down", "up"])
@simulated(networks=["tcp"], bandwidth=1e11)
async def test_unread_streams_share_a_limit_and_one_that_is_read_goes_on(fabric, way):
    async def leave_unread():
        if way == "down":
            async with rig.client.stream("count", 10**6, len(item)):
                await trio.sleep_forever()
        async with rig.client.stream("wait", "deaf") as stream:
            while True:
                await stream.send(item)

    item = bytes(200_000)
    async with served(fabric, Sample().service) as rig:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(leave_unread)
            await trio.sleep(5)
            assert 128 * MIB < bytes_sent(rig.theirs if way == "down" else rig.ours) < 136 * MIB
            async with rig.client.stream("count", 20, MIB) as items:
                assert len([each async for each in items]) == 20
            nursery.cancel_scope.cancel()
        await trio.sleep(1)
        for connection in rig.ours, rig.theirs:
            assert connection._core._channels.shared_window.free == 128 * MIB


@pytest.mark.parametrize("is_read", [True, False])
@simulated(networks=["tcp"], bandwidth=1e11)
async def test_a_stream_that_has_ended_counts_until_its_caller_leaves_it(
    fabric, is_read, monkeypatch
):
    monkeypatch.setattr(channels, "_SHARED_WINDOW", 4 * MIB)
    async with served(fabric, Sample().service, window=2 * MIB) as rig:
        async with contextlib.AsyncExitStack() as stack:
            streams = []
            for _ in range(12):
                opening = rig.client.stream("count", 10, 100_000)
                streams.append(await stack.enter_async_context(opening))
                await trio.sleep(0.1)
            assert 4 * MIB < bytes_sent(rig.theirs) < 4 * MIB + 8 * 256 * KIB
            for stream in streams if is_read else ():
                assert [number async for number, _ in stream] == list(range(10))
        await trio.sleep(1)
        assert rig.theirs._core._channels.shared_window.free == 4 * MIB


@simulated(networks=["tcp"])
async def test_a_throttle_that_does_not_help_is_lifted(fabric):
    """Calls that stall for a cause of their own, as their number grows, look like overload."""

    async def keep_calling(name):
        while True:
            with trio.move_on_after(1):
                await rig.client.call("later", name, 100)

    sample = Sample()
    async with served(fabric, sample.service) as rig, trio.open_nursery() as nursery:
        await offer([rig.client], ("later", "quick", 0.1), 1, 1, 1)
        for name in range(50):
            nursery.start_soon(keep_calling, name)
        await trio.sleep(60)
        assert 0.7 * 50 * 60 < len(sample.started) < 50 * 59
        nursery.cancel_scope.cancel()
