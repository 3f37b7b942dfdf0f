"""What makes the data path quick, and the promises that it must keep all the same."""

from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import messenger
from messenger._api import messenger as opening
from messenger._runtime.scheduling import Deferred, Spinner
from messenger._runtime.trio_internals import RunQueue
from messenger.testing import Fabric, _links, _queue_pair

from .support import KIB, MIB, SECRET, active, connected, noise, run_watched, simulated, transfer

LATENCY = 0.05


@pytest.mark.parametrize("size", [100 * KIB, 512 * KIB, MIB, 8 * MIB])
@pytest.mark.parametrize("into", [False, True])
def test_a_large_message_arrives_in_under_one_round_trip(monkeypatch, size, into):
    monkeypatch.setattr(_links, "_CAPACITY", 64 * MIB)  # a socket's buffers, grown to the path

    async def test(fabric):
        async with connected(fabric) as link:
            await transfer(link.x, link.y, [bytes(4 * MIB)] * 12)  # which opens the rail's window
            await trio.sleep(4 * LATENCY)
            buffer = bytearray(size)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(*(link.y.receive_into, buffer) if into else (link.y.receive,))
                await trio.sleep(2 * LATENCY)
                began = trio.current_time()
                await link.x.send(noise(size))
            assert trio.current_time() - began < 2 * LATENCY

    run_watched(Fabric(networks=["tcp"], latency=LATENCY), test)


@pytest.mark.parametrize("options", [{}, {"secret": SECRET}], ids=["plain", "encrypted"])
@pytest.mark.parametrize("network", ["tcp", "rdma"])
def test_a_buffer_is_free_once_its_event_is_set_though_a_link_is_full(
    monkeypatch, network, options
):
    async def test(fabric):
        async with connected(fabric, **options) as link:
            for connection in link.ab, link.ba:
                await active(connection, network, 1)
            other = await link.ab.open_channel("other")
            far = await link.ba.accept_channel()
            monkeypatch.setattr(_links, "_CAPACITY", 10 * KIB)
            buffer = link.a.allocate(200 * KIB)
            released = await link.x.send_from(buffer)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(link.y.aclose)
                await released.wait()
                buffer.close()
            await transfer(other, far, [noise(100 * KIB)])

    run_watched(Fabric(networks=["tcp", network][: 1 + (network == "rdma")]), test)


@simulated
async def test_a_large_message_is_encrypted_straight_into_the_ring(fabric, monkeypatch):
    counts, commit = [], _queue_pair.QueuePair.commit

    def spy(self, count):
        counts.append(count)
        commit(self, count)

    monkeypatch.setattr(_queue_pair.QueuePair, "commit", spy)
    async with connected(fabric, secret=SECRET) as link:
        await active(link.ab, "rdma", 2)
        messages = [noise(size) for size in (100 * KIB, 2 * _queue_pair._SLOT - 7, 3 * MIB)]
        await transfer(link.x, link.y, messages)
        assert sum(counts) > sum(map(len, messages))


# A task that waits alone blocks in trio's place, and a yield that would find no work is skipped.


@pytest.fixture
async def link():
    """With no heartbeat, which would wake a task that had been forgotten."""
    with trio.fail_after(20):
        async with connected(spin=0, heartbeat=60, peer_timeout=600, window=MIB) as link:
            await link.x.send(b"")
            await link.y.receive()
            await wait_all_tasks_blocked()
            yield link


async def exchange(link):
    """Never has to wait: each message is in the socket once `send` returns."""
    for _ in range(100_000):
        await link.x.send(b"ping")
        await link.y.send(await link.y.receive())
        await link.x.receive()
    raise AssertionError("it never yielded")


async def test_calls_that_never_wait_still_meet_a_deadline(link):
    with trio.move_on_after(0.01) as scope:
        await exchange(link)
    assert scope.cancelled_caught


async def test_calls_that_never_wait_still_let_a_thread_in(link):
    async def finish():
        await trio.to_thread.run_sync(sum, range(100_000))
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(finish)
        await exchange(link)
    assert nursery.cancel_scope.cancelled_caught


async def test_a_task_that_waits_alone_is_woken_by_a_thread(link):
    def send():
        trio.from_thread.run(link.x.send, b"late", trio_token=token)

    token = trio.lowlevel.current_trio_token()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, send)
        await trio.lowlevel.checkpoint()
        assert await link.y.receive() == b"late"


@pytest.mark.parametrize("end", ["y", "ba"])
async def test_a_task_that_waits_alone_is_woken_by_a_close_at_its_own_end(link, end):
    async def close():
        await trio.sleep(0.001)
        await getattr(link, end).aclose()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(close)
        await trio.lowlevel.checkpoint()
        with pytest.raises(messenger.ClosedError):
            await link.y.receive()


@pytest.fixture
def blocks(monkeypatch):
    """Has an item for each time that a task would have blocked."""
    calls = []
    monkeypatch.setattr(RunQueue, "block", lambda _: calls.append(True))
    return calls


@pytest.mark.interpreted
@pytest.mark.parametrize("into", [False, True])
async def test_a_receiver_blocks_only_while_more_may_come(link, blocks, into):
    receive = partial(link.y.receive_into, bytearray(1)) if into else link.y.receive
    while not blocks:  # a tick may have left another task ready
        await wait_all_tasks_blocked()
        with trio.move_on_after(0.001):
            await receive()
    await link.x.send_eof()
    await wait_all_tasks_blocked()
    blocks.clear()
    with pytest.raises(trio.EndOfChannel):
        await receive()
    assert not blocks


@pytest.mark.interpreted
async def test_a_sender_blocks_only_while_it_may_get_room(link, blocks):
    await link.x.send(bytes(MIB - KIB))
    await link.x.flush()
    blocks.clear()
    while not blocks:
        await wait_all_tasks_blocked()
        with trio.move_on_after(0.001):
            await link.x.send(bytes(2 * KIB))
    await link.y.aclose()
    await wait_all_tasks_blocked()
    blocks.clear()
    with pytest.raises(messenger.ChannelBroken):
        await link.x.send(bytes(2 * KIB))
    assert not blocks


async def test_deferred_calls_are_made_in_place_only_when_no_task_is_ahead_of_them():
    queue, made = RunQueue(), []
    deferred = Deferred(queue)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(deferred.run)
        await wait_all_tasks_blocked()
        deferred.call_soon(partial(made.append, 1), made.append)
        assert not queue.is_empty() and deferred.call_if_alone() and queue.is_empty()
        deferred.call_soon(partial(made.append, 2), made.append)
        assert not queue.is_empty()
        nursery.start_soon(trio.sleep, 0)
        assert not deferred.call_if_alone() and made == [1]
        await wait_all_tasks_blocked()
        assert made == [1, 2]
        nursery.cancel_scope.cancel()


async def test_a_spinner_does_not_hold_up_a_task_later_in_the_batch():
    spinner, spun = Spinner(lambda: 1.0, 500e-6), []

    async def spin():
        spun.append(spinner.spin(lambda: True))
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        await wait_all_tasks_blocked()
        for _ in range(3):
            nursery.start_soon(spin)
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert spun == [False, False, True]


@pytest.mark.parametrize("wanted", [False, True])
async def test_malloc_is_tuned_only_if_that_is_wanted(monkeypatch, wanted):
    calls = []
    monkeypatch.setattr(opening, "tune_malloc", lambda: calls.append(True))
    async with messenger.open_messenger("a", tune_malloc=wanted):
        assert bool(calls) == wanted
