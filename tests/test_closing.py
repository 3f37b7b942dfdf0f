"""Closes and aborts that meet trouble."""

import gc
import signal
import tracemalloc
from functools import partial

import pytest
import trio

import messenger

from .support import MIB, connected, noise, simulated


def blackhole(fabric):
    for card in fabric.host("b").cards:
        card.blackhole()


@simulated
async def test_a_close_outlasts_an_outage(fabric):
    async with connected(fabric) as link, trio.open_nursery() as nursery:
        await link.x.send(b"held")
        await link.x.flush()
        blackhole(fabric)
        nursery.start_soon(link.ab.aclose)
        await trio.sleep(20)
        fabric.heal()
        assert [message async for message in link.y] == [b"held"]
        assert (await link.ba.wait_closed()).code == "closed"


@pytest.mark.parametrize("closing", ["x", "ab"])
@pytest.mark.parametrize("lost_first", [False, True])
@simulated
async def test_a_close_says_that_messages_were_lost(fabric, closing, lost_first):
    async with connected(fabric, reconnect_timeout=1) as link:
        blackhole(fabric)
        await link.x.send(b"lost")
        if lost_first:
            await link.ab.wait_closed()
        with pytest.raises(messenger.ConnectionLost) as caught:
            await getattr(link, closing).aclose()
        assert caught.value.in_doubt == 1


@simulated
async def test_a_close_does_not_repeat_what_was_already_raised(fabric):
    async with connected(fabric, reconnect_timeout=1) as link:
        blackhole(fabric)
        await link.x.send(b"lost")
        with pytest.raises(messenger.ConnectionLost):
            await link.x.flush()
        await link.x.aclose()
        await link.ab.aclose()


@simulated(networks=["tcp"])
async def test_a_close_does_not_wait_long_for_a_dead_dialler(fabric):
    async with connected(fabric) as link:
        fabric.host("a").cards[0].reset()
        fabric.host("a").cards[0].cut()
        with trio.fail_after(6):
            await link.ba.aclose()


async def test_an_abort_in_mid_transfer_reaches_a_listener_at_once():
    async with messenger.open_messenger("b", listen="127.0.0.1:0", reconnect_timeout=0) as b:
        with trio.CancelScope() as scope:
            async with messenger.open_messenger("a") as a:
                ours = await a.connect(b.address)
                theirs, channel = await b.accept(), await ours.open_channel("data")
                for _ in range(1000):
                    await channel.send(noise(60_000))
                    if ours._core._rails[1].in_flight > MIB // 4:
                        scope.cancel()
        assert (await theirs.wait_closed()).code == "aborted"


@simulated
async def test_an_abort_closes_this_end_s_channels(fabric):
    async with connected(fabric) as link:
        await link.y.send(b"unread")
        await link.y.flush()
        await trio.aclose_forcefully(link.ab)
        with pytest.raises(trio.ClosedResourceError):
            await link.x.receive()


@pytest.mark.parametrize("microseconds", range(25, 400, 50))
@simulated
async def test_a_connect_that_is_cut_short_leaves_nothing_behind(fabric, microseconds):
    async def dial(m):
        try:
            made.append(await m.connect("b:1"))
        except messenger.ClosedError:
            pass

    made, accepted = [], []
    async with fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as b:
        async with trio.open_nursery() as nursery, fabric.host("a").open_messenger("a") as a:
            nursery.start_soon(dial, a)
            await trio.sleep(microseconds / 1e6)
        with trio.move_on_after(100):
            accepted.append(await b.accept())
        assert len(accepted) == len(made) and not a.statistics().connections


def test_ctrl_c_in_one_of_our_tasks_comes_out_as_it_is():
    async def main():
        async with connected() as link:
            link.a._runtime.deferred.call_soon(lambda: signal.raise_signal(signal.SIGINT), print)
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)


@simulated(networks=["tcp"])
async def test_a_message_that_was_cut_short_is_freed_though_its_channel_is_kept(fabric):
    async with connected(fabric) as link:
        await link.x.send(bytes(64 * MIB))
        tracemalloc.start()
        try:
            with trio.move_on_after(0.005):
                await link.y.receive()
            assert tracemalloc.get_traced_memory()[0] > 64 * MIB
            await trio.aclose_forcefully(link.ab)
            await link.ba.wait_closed()
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 16 * MIB
        finally:
            tracemalloc.stop()


async def finished_channel(link):
    """One that the peer has closed, with a message unread."""
    async with await link.ab.open_channel("short") as ours:
        await ours.send(b"unread")
    return await link.ba.accept_channel()


@simulated
async def test_a_finished_channel_that_is_dropped_unclosed_leaves_nothing_behind(fabric):
    async with connected(fabric) as link:
        before = set(link.ba._core._held)
        channel = await finished_channel(link)
        assert channel.statistics().waiting == 1
        del channel
        assert set(link.ba._core._held) == before


@simulated
async def test_a_channel_that_a_finalizer_revives_is_closed(fabric):
    class Cycle:
        def __del__(self):
            revived.append(self.channel)  # as trio does, to close an async generator

    revived = []
    async with connected(fabric) as link:
        cycle = Cycle()
        cycle.channel, cycle.itself = await finished_channel(link), cycle
        del cycle
        gc.collect()
        async with revived.pop() as channel:
            for call in channel.receive, channel.flush, partial(channel.send, b""):
                with pytest.raises(messenger.ClosedError):
                    await call()


@simulated(networks=["tcp"])
async def test_a_connection_whose_whole_life_comes_in_one_read_is_accepted(fabric):
    async with fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as b:
        async with fabric.host("a").open_messenger("a") as a:
            ours = await a.connect("b:1")
            fabric.host("b").cards[0].stall()
            await (await ours.open_channel("data")).send(b"hello")
            await trio.aclose_forcefully(ours)
        await trio.sleep(0.01)
        fabric.heal()
        with trio.fail_after(1):
            theirs = await b.accept()
        assert await (await theirs.accept_channel()).receive() == b"hello"
        assert (await theirs.wait_closed()).code == "aborted"
