"""What every link must do, whatever carries it.

Each check runs at both ends at once, as `check(link, dialler)`, on a new link. The ends may be in
one process or on two hosts, so they share nothing but the link. The dialler sends first.
"""

import itertools
import random
import struct

import trio

from messenger.transports.link import LinkError

KIB = 1024
MIB = 1024 * KIB
_LOAN = struct.Struct("<QI")
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def noise(seed, size):
    """Bytes with an odd period, so that a piece lost, repeated or moved always shows."""
    block = random.Random(seed).randbytes(8191)
    return (block * (size // len(block) + 1))[:size]


async def send_all(link, data):
    view = memoryview(data)
    while view := view[link.send(b"", view) :]:
        await link.wait_writable()


async def receive_exactly(link, size):
    data = bytearray(size)
    view = memoryview(data)
    while view := view[link.receive_into(view) :]:
        await link.wait_readable()
    return data


async def greet(link, dialler):
    """One round trip, past the largest MTU."""
    greeting = noise(0, 5000)
    if dialler:
        await send_all(link, greeting)
    assert await receive_exactly(link, len(greeting)) == greeting
    if not dialler:
        await send_all(link, greeting)


async def failure(link):
    """Read until the link fails, and return why."""
    try:
        while True:
            await receive_exactly(link, 64 * KIB)
    except LinkError as error:
        return error.reason


def refuses(function, *args):
    try:
        function(*args)
    except LinkError as error:
        return error.reason.code
    raise AssertionError(f"{function.__name__} did not fail")


async def run(function, link, dialler):
    """Run one check. The caller closes the link, once both ends are done."""
    await greet(link, dialler)
    await function(link, dialler)


@check
async def head_and_body_of_every_awkward_size(link, dialler):
    sizes = [0, 1, 43, 44, 45, 60, 61, 92, 93, 216, 217, 4092, 4093, 8188, 8189, 32764, 32765]
    for size in sizes:
        for cut in (0, size // 2, size):
            data = noise(size, size)
            if dialler:
                taken = link.send(data[:cut], memoryview(data)[cut:])
                await send_all(link, data[taken:])
            else:
                assert await receive_exactly(link, size) == data


@check
async def small_round_trips_outlast_every_queue(link, dialler):
    for number in range(300):
        message = number.to_bytes(4)
        if dialler:
            await send_all(link, message)
        assert await receive_exactly(link, 4) == message
        if not dialler:
            await send_all(link, message)


@check
async def small_sends_one_way_get_their_credits_back(link, dialler):
    data = noise(1, 3000)
    for offset in range(0, len(data), 3):
        if dialler:
            await send_all(link, data[offset : offset + 3])
        elif offset % 2 == 0:
            assert await receive_exactly(link, 6) == data[offset : offset + 6]


@check
async def bulk_flows_both_ways_at_once(link, dialler):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_all, link, noise(dialler, 6 * MIB))
        assert await receive_exactly(link, 6 * MIB) == noise(not dialler, 6 * MIB)


@check
async def both_ends_fill_up_and_then_recover(link, dialler):
    block = noise(2, 8191 * 8)
    sent = 0
    while taken := link.send(b"", memoryview(block)[sent % len(block) :]):
        sent += taken
        assert sent < 256 * MIB, "a link must push back"

    async def finish():
        await send_all(link, block[sent % len(block) :] + bytes(len(block)))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(finish)
        while any(received := await receive_exactly(link, len(block))):
            assert received == block


@check
async def bytes_made_in_the_ring_keep_their_place_among_those_sent(link, dialler):
    if not link.has_ring:
        return
    data = noise(5, 6 * MIB)
    if not dialler:
        assert await receive_exactly(link, len(data)) == data
        return
    view, sizes = memoryview(data), itertools.cycle([MIB, 0, 1, 44, 45, MIB, 217, 8189, MIB])
    while view:
        with link.reserve() as room:
            if is_free := bool(room):
                count = min(len(room), len(view), next(sizes))
                room[:count], view = view[:count], view[count:]
                link.commit(count)
        if is_free:
            view = view[link.send(view[:3], view[3:7], view[7:9]) :]
        else:
            await link.wait_writable()


@check
async def a_sleeping_reader_is_woken_though_another_task_polls(link, dialler):
    async def poll():
        while True:
            link.send(b"", b"")
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(poll)
        for _ in range(20):
            await greet(link, dialler)
        nursery.cancel_scope.cancel()


@check
async def a_send_may_have_many_parts(link, dialler):
    parts = [noise(n, size) for n, size in enumerate([0, 1, 9000, 0, 0, 40_000, 3, *[50] * 100, 0])]
    data = b"".join(parts)
    if dialler:
        await send_all(link, data[link.send(*parts) :])
    else:
        assert await receive_exactly(link, len(data)) == data


@check
async def a_sleeping_reader_is_woken_though_another_task_rearms(link, dialler):
    async def rearm():
        while True:
            link.rearm()
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(rearm)
        for _ in range(50):
            await greet(link, dialler)
        nursery.cancel_scope.cancel()


@check
async def a_sleeping_writer_outlives_cancelled_readers(link, dialler):
    data = noise(3, 4 * MIB)
    if not dialler:
        assert await receive_exactly(link, len(data)) == data
        return
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_all, link, data)
        for _ in range(10):
            async with trio.open_nursery() as readers:
                readers.start_soon(link.wait_readable)
                await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint()
                readers.cancel_scope.cancel()


@check
async def written_bytes_are_in_place_before_those_sent_later(link, dialler):
    data = noise(4, 2 * MIB + 13)
    if dialler:
        source = link.register(memoryview(data), lend=False)
        if source is None:
            assert type(link).__name__ == "TcpLink"
            return
        address, key = _LOAN.unpack(await receive_exactly(link, _LOAN.size))
        for offset in range(0, len(data), MIB):
            size = min(MIB, len(data) - offset)
            while not link.write(source, offset, size, address + offset, key):
                await link.wait_writable()
            await send_all(link, b"!")
        await receive_exactly(link, 1)
        source.close()
        return
    buffer = bytearray(len(data) + 2)
    if (target := link.register(memoryview(buffer)[1:-1], lend=True)) is None:
        return
    await send_all(link, _LOAN.pack(target.address, target.key))
    for offset in range(0, len(data), MIB):
        await receive_exactly(link, 1)
        assert buffer[1:-1][offset : offset + MIB] == data[offset : offset + MIB]
    await send_all(link, b"!")
    target.close()
    target.close()
    assert (buffer[0], buffer[-1]) == (0, 0)
    buffer.clear()  # which an export that was still held would forbid


@check
async def closing_wakes_waiters_and_the_peer_finds_out(link, dialler):
    if not dialler:
        await send_all(link, b"!")
        try:
            while True:  # an idle RDMA link notices nothing if the goodbye is lost
                await send_all(link, bytes(KIB))
                await trio.lowlevel.checkpoint()
        except LinkError as error:
            assert error.reason.code in ("link_reset", "retry_exceeded")
        return
    await receive_exactly(link, 1)
    reasons = []

    async def read():
        reasons.append(await failure(link))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        link.close()
    link.close()
    assert reasons[0].code == "link_closed"
    assert refuses(link.send, b"x", b"") == "link_closed"
    assert refuses(link.receive_into, memoryview(bytearray(1))) == "link_closed"
