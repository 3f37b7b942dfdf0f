"""Closes and aborts that meet trouble."""

import signal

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
            link.a._runtime.deferred.call_soon(lambda: signal.raise_signal(signal.SIGINT))
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
