import pytest
import trio

import messenger
from messenger.testing import _queue_pair

from .support import KIB, MIB, SECRET, active, connected, noise, rails, simulated


async def round_trip(link, source, target, size, seed):
    source[:size] = noise(size, seed)

    async def send():
        await (await link.x.send_from(source, size)).wait()
        source[:size] = bytes(size)  # it is ours again

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        assert await link.y.receive_into(target) == size
    same = target[:size] == noise(size, seed)
    assert same


@pytest.mark.parametrize("options", [{}, {"secret": SECRET}])
async def test_the_same_code_works_on_tcp(options):
    async with connected(**options) as link:
        with link.a.allocate(20 * MIB) as source, link.b.allocate(20 * MIB) as target:
            for seed, size in enumerate([0, 100, 64 * KIB + 1, 4 * MIB, 20 * MIB]):
                await round_trip(link, source, target, size, seed)


@pytest.mark.parametrize("fault", ["cut", "blackhole", "stall", "reset"])
@simulated
async def test_it_works_through_a_failover(fabric, fault):
    async with connected(fabric) as link, trio.open_nursery() as nursery:
        await active(link.ab, "rdma", 2)
        source, target = link.a.allocate(32 * MIB), link.b.allocate(32 * MIB)
        nursery.start_soon(round_trip, link, source, target, 32 * MIB, 1)
        await trio.sleep(0.004)
        for card in fabric.host("b").cards[1:]:
            getattr(card, fault)()
        await link.x.flush()
        fabric.heal()


@pytest.mark.parametrize("networks", ["off", "prefer"])
@simulated
async def test_a_cancelled_receive_into_gives_the_buffer_back_and_loses_nothing(fabric, networks):
    async with connected(fabric, rdma=networks) as link:
        await trio.sleep(1)
        target = bytearray(48 * MIB)
        await link.x.send(noise(48 * MIB))
        with trio.move_on_after(0.004) as scope:
            await link.y.receive_into(target)
        assert scope.cancelled_caught and any(target[:MIB])
        target[:] = bytes(48 * MIB)
        same = await link.y.receive() == noise(48 * MIB)
        assert same and target.count(0) == len(target)
        assert all(rail.reason is None for rail in rails(link.ab, "rdma"))


@simulated
async def test_waiting_for_the_next_buffer_does_not_hold_up_flush(fabric):
    async with connected(fabric) as link:
        await round_trip(link, link.a.allocate(MIB), link.b.allocate(MIB), MIB, 0)
        await link.x.send(noise(MIB))
        with trio.fail_after(1):
            await link.x.flush()


@simulated
async def test_the_buffer_is_freed_when_the_connection_is_lost(fabric):
    async with connected(fabric, window=MIB) as link:
        with link.a.allocate(2 * MIB) as source:
            free = await link.x.send_from(source)
            with pytest.raises(BufferError, match="send_from"):
                source.close()
            await trio.aclose_forcefully(link.ba)
            await free.wait()
        with pytest.raises(messenger.ConnectionLost):
            await link.x.flush()


async def test_a_message_that_does_not_suit_the_buffer_stays():
    async with connected() as link:
        for message, words in (b"12345", "5 bytes"), (noise(MIB), "holds 4"), ([1], "an object"):
            await link.x.send(message)
            with pytest.raises(messenger.BufferMismatch, match=words):
                await link.y.receive_into(bytearray(4))
            assert await link.y.receive() == message
        with pytest.raises(messenger.BufferMismatch, match="writable"):
            await link.y.receive_into(b"frozen")
        with pytest.raises(messenger.EncodeError, match="allocate"):
            await link.x.send_from(bytearray(4))


@simulated(networks=["tcp"] * 2)
async def test_a_stalled_rail_lets_go_of_the_buffer(fabric):
    async with connected(fabric) as link:
        await active(link.ba, "tcp", 2)
        target = link.b.allocate(16 * MIB)
        with link.a.allocate(16 * MIB) as source:
            await round_trip(link, source, target, 16 * MIB, 0)  # so that chunks are large
            fabric.host("a").cards[1].stall()
            await round_trip(link, source, target, 16 * MIB, 1)
        fabric.heal()
        await trio.sleep(1)
        assert {(r.state, r.reason.code) for r in rails(link.ab)} == {("active", "no_device")}


@simulated
async def test_a_buffer_that_could_not_be_lent_comes_back_at_once(fabric, monkeypatch):
    monkeypatch.setattr(_queue_pair.QueuePair, "lend", lambda self, *_, **__: None)
    async with connected(fabric, window=MIB) as link:
        await active(link.ba, "rdma", 2)
        await link.x.send(noise(2 * MIB))
        await trio.sleep(0.01)
        for card in fabric.host("a").cards:
            card.stall()
        began = trio.current_time()
        with trio.move_on_after(0.01):
            await link.y.receive_into(bytearray(2 * MIB))
        assert trio.current_time() - began < 0.02
        fabric.heal()
        assert await link.y.receive() == noise(2 * MIB)
