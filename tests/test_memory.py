"""Regions, shares, reads and writes. test_memory_machine.py explores their failures."""

import ctypes
import gc
import mmap
import sys
from array import array
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass

import msgpack
import numpy as np
import pytest
import trio

import messenger
from messenger import dispatch, rpc
from messenger._runtime.tasks import open_background
from messenger.protocols import features
from messenger.protocols.errors import Reason
from messenger.testing import _queue_pair
from messenger.transports.link import LinkError

from .support import KIB, MIB, SECRET, active, connected, is_released, noise, rails, simulated

PAGE = 32 * KIB
TRANSPORTS = {
    "tcp": {"rdma": "off"},
    "windows": {},
    "no windows": {},
    "encrypted": {"secret": SECRET},
}
everywhere = pytest.mark.parametrize("transport", TRANSPORTS)


@asynccontextmanager
async def joined(fabric, transport="windows", **options):
    for card in (*fabric.host("a").cards, *fabric.host("b").cards):
        card._nic.has_windows = transport != "no windows"
    async with connected(fabric, **TRANSPORTS[transport] | options) as link:
        await trio.sleep(1)
        yield link


@asynccontextmanager
async def shared(link, theirs, ours, access="rw"):
    """b shares `theirs`, and a has a region of `ours`."""
    with link.b.register(theirs) as owned, link.a.register(ours) as region:
        async with link.ba.share(owned, access) as handle:
            await link.y.send({"pool": handle})
            yield (await link.x.receive())["pool"], region


@pytest.fixture
def cards(monkeypatch):
    """Every pin that the simulated cards make, and the size of every write."""

    class Log:
        def __init__(self):
            self.pins, self.writes = [], []

    def pin(self, span, pin=_queue_pair.SimulatedDomain.pin):
        log.pins.append(made := pin(self, span))
        return made

    def write(self, *arguments, write=_queue_pair.QueuePair.write):
        log.writes.append(size := write(self, *arguments))
        return size

    log = Log()
    monkeypatch.setattr(_queue_pair.SimulatedDomain, "pin", pin)
    monkeypatch.setattr(_queue_pair.QueuePair, "write", write)
    return log


def pool_of(pages, page, seed):
    return np.frombuffer(noise(pages * page, seed), np.uint8).reshape(pages, page).copy()


async def move_pages(link, pages, page, count):
    """Read some pages and write others, and check every byte of both pools."""
    theirs, ours = pool_of(pages, page, 1), pool_of(pages, page, 2)
    model_theirs, model_ours = theirs.copy(), ours.copy()
    there, here, back = (np.random.default_rng(n).permutation(pages)[:count] for n in range(3))
    async with shared(link, theirs, ours) as (remote, region):
        assert remote.size == region.size == pages * page
        await remote.read(region, there * page, here * page, page)
        model_ours[here] = model_theirs[there]
        assert np.array_equal(ours, model_ours)
        await remote.write(region, back * page, there * page, page)
        model_theirs[back] = model_ours[there]
        assert np.array_equal(theirs, model_theirs) and np.array_equal(ours, model_ours)


@everywhere
@pytest.mark.parametrize(("page", "count"), [(PAGE, 300), (2 * MIB, 5), (37, 100_000), (1, 1)])
@simulated
async def test_pages_are_read_and_written(fabric, transport, page, count):
    async with joined(fabric, transport) as link:
        await move_pages(link, count + count // 2 + 1, page, count)


@pytest.mark.parametrize("options", [{}, {"secret": SECRET}])
async def test_the_same_on_real_sockets(options):
    async with connected(**options) as link:
        await move_pages(link, 1024, PAGE, 700)


@pytest.mark.parametrize("transport", ["tcp", "windows"])
@simulated
async def test_a_batch_is_striped(fabric, transport):
    async with joined(fabric, transport) as link:
        await move_pages(link, 2048, PAGE, 2048)
        for count in "bytes_sent", "bytes_received":
            shares = [getattr(rail, count) for rail in rails(link.ab, state="active")]
            assert len(shares) > 1 and min(shares) > 8 * MIB


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        lambda numbers: array("H", numbers),
        lambda numbers: np.array(numbers, ">u4"),
        lambda numbers: np.array(numbers, np.uint64),
        lambda numbers: np.repeat(numbers, 2)[::2],
        lambda numbers: [np.int16(number) for number in numbers],
        lambda numbers: (ctypes.c_int64 * 4)(*numbers),
    ],
)
@simulated
async def test_offsets_and_sizes_come_in_any_form(fabric, form):
    async with joined(fabric, "tcp") as link:
        async with shared(link, b"0123456789", ours := bytearray(b"........"), "r") as (remote, to):
            await remote.read(to, form([7, 0, 10, 2]), form([0, 4, 8, 5]), form([3, 1, 0, 2]))
            assert ours == b"789.023."
            await remote.read(to, np.int64(1), 3, np.array(1))
            await remote.read(to, range(4, 6), range(7, 5, -1), 1)
            await remote.read(to, [], [], 5)
            assert ours == b"78910254"


@simulated
async def test_bad_arguments_raise_before_anything_moves(fabric):
    outside, wrong = messenger.AccessError, messenger.EncodeError
    cases = [
        (([0, 93], [0, 8], 8), outside, "piece 1, of 8 bytes at 93, lies outside the remote"),
        (([0, 8], [0, 43], 8), outside, "outside the local region's 50"),
        (([0, -1], [0, 8], 8), outside, "at -1"),
        (([0, 8], [0, 8], [8, -8]), outside, "of -8 bytes"),
        (([0, 1 << 63], [0, 8], 8), outside, "outside any region"),
        (([0, (1 << 63) - 1], [0, 8], 8), outside, "piece 1"),
        ((np.array([0, 1 << 63], np.uint64), [0, 8], 8), outside, "outside any region"),
        (([0, 8], [0], 8), wrong, "2 remote offsets and 1 local"),
        (([0, 8], 0, 8), wrong, "2 remote offsets and 1 local"),
        (([0, 8], [0, 8], [8]), wrong, "1 sizes"),
        (([0, 8.0], [0, 8], 8), wrong, "remote_offsets is an int"),
        ((np.zeros(2), [0, 8], 8), wrong, "remote_offsets"),
        (([0, 8], np.zeros((2, 1), int), 8), wrong, "local_offsets"),
        (([0, 8], np.ones(2, bool), 8), wrong, "local_offsets"),
        ((b"\0\10", [0, 8], 8), wrong, "bytes"),
        (({0, 8}, [0, 8], 8), wrong, "set"),
        ((0, 0, None), wrong, "size"),
        ((0, 0, "8"), wrong, "size"),
    ]
    theirs, ours = bytearray(b"t" * 100), bytearray(b"o" * 50)
    async with joined(fabric) as link, shared(link, theirs, ours) as (remote, region):
        for call in remote.read, remote.write:
            for arguments, kind, words in cases:
                with pytest.raises(kind, match=words):
                    await call(region, *arguments)
            with pytest.raises(wrong, match=r"Messenger\.register"):
                await call(ours, 0, 0, 1)
        await trio.sleep(1)
        assert (theirs, ours) == (b"t" * 100, b"o" * 50)


@simulated
async def test_what_cannot_be_a_region_or_be_shared(fabric):
    async with joined(fabric) as link:
        for buffer, words in (
            ([1], "cannot register a list"),
            (np.zeros((4, 4))[:, 0], "contiguous"),
            (np.array([None]), "pointers"),
        ):
            with pytest.raises(messenger.BufferMismatch, match=words):
                link.a.register(buffer)
        with (
            link.a.register(np.zeros((4, 4), order="F")) as region,
            link.a.register(b"x") as frozen,
        ):
            assert region.size == 128
            for what, access, kind in (
                (region, "x", messenger.ConfigError),
                (frozen, "rw", messenger.BufferMismatch),
                (bytearray(1), "r", messenger.EncodeError),
            ):
                with pytest.raises(kind):
                    await link.ab.share(what, access).__aenter__()
            with pytest.raises(messenger.EncodeError, match="handles from share"):
                await link.x.send([region])
        with pytest.raises(messenger.ClosedError):
            await link.x.send_from(region)
        async with shared(link, bytearray(1), b"x") as (remote, frozen):
            with pytest.raises(messenger.BufferMismatch, match="read-only"):
                await remote.read(frozen, 0, 0, 1)
            await remote.write(frozen, 0, 0, 1)


@everywhere
@simulated
async def test_the_owner_enforces_access_and_bounds_whatever_a_handle_says(fabric, transport):
    theirs = bytearray(2 * MIB)
    async with joined(fabric, transport) as link:
        for access, call, offset in ("r", "write", 0), ("w", "read", 0), ("rw", "write", 1):
            ours = noise(MIB) if call == "write" else bytearray(MIB)
            async with shared(link, memoryview(theirs)[:MIB], ours, access) as (remote, region):
                with pytest.raises(messenger.AccessError):
                    await getattr(remote, call)(region, offset, 0, MIB)
                remote._handle = remote._handle._replace(size=2 * MIB, access="rw")
                with pytest.raises(messenger.AccessError, match="beyond the access"):
                    await getattr(remote, call)(region, offset, 0, MIB)
        assert not any(theirs)
        await move_pages(link, 4, PAGE, 2)


@everywhere
@pytest.mark.parametrize("call", ["read", "write"])
@simulated
async def test_a_share_that_ends_in_mid_transfer(fabric, transport, call):
    theirs, ours = bytearray(b"t" * 48 * MIB), bytearray(b"o" * 48 * MIB)

    async def transfer():
        for _ in range(2):
            with pytest.raises(messenger.AccessError, match="no longer"):
                await getattr(remote, call)(region, 0, 0, len(ours))

    async with joined(fabric, transport) as link:
        with link.a.register(ours) as region:
            async with trio.open_nursery() as nursery:
                async with shared(link, theirs, b"") as (remote, _):
                    nursery.start_soon(transfer)
                    await trio.sleep(0.01)
                assert ours[0] == theirs[0] and is_released(theirs)
                theirs[:] = b"!" * len(theirs)
        await trio.sleep(1)
        assert theirs.count(b"!") == len(theirs) and b"!" not in ours
        assert not rails(link.ab, state="down") and not rails(link.ab, state="probing")
        await move_pages(link, 4, PAGE, 2)


@everywhere
@pytest.mark.parametrize("stuck", [False, True], ids=["answering", "stuck"])
@pytest.mark.parametrize("call", ["read", "write"])
@simulated
async def test_a_cancelled_transfer_leaves_the_memory_alone(fabric, transport, call, stuck):
    theirs, ours = bytearray(b"t" * 48 * MIB), bytearray(b"o" * 48 * MIB)

    async def cancel():
        await trio.sleep(0.01)
        for card in fabric.host("b").cards if stuck else ():
            card.stall()
        scope.cancel()

    async with joined(fabric, transport) as link, shared(link, theirs, b"") as (remote, _):
        events, began = link.ab.rail_events(), trio.current_time()
        async with trio.open_nursery() as nursery:
            with link.a.register(ours) as region, trio.CancelScope() as scope:
                nursery.start_soon(cancel)
                await getattr(remote, call)(region, 0, 0, len(ours))
        assert scope.cancelled_caught and ours[0] == theirs[0] and is_released(ours)
        assert trio.current_time() - began < (1.1 if stuck else 0.03)
        ours[:] = b"!" * len(ours)
        fabric.heal()
        with trio.move_on_after(5) as quiet:
            await anext(events)
        assert stuck or quiet.cancelled_caught
        await trio.sleep(5)
        assert ours.count(b"!") == len(ours) and b"!" not in theirs
        await move_pages(link, 4, PAGE, 2)


@everywhere
@pytest.mark.parametrize("fault", ["cut", "blackhole", "stall", "reset"])
@simulated
async def test_a_repeat_after_a_failover_never_overwrites_a_later_write(fabric, transport, fault):
    theirs, ours = bytearray(24 * MIB), bytearray(b"1" * 24 * MIB)
    async with joined(fabric, transport) as link, shared(link, theirs, ours) as (remote, region):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(remote.write, region, 0, 0, len(ours))
            await trio.sleep(0.004)
            getattr(fabric.host("b").cards[1], fault)()
        assert theirs == ours
        ours[:] = b"2" * len(ours)
        await remote.write(region, 0, 0, len(ours))
        ours[:] = b"3" * len(ours)
        fabric.heal()
        await trio.sleep(5)
        assert theirs.count(b"2") == len(theirs)


async def test_memory_that_changes_while_it_is_read_breaks_no_rail():
    theirs, ours = np.zeros(16 * MIB, np.uint8), bytearray(16 * MIB)

    async def change():
        while True:
            theirs[::4096] += 1
            await trio.lowlevel.checkpoint()

    async with connected() as link, shared(link, theirs, ours) as (remote, region):
        async with open_background() as nursery:
            nursery.start_soon(change)
            await remote.read(region, 0, 0, len(ours))
            await remote.write(region, [0, 1], [0, 0], MIB)
        assert [rail.state for rail in rails(link.ab)] == ["active"]


@everywhere
@simulated
async def test_many_small_transfers_both_ways_pass_a_large_one(fabric, transport):
    theirs, ours = bytearray(noise(64 * MIB)), bytearray(64 * MIB)
    async with joined(fabric, transport) as link, shared(link, theirs, ours) as (remote, region):
        async with trio.open_nursery() as large:
            large.start_soon(remote.read, region, 2000, 2000, 63 * MIB)
            await trio.sleep(0.005)
            await remote.read(region, 0, 0, 1)
            assert large.child_tasks
            async with trio.open_nursery() as nursery:
                for offset in range(1000):
                    nursery.start_soon(remote.read, region, offset, offset, 1)
                    nursery.start_soon(remote.write, region, 1000 + offset, 1000 + offset, 1)
        assert theirs[: 63 * MIB] == ours[: 63 * MIB] and not any(theirs[1000:2000])


@simulated
async def test_a_region_is_pinned_once_for_each_device_whatever_the_peers(fabric, cards):
    pool = pool_of(1024, PAGE, 0)
    offsets = np.arange(0, 1024, 2) * PAGE
    async with fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as owner:
        with owner.register(pool) as owned:
            for name in "cde":
                async with fabric.host(name).open_messenger(name) as m:
                    channel = await (connection := await m.connect("b:1")).open_channel("")
                    theirs = await owner.accept()
                    await trio.sleep(1)
                    async with theirs.share(owned, "rw") as handle:
                        await (await theirs.accept_channel()).send(handle)
                        remote = await channel.receive()
                        with m.allocate(pool.nbytes) as region:
                            for call in remote.read, remote.write, remote.read:
                                await call(region, offsets, offsets, PAGE)
                    await connection.aclose()
    assert sum(cards.writes) == 9 * 512 * PAGE
    assert len(cards.pins) == 2 * 4 and not any(pin.is_open for pin in cards.pins)


@pytest.mark.parametrize("transport", ["windows", "no windows"])
@simulated(networks=["tcp"] + ["rdma"] * 4)
async def test_other_memory_is_pinned_once_at_each_end_and_only_if_large(fabric, transport, cards):
    async with joined(fabric, transport) as link:
        for size in [300 * KIB, MIB - 1] * 3 + [MIB, 9 * MIB] * 3:
            await link.x.send(noise(size))
            assert await link.y.receive() == noise(size)
        await link.x.flush()
        assert sum(cards.writes) == 30 * MIB
        assert sum(pin.span.size for pin in cards.pins) == 2 * 30 * MIB
        assert not any(pin.is_open for pin in cards.pins)


@simulated
async def test_nothing_is_pinned_under_encryption(fabric, cards):
    async with joined(fabric, "encrypted") as link:
        await active(link.ab, "rdma", 2)
        await move_pages(link, 256, PAGE, 256)
    assert not cards.pins


@everywhere
@simulated
async def test_messages_leave_and_enter_a_region(fabric, transport, cards):
    source, target = pool_of(96, PAGE, 1), np.zeros(3 * MIB // 4, np.float32)
    async with joined(fabric, transport) as link:
        with link.a.register(source) as region, link.b.register(target) as room:
            for size, offset in (100, 7), (2 * MIB, 4096), (None, MIB), (0, 3 * MIB):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(link.y.receive_into, room)
                    await trio.sleep(0.01)
                    await (await link.x.send_from(region, size, offset=offset)).wait()
                sent = source.tobytes()[offset:][:size]
                assert target.tobytes().startswith(sent)
            for size, offset in (1, 3 * MIB), (None, -1), (-1, 5), (1.0, 0):
                with pytest.raises(messenger.EncodeError):
                    await link.x.send_from(region, size, offset=offset)
    if transport == "windows":
        assert len(cards.pins) == 4 and sum(cards.writes) == 4 * MIB


@simulated
async def test_a_region_in_use_cannot_be_closed_and_a_closed_one_lets_go(fabric, cards):
    pool = bytearray(MIB)
    async with joined(fabric) as link:
        region = link.a.register(pool)
        async with link.ab.share(region, "r"):
            with pytest.raises(BufferError, match="in use"):
                region.close()
        assert not is_released(pool)
        region.close()
        region.close()
        assert is_released(pool)

        with pytest.raises(KeyError), link.a.register(pool) as region:
            sent = await link.x.send_from(region)
            raise KeyError
        assert await link.y.receive() == pool
        await sent.wait()
        assert is_released(pool)

        for make in link.a.allocate, lambda size: link.a.register(mmap.mmap(-1, size)):
            async with link.ab.share(make(MIB), "r"):
                pass
        gc.collect()
        assert len(cards.pins) >= 8 and not any(pin.is_open for pin in cards.pins)


@pytest.mark.parametrize(("code", "is_tried_again"), [("memlock", True), ("rdma_error", False)])
@simulated
async def test_a_pin_that_a_limit_refused_is_tried_again(
    fabric, monkeypatch, caplog, code, is_tried_again
):
    def pin(self, span, pin=_queue_pair.SimulatedDomain.pin):
        if span.size == 8 * MIB and is_refusing:
            raise LinkError(Reason(code, "refused"))
        sizes.append(span.size)
        return pin(self, span)

    sizes, is_refusing = [], True
    monkeypatch.setattr(_queue_pair.SimulatedDomain, "pin", pin)
    async with joined(fabric) as link:
        async with shared(link, noise(MIB), bytearray(8 * MIB), "r") as (remote, region):
            for is_refusing in True, True, False:  # noqa: B007 (`pin` reads it)
                await trio.sleep(2)
                await remote.read(region, 0, 0, MIB)
    assert (8 * MIB in sizes) == is_tried_again
    assert caplog.text.count("is not kept pinned") == 1


@simulated
async def test_a_buffer_whose_pages_are_discarded_is_pinned_anew(fabric, cards):
    async with joined(fabric) as link, shared(link, noise(MIB), b"", "r") as (remote, _):
        with link.a.allocate(2 * MIB) as buffer:
            await remote.read(buffer, 0, 0, MIB)
            pins = [pin for pin in cards.pins if pin.span.size == 2 * MIB]
            buffer.madvise(mmap.MADV_WILLNEED, 0, MIB)
            assert [pin.is_open for pin in pins] == [True, True]
            buffer.madvise(mmap.MADV_DONTNEED)
            assert [pin.is_open for pin in pins] == [False, False] and buffer[:1] == b"\0"


def test_a_buffer_may_be_collected_together_with_its_device(cards, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (errors := []).append)

    @simulated
    async def leave_a_cycle(fabric):
        async with joined(fabric) as link, shared(link, noise(MIB), b"", "r") as (remote, _):
            cycle = [link, link.a.allocate(MIB)]
            cycle.append(cycle)
            await remote.read(cycle[1], 0, 0, MIB)

    gc.disable()
    try:
        leave_a_cycle()
        gc.collect()
    finally:
        gc.enable()
    assert cards.pins and not errors


@simulated
async def test_pages_may_be_discarded_while_another_part_is_sent(fabric, cards):
    def whole_pins():
        return [pin for pin in cards.pins if pin.span.size == 8 * MIB]

    data = noise(4 * MIB)
    async with joined(fabric) as link, shared(link, data, b"", "r") as (remote, _):
        with link.a.allocate(8 * MIB) as buffer:
            await remote.read(buffer, 0, 0, 4 * MIB)
            old = whole_pins()
            sent = await link.x.send_from(buffer, 4 * MIB)
            async with link.ab.share(buffer, "r"):
                buffer.madvise(mmap.MADV_DONTNEED, 4 * MIB)
                assert await link.y.receive() == data
                await sent.wait()
                cards.pins.clear()
                await remote.read(buffer, 0, 4 * MIB, 4 * MIB)
                assert buffer[4 * MIB :] == data
                assert 4 * MIB in [pin.span.size for pin in cards.pins if pin.span.writable]
                assert [pin.is_open for pin in old] == [True, True] and not whole_pins()
                later = await link.x.send_from(buffer, 4 * MIB)
            # The old pins go with the users that may hold them, though the buffer is never idle.
            assert not later.is_set() and [pin.is_open for pin in old] == [False, False]
            assert await link.y.receive() == data
            await later.wait()
            await remote.read(buffer, 0, 0, 4 * MIB)
            assert [pin.is_open for pin in whole_pins()] == [True, True]


@pytest.mark.parametrize(("priority", "size"), [(0, 4 * MIB), (1, MIB)])
@simulated(networks=["tcp", "rdma"], bandwidth=100e6)
async def test_a_slow_card_writes_whole_blocks_unless_a_channel_is_urgent(
    fabric, cards, priority, size
):
    async with joined(fabric) as link, shared(link, bytearray(16 * MIB), bytes(16 * MIB)) as both:
        await link.ab.open_channel("other", priority)
        await both[0].write(both[1], 0, 0, 16 * MIB)
        cards.writes.clear()
        await both[0].write(both[1], 0, 0, 16 * MIB)
        assert cards.writes == [size] * (16 * MIB // size)


@simulated
async def test_a_rail_that_once_looked_late_still_writes_its_blocks(fabric, cards):
    async with joined(fabric) as link, shared(link, bytearray(16 * MIB), bytes(16 * MIB)) as both:
        late = next(rail for rail in link.ab._core._rails.values() if rail.writable)
        late.rtt = 0.07  # as after a handshake on a busy host
        await both[0].write(both[1], 0, 0, 16 * MIB)
        assert sum(cards.writes) == 16 * MIB


@simulated
async def test_a_rail_that_once_looked_slow_still_writes_its_blocks(fabric, cards):
    async with joined(fabric) as link, shared(link, bytearray(16 * MIB), bytes(16 * MIB)) as both:
        for card in fabric.host("a").cards:
            card.stall()
        await link.x.send(bytes(70 * KIB))  # whose confirmation a busy host puts off
        await trio.sleep(0.05)
        fabric.heal()
        await link.x.flush()
        await both[0].write(both[1], 0, 0, 16 * MIB)
        assert sum(cards.writes) == 16 * MIB


@simulated(networks=["tcp"], bandwidth=30e6)
async def test_a_message_waits_behind_little_of_a_transfer(fabric):
    async with joined(fabric) as link, shared(link, bytearray(40 * MIB), bytes(40 * MIB)) as both:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(both[0].write, both[1], 0, 0, 40 * MIB)
            await trio.sleep(0.5)
            with trio.fail_after(0.015):
                await link.x.send(b"now")
                assert await link.y.receive() == b"now"


@simulated
async def test_a_buffer_that_is_resized_is_pinned_anew(fabric, cards):
    async with joined(fabric) as link, shared(link, noise(8 * MIB), b"", "r") as (remote, _):
        with link.a.allocate(MIB) as buffer:
            await remote.read(buffer, 0, 0, MIB)
            buffer.resize(8 * MIB)
            await remote.read(buffer, 0, 0, 8 * MIB)
            assert buffer[:] == noise(8 * MIB)
            assert {pin.span.size for pin in cards.pins if pin.is_open} == {8 * MIB}


@simulated
async def test_the_end_of_the_connection_ends_its_transfers(fabric):
    theirs, ours = bytearray(48 * MIB), bytearray(48 * MIB)

    async def read():
        with pytest.raises(messenger.ConnectionLost):
            await remote.read(region, 0, 0, len(ours))

    async with joined(fabric) as link:
        async with shared(link, theirs, ours) as (remote, region):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read)
                await trio.sleep(0.01)
                await trio.aclose_forcefully(link.ba)
            await read()
            await link.ab.aclose()
            with pytest.raises(messenger.ClosedError):
                await remote.read(region, 0, 0, 1)
        assert is_released(theirs) and is_released(ours)


@pytest.mark.parametrize("transport", ["tcp", "windows"])
@pytest.mark.parametrize("call", ["read", "write"])
@pytest.mark.parametrize(
    ("closer", "kind"), [("ab", messenger.ClosedError), ("ba", messenger.ChannelBroken)]
)
@simulated(bandwidth=100e6)
async def test_a_close_does_not_wait_for_a_transfer(fabric, transport, call, closer, kind):
    theirs, ours = bytearray(b"t" * 24 * MIB), bytearray(b"o" * 24 * MIB)

    async def transfer():
        with pytest.raises(kind, match="closed"):
            await getattr(remote, call)(region, 0, 0, len(ours))
        ours[:] = b"!" * len(ours)

    async with joined(fabric, transport) as link:
        async with shared(link, theirs, ours) as (remote, region), trio.open_nursery() as nursery:
            nursery.start_soon(transfer)
            await trio.sleep(0.002)
            await getattr(link, closer).aclose()
        ended = bytes(theirs)
        await trio.sleep(2)
        assert theirs == ended and b"!" not in theirs and ours.count(b"!") == len(ours)


@simulated
async def test_a_handle_serves_one_connection_and_one_direction(fabric):
    async with joined(fabric) as link:
        other = await (await link.a.connect("b:6800")).open_channel("other")
        with link.a.allocate(1) as buffer:
            async with link.ab.share(buffer, "rw") as handle:
                with pytest.raises(messenger.EncodeError, match="another connection"):
                    await other.send(handle)
                with pytest.raises(messenger.AccessError, match="owner"):
                    await handle.read(buffer, 0, 0, 1)
                await link.x.send([handle, noise(MIB), msgpack.ExtType(127, b"\2")])
                remote, _, extension = await link.y.receive()
                assert isinstance(remote, messenger.RemoteRegion) and extension.data == b"\2"
                await link.y.send(remote)
                with pytest.raises(messenger.AccessError):
                    await (await link.x.receive()).read(buffer, 0, 0, 1)
        with pytest.raises(messenger.EncodeError, match="reserved"):
            await link.x.send(msgpack.ExtType(127, b"\2region" + bytes(25)))


@simulated
async def test_a_peer_that_is_too_old_is_named(fabric, monkeypatch):
    monkeypatch.setattr(features, "ALL", features.ALL & ~features.MEMORY)
    async with joined(fabric) as link:
        with pytest.raises(messenger.MessengerError, match="'b' is too old"):
            await link.ab.share(link.a.allocate(1), "r").__aenter__()


@simulated
async def test_a_handle_is_an_argument_of_a_call(fabric):
    async with joined(fabric) as link, open_background() as nursery:
        service = rpc.Service()

        @service.method
        async def fill(*, pool):
            with link.b.register(b"filled") as region:
                await pool.write(region, 0, 0, 6)

        await nursery.start(rpc.serve, link.b, service)
        async with rpc.open_client(connection := await link.a.connect("b:6800")) as client:
            with link.a.register(pool := bytearray(6)) as region:
                async with connection.share(region, "w") as handle:
                    await client.call("fill", pool=handle)
        assert pool == b"filled"


@dispatch.message(1)
@dataclass
class Fetch:
    pool: messenger.RemoteRegion


@simulated
async def test_a_handle_is_a_field_of_a_dispatched_message(fabric):
    async with (
        fabric.host("a").open_messenger("client.0") as a,
        fabric.host("b").open_messenger("osd.0", listen="0.0.0.0:1") as b,
        open_background() as nursery,
    ):
        client, osd = dispatch.Dispatcher(a, {"osd.0": "b:1"}), dispatch.Dispatcher(b, {})
        fetched, done = b.allocate(5), trio.Event()

        @osd.handler(Fetch)
        async def fetch(sender, message):
            await message.pool.read(fetched, 0, 0, 5)
            done.set()

        for each in client, osd:
            await nursery.start(each.serve)
        with a.register(b"bytes") as region:
            async with client.share("osd.0", region, "r") as handle:
                assert asdict(Fetch(handle)) == {"pool": handle}
                for other in "osd.1", "client.0":
                    with pytest.raises(messenger.EncodeError, match="another connection"):
                        await client.send(other, Fetch(handle))
                await client.send("osd.0", Fetch(handle))
                await done.wait()
            with pytest.raises(dispatch.UnknownPeer):
                await client.share("osd.1", region, "r").__aenter__()
            with pytest.raises(messenger.BufferMismatch):  # before it looks for the peer
                await client.share("osd.1", region, "w").__aenter__()
        assert fetched[:] == b"bytes"
