"""How a connection asks for RDMA links when memory or time is short."""

from types import SimpleNamespace

import pytest
import trio

from messenger.protocols.errors import Reason
from messenger.testing._transports import SimulatedRdma
from messenger.transports.link import LinkError

from .support import KIB, active, connected, rails, simulated, transfer


@pytest.fixture(params=[True, False], ids=["dialler", "listener"])
def memory(request, monkeypatch):
    """At that end, while `is_short`, only a connection with traffic gets a link."""

    async def open_link(transport, *ends, dialler, user, **options):
        if dialler == request.param and state.is_short and not (state.heeds and user.traffic()):
            state.refusals += 1
            raise LinkError(Reason("memlock", "busier peers have it"))
        return await plain_open(transport, *ends, dialler=dialler, **options)

    state, plain_open = SimpleNamespace(is_short=True, heeds=True, refusals=0), SimulatedRdma.open
    monkeypatch.setattr(SimulatedRdma, "open", open_link)
    return state


async def keep_busy(link):
    for _ in range(10**4):
        await transfer(link.y, link.x, [bytes(16 * KIB)])
        await trio.sleep(0.1)


@simulated
async def test_an_idle_one_asks_seldom_says_why_and_returns_in_the_end(fabric, memory):
    async with connected(fabric, heartbeat=10, peer_timeout=60) as link:
        await trio.sleep(600)
        assert memory.refusals <= 2 * 8
        for connection in link.ab, link.ba:
            assert {r.reason.code for r in rails(connection, "tcp", "active")} == {"memlock"}
        memory.is_short = False
        with trio.fail_after(601):
            await active(link.ab, "rdma", 2)


@simulated
async def test_one_that_becomes_busy_asks_at_once(fabric, memory):
    async with connected(fabric) as link, trio.open_nursery() as nursery:
        await trio.sleep(60)
        nursery.start_soon(keep_busy, link)
        with trio.fail_after(1.5):
            await active(link.ab, "rdma", 2)
        nursery.cancel_scope.cancel()


@simulated
async def test_a_busy_one_that_is_refused_backs_off_too(fabric, memory):
    memory.heeds = False
    async with connected(fabric) as link:
        with trio.move_on_after(60):
            await keep_busy(link)
        assert 2 * 5 <= memory.refusals <= 2 * 12


@simulated
async def test_probes_that_wait_for_their_own_host_do_not_time_out(fabric, monkeypatch):
    async def open_slowly(transport, *ends, dialler, **options):
        if dialler:
            opened.append(ends)
            async with firmware:
                await trio.sleep(0.1)
        return await plain_open(transport, *ends, dialler=dialler, **options)

    async def connect():
        await active(await link.a.connect("b:6800"), "rdma", 2)

    async with connected(fabric) as link:
        await active(link.ab, "rdma", 2)
        firmware, opened, plain_open = trio.Lock(), [], SimulatedRdma.open
        monkeypatch.setattr(SimulatedRdma, "open", open_slowly)
        async with trio.open_nursery() as nursery:
            for _ in range(40):
                nursery.start_soon(connect)
    assert len(opened) == 80
