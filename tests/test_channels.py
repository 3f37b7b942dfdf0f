"""Order, flow control, cancellation and closing."""

import itertools

import pytest
import trio
import trio.testing

import messenger

from .support import KIB, MIB, active, connected, noise, simulated, transfer


async def fill(channel, message):
    """Send until it blocks, and return how many went."""
    for count in itertools.count():
        with trio.move_on_after(5) as scope:
            await channel.send(message)
        if scope.cancelled_caught:
            return count
    return None


@pytest.mark.parametrize(("size", "fit"), [(0, 10922), (1000, 956), (300 * KIB, 3), (2 * MIB, 1)])
@simulated
async def test_a_slow_reader_stops_its_own_channel_at_the_window(fabric, size, fit):
    async with connected(fabric, window=MIB) as link:
        assert await fill(link.x, bytes(size)) == fit
        other = await link.ab.open_channel("other")
        await transfer(other, await link.ba.accept_channel(), [noise(3 * MIB), b"small"])
        await link.y.receive()
        assert await fill(link.x, bytes(size)) == 1
        await link.y.aclose()


@simulated
async def test_a_message_over_the_window_crosses_only_when_asked_for(fabric):
    async with connected(fabric, window=MIB) as link:
        await link.x.send(noise(8 * MIB))
        await link.x.send(b"behind it")
        with trio.move_on_after(5) as scope:
            await link.x.flush()
        assert scope.cancelled_caught
        assert sum(rail.bytes_sent for rail in link.ab.statistics().rails) < KIB
        assert link.x.statistics().acknowledged == 0
        assert await link.y.receive() == noise(8 * MIB)
        await link.x.flush()
        assert link.x.statistics().acknowledged == 2


@simulated
async def test_flush_needs_no_receiver_within_the_window(fabric):
    async with connected(fabric) as link:
        for message in b"small", noise(4 * MIB):
            await link.x.send(message)
        await link.x.flush()
        for card in fabric.host("a").cards:
            card.cut()
        assert [await link.y.receive(), await link.y.receive()] == [b"small", noise(4 * MIB)]
        fabric.heal()


@simulated
async def test_senders_and_receivers_are_served_in_the_order_they_came(fabric):
    got = {}

    async def receive(number):
        got[number] = await link.y.receive()

    async with connected(fabric, window=4 * KIB) as link, trio.open_nursery() as nursery:
        messages = [bytes([n]) * (3000 if n % 2 else 1) for n in range(20)]
        for message in messages:
            nursery.start_soon(link.x.send, message)
            await trio.testing.wait_all_tasks_blocked()
        for number in range(20):
            nursery.start_soon(receive, number)
            await trio.testing.wait_all_tasks_blocked()
    assert [got[number] for number in range(20)] == messages


@simulated(networks=["tcp"], bandwidth=125e6)
async def test_a_higher_priority_overtakes_bulk_data(fabric):
    async with connected(fabric) as link, trio.open_nursery() as nursery:
        urgent = await link.ab.open_channel("urgent", priority=1)
        there = await link.ba.accept_channel()
        assert (there.name, there.priority) == ("urgent", 1)
        nursery.start_soon(transfer, link.x, link.y, [noise(64 * MIB)])
        await trio.sleep(0.1)
        for message in [b"now"] * 10 + [noise(MIB)]:
            with trio.fail_after(0.01 + 2 * len(message) / 125e6):
                await transfer(urgent, there, [message])
        assert link.y.statistics().waiting == 1


@simulated
async def test_a_cancelled_call_changes_nothing(fabric):
    async with connected(fabric) as link:
        await link.x.send(b"first")
        await link.x.flush()
        for call in lambda: link.x.send(b"never"), link.y.receive, link.x.send_eof:
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught
        await link.x.send(noise(32 * MIB))
        assert await link.y.receive() == b"first"
        with trio.move_on_after(0.002) as scope:
            await link.y.receive()
        assert scope.cancelled_caught
        assert await link.y.receive() == noise(32 * MIB)


async def test_a_busy_channel_lets_other_tasks_run():
    async with connected() as link, trio.open_nursery() as nursery:
        ran = trio.Event()

        async def other():
            ran.set()

        nursery.start_soon(other)
        for _ in range(100_000):  # well within the window, so it never has to wait
            await link.x.send(b"")
            if ran.is_set():
                break
        assert ran.is_set()


@simulated
async def test_close_delivers_and_then_the_peer_sees_the_end(fabric):
    async with connected(fabric) as link:
        await link.y.send(b"never read")
        for message in b"one", noise(MIB), b"three":
            await link.x.send(message)
        await link.x.aclose()
        assert [message async for message in link.y] == [b"one", noise(MIB), b"three"]
        with pytest.raises(trio.EndOfChannel):
            await link.y.receive()
        with pytest.raises(trio.BrokenResourceError, match="peer closed"):
            await link.y.send(b"too late")
        for call in link.x.receive, link.x.flush, lambda: link.x.send(b""):
            with pytest.raises(trio.ClosedResourceError):
                await call()
        await link.x.aclose()
        await trio.sleep(1)
        assert link.ab.statistics().channels == link.ba.statistics().channels == 0


@simulated
async def test_send_eof_ends_sending_only(fabric):
    async with connected(fabric) as link:
        await link.x.send(b"question")
        await link.x.send_eof()
        assert [message async for message in link.y] == [b"question"]
        await transfer(link.y, link.x, [b"answer"])
        with pytest.raises(trio.ClosedResourceError):
            await link.x.send(b"more")


@simulated
async def test_closing_wakes_every_waiting_task(fabric):
    async def expect_closed(call, *args):
        with pytest.raises(trio.ClosedResourceError):
            await call(*args)

    async with connected(fabric, window=KIB) as link, trio.open_nursery() as nursery:
        await fill(link.x, b"")
        for _ in range(3):
            nursery.start_soon(expect_closed, link.x.send, b"")
            nursery.start_soon(expect_closed, link.x.receive)
        await trio.testing.wait_all_tasks_blocked()
        await link.x.aclose()


@simulated
async def test_a_close_that_misses_its_timeout_raises_and_is_no_clean_end(fabric):
    async with connected(fabric, window=MIB, close_timeout=2) as link:
        await link.x.send(b"held")
        await link.x.send(noise(2 * MIB))
        with pytest.raises(messenger.CloseTimeout) as caught:
            await link.x.aclose()
        assert (caught.value.acknowledged, caught.value.in_doubt) == (1, 1)
        await trio.sleep(1)
        assert await link.y.receive() == b"held"
        with pytest.raises(messenger.ChannelBroken, match="abandoned"):
            await link.y.receive()
        assert link.ab.statistics().channels == 0


@simulated
async def test_leaving_a_channel_by_an_exception_is_no_clean_end(fabric):
    async with connected(fabric) as link:
        with pytest.raises(KeyError):
            async with link.x:
                await link.x.send(b"half the story")
                raise KeyError
        assert await link.y.receive() == b"half the story"
        with pytest.raises(messenger.ChannelBroken):
            await link.y.receive()


@simulated
async def test_closing_in_mid_transfer_harms_no_rail(fabric):
    async with connected(fabric) as link:
        await active(link.ab, "rdma", 2)
        events = link.ab.rail_events()
        await link.x.send(noise(64 * MIB))
        with trio.move_on_after(0.005):
            await link.y.receive()
        await link.y.aclose()
        with pytest.raises(messenger.ChannelBroken) as caught:
            await link.x.flush()
        assert caught.value.in_doubt == 1
        with trio.move_on_after(10):
            assert (await anext(events)).rail.transport == "tcp"
        assert link.ab.statistics().channels == 0


@pytest.mark.parametrize(
    ("limit", "code"), [("channel_backlog", "backlog_full"), ("max_channels", "too_many_channels")]
)
@simulated
async def test_one_channel_too_many_fails_its_opener_alone(fabric, limit, code):
    async with connected(fabric, b={limit: 3}) as link:
        *_, last = [await link.ab.open_channel("more") for _ in range(4)]
        with pytest.raises(messenger.ChannelBroken) as caught:
            await last.receive()
        assert caught.value.reason.code == code
        with pytest.raises(messenger.ChannelBroken):
            await last.send(b"")
        await transfer(link.x, link.y, [b"unharmed"])


@simulated
async def test_our_own_channels_never_reach_the_user(fabric):
    async with connected(fabric) as link:
        with pytest.raises(messenger.ConfigError, match="reserved"):
            await link.ab.open_channel("messenger.mine")
        link.ba._open("messenger.later-release")
        await link.ba.open_channel("visible")
        assert (await link.ab.accept_channel()).name == "visible"


async def test_ten_thousand_channels():
    async with connected() as link:
        for number in range(10_000):
            await (await link.ab.open_channel(str(number))).send(number)
        for number in range(10_000):
            assert await (await link.ba.accept_channel()).receive() == number


@pytest.mark.parametrize("before", range(1, 16, 2))
@simulated
async def test_a_message_that_needs_nearly_the_whole_window_gets_it(fabric, before):
    async with connected(fabric, window=16 * KIB) as link, trio.open_nursery() as nursery:
        for _ in range(before):
            await link.x.send(bytes(900))
        nursery.start_soon(link.x.send, bytes(16 * KIB - 96))
        await trio.sleep(1)
        assert [len(await link.y.receive()) for _ in range(before + 1)][-1] == 16 * KIB - 96


async def test_copying_many_mutable_parts_lets_other_tasks_run():
    async with connected() as link:
        with trio.testing.assert_checkpoints():
            link.x._slice.ends = float("inf")  # so that only the copying can yield
            await link.x.send([bytearray(MIB)] * 12)
        assert await link.y.receive() == [bytes(MIB)] * 12
