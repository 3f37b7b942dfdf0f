import pytest
import trio

import messenger
from messenger import rpc

from ..support import simulated
from .rig import MIB, Sample, served


@simulated
async def test_items_come_in_order_and_then_the_error(fabric):
    service = rpc.Service()

    @service.method
    async def mixed():
        for item in b"raw", None, bytes(MIB), [1]:
            yield item
        raise LookupError("enough")

    async with served(fabric, service) as rig, rig.client.stream("mixed") as items:
        assert [await items.receive() for _ in range(4)] == [b"raw", None, bytes(MIB), [1]]
        for _ in range(2):
            with pytest.raises(rpc.RemoteError, match="LookupError: enough"):
                await items.receive()


@simulated
async def test_an_unknown_stream_is_a_remote_error(fabric):
    async with served(fabric, rpc.Service()) as rig, rig.client.stream("nope") as items:
        with pytest.raises(rpc.RemoteError, match="UnknownMethod"):
            await items.receive()


@simulated
async def test_an_unread_stream_pauses_its_handler_and_leaving_closes_it(fabric):
    sample = Sample()
    async with served(fabric, sample.service, max_concurrency=1, window=MIB) as rig:
        async with rig.client.stream("count", 10**6, padding=10_000) as items:
            await trio.sleep(5)
            assert 50 < sample.yielded < 110
            assert await rig.client.call("later", bytes(MIB)) == bytes(MIB)
            assert [(await items.receive())[0] for _ in range(300)] == list(range(300))
        await trio.sleep(1)
        assert sample.stopped == ["count"]
        assert rig.theirs.statistics().channels == 1


@simulated
async def test_streams_both_ways(fabric):
    service = rpc.Service()

    @service.method
    async def scale(by):
        async for number in rpc.current_call().incoming:
            yield number * by

    @service.method
    async def total():
        return sum([number async for number in rpc.current_call().incoming])

    async with served(fabric, service) as rig:
        async with rig.client.stream("scale", by=3) as stream:
            for number in range(5):
                await stream.send(number)
                assert await stream.receive() == 3 * number
            await stream.send_eof()
            assert [item async for item in stream] == []
        async with rig.client.stream("total") as stream:
            for number in range(5):
                await stream.send(number)
            await stream.send_eof()
            assert [item async for item in stream] == [10]
        assert await rig.client.call("total") == 0


@simulated
async def test_an_unread_upload_pauses_its_caller_and_can_be_cancelled(fabric):
    sample, sent = Sample(), 0
    async with served(fabric, sample.service, window=MIB) as rig:
        async with rig.client.stream("wait", "deaf") as stream:
            with trio.move_on_after(5):
                for _ in range(1000):
                    await stream.send(bytes(10_000))
                    sent += 1
        await trio.sleep(1)
        assert 50 < sent < 110
        assert sample.stopped == ["deaf"]


@simulated
async def test_an_upload_cut_short_never_looks_whole(fabric):
    service, stored = rpc.Service(), []

    @service.method
    async def store():
        stored.append([item async for item in rpc.current_call().incoming])

    async with served(fabric, service) as rig:
        async with rig.client.stream("store") as stream:
            await stream.send(1)
        await trio.sleep(1)
    assert stored == []


@simulated
async def test_sending_to_a_handler_that_has_failed(fabric):
    async with served(fabric, Sample().service) as rig, rig.client.stream("fail", "no") as stream:
        await trio.sleep(1)
        with pytest.raises(messenger.ChannelBroken, match="handler has ended"):
            await stream.send(1)
        with pytest.raises(rpc.RemoteError, match="no"):
            await stream.receive()


@simulated
async def test_streams_beyond_the_limit_wait(fabric):
    sample = Sample()
    async with served(fabric, sample.service, max_concurrency=1) as rig:
        async with rig.client.stream("wait", 1), rig.client.stream("wait", 2) as second:
            await trio.sleep(1)
            assert len(sample.started) == 1
            sample.gate.set()
            assert await second.receive() == 2
