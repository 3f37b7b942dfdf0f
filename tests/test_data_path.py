"""What makes the data path quick, and the promises that it must keep all the same."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import messenger
from messenger._api import messenger as opening
from messenger._runtime.scheduling import Spinner
from messenger.testing import Fabric, _links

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
    counts, commit = [], _links.QueuePair.commit

    def spy(self, count):
        counts.append(count)
        commit(self, count)

    monkeypatch.setattr(_links.QueuePair, "commit", spy)
    async with connected(fabric, secret=SECRET) as link:
        await active(link.ab, "rdma", 2)
        messages = [noise(size) for size in (100 * KIB, 2 * _links._SLOT - 7, 3 * MIB)]
        await transfer(link.x, link.y, messages)
        assert sum(counts) > sum(map(len, messages))


# A receiver that has nothing else to wait for waits on the socket itself.


async def start_lone_receiver(nursery, channel):
    """Return a list for what it gets or raises, and a scope that cancels it."""
    results, scope = [], trio.CancelScope()

    async def receive():
        with scope:
            await wait_all_tasks_blocked()
            try:
                results.append(await channel.receive())
            except (messenger.MessengerError, trio.EndOfChannel) as error:
                results.append(type(error))

    nursery.start_soon(receive)
    for _ in range(100):
        await wait_all_tasks_blocked(0.001)
        if channel._receivers.interrupt:
            return results, scope
        channel._receivers.wake()  # another task happened to be ready
    raise AssertionError("it never waited on the socket")


@pytest.fixture
async def link():
    """With no heartbeat, which would wake a receiver that had been forgotten."""
    with trio.fail_after(20):
        async with connected(spin=0, heartbeat=60, peer_timeout=600) as link:
            yield link


@pytest.mark.parametrize("end", ["y", "ba"])
async def test_a_lone_receiver_is_woken_by_a_close_at_its_own_end(link, end):
    async with trio.open_nursery() as nursery:
        results, _ = await start_lone_receiver(nursery, link.y)
        await getattr(link, end).aclose()
    assert results == [messenger.ClosedError]


async def test_a_lone_receiver_is_woken_by_an_abort(link):
    async with trio.open_nursery() as nursery:
        results, _ = await start_lone_receiver(nursery, link.y)
        await trio.aclose_forcefully(link.ba)
    assert results == [messenger.ClosedError]


async def test_the_socket_is_still_read_after_a_lone_receiver_is_cancelled(link):
    async with trio.open_nursery() as nursery:
        results, scope = await start_lone_receiver(nursery, link.y)
        scope.cancel()
    await link.x.send(b"later")
    await link.x.flush()
    assert not results and await link.y.receive() == b"later"


async def test_a_lone_receiver_is_woken_when_another_task_reads_its_message(link):
    async with trio.open_nursery() as nursery:
        results, _ = await start_lone_receiver(nursery, link.y)
        assert link.x._end.try_send(b"mine", 0)
        link.x._driver.flush()
        while not link.y._driver.read_carriers():
            pass
        await wait_all_tasks_blocked()
        assert results == [b"mine"]


async def test_a_lone_receiver_reads_for_other_channels(link):
    other = await link.ab.open_channel("other")
    far = await link.ba.accept_channel()
    async with trio.open_nursery() as nursery:
        results, _ = await start_lone_receiver(nursery, link.y)
        await transfer(other, far, [b"small", noise(2 * MIB)])
        await link.x.send(b"mine")
    assert results == [b"mine"]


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
