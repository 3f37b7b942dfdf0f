"""RDMA memory follows traffic."""

import pytest

from .. import namespaces
from ..standin import with_memlock
from ..support import KIB, MIB
from . import crowd
from .hosts import hosts_with_cards

pytestmark = [
    pytest.mark.standin,
    pytest.mark.netns,
    pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root"),
]
IDLE, FIRST, LARGE = 12 * KIB, 256 * KIB, 2944 * KIB


@pytest.fixture
def hosts(fabric):
    with hosts_with_cards(fabric) as hosts:
        yield hosts


def test_busy_links_get_large_pools_whenever_they_were_made_and_give_them_back(hosts):
    a, b = crowd.start(hosts, 50)
    for busy in [], [48, 49], [0], []:
        a.load(busy, 16 * KIB)
        pinned = 2 * (len(busy) * LARGE + (50 - len(busy)) * IDLE)
        for end in a, b:
            end.until_pinned(pinned, pinned)
    assert a.rdma_rails() == b.rdma_rails() == [2] * 50


def test_a_few_idle_links_keep_their_first_pools(hosts):
    a, b = crowd.start(hosts, 2)
    a.load([1], 16 * KIB)
    b.until_pinned(2 * (FIRST + LARGE), 2 * (FIRST + LARGE))
    a.load([], 0)
    b.until_pinned(4 * FIRST, 4 * FIRST)


@pytest.mark.parametrize("end", [0, 1], ids=["dialler", "listener"])
def test_with_little_memlock_the_busiest_peers_are_on_rdma(fabric, hosts, end):
    hosts[end].env = fabric.environment("ab"[end], memlock=4 * MIB)
    hosts[end].prefix += with_memlock(4 * MIB, [])
    a, b = crowd.start(hosts, 40)
    for _ in range(2):
        busy = [peer for peer, count in enumerate(a.rdma_rails()) if not count][-4:]
        assert len(busy) == 4
        a.load(busy, 16 * KIB)
        a.until_on_rdma(busy, 2)
        (a, b)[end].until_pinned(8 * 128 * KIB, 4 * MIB)
    for reason in (a.reasons() + b.reasons()).keys() - {None}:
        assert reason.code in ("memlock", "rdma_probing")
    (reason, _), *_ = a.reasons().most_common()
    assert "4096 KiB" in reason.detail and "busiest" in reason.detail
    assert "ulimit -l" in reason.remedy


def test_a_connection_that_requires_rdma_keeps_its_links(hosts):
    a, b = crowd.start(hosts, 3, rdma="require", server={"max_registered": 700 * KIB})
    a.until_on_rdma(range(3), 2)
    a.load([0], 16 * KIB)
    b.until_pinned(2 * 128 * KIB + 4 * IDLE, 700 * KIB)
    assert b.measure(0.2)[1] <= 700 * KIB
    assert a.rdma_rails() == [2, 2, 2]
