"""Whole messengers on the strict stand-in, which forgives nothing that a card would not."""

import errno
import gc
import mmap
import multiprocessing
import os
import subprocess

import pytest
import trio

import messenger
from messenger.transports.rdma._domain import RdmaDomain

from .. import namespaces, pages
from ..lab import guest
from ..namespaces import MANAGEMENT
from ..puppet import carry, pair
from ..standin import Event, Fabric, Wire, with_memlock
from ..support import KIB, MIB, SECRET, active, mixed, noise, rails
from .hosts import hosts_with_cards

pytestmark = [
    pytest.mark.standin,
    pytest.mark.netns,
    pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root"),
]
MIXED = [0, 100, 4 * MIB, 5000, 70 * KIB]


@pytest.fixture
def hosts(fabric):
    with hosts_with_cards(fabric, sanitize=True) as hosts:
        yield hosts


def on_rdma(hosts, count=2, **options):
    a, b = pair(*hosts, MANAGEMENT, **options)
    for end in a, b:
        end.until("rdma", "active", count)
    return a, b


def transports(carried):
    return {transport for transport, _ in carried}


@pytest.mark.parametrize(("selector", "roce"), [("transport=rdma", 2), ("roce=1", 1)])
def test_roce_of_either_version(hosts, selector, roce):
    a, b = on_rdma(hosts, rails=[f"{selector},dscp=26,sl=3"])
    assert {(r.roce, r.gid_index) for r in a.rails("rdma")} == {(roce, roce - 1)}
    assert transports(carry(a, b, MIXED, 50)) == {"rdma"}
    ports = [card.port for card in hosts[0].cards]
    assert sum(port.bytes_written for port in ports) >= 40 * MIB
    assert {(port.last_traffic_class, port.last_sl) for port in ports} == {(104, 3)}
    a.close()
    b.close()
    assert not any(card.objects or card.contexts for host in hosts for card in host.cards)


def test_infiniband_chooses_the_p_key_by_value(fabric):
    with hosts_with_cards(fabric, infiniband=True) as hosts:
        a, b = on_rdma(hosts, rails=["pkey=0x8012,sl=5"])
        assert transports(carry(a, b, MIXED, 20)) == {"rdma"}
        ports = [card.port for host in hosts for card in host.cards]
        assert {(p.last_pkey, p.last_sl, p.last_global) for p in ports} == {(0x8012, 5, 0)}


def test_sixteen_fabrics_that_are_cabled_in_reverse_all_get_a_rail(fabric):
    with hosts_with_cards(fabric, count=16, infiniband=True) as hosts:
        for host, order in zip(hosts, (1, -1), strict=True):
            for network, card in enumerate(host.cards[::order], 1):
                card.port.rows[0].network = network
        a, b = on_rdma(hosts, 16)
        joined = {(r.local, r.remote) for r in a.rails("rdma") if r.state == "active"}
        assert joined == {(f"fe80::2:c903:{n}:1", f"fe80::2:c903:{17 - n}:2") for n in range(1, 17)}
        assert transports(carry(a, b, MIXED, 10)) == {"rdma"}


FAULTS = {
    "reset": (lambda card: card.reset(), lambda card: card.restore()),
    "removal": (lambda card: card.remove(), lambda card: card.restore()),
    "port down": (
        lambda card: card.port.set_active(False),
        lambda card: card.port.set_active(True),
    ),
    "silence": (
        lambda card: setattr(card.port, "wire", Wire.SILENT),
        lambda card: setattr(card.port, "wire", Wire.GOOD),
    ),
}


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_device_fails_under_load_and_is_used_again(hosts, fault, side):
    a, b = on_rdma(hosts, **({"secret": SECRET} if side and fault == "reset" else {}))
    a.pour(MIXED)
    b.received(more=20)
    card = hosts[side].cards[0]
    FAULTS[fault][0](card)
    for end in a, b:
        end.until("rdma", "active", 1)
    if fault in ("reset", "removal"):
        (a, b)[side].apply(until_closed, "ab"[side], card.name.decode())
        assert card.objects == 0
    b.received(more=20)
    FAULTS[fault][1](card)
    a.until("rdma", "active", 2)
    total = a.stop()
    assert b.received(total=total) == total


async def until_closed(puppet, host, name):
    card = Fabric.current().card(host, name)
    with trio.fail_after(10):
        while card.contexts:  # noqa: ASYNC110 (shared memory raises no event)
            await trio.sleep(0.05)


def test_a_fatal_queue_pair_event_costs_no_message(hosts):
    a, b = on_rdma(hosts)
    a.pour(MIXED)
    for event in Event.QP_FATAL, Event.QP_ACCESS_ERR, Event.CQ_ERR:
        a.until("rdma", "active", 2)
        hosts[1].cards[0].raise_event(event)
        b.received(more=30)
    total = a.stop()
    assert b.received(total=total) == total
    assert "is down" in b.log()


async def crowd(count, messages, options):
    """So many peers in one process, which all begin at once."""

    async def flood(connection):
        channel = await connection.open_channel("flood")
        for message in messages:
            await channel.send(message)
        assert await channel.receive() == "all intact"
        used.update(r.transport for r in rails(connection) if r.bytes_sent > KIB)

    used, connections = set(), []
    async with messenger.open_messenger("crowd", insecure=True, **options) as m:
        for _ in range(count):
            connections.append(await m.connect(f"{MANAGEMENT}:6800"))
            await active(connections[-1], "rdma", len(options["rails"]))
        async with trio.open_nursery() as nursery:
            for connection in connections:
                nursery.start_soon(flood, connection)
    return used


async def sink(messages, options):
    async def drain(connection):
        channel = await connection.accept_channel()
        for message in messages:
            assert await channel.receive() == message
        await channel.send("all intact")

    async with (
        messenger.open_messenger("sink", listen="0.0.0.0:6800", insecure=True, **options) as m,
        trio.open_nursery() as nursery,
    ):
        guest.send("listening")
        async for connection in m:
            nursery.start_soon(drain, connection)


def flood(hosts, count, messages, **options):
    hosts[1].start(sink, messages, options).receive()
    return hosts[0].start(crowd, count, messages, options).result()


def test_sixty_four_peers_flood_one_receiver_with_no_overrun(hosts):
    messages = [noise(size, size) for size in [10, 3000, 60 * KIB] * 40 + [MIB]] * 2
    assert flood(hosts, 64, messages, rails=["mlx5_1"], max_registered=64 * MIB) == {"rdma"}


def limit_memlock(fabric, hosts, limit):
    for name, host in zip("ab", hosts, strict=True):
        host.env = fabric.environment(name, memlock=limit)
        host.prefix += with_memlock(limit, [])


def test_eight_peers_fit_in_the_usual_memlock(fabric, hosts):
    limit_memlock(fabric, hosts, 8 * MIB)
    assert flood(hosts, 8, mixed(12), rails=["mlx5_1", "mlx5_2"]) == {"rdma"}


def test_a_tiny_memlock_falls_back_and_gives_the_cure(fabric, hosts):
    limit_memlock(fabric, hosts, 64 * KIB)
    a, b = pair(*hosts, MANAGEMENT)
    for end in a, b:
        reason = end.until_reason("tcp", "memlock").reason
        assert "64 KiB" in reason.detail and "needs 256 KiB" in reason.detail
        assert "ulimit -l" in reason.remedy
    assert transports(carry(a, b, MIXED, 10)) == {"tcp"}


def child_with_its_own_messenger():
    async def main():
        async with messenger.open_messenger("child", insecure=True, rdma="require") as m:
            await (await (await m.connect(f"{MANAGEMENT}:6800")).open_channel("hi")).send(
                noise(MIB)
            )

    trio.run(main)


async def have_children(puppet):
    if (pid := os.fork()) == 0:
        os._exit(7)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]  # noqa: ASYNC222
    statuses.append(subprocess.call(["true"]))  # noqa: ASYNC221
    for method in "fork", "spawn":
        child = multiprocessing.get_context(method).Process(target=child_with_its_own_messenger)
        await trio.to_thread.run_sync(child.start)  # a fork of trio's thread cannot run trio
        await trio.to_thread.run_sync(child.join)
        statuses.append(child.exitcode)
    return statuses


def test_children_harm_nobody(fabric):
    with hosts_with_cards(fabric) as hosts:
        a, b = on_rdma(hosts)
        a.pour(MIXED)
        assert a.apply(have_children) == [7, 0, 0, 0]
        total = a.stop()
        assert b.received(total=total) == total
        assert [rail.reason for rail in a.rails("rdma")] == [None, None]


@pytest.mark.parametrize("windows", [True, False])
def test_pages_cross_by_write_and_regions_are_registered_once(fabric, windows):
    with hosts_with_cards(fabric, sanitize=True, windows=windows) as hosts:
        a, b = on_rdma(hosts)
        cards = [card for host in hosts for card in host.cards]

        def count(name):
            return sum(getattr(card if hasattr(card, name) else card.port, name) for card in cards)

        pages.share(a, b, pool := 40 * MIB)
        pages.move(a, b, 32 * KIB, 8)
        before = {name: count(name) for name in ("registered_bytes", "bytes_written")}
        pages.move(a, b, 32 * KIB, 1000)
        pages.move(a, b, pool // 2, 1)
        registered, written = (count(name) - then for name, then in before.items())
        # With no windows, scattered pages are copied and the rest is registered once at each end.
        assert written == (pool + 64000 * KIB if windows else pool)
        assert 0 <= registered - (0 if windows else 2 * pool) < 14 * MIB  # four pools may grow
        assert all(card.port.bytes_written for card in cards)
        a.apply(pages.close)
        b.apply(pages.close)
        assert count("pinned_bytes") < 16 * MIB


async def count_domains(_):
    gc.collect()
    return sum(isinstance(each, RdmaDomain) for each in gc.get_objects())


@pytest.mark.parametrize("fault", FAULTS)
def test_pages_cross_while_a_device_fails(hosts, fault):
    a, b = on_rdma(hosts)
    pages.share(a, b, 40 * MIB)
    pages.move(a, b, 32 * KIB, 300)
    FAULTS[fault][0](hosts[1].cards[0])
    pages.move(a, b, 32 * KIB, 1000)
    FAULTS[fault][1](hosts[1].cards[0])
    a.until("rdma", "active", 2)
    pages.move(a, b, 32 * KIB, 300)
    assert b.apply(count_domains) == 2


@pytest.mark.parametrize("how", [True, errno.EINVAL], ids=["completion", "post"])
def test_a_card_whose_windows_fail_copies_instead(fabric, how):
    with hosts_with_cards(fabric) as hosts:
        hosts[0].cards[0].bind_fails = how
        a, b = on_rdma(hosts, 1, rails=["mlx5_1"])
        pages.share(a, b, 8 * MIB)
        for _ in range(2):
            pages.move(a, b, 32 * KIB, 100)
            a.until("rdma", "active", 1)
        assert a.log().count("remote writes are stopped") == 1


async def share_a_sparse_pool(puppet, size):
    puppet.pool = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    puppet.sharing = puppet.connection.share(puppet.m.register(puppet.pool), "w")
    await puppet.channel.send(await puppet.sharing.__aenter__())


def test_a_block_scattered_over_a_huge_pool_takes_a_window_for_each_gib(fabric):
    with hosts_with_cards(fabric) as hosts:
        a, b = on_rdma(hosts, 1, rails=["mlx5_1"])
        b.apply(share_a_sparse_pool, 3072 * MIB)
        a.apply(pages.open_pool, 4 * MIB, False)
        here = range(0, 4 * MIB, 4 * KIB)
        there = [number * 389 % 1024 * 3 * MIB for number in range(1024)]
        a.apply(pages.transfer, "write", there, here, 4 * KIB)
        assert b.apply(pages.checksums, there, 4 * KIB) == a.apply(pages.checksums, here, 4 * KIB)
        assert (hosts[1].cards[0].binds, hosts[0].cards[0].port.bytes_written) == (3, 4 * MIB)


def test_a_region_that_cannot_be_pinned_still_works_and_the_log_has_the_cure(fabric, hosts):
    limit_memlock(fabric, hosts, 8 * MIB)
    a, b = on_rdma(hosts)
    pages.share(a, b, 8 * MIB)
    pages.move(a, b, 32 * KIB, 100)
    assert "is not kept pinned" in b.log() and "ulimit -l" in b.log()
