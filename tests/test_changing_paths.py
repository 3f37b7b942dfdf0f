"""Paths that are long, that slow down, or that grow longer, in virtual time."""

from contextlib import asynccontextmanager

import pytest
import trio

from messenger._runtime.tasks import open_background
from messenger.testing import Fabric

from .support import KIB, MIB, SECRET, active, connected, noise, simulated, transfer

pytestmark = pytest.mark.slow


@asynccontextmanager
async def pouring(link, message):
    """Keep `link.x` full, and at the end abort the connection. Gives a nursery."""

    async def pour():
        while True:
            await link.x.send(message)

    async with open_background() as nursery:
        nursery.start_soon(pour)
        yield nursery
    link.ab._driver.abort("the test is over")


async def count_for(seconds, channel, message):
    count = 0
    with trio.move_on_after(seconds):
        while await channel.receive() == message:
            count += 1
        pytest.fail("a message was damaged")
    return count


@pytest.fixture
def _deep_buffers(monkeypatch):
    """As TCP's grow to on a long path."""
    monkeypatch.setattr("messenger.testing._links._CAPACITY", 32 * MIB)


@pytest.mark.parametrize("networks", [["tcp"], ["tcp", "tcp"], ["rdma"]], ids=str)
@pytest.mark.parametrize("resets", [False, True])
def test_a_rail_that_slows_ten_thousand_times_goes_on_delivering(networks, resets):
    async def keep_resetting():  # sooner than one of the fast rail's chunks would now cross
        while resets:
            await trio.sleep(15)
            for card in cards:
                card.reset()

    async def main():
        async with connected(fabric) as link, pouring(link, message) as nursery:
            await active(link.ab, networks[0], len(networks))
            await count_for(0.1, link.y, message)
            largest = 4 * MIB if networks == ["rdma"] else 512 * KIB
            assert max(rail.chunk_size for rail in link.ab._core._striper.carriers) == largest
            events = link.ab.rail_events()
            for card in cards:
                card.slow(2e9 / 10_000 / 2)
            nursery.start_soon(keep_resetting)
            # RDMA's chunks are large, and those that are part way across must not decide it.
            seconds = 800 if networks == ["rdma"] else 400
            possible = seconds * len(cards) * 100_000 / len(message)
            assert await count_for(seconds, link.y, message) >= possible / (3 if resets else 2)
            if networks == ["tcp"] and not resets:
                assert not events.events
            fabric.heal()

    fabric, message = Fabric(networks=networks, bandwidth=2e9), noise(4 * MIB)
    cards = fabric.host("a").cards
    fabric.run(main)


@simulated(networks=["tcp"], bandwidth=2e9)
async def test_messages_that_were_queued_for_a_fast_rail_are_cut_for_a_slow_one(fabric):
    message = noise(500 * KIB)
    async with connected(fabric) as link, pouring(link, message) as nursery:
        urgent = await link.ab.open_channel("urgent", 1)
        its_peer = await link.ba.accept_channel()
        await count_for(0.1, link.y, message)
        fabric.host("a").cards[0].slow(1e6)
        await count_for(10, link.y, message)
        nursery.start_soon(count_for, 100, link.y, message)
        for _ in range(4):
            with trio.fail_after(0.5):
                await transfer(urgent, its_peer, [b"now"])


@pytest.mark.usefixtures("_deep_buffers")
@pytest.mark.parametrize("size", [10 * KIB, 100 * KIB, MIB])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_long_path_gets_half_of_window_over_round_trip(size, from_the_start):
    async def main():
        async with connected(fabric, window=4 * MIB) as link, pouring(link, message):
            await count_for(0.05, link.y, message)
            fabric._network.latency = 0.025
            await count_for(2.5, link.y, message)
            assert size * await count_for(1, link.y, message) >= 4 * MIB / 0.05 / 2

    fabric = Fabric(networks=["tcp"], latency=0.025 if from_the_start else 50e-6, bandwidth=250e6)
    message = noise(size)
    fabric.run(main)


@pytest.mark.usefixtures("_deep_buffers")
@simulated(networks=["tcp"], latency=0.025, bandwidth=20e6)
async def test_the_queue_shortens_again_with_the_path(fabric):
    async with connected(fabric) as link, pouring(link, noise(MIB)) as nursery:
        urgent = await link.ab.open_channel("urgent", 1)
        its_peer = await link.ba.accept_channel()
        nursery.start_soon(count_for, 100, link.y, noise(MIB))
        await trio.sleep(2)
        fabric._network.latency = 50e-6
        await trio.sleep(4)
        with trio.fail_after(0.03):
            await transfer(urgent, its_peer, [b"now"])


@simulated(networks=["tcp", "tcp"], latency=0.01, jitter=0.01)
async def test_pushed_messages_keep_their_order_through_a_reset(fabric):
    parts = {"a": noise(100 * KIB), "b": [noise(64 * KIB + 1, 1), "text"]}
    messages = [parts, b"small", noise(128 * KIB), noise(3 * MIB), noise(900 * KIB)] * 4
    async with connected(fabric, window=2 * MIB, secret=SECRET) as link:
        await trio.sleep(1)
        await link.x.send(noise(200 * KIB))
        with trio.fail_after(0.025):  # so it needed no grant
            assert await link.y.receive_into(bytearray(MIB)) == 200 * KIB
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transfer, link.x, link.y, messages)
            for card in fabric.host("a").cards * 3:
                await trio.sleep(0.11)
                card.reset()
        await link.x.flush()
        assert link.x.statistics().acknowledged == len(messages) + 1


@pytest.mark.parametrize("peer_timeout", [2, 20])
@simulated(networks=["tcp"])
async def test_an_end_s_own_timeout_holds_however_crowded_its_peer_is(fabric, peer_timeout):
    options = {"peer_timeout": peer_timeout, "reconnect_timeout": 0}
    async with connected(fabric, a=options, b={"heartbeat": 50}) as link:
        await trio.sleep(55)
        fabric.host("b").cards[0].stall()
        with trio.fail_after(1.25 * peer_timeout + 1):
            assert (await link.ab.wait_closed()).code == "reconnect_timeout"


@pytest.mark.usefixtures("_deep_buffers")
@simulated(networks=["tcp"], latency=0.025)
async def test_buffers_that_are_sent_with_no_copy_fill_a_long_path_too(fabric):
    async def send(buffer):
        events.extend([await link.x.send_from(buffer) for _ in range(40)])

    async with connected(fabric, window=4 * MIB) as link, trio.open_nursery() as nursery:
        await transfer(link.x, link.y, [noise(MIB)] * 30)
        events, target = [], bytearray(MIB)
        with link.a.allocate(MIB) as buffer:
            buffer[:] = noise(MIB)
            nursery.start_soon(send, buffer)
            with trio.fail_after(40 / 4 * 0.05 * 2):
                for _ in range(40):
                    assert await link.y.receive_into(target) == MIB and target == buffer[:]
            assert events[0].is_set() and not events[-1].is_set()
            await events[-1].wait()
            assert link.x.statistics().acknowledged == 70
            fabric.host("b").cards[0].stall()
            unread = await link.x.send_from(buffer)
            await trio.sleep(1)
            fabric.heal()
            await link.y.aclose()
            await unread.wait()
