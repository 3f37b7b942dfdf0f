"""The sharing of memory among links that only count bytes, under a mock clock."""

import math
from types import SimpleNamespace

import pytest
import trio

from messenger.transports.link import LinkError
from messenger.transports.rdma import _memory
from messenger.transports.rdma._pools import FIRST, IDLE, PoolTable

from ..support import KIB, MIB

QUEUES = 64 * KIB


class User:
    def __init__(self, rate=0.0):
        self.rate = rate

    def traffic(self):
        return self.rate

    def needs_links(self):
        return False


class Link:
    """Its peer finishes each resize at once, unless it is `paused`."""

    def __init__(self, host, user, *, joins=True):
        self.host, self.user, self.is_rail = host, user, joins
        self.pool, self.pinned, self.failure, self.paused = FIRST, FIRST.size, None, False
        self.moved = self.next_report = 0
        host.budget.charge(pools=self.pinned, links=1)
        host.links.append(self)
        host.table.add(self, user)
        if joins:
            host.table.on_joined(user)

    def _charge(self, pinned):
        self.host.budget.charge(pools=pinned - self.pinned)
        self.pinned = pinned

    def resize(self, pool):
        if sum(link.pinned + QUEUES for link in self.host.links) + pool.size > self.host.kernel:
            self.host.budget.on_refused(pool.size)
            return False
        self.host.resized.append(trio.current_time())
        self.pool = pool
        self._charge(self.pinned + pool.size)
        return True

    def finish_resize(self):
        if not self.paused:
            self._charge(self.pool.size)
        return self.pinned == self.pool.size

    def fail(self, reason):
        self.failure = reason
        self.host.links.remove(self)
        self.host.budget.charge(pools=-self.pinned, links=-1)
        self.host.table.remove(self, self.user)

    def move(self, size):
        self.moved += size
        if self.moved > self.next_report:
            self.next_report = self.host.table.on_traffic(self, self.user, self.moved)

    async def carry(self, rate, seconds):
        self.user.rate = rate
        for _ in range(int(seconds * 100)):
            self.move(int(rate / 100))
            await trio.sleep(0.01)


@pytest.fixture
async def crowd(nursery, monkeypatch):
    async def make(count, memlock=math.inf, *, rate=0.0):
        host.budget, host.kernel = _memory.Budget(1 << 30, memlock), memlock
        host.table = PoolTable(host.budget, nursery)
        for _ in range(count):
            Link(host, User(rate))
            await trio.sleep(0.02)
        await trio.sleep(1)
        host.resized.clear()
        return host

    monkeypatch.setattr(_memory, "_process", _memory._Account())
    host = SimpleNamespace(links=[], resized=[])
    return make


async def test_a_link_that_was_very_fast_grows_again_under_a_lesser_load(crowd, autojump_clock):
    link = (await crowd(70)).links[0]
    await link.carry(1e9, 3)
    await trio.sleep(10)
    assert link.pool is IDLE
    await link.carry(5e6, 0.5)
    assert link.pool.size > 2 * MIB


async def test_memory_that_others_have_pinned_costs_few_peers_their_links(crowd, autojump_clock):
    host = await crowd(10, 8 * MIB)
    host.kernel = 2 * MIB
    await host.links[0].carry(1e8, 5)
    assert len(host.links) >= 8 and host.links[0].pool.size >= FIRST.size


async def test_a_peer_that_pauses_in_a_resize_keeps_its_link(crowd, autojump_clock):
    link = (await crowd(70)).links[0]
    await link.carry(1e5, 1)
    link.paused = True
    await trio.sleep(3)
    await link.carry(1e7, 3)
    assert link.failure is None


async def test_a_busy_link_that_can_get_no_useful_pool_is_closed(crowd, autojump_clock):
    host = await crowd(14, MIB + 192 * KIB, rate=1e8)
    link = host.links[0]
    link.move(MIB)
    link.user.rate = 1e6
    await trio.sleep(1.4)
    assert (link.failure.code, len(host.links)) == ("memlock", 13)


async def test_probes_that_may_never_join_take_the_memory_of_one_link(crowd, autojump_clock):
    host, user = await crowd(100, 8 * MIB, rate=1e5), User(1e6)
    with pytest.raises(LinkError, match="busiest"):
        for _ in range(16):
            host.table.admit(user)
            Link(host, user, joins=False)
    assert sum(link.is_rail for link in host.links) >= 95


async def test_bursts_to_a_crowd_resize_few_links_at_once_and_soon_none(crowd, autojump_clock):
    host = await crowd(200)
    for _ in range(4):
        before = len(host.resized)
        for link in host.links:
            link.move(64 * KIB)
        await trio.sleep(2.5)
    assert len(host.resized) == before > 200
    assert max(map(host.resized.count, host.resized)) <= 32
