"""Where real cards and older kernels differ from the software devices of the lab."""

import errno
import logging
import logging.handlers
import math
import os
import resource
import socket
import zlib
from contextlib import contextmanager
from dataclasses import replace

import pytest
import trio

from messenger.fabric import doctor, scan
from messenger.fabric.devices import read_ports
from messenger.protocols.endpoint import Endpoint
from messenger.transports.link import LinkError
from messenger.transports.tcp import Tcp
from messenger.transports.traits import RDMA

from .. import namespaces
from ..conformance import failure, greet
from ..namespaces import MANAGEMENT
from ..puppet import Process, carry, pair
from ..standin import Fabric, Transport
from ..support import MIB, noise
from .hosts import hosts_with_cards
from .scenarios import both, open_bench

pytestmark = pytest.mark.standin

MELLANOX, INTEL, RXE, SIW = 0x02C9, 0x8086, 0xFFFFFF, 0x626D74
BULK = 4 * MIB


@pytest.fixture
def run(fabric):
    """Runs an async function in a process that has loaded the stand-in."""
    process = Process()
    process.env = fabric.environment("a")
    yield lambda function, *args: process.start(function, *args).result()
    process.kill_jobs()


async def meet_rnrs():
    async with open_bench() as bench:
        links = await bench.connect()
        bench.cards[1].spurious_rnrs = 3
        await both(greet, *links)
        assert bench.cards[1].spurious_rnrs == 0
        bench.cards[1].spurious_rnrs = 100
        links[0].send(b"x", b"")
        return await failure(links[0])


def test_a_link_outlives_a_few_spurious_rnrs_but_not_endless_ones(run):
    assert "RNR retry counter exceeded" in run(meet_rnrs).detail


async def ack_timeout(vendor):
    async with open_bench() as bench:
        bench.card.vendor_id = vendor
        await bench.connect()
        return 4.096e-6 * 2**bench.port.last_timeout


def test_a_card_retries_a_lost_packet_before_its_rail_stalls(run):
    timeout = run(ack_timeout, MELLANOX)
    assert timeout > 0.25  # ConnectX would raise a lower one to this
    assert 4 * timeout < 1.5 * RDMA.patience


def test_soft_roce_has_longer_since_it_waits_for_a_processor(run):
    assert 0.5 < run(ack_timeout, RXE) < RDMA.patience


async def count_pkey_reads():
    async with open_bench("ib") as bench:
        for _ in range(3):
            await bench.connect()
        reads = bench.card.pkey_reads
        for card in bench.cards:
            card.port.pkeys = (0xFFFF, 0x8005)
        bench.ends[0] = replace(bench.ends[0], pkey=0x8005)
        await bench.connect()
        assert bench.port.last_pkey == 0x8005
        return reads, len(bench.port.pkeys)


def test_the_p_key_table_is_read_once_until_it_changes(run):
    reads, entries = run(count_pkey_reads)
    assert reads == entries


async def use_vectors(count):
    async with open_bench() as bench:
        bench.card.vectors = count
        for _ in range(4):
            await bench.connect()
        return bench.card.vectors_used


@pytest.mark.parametrize("count", [1, 4])
def test_completion_queues_are_spread_over_the_vectors(run, count):
    assert run(use_vectors, count) == set(range(count))


async def list_ports():
    return read_ports()


def test_a_device_with_no_reliable_connections_is_named(fabric, run):
    fabric.add_card("a", "efa_0", transport=Transport.UNSPECIFIED)
    ports, (problem,) = run(list_ports)
    assert (ports, problem.code) == ([], "unsupported_device")
    assert "efa_0" in problem.detail and "reliable connections" in problem.detail


async def pin_for_iwarp(vendor):
    """What a privileged process pins for one link, and the limit that `doctor` holds it to."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (MIB, MIB))
    async with open_bench("iwarp") as bench:
        bench.card.transport, bench.card.vendor_id = Transport.IWARP, vendor
        with pytest.raises(LinkError):  # after it has made the link, for want of rdma_cm
            await bench.open()
        inventory = await trio.to_thread.run_sync(scan.scan)
        return bench.card.registered_bytes, doctor.memlock_limit(inventory) or math.inf


@pytest.mark.skipif(not doctor._may_lock(), reason="it needs CAP_IPC_LOCK")
@pytest.mark.parametrize(
    ("vendor", "pinned", "limit"), [(INTEL, 3 * MIB, math.inf), (SIW, MIB // 4, MIB)]
)
def test_only_siw_holds_a_privileged_process_to_memlock(run, vendor, pinned, limit):
    assert run(pin_for_iwarp, vendor) == (pinned, limit)


async def test_a_socket_that_may_not_be_tied_keeps_its_address(monkeypatch, caplog):
    def setsockopt(sock, level, option, value):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_BINDTODEVICE):
            raise OSError(errno.EPERM, "as before Linux 5.7")
        real(sock, level, option, value)

    real = socket.socket.setsockopt
    monkeypatch.setattr(socket.socket, "setsockopt", setsockopt)
    via = Endpoint("tcp", "127.0.0.2", netdev="lo", traffic_class=104)
    listener = await Tcp.listen("127.0.0.1", 0)
    try:
        ours, theirs = await Tcp.dial(*listener.address, via), await listener.accept()
    finally:
        listener.close()
    theirs.tie(via)
    assert theirs.remote[0] == "127.0.0.2"
    assert ours._socket.getsockopt(socket.IPPROTO_IP, socket.IP_TOS) == 104
    ours.close()
    theirs.close()
    (warning,) = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "tied to lo" in warning and "CAP_NET_RAW" in warning


def on_two_hosts(test):
    needs_root = pytest.mark.skipif(not namespaces.available(), reason="namespaces need root")
    return pytest.mark.netns(needs_root(test))


@contextmanager
def one_rail(fabric, cards, *, dontfork=False, **options):
    """Two puppets on one RDMA rail, and the card of each."""
    with hosts_with_cards(fabric, **cards) as hosts:
        for name, host in zip("ab", hosts, strict=True):
            host.env = fabric.environment(name, dontfork=dontfork)
        a, b = pair(*hosts, MANAGEMENT, rails=["mlx5_1"], **options)
        for end in a, b:
            end.until("rdma", "active", 1)
        yield a, b, *(host.cards[0] for host in hosts)


@on_two_hosts
def test_a_loan_keeps_its_offset_in_the_largest_page(fabric):
    with one_rail(fabric, {"windows": False}) as (a, b, sender, _):
        carry(a, b, [BULK], 20)
        assert sender.port.bytes_written >= 10 * BULK


@on_two_hosts
@pytest.mark.parametrize("windows", [True, False])
def test_a_write_s_source_stays_registered_until_its_completion(fabric, windows):
    with one_rail(fabric, {"windows": windows}) as (a, b, sender, _):
        carry(a, b, [BULK], 20)
        assert sender.port.bytes_written >= 10 * BULK
        a.close()
        b.close()
        assert sender.pinned_bytes == 0


async def keep_warnings(puppet):
    puppet.warnings = logging.handlers.BufferingHandler(1000)
    puppet.warnings.setLevel(logging.WARNING)
    logging.getLogger("messenger").addHandler(puppet.warnings)


async def warnings(puppet):
    return [record.getMessage() for record in puppet.warnings.buffer]


@on_two_hosts
def test_a_card_that_ignores_the_iova_costs_one_access_error(fabric):
    with one_rail(fabric, {"windows": False, "ignores_iova": True}) as (a, b, sender, receiver):
        a.apply(keep_warnings)
        carry(a, b, [BULK], 5)
        assert receiver.access_errors == 1
        for end in a, b:
            end.until("rdma", "active", 1)
        before = sender.port.bytes_sent
        carry(a, b, [BULK], 10)
        assert sender.port.bytes_sent - before >= 10 * BULK
        assert (receiver.access_errors, sender.port.bytes_written) == (1, 0)
        assert [rail.state for rail in a.rails("rdma")] == ["active"]
        assert any("remote writes" in warning for warning in a.apply(warnings))


async def send_when_asked(puppet):
    channel = await puppet.connection.accept_channel()
    while await channel.receive():
        await channel.send(noise(BULK))


async def fork_while_pinned(puppet):
    """The exit status of a child that reads a buffer which its parent is receiving into."""

    async def fork():
        while card.pinned_bytes < idle + MIB:  # shared memory raises no event
            await trio.lowlevel.checkpoint()
        if (child := os.fork()) == 0:
            zlib.crc32(buffer)
            os._exit(0)
        children.append(child)

    card, buffer, children = Fabric.current().card("b", "mlx5_1"), bytearray(BULK), []
    idle = card.pinned_bytes
    channel = await puppet.connection.open_channel("fork")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fork)
        for _ in range(10):
            await channel.send(True)
            await channel.receive_into(buffer)
            assert buffer == noise(BULK)
        nursery.cancel_scope.cancel()
    await channel.send(False)
    assert children, "the buffer was never seen to be pinned"
    _, status = await trio.to_thread.run_sync(os.waitpid, children[0], 0)
    return os.waitstatus_to_exitcode(status)


@on_two_hosts
@pytest.mark.parametrize("windows", [True, False])
def test_a_child_keeps_pages_that_libibverbs_would_hide(fabric, windows):
    with one_rail(fabric, {"windows": windows}, dontfork=True) as (a, b, _, _):
        a.job.send(("apply", (send_when_asked,), {}))
        assert b.apply(fork_while_pinned) == 0
        a.job.receive()


@on_two_hosts
@pytest.mark.parametrize("options", [{}, {"relaxed_ordering": False}], ids=["default", "off"])
def test_ordering_is_relaxed_unless_that_is_turned_off(fabric, options):
    with one_rail(fabric, {}, **options) as (a, b, *cards):
        carry(a, b, [BULK], 5)
        for card in cards:
            assert card.registrations > 1
            assert card.relaxed_registrations == (0 if options else card.registrations)
