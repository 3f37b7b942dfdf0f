"""Adding a rail never lowers the total. Time is virtual, so the rates are exact."""

import functools

import pytest
import trio

from .striping import FAST, measure, pages, round_trips, stream
from .support import KIB, MIB, SECRET, rails, transfer

WORKS = {
    "segments": (stream(32 * KIB, 72 * MIB), {}),
    "pushed": (stream(700 * KIB, 96 * MIB), {}),
    "lent": (stream(MIB, 96 * MIB), {}),
    "encrypted": (stream(4 * MIB, 96 * MIB), {"secret": SECRET}),
    "read": (pages("read", 32 * MIB), {}),
    "small": (round_trips(4 * KIB), {}),
    "small beside chunks": (round_trips(4 * KIB, beside=700 * KIB), {}),
}


@functools.cache
def without(name):
    return measure(WORKS[name][0], 2, **WORKS[name][1])


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [2, 16, 100])
@pytest.mark.parametrize("name", WORKS)
def test_a_slow_card_costs_nothing(name, ratio):
    assert measure(WORKS[name][0], 2, ratio, **WORKS[name][1]) >= 0.95 * without(name)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [2, 4, 16])
def test_a_small_message_waits_for_no_segment_on_a_slow_card(ratio):
    """It waits for those on the fast cards, of which there may be one more or less."""
    work, one_segment = round_trips(4 * KIB, beside=256 * KIB), 256 * KIB / FAST
    assert 1 / measure(work, 2, ratio) < 1 / measure(work, 2) + one_segment


@pytest.mark.slow
@pytest.mark.parametrize("size", [256 * KIB, 700 * KIB, MIB])
def test_a_card_of_half_the_speed_adds_its_share(size):
    assert measure(stream(size, 72 * MIB), 1, 2) > 0.9 * 1.5 * FAST


def test_nothing_waits_long_for_a_fast_card_that_has_stopped():
    async def work(link):
        other = await link.ab.open_channel("other")
        theirs = await link.ba.accept_channel()
        await transfer(link.x, link.y, [bytes(700 * KIB)] * 20)
        await trio.sleep(0.1)
        await link.x.send(bytes(3 * MIB))
        await trio.sleep(0.0003)
        link.fabric.host("a").cards[2].stall()
        with trio.fail_after(0.05):
            await transfer(other, theirs, [bytes(60 * KIB)])
        link.fabric.heal()

    measure(work, 1, 100, secret=SECRET)


def test_a_loan_is_made_as_soon_as_a_receiver_asks_for_a_large_message():
    assert measure(stream(8 * MIB, 48 * MIB), 2, window=4 * MIB) > 0.9 * 2 * FAST


@pytest.mark.slow
@pytest.mark.parametrize("size", [256 * KIB, MIB], ids=["copied", "lent"])
def test_a_card_that_was_too_slow_to_use_is_used_once_it_heals(size):
    async def work(link):
        async def burst():
            before = rails(link.ab, "rdma")
            for _ in range(12 * MIB // size):
                await link.x.send(bytes(size))
            for _ in range(12 * MIB // size):
                await link.y.receive()
            after = zip(rails(link.ab, "rdma"), before, strict=True)
            return min(new.bytes_sent - old.bytes_sent for new, old in after) / (12 * MIB)

        await burst()
        assert await burst() < 0.05
        link.fabric.heal()
        for _ in range(8):
            await trio.sleep(0.9)
            share = await burst()
        return share

    assert measure(work, 1, 100) > 0.35
