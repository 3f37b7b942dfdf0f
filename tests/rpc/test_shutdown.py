from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio

import messenger
from messenger import rpc
from messenger._runtime.tasks import open_background
from messenger.protocols import features

from ..support import simulated
from .rig import MIB, Sample, served


@asynccontextmanager
async def serving_a_messenger(fabric, sample, **options):
    near, far = fabric.host("near"), fabric.host("far")
    async with (
        far.open_messenger("server", listen="0.0.0.0:1") as m,
        near.open_messenger("client") as dialler,
        open_background() as nursery,
    ):
        server = await nursery.start(partial(rpc.serve, m, sample.service, **options))
        async with rpc.open_client(ours := await dialler.connect("far:1")) as client:
            await client.call("echo")
            yield SimpleNamespace(**locals())
        fabric.heal()


async def timed_shutdown(server, grace):
    began = trio.current_time()
    await server.shutdown(grace=grace)
    return trio.current_time() - began


@pytest.mark.parametrize("is_old", [False, True])
@simulated
async def test_it_finishes_every_kind_of_call_and_delivers_the_results(fabric, is_old, monkeypatch):
    async def call(*args):
        results.append(await rig.client.call(*args))

    async def stream():
        async with rig.client.stream("later", "streamed", 3) as items:
            results.extend([item async for item in items])

    if is_old:
        monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    sample, results = Sample(), []
    async with serving_a_messenger(fabric, sample, max_concurrency=2) as rig:
        for card in rig.near.cards:
            card.slow(10e6)
        async with trio.open_nursery() as nursery:
            for args in ("later", 1, 2), ("later", 2, 2), ("later", bytes(MIB), 2):
                nursery.start_soon(call, *args)
            nursery.start_soon(call, "blob", 40 * MIB)
            nursery.start_soon(stream)
            await trio.sleep(0.1)
            await rig.client.notify("later", "notified", 1)
            await trio.sleep(0.1)
            assert 3 < await timed_shutdown(rig.server, 30) < 8
            rig.far.restart()  # so nothing more could be delivered
        assert sorted(results, key=repr) == sorted(
            [1, 2, "streamed", bytes(MIB), bytes(40 * MIB)], key=repr
        )
        assert "notified" in sample.started


@pytest.mark.parametrize("padding", [0, 100_000, 2 * MIB])
@simulated
async def test_after_the_grace_it_cancels_and_says_what_never_started(fabric, padding):
    async def call(name):
        with trio.fail_after(100), pytest.raises(rpc.CallLost) as caught:
            await rig.client.call("wait", name, bytes(padding))
        fates[name] = caught.value.may_have_run

    sample, fates = Sample(), {}
    async with serving_a_messenger(fabric, sample, max_concurrency=1) as rig:
        async with trio.open_nursery() as nursery:
            for name in range(3):
                nursery.start_soon(call, name)
                await trio.sleep(0.1)
            assert await timed_shutdown(rig.server, 5) == pytest.approx(5)
        assert fates == {0: True, 1: False, 2: False}
        assert sample.started == sample.stopped == [0]


@simulated
async def test_new_calls_and_new_clients_are_turned_away_meanwhile(fabric):
    async def expect_refusal(client):
        for padding in 0, MIB:
            with trio.fail_after(1), pytest.raises(rpc.CallLost) as caught:
                await client.call("later", bytes(padding))
            assert not caught.value.may_have_run

    sample = Sample()
    async with serving_a_messenger(fabric, sample) as rig, trio.open_nursery() as nursery:
        nursery.start_soon(rig.client.call, "wait", "slow")
        await trio.sleep(0.1)
        nursery.start_soon(rig.server.shutdown)
        await trio.sleep(2)
        await expect_refusal(rig.client)
        async with rpc.open_client(rig.ours) as client:
            await expect_refusal(client)
        with pytest.raises(rpc.CallLost, match="never sent"):
            async with rpc.open_client(await rig.dialler.connect("far:1")) as client:
                await client.call("later", 1)
        sample.gate.set()
    assert sample.started == ["slow"]


@simulated
async def test_a_client_of_release_1_is_refused_with_an_error(fabric, monkeypatch):
    monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    sample = Sample()
    async with serving_a_messenger(fabric, sample) as rig, trio.open_nursery() as nursery:
        nursery.start_soon(rig.client.call, "wait", "slow")
        await trio.sleep(0.1)
        nursery.start_soon(rig.server.shutdown)
        await trio.sleep(2)
        for padding in 0, MIB:
            with pytest.raises(rpc.RemoteError, match="Unavailable"):
                await rig.client.call("later", bytes(padding))
        sample.gate.set()


@simulated(latency=2)
async def test_a_call_that_crosses_the_notice_is_known_not_to_have_run(fabric):
    sample = Sample()
    async with served(fabric, sample.service, connect_timeout=99, handshake_timeout=99) as rig:
        await rig.client.call("echo")
        await trio.sleep(10)
        rig.nursery.start_soon(rig.server.shutdown)
        await trio.sleep(1.5)
        with pytest.raises(rpc.CallLost) as caught:
            await rig.client.call("later", 1)
        assert not caught.value.may_have_run and not sample.started


@simulated
async def test_an_idle_client_that_has_died_does_not_hold_it_up(fabric):
    async with serving_a_messenger(fabric, Sample()) as rig:
        await trio.sleep(1)
        for card in rig.near.cards:
            card.blackhole()
        assert await timed_shutdown(rig.server, 30) < 2


@simulated
async def test_serve_returns_and_one_connection_stays_open(fabric):
    sample = Sample()
    async with served(fabric, sample.service) as rig:
        await rig.client.call("echo")
        assert await timed_shutdown(rig.server, 30) < 0.1
        assert await timed_shutdown(rig.server, 0) == 0
        await rig.nursery.start(rpc.serve, rig.theirs, sample.service)
        async with rpc.open_client(rig.ours) as client:
            assert await client.call("later", 1) == 1
        with pytest.raises(messenger.ConfigError, match="grace"):
            await rig.server.shutdown("30s")


@simulated
async def test_a_handler_may_shut_its_own_server_down(fabric):
    sample = Sample()

    @sample.service.method
    async def quit():
        await rig.server.shutdown()
        return "going"

    async with serving_a_messenger(fabric, sample) as rig:
        with trio.fail_after(1):
            assert await rig.client.call("quit") == "going"
            assert (await rig.ours.wait_closed()).code == "closed"


@simulated
async def test_a_large_call_that_comes_after_the_end_does_not_hang(fabric):
    async def shut_down():
        await rig.server.shutdown()
        fabric.heal()

    async with served(fabric, Sample().service) as rig:
        await rig.client.call("echo")
        await trio.sleep(1)
        for card in rig.near.cards:
            card.stall()
        rig.nursery.start_soon(shut_down)
        with pytest.raises(rpc.CallLost) as caught:
            await rig.client.call("later", bytes(100_000))
        assert not caught.value.may_have_run


@pytest.mark.parametrize(("fault", "seconds"), [("stall", 10 + 1), ("die", 4)])
@simulated
async def test_a_client_that_cannot_take_its_result_delays_an_exit_little(fabric, fault, seconds):
    async def client():
        async with near.open_messenger("client") as m:
            async with rpc.open_client(await m.connect("far:1")) as client:
                await client.call("later", 1, 2)

    near, far = fabric.host("near"), fabric.host("far")
    async with open_background() as nursery:
        async with far.open_messenger("server", listen="0.0.0.0:1") as m:
            server = await nursery.start(rpc.serve, m, Sample().service)
            nursery.start_soon(client)
            await trio.sleep(1)
            for card in near.cards:
                card.stall() if fault == "stall" else card.reset()
            if fault == "die":
                near.restart()
            began = trio.current_time()
            await server.shutdown(grace=10)
        assert trio.current_time() - began < seconds + 0.5
        near.restart()
