"""What every link must do, whatever carries it.

Each check runs at both ends at once, as `check(link, dialler)`, on a new link. The ends may be in
one process or on two hosts, so they share nothing but the link. The dialler sends first.
"""

import itertools
import random
from array import array

import trio

from messenger._pieces import address_of, all_of, select
from messenger.transports.link import LinkError, Span

KIB = 1024
MIB = 1024 * KIB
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


def pin(link, buffer, *, writable):
    """The caller keeps the buffer alive."""
    view = memoryview(buffer)
    return link.domain.pin(Span(address_of(view), len(view), writable, True))


def pages_of(buffer, offsets, size):
    sizes = array("q", [size] * len(offsets)).tobytes()
    return select(memoryview(buffer), len(buffer), array("q", offsets).tobytes(), sizes)


async def finish(link, ticket=None):
    """Wait for the card. Nothing may arrive meanwhile that is left unread for long."""
    ticket = link.ticket() if ticket is None else ticket
    while not link.has_finished(ticket):
        link.send(b"", b"")  # which raises if it has failed
        await link.wait_readable()


async def lend(link, pinned, pieces, *, with_gaps=False):
    pieces = pieces if hasattr(pieces, "gather") else all_of(memoryview(pieces))
    loan = link.lend(pinned, pieces, with_gaps=with_gaps)
    await finish(link)
    return loan


async def take_back(link, pinned, loan):
    await finish(link, link.take_back(loan))
    if not link.domain.has_windows:
        pinned.close()


async def write_all(link, pinned, pieces, targets, offset=0):
    while pieces := pieces[(count := link.write(pinned, pieces, targets, offset)) :]:
        offset += count
        await link.wait_writable()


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
    if link.domain is None:
        assert type(link).__name__ == "TcpLink"
        return
    data = noise(4, 2 * MIB + 13)
    if dialler:
        source, targets = pin(link, data, writable=False), bytes(await receive_exactly(link, 16))
        for offset in range(0, len(data), MIB):
            await write_all(link, source, all_of(memoryview(data))[offset:][:MIB], targets, offset)
            await send_all(link, b"!")
        await finish(link)
        await receive_exactly(link, 1)
        source.close()
        return
    buffer = bytearray(len(data) + 2)
    target = pin(link, view := memoryview(buffer)[1:-1], writable=True)
    loan = await lend(link, target, view)
    await send_all(link, loan.targets)
    for offset in range(0, len(data), MIB):
        await receive_exactly(link, 1)
        assert buffer[1:-1][offset : offset + MIB] == data[offset : offset + MIB]
    await take_back(link, target, loan)
    await send_all(link, b"!")
    target.close()
    target.close()
    assert (buffer[0], buffer[-1]) == (0, 0)


@check
async def more_pieces_than_the_send_queue_holds_are_lent_and_written(link, dialler):
    if link.domain is None:
        return
    data, buffer = noise(6, 300 * KIB), bytearray(300 * KIB)
    there = pages_of(data, range(len(data) - 1000, 0, -1500)[:150], 400)
    here = pages_of(buffer, range(7, len(buffer), 1000)[:200], 300)
    for with_gaps in False, True, False:  # so that windows are bound anew
        if dialler:
            source = pin(link, data, writable=False)
            await write_all(link, source, there, bytes(await receive_exactly(link, 16 * 200)))
            await send_all(link, b"!")
            await finish(link)
            source.close()
            continue
        target = pin(link, buffer, writable=True)
        loan = await lend(link, target, here, with_gaps=with_gaps)
        await send_all(link, loan.targets)
        await receive_exactly(link, 1)
        await take_back(link, target, loan)
        target.close()
        assert here.gather() == there.gather()
        here[:] = bytes(len(here))
        assert not any(buffer)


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
