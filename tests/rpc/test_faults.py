import math
import random

import msgpack
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger import rpc
from messenger._api.layer import LayerChannel
from messenger.protocols import rpc as envelopes
from messenger.testing import Fabric

from ..support import simulated
from .rig import MIB, Sample, connected, served


@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_calls_run_once_through_failovers(fabric, seed):
    sample, chance = Sample(), random.Random(seed)

    async def caller(first):
        for number in range(first, 400, 8):
            value = [number, bytes(100_000 if number % 10 == 0 else 0)]
            assert await rig.client.call("later", value, chance.random() / 5) == value

    async def vandal():
        while True:
            await trio.sleep(chance.random())
            for card in chance.sample(rig.near.cards, chance.randint(1, 3)):
                card.reset()

    async with served(fabric, sample.service) as rig:
        rig.nursery.start_soon(vandal)
        async with trio.open_nursery() as nursery:
            for first in range(8):
                nursery.start_soon(caller, first)
    assert sorted(number for number, _ in sample.started) == list(range(400))


@pytest.mark.parametrize("padding", [0, MIB])
@simulated
async def test_a_lost_connection_tells_may_have_run_from_never_sent(fabric, padding):
    sample = Sample()

    async def cut():
        await trio.sleep(1)
        for card in rig.near.cards:
            card.cut()

    async with served(fabric, sample.service, reconnect_timeout=5) as rig:
        rig.nursery.start_soon(cut)
        for may_have_run in True, False:
            with pytest.raises(messenger.ConnectionLost) as caught:
                await rig.client.call("wait", "a", bytes(padding))
            assert caught.value.may_have_run is may_have_run
        assert "never sent" in str(caught.value)
        with pytest.raises(rpc.CallLost, match="never sent"):
            await rig.client.notify("wait", "b")
        with pytest.raises(rpc.CallLost, match="never sent"):
            async with rig.client.stream("count", 1):
                pass
        await trio.sleep(60)
        assert sample.started == sample.stopped == ["a"]


@simulated
async def test_calls_that_were_waiting_for_room_were_never_sent(fabric):
    sample, fates = Sample(), {}

    async def call(name):
        with pytest.raises(rpc.CallLost) as caught:
            await rig.client.call("wait", name)
        fates[name] = caught.value.may_have_run

    async with served(fabric, sample.service, window=64 << 10, reconnect_timeout=1) as rig:
        for card in rig.near.cards:
            card.blackhole("in")
        async with trio.open_nursery() as nursery:
            for name in range(3000):
                nursery.start_soon(call, name)
    assert sample.started
    assert all(fates[name] for name in sample.started)
    assert sum(fates.values()) < 1000


@simulated
async def test_a_restart_is_peer_restarted(fabric):
    far = fabric.host("far")

    async def run_server():
        for _ in range(2):
            async with far.open_messenger("server", listen="0.0.0.0:1") as server:
                service = Sample().service
                service.method(far.restart)
                await rpc.serve(server, service)

    async with trio.open_nursery() as nursery, fabric.host("near").open_messenger("c") as near:
        nursery.start_soon(run_server)
        await trio.sleep(1)
        async with rpc.open_client(await near.connect("far:1")) as client:
            with pytest.raises(messenger.PeerRestarted) as caught:
                await client.call("restart")
        assert caught.value.may_have_run
        nursery.cancel_scope.cancel()


@simulated
async def test_a_server_that_stops_fails_its_calls_and_streams(fabric):
    async def call(name):
        with trio.fail_after(30), pytest.raises(rpc.CallLost, match="stopped serving"):
            await client.call("wait", name)

    async with connected(fabric) as rig, rpc.open_client(rig.ours) as client:
        async with client.stream("wait", 0) as stream, trio.open_nursery() as nursery:
            nursery.start_soon(call, 1)
            nursery.start_soon(call, 2)
            with trio.move_on_after(1):
                await rpc.serve(rig.theirs, Sample().service, max_concurrency=1)
            with pytest.raises(rpc.CallLost, match="stopped serving"):
                await stream.receive()


@simulated
async def test_serving_a_messenger_ends_with_its_connections_closed(fabric):
    async with (
        fabric.host("far").open_messenger("server", listen="0.0.0.0:1") as server,
        fabric.host("near").open_messenger("client") as near,
    ):
        connection = await near.connect("far:1")
        with trio.move_on_after(1):
            await rpc.serve(server, rpc.Service())
        assert (await connection.wait_closed()).code == "closed"


@simulated
async def test_serve_returns_when_its_connection_closes(fabric):
    async with connected(fabric) as rig, trio.open_nursery() as nursery:
        await nursery.start(rpc.serve, rig.theirs, Sample().service)
        async with rpc.open_client(rig.ours) as client:
            assert await client.call("later", 1) == 1
        await rig.ours.aclose()


@simulated
async def test_a_client_that_ignores_the_limit_is_dropped(fabric):
    async with served(fabric, Sample().service, max_concurrency=1) as rig:
        channel = rig.ours._open(envelopes.SHARED)
        for number in range(4200):
            header = envelopes.REQUEST.pack(envelopes.CALL, number, math.inf)
            assert LayerChannel(channel).try_send(header + msgpack.packb(["wait", [0], {}]))
        with pytest.raises(messenger.ChannelBroken, match="too many"):
            async for _ in channel:
                pass
        assert await rig.client.call("later", 1) == 1


values = st.recursive(
    st.none() | st.integers(-1, 3) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(0, 1), inner),
    max_leaves=5,
)
names = st.sampled_from(["echo", "later", "wait", "fail", "count", "messenger.methods"])
invocations = values | st.tuples(names, st.lists(values, max_size=2) | values, st.just({}) | values)
bodies = st.binary(max_size=12) | invocations.map(msgpack.packb)
kinds, numbers = st.integers(0, 12), st.integers(0, 3)
requests = st.builds(
    lambda body, *header: envelopes.REQUEST.pack(*header) + body,
    *(bodies, kinds, numbers, st.floats() | st.just(math.inf)),
)
answers = st.builds(
    lambda body, *header: envelopes.ANSWER.pack(*header) + body,
    *(bodies | st.just(bytes(8)), kinds, numbers),
)
channels = st.sampled_from([envelopes.SHARED, envelopes.SINGLE, "messenger.rpc.other"])


@settings(max_examples=200)
@given(st.lists(st.tuples(channels, st.lists(requests | invocations), st.booleans()), max_size=5))
def test_no_client_can_harm_the_server(script):
    async def main():
        async with served(fabric, Sample().service) as rig:
            for name, messages, close in script:
                channel = rig.ours._open(name)
                try:
                    for message in messages:
                        await channel.send(message)
                except messenger.ChannelBroken:
                    pass
                if close:
                    channel._close()
            await trio.sleep(0.01)
            assert await rig.client.call("later", 1) == 1

    fabric = Fabric(networks=["tcp"])
    fabric.run(main)


@settings(max_examples=150)
@given(st.lists(answers | values, max_size=4), st.sampled_from([0, MIB // 8]))
def test_a_faulty_server_gives_only_our_errors(script, padding):
    async def answer(connection):
        while True:
            channel = await connection._accept("rpc")
            for message in script:
                try:
                    await channel.send(message)
                except messenger.ChannelBroken:
                    break
            channel._close()

    async def main():
        async with connected(fabric) as rig, rpc.open_client(rig.ours) as client:
            rig.nursery.start_soon(answer, rig.theirs)
            for _ in range(3):
                try:
                    await client.call("any", bytes(padding))
                except messenger.MessengerError:
                    pass

    fabric = Fabric(networks=["tcp"])
    fabric.run(main)
