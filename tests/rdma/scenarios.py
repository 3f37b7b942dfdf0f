"""What RDMA links do on the stand-in. Each scenario needs a process that has loaded it:

python -m tests.rdma.scenarios NAME [ARGUMENT]
"""

import errno
import json
import mmap
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace

import trio
import trio.testing

from messenger._pieces import all_of
from messenger.fabric.devices import read_ports
from messenger.protocols.connection import TARGET
from messenger.protocols.endpoint import Endpoint
from messenger.transports.link import LinkError
from messenger.transports.rdma import Rdma
from messenger.transports.rdma._pools import FIRST, IDLE
from tests import conformance
from tests.conformance import (
    KIB,
    MIB,
    failure,
    greet,
    lend,
    noise,
    pages_of,
    pin,
    receive_exactly,
    refuses,
    send_all,
    take_back,
)
from tests.rdma.resizing import IdleUser, keep_reading, keep_resizing
from tests.standin import Event, Fabric, Wire

SCENARIOS = []
LO = socket.if_nametoindex("lo")
ADDRESSES = {"roce": ["198.51.100.1", "198.51.100.2"], "ib": ["fe80::1", "fe80::2"]}


def scenario(*arguments, **options):
    """Run it once for each argument, with these options of `Fabric.environment`."""

    def register(function):
        for argument in [(each,) for each in arguments] or [()]:
            SCENARIOS.append(((function.__name__, *argument), options))
        return function

    return register


@contextmanager
def fails(code, *words):
    try:
        yield
    except LinkError as error:
        assert error.reason.code == code, error.reason
        assert all(word in str(error.reason) for word in words), error.reason
    else:
        raise AssertionError(f"expected {code}")


def endpoint(kind, index):
    address = ADDRESSES["ib" if kind == "ib" else "roce"][index]
    return Endpoint(kind, address, netdev="lo", device=f"card{index}", port=1)


async def both(function, *arguments):
    async with trio.open_nursery() as nursery:
        for argument, dialler in zip(arguments, (True, False), strict=True):
            nursery.start_soon(function, argument, dialler)


class Bench:
    """Two cards, back to back. The first dials."""

    def __init__(self, nursery, kind, max_registered):
        fabric = Fabric.current()
        self.cards = [fabric.add_card("a", f"card{index}") for index in range(2)]
        self.ends = [endpoint(kind, index) for index in range(2)]
        for lid, (card, end) in enumerate(zip(self.cards, self.ends, strict=True), 7):
            if kind == "ib":
                card.port.make_infiniband(end.address, lid=lid)
            else:
                card.port.add_address(f"fe80::{lid}", ifindex=LO)
                card.port.add_address(end.address, ifindex=LO)
        self.card, self.port = self.cards[0], self.cards[0].port
        self.changed, self.user = trio.Event(), None
        self.rdma = Rdma(
            nursery, max_registered=max_registered, on_change=lambda: self.changed.set()
        )

    async def open(self, dialler=True, mtu=4096, flow=0):
        local, remote = self.ends if dialler else reversed(self.ends)
        return await self.rdma.open(
            local, remote, mtu=mtu, dialler=dialler, user=self.user, flow=flow
        )

    async def connect(self, *, mtu=4096, prove=True, flow=0):
        pending, links = [], []
        try:
            pending.append(await self.open(mtu=mtu, flow=flow))
            pending.append(await self.open(dialler=False))
            await pending[1].meet(pending[0].token)
            await pending[0].meet(pending[1].token)
            for each in pending:
                links.append(await each.established())
        except BaseException:
            for each in pending + links:
                each.close()
            raise
        if prove:
            await both(greet, *links)
        return links

    def is_empty(self, card):
        return (card.contexts, card.objects) == (0, 0)


@asynccontextmanager
async def open_bench(kind="roce2", max_registered=256 * MIB):
    descriptors = len(os.listdir("/proc/self/fd")) + 1  # the fabric's mapping keeps one
    async with trio.open_nursery() as nursery:  # which waits, so background tasks must end
        bench = Bench(nursery, kind, max_registered)
        try:
            yield bench
        finally:
            bench.rdma.close()
    await wait_for(lambda: all(map(bench.is_empty, bench.cards)))
    assert len(os.listdir("/proc/self/fd")) == descriptors


async def wait_for(condition):
    """For what worker threads do, of which there is no notice."""
    for _ in range(2000):
        if condition():
            return
        await trio.sleep(0.01)
    raise AssertionError("it never came true")


@scenario("roce1", "roce2", "ib", "small-pools", "no-inline", "no-windows")
async def conformance_suite(variant):
    kind = variant if variant in ("roce1", "ib") else "roce2"
    async with open_bench(kind, 11 * MIB if variant == "small-pools" else 256 * MIB) as bench:
        bench.card.max_inline = 0 if variant == "no-inline" else 48
        bench.cards[1].windows = variant != "no-windows"
        for check in conformance.CHECKS:
            print(check.__name__)
            links = await bench.connect()
            await both(check, *links)
            for link in links:
                link.close()
            await wait_for(lambda: all(map(bench.is_empty, bench.cards)))
        assert bench.port.bytes_written > 2 * MIB


@scenario("no-inline", "inline")
async def conformance_while_pools_change(variant):
    async with open_bench() as bench:
        bench.card.max_inline, bench.user = 0 if variant == "no-inline" else 48, IdleUser()
        for check in conformance.CHECKS:
            print(check.__name__)
            links = await bench.connect()
            async with trio.open_nursery() as nursery:
                for seed, link in enumerate(links):
                    nursery.start_soon(keep_resizing, link, seed)
                await both(check, *links)
                nursery.cancel_scope.cancel()
            for link in links:
                link.close()
        assert bench.card.registrations > 5 * len(conformance.CHECKS)


@scenario()
async def an_idle_link_gives_its_pool_back_with_no_help_from_traffic():
    async with open_bench() as bench:
        bench.user = IdleUser()
        links = await bench.connect()
        async with trio.open_nursery() as nursery:
            assert links[0].resize(IDLE) and not links[0].resize(FIRST)
            assert bench.card.pinned_bytes == FIRST.size + IDLE.size
            nursery.start_soon(keep_reading, links[1])
            await wait_for(links[0].finish_resize)
            nursery.cancel_scope.cancel()
        assert bench.card.pinned_bytes == IDLE.size == 12 * KIB


@scenario()
async def consecutive_flows_take_different_members_of_a_bond_both_ways():
    async with open_bench() as bench:
        await bench.connect()
        assert not bench.port.members_used(4)
        for flow in range(40, 44):
            await bench.connect(flow=flow)
        assert all(card.port.members_used(4) == {0, 1, 2, 3} for card in bench.cards)


@scenario()
async def the_path_is_as_asked_with_the_smaller_mtu():
    async with open_bench() as bench:
        bench.ends[0] = replace(bench.ends[0], traffic_class=104, sl=3)
        bench.cards[1].port.mtu = 2048
        await bench.connect()
        assert (bench.port.last_traffic_class, bench.port.last_sl) == (104, 3)
        assert bench.port.last_mtu == 2048

        bench.port.wire_mtu = 1024
        ours, _ = await bench.connect(prove=False)
        ours.send(b"", bytes(5000))
        reason = await failure(ours)
        assert reason.code == "retry_exceeded"
        assert "status 12" in reason.detail
        await bench.connect(mtu=1024)


@scenario()
async def a_gid_is_known_by_address_type_and_interface():
    async with open_bench() as bench:
        address = bench.ends[0].address
        bench.port.remove_address(address)
        bench.port.add_gid(address, "roce1", ifindex=LO)
        bench.port.add_gid(address, "roce2", ifindex=LO + 1000, network=9)
        with fails("gid_gone", address):
            await bench.open()
        bench.port.add_gid(address, "roce2", ifindex=LO, index=30)
        await bench.connect()

        ours, theirs = await bench.open(), await bench.open(dialler=False)
        bench.port.rows[30].gid[15] = 77  # before any event can tell of it
        with fails("gid_gone"):
            await ours.meet(theirs.token)


@scenario()
async def infiniband_partitions_and_global_routes():
    async with open_bench("ib") as bench:
        await bench.connect()
        assert (bench.port.last_global, bench.port.last_pkey) == (False, 0xFFFF)
        bench.cards[1].port.grh_required = True
        await bench.connect()
        assert bench.port.last_global

        bench.ends[0] = replace(bench.ends[0], pkey=0x8005)
        with fails("no_partition", "0x8005"):
            await bench.open()
        bench.port.pkeys = (0xFFFF, 0, 0x0005)
        bench.cards[1].port.pkeys = (0xFFFF, 0x0005)
        with fails("no_partition", "cannot talk"):
            await bench.connect()
        bench.port.pkeys = (0xFFFF, 0, 0x0005, 0x8005)
        ours, _ = await bench.connect()
        assert bench.port.last_pkey == 0x8005

        bench.port.lid = 70
        bench.card.raise_event(Event.LID_CHANGE, 1)
        assert (await failure(ours)).code == "gid_gone"
        await bench.connect()


@scenario()
async def a_bad_token_is_a_link_error():
    async with open_bench("ib") as bench:
        good = (await bench.open(dialler=False)).token
        pending = await bench.open()
        tokens = [None, [], "x", {}]
        for name in good:
            tokens += [{**good, name: value} for value in (None, -1, 1 << 40, "1", 1.0, True, [])]
        for token in tokens:
            with fails("rdma_error", "unusable"):
                await pending.meet(token)
        await pending.meet(good)
        with fails("rdma_error", "twice"):
            await pending.meet(good)


@scenario()
async def what_cannot_be_opened_is_named():
    async with open_bench() as bench:
        good = list(bench.ends)
        for index, change, code in [
            (0, {"device": "card9"}, "no_device"),
            (0, {"port": 2}, "no_device"),
            (0, {"netdev": "gone0"}, "gid_gone"),
            (1, {"address": "nonsense"}, "rdma_error"),
        ]:
            bench.ends[index] = replace(good[index], **change)
            with fails(code):
                await bench.open()
            bench.ends[index] = good[index]
        pending, token = await bench.open(), (await bench.open(dialler=False)).token
        bench.cards[1].port.remove_address(good[1].address)
        with fails("no_neighbour", "ETIMEDOUT"):
            await pending.meet(token)
        pending.close()

        bench.card.open_errno = errno.EACCES
        with fails("no_permission", "card0", "EACCES"):
            await bench.open()
        classes = Fabric.current().folder / "class"
        (classes / "infiniband/other0").mkdir(parents=True)
        (classes / "infiniband_verbs/uverbs999").mkdir(parents=True)
        (classes / "infiniband_verbs/uverbs999/ibdev").write_text("other0\n")
        ports, problems = read_ports()
        assert [port["device"] for port in ports] == ["card1"]
        assert [problem.code for problem in problems] == ["no_permission"] * 2
        assert "uverbs999" in problems[0].detail


FAULTS = {
    "reset": (lambda bench: bench.card.reset(), "device_lost"),
    "reset-without-event": (lambda bench: bench.card.reset(event=False), "device_lost"),
    "removal": (lambda bench: bench.card.remove(), "device_lost"),
    "port-down": (lambda bench: bench.port.set_active(False), "port_down"),
    "address-gone": (lambda bench: bench.port.remove_address(bench.ends[0].address), "gid_gone"),
    "qp-fatal": (lambda bench: bench.card.raise_event(Event.QP_FATAL), "rdma_error"),
    "cq-error": (lambda bench: bench.card.raise_event(Event.CQ_ERR), "rdma_error"),
}


@scenario(*FAULTS)
async def a_fault_wakes_both_waiters_frees_everything_and_passes(name):
    inflict, code = FAULTS[name]

    async def read(link):
        assert (await failure(link)).code == code

    async def write(link):
        with fails(code):
            await send_all(link, bytes(64 * MIB))

    async with open_bench() as bench:
        ours, _ = await bench.connect()
        buffer = bytearray(MIB)
        loan = await lend(ours, pinned := pin(ours, buffer, writable=True), buffer)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read, ours)
            nursery.start_soon(write, ours)
            await trio.testing.wait_all_tasks_blocked()
            inflict(bench)
        await wait_for(lambda: bench.is_empty(bench.card))
        assert bench.changed.is_set() == (code != "rdma_error")
        assert refuses(ours.send, b"x", b"") == code
        assert refuses(lambda: pin(ours, buffer, writable=True)) == "link_closed"
        assert ours.lend(pinned, all_of(memoryview(buffer)), with_gaps=False) is None
        await take_back(ours, pinned, loan)
        pinned.close()

        bench.card.restore()
        bench.port.set_active(True)
        bench.port.add_address(bench.ends[0].address, ifindex=LO)
        await bench.connect()


@scenario()
async def other_events_harm_nothing():
    fatal = {"CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "DEVICE_FATAL", "PORT_ERR"}
    async with open_bench() as bench:
        first, second = await bench.connect(), await bench.connect()
        bench.card.raise_event(Event.PORT_ERR, 2)
        for event in [*(event for event in Event if event.name not in fatal), 999]:
            bench.card.raise_event(event)
        await bench.changed.wait()
        bench.card.raise_event(Event.QP_FATAL)
        assert (await failure(first[0])).code == "rdma_error"
        await both(greet, *second)
        assert bench.card.contexts == 1


@scenario("cancel", "reset", "close")
async def set_up_can_be_interrupted_at_every_step(how):
    async def connect(bench, scope):
        with scope:
            try:
                for link in await bench.connect(prove=False):
                    link.close()
            except LinkError as error:
                assert error.reason.code in ("device_lost", "no_device", "link_closed"), error

    class Interrupter(trio.abc.Instrument):
        def before_task_step(self, task):
            if task.name == "connect":
                self.steps -= 1
                if self.steps == 0:
                    trio.lowlevel.current_trio_token().run_sync_soon(self.interrupt)

    interrupter = Interrupter()
    trio.lowlevel.add_instrument(interrupter)
    async with open_bench() as bench:
        for steps in range(1, 200):
            async with trio.open_nursery() as nursery:
                bench.rdma = Rdma(nursery, max_registered=512 * KIB, on_change=lambda: None)
                scope = trio.CancelScope()
                actions = {"cancel": scope.cancel, "reset": bench.card.reset}
                interrupter.steps, interrupter.interrupt = steps, actions.get(how, bench.rdma.close)
                nursery.start_soon(connect, bench, scope, name="connect")
            await wait_for(lambda: all(map(bench.is_empty, bench.cards)))
            if interrupter.steps > 0:
                break
            await trio.testing.wait_all_tasks_blocked()
            bench.card.restore()
        assert 10 < steps < 199


@scenario()
async def what_came_before_the_goodbye_can_be_read():
    async with open_bench() as bench:
        ours, theirs = await bench.connect()
        await send_all(ours, b"last words")
        ours.close()
        assert await receive_exactly(theirs, 10) == b"last words"
        assert (await failure(theirs)).code == "link_reset"


@scenario()
async def an_idle_link_falls_silent():
    async with open_bench() as bench:
        links = await bench.connect()
        await both(conformance.bulk_flows_both_ways_at_once, *links)
        async with trio.open_nursery() as nursery:
            for link in links:
                nursery.start_soon(failure, link)
            await trio.testing.wait_all_tasks_blocked()  # which endless credits would prevent
            bench.port.wire = Wire.CUT
            links[0].send(b"x", b"")
            links[1].close()


ABUSES = ["taken-back", "lent-again", "past-the-end", "another-link"]


@scenario(*ABUSES, "between-pieces", *(f"no-windows:{abuse}" for abuse in ABUSES))
async def a_peer_reaches_only_what_is_lent_to_it(argument):
    card, _, abuse = argument.rpartition(":")
    async with open_bench() as bench:
        bench.cards[1].windows = not card
        (ours, theirs), (_, other) = await bench.connect(), await bench.connect()
        buffer, data = bytearray(12 * KIB), noise(0, 4 * KIB)
        owner = other if abuse == "another-link" else theirs
        lent = memoryview(buffer)[: 4 * KIB] if card else buffer
        pieces = pages_of(lent, [0] if card else [0, 8 * KIB], 4 * KIB)
        loan = await lend(owner, target := pin(owner, lent, writable=True), pieces)
        if abuse in ("taken-back", "lent-again"):
            await take_back(owner, target, loan)
        if abuse == "lent-again":
            await lend(owner, pin(owner, lent, writable=True) if card else target, pieces)
        address, key, size = TARGET.unpack_from(loan.targets)
        address += {"past-the-end": 1, "between-pieces": 4 * KIB}.get(abuse, 0)
        source = pin(ours, data, writable=False)
        ours.write(source, all_of(memoryview(data)), TARGET.pack(address, key, size), 0)
        assert "status 10" in (await failure(ours)).detail
        assert (await failure(theirs)).code == "rdma_error"
        assert not any(buffer)


@scenario()
async def a_full_queue_refuses_writes_and_read_only_memory_is_a_source():
    async with open_bench() as bench:
        ours, theirs = await bench.connect()
        buffer, data = bytearray(KIB), mmap.mmap(-1, KIB, prot=mmap.PROT_READ)
        targets = (await lend(theirs, pin(theirs, buffer, writable=True), buffer)).targets
        source, pieces = pin(ours, data, writable=False), all_of(memoryview(data))
        for wrong, offset in (all_of(memoryview(buffer)), 0), (pieces, 1):
            with suppress(ValueError):
                ours.write(source, wrong, targets, offset)
                raise AssertionError("it wrote from outside its pin, or past its targets")
        bench.port.wire = Wire.SILENT
        taken = [ours.write(source, pieces, targets, 0) // KIB for _ in range(200)]
        assert 100 < taken.index(0) == sum(taken) <= 128
        assert ours.send(b"x", b"") == 0


@scenario()
async def closing_a_link_takes_back_a_loan_whose_card_is_stuck():
    async with open_bench() as bench:
        (ours, _), (other, _) = await bench.connect(), await bench.connect()
        assert ours.domain is other.domain
        buffer = bytearray(KIB)
        loan = await lend(ours, pinned := pin(ours, buffer, writable=True), buffer)
        bench.port.wire = Wire.SILENT
        ours.send(b"x", b"")
        ticket = ours.take_back(loan)
        assert not ours.has_finished(ticket)
        ours.close()
        assert ours.has_finished(ticket)
        pinned.close()  # which a window that was still bound would forbid


@scenario()
async def a_link_that_has_no_more_windows_lends_nothing():
    async with open_bench() as bench:
        ours, _ = await bench.connect()
        buffer = bytearray(4 * KIB)
        pinned, pieces = pin(ours, buffer, writable=True), pages_of(buffer, range(0, 1200, 2), 1)
        loan = await lend(ours, pinned, pieces)
        assert await lend(ours, pinned, pieces) is None
        await take_back(ours, pinned, loan)
        commands = bench.card.commands
        assert await lend(ours, pinned, pieces) and bench.card.commands == commands


def take_regions(link, size):
    regions = []
    with suppress(LinkError):
        while True:
            regions.append(pin(link, bytearray(size), writable=True))
    return regions


@scenario()
async def max_registered_caps_pools_and_regions():
    async with open_bench(max_registered=2 * MIB) as bench:
        ours, _ = await bench.connect()
        regions = take_regions(ours, 256 * KIB)
        assert len(regions) == 3
        await bench.connect()
        with fails("registered_limit", "2048 KiB", "max_registered"):
            await bench.connect()
        for region in regions:
            region.close()
        await bench.connect()


@scenario(memlock=8 * MIB)
async def regions_leave_an_ordinary_user_room_for_sixteen_links():
    async with open_bench() as bench:
        ours, _ = await bench.connect()
        assert len(take_regions(ours, MIB)) == 3
        for _ in range(7):
            await bench.connect()


@scenario(memlock=64 * KIB)
async def too_little_memlock_is_explained():
    async with open_bench() as bench:
        with fails("memlock", "is 64 KiB", "needs 256 KiB", "ulimit -l"):
            await bench.open()


@scenario(old_kernel=True)
async def an_old_kernel_pins_only_whole_pages():
    async with open_bench() as bench:
        ours, _ = await bench.connect()
        pages = memoryview(mmap.mmap(-1, MIB))
        with fails("rdma_error", "forked child"):
            pin(ours, pages[1:], writable=True)
        assert pin(ours, pages, writable=True)


@scenario()
async def a_forked_child_cannot_touch_the_links():
    async with open_bench() as bench:
        links = await bench.connect()
        region = pin(links[0], buffer := bytearray(KIB), writable=True)
        loan = await lend(links[0], region, buffer)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(receive_exactly, links[0], 1)
            await trio.testing.wait_all_tasks_blocked()
            if not (child := os.fork()):
                code = refuses(links[0].send, b"x", b"")
                links[0].take_back(loan)
                region.close()
                links[0].close()
                bench.rdma.close()
                os._exit(code != "link_closed")
            assert (await trio.to_thread.run_sync(os.waitpid, child, 0))[1] == 0
            await send_all(links[1], b"!")
        await both(greet, *links)


PEERS_PER_PROCESS = 16
FLOOD = 3 * MIB


async def flooder():
    """Dials the listeners whose tokens come on stdin, and floods them."""

    async def flood(pending, number):
        link = await pending.established()
        data = noise(number, FLOOD)
        for offset in range(0, 900, 3):
            await send_all(link, data[offset : offset + 3])
        await send_all(link, data[900:])
        await receive_exactly(link, 1)
        link.close()

    async with trio.open_nursery() as nursery:
        rdma = Rdma(nursery, max_registered=64 * MIB, on_change=lambda: None)
        ends = endpoint("roce2", 0), endpoint("roce2", 1)
        pending = []
        for token in json.loads(sys.stdin.readline()):
            pending.append(await rdma.open(*ends, mtu=4096, dialler=True))
            await pending[-1].meet(token)
        print(json.dumps([each.token for each in pending]), flush=True)
        sys.stdin.read()
        for number, each in enumerate(pending):
            nursery.start_soon(flood, each, number)


@scenario()
async def sixty_four_peers_in_other_processes_flood_one_receiver():
    async def drain(pending, number):
        link = await pending.established()
        assert await receive_exactly(link, FLOOD) == noise(number, FLOOD)
        await send_all(link, b"!")

    command = [sys.executable, "-m", __spec__.name, "flooder"]
    async with open_bench() as bench, trio.open_nursery() as nursery:
        processes = []
        for _ in range(4):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes.append(await trio.lowlevel.open_process(command, **pipes))
        for process in processes:
            pending = [await bench.open(dialler=False) for _ in range(PEERS_PER_PROCESS)]
            await process.stdin.send_all(json.dumps([each.token for each in pending]).encode())
            await process.stdin.send_all(b"\n")
            line = b""
            while not line.endswith(b"\n"):
                line += await anext(process.stdout)
            for number, token in enumerate(json.loads(line)):
                await pending[number].meet(token)
                nursery.start_soon(drain, pending[number], number)
        for process in processes:
            await process.stdio.aclose()
        assert [await process.wait() for process in processes] == [0] * 4
        assert bench.port.bytes_sent > 64 * FLOOD


if __name__ == "__main__":
    trio.run(globals()[sys.argv[1]], *sys.argv[2:])
