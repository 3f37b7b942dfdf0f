"""Jobs that drive bare RDMA links between the guests. The test carries their tokens across."""

import hashlib
import multiprocessing
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from messenger._pieces import all_of
from messenger.protocols.endpoint import Endpoint
from messenger.transports.link import LinkError
from messenger.transports.rdma import Rdma
from tests import conformance
from tests.conformance import KIB, MIB, failure, greet, noise, pin
from tests.rdma.resizing import IdleUser, keep_resizing

from . import guest

# The rails of fabrics/iwarp.sh: kind, device, netdev, subnet.
RAILS = {
    "siw": ("iwarp", "siw1", "eth1", "198.51.100"),
    "rxe": ("roce2", "rxe2", "eth2.200", "203.0.113"),
}
DIALLER = guest.HOST == "a"


def endpoints(rail, peer=None):
    kind, device, netdev, subnet = RAILS[rail]
    me, other = (1, 2) if DIALLER else (2, 1)
    local = Endpoint(kind, f"{subnet}.{me}", netdev=netdev, device=device, port=1)
    return local, Endpoint(kind, f"{subnet}.{peer or other}")


@asynccontextmanager
async def open_rdma():
    async with trio.open_nursery() as nursery:
        rdma = Rdma(nursery, max_registered=256 * MIB, on_change=lambda: None)
        try:
            yield rdma
        finally:
            rdma.close()


async def swap(value=None):
    guest.send(value)
    return await guest.receive()


async def connect(rdma, rail, user=None):
    pending = await rdma.open(*endpoints(rail), mtu=4096, dialler=DIALLER, user=user)
    await pending.meet(await swap(pending.token))
    await swap()
    return await pending.established()


def open_nodes():
    links = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
    return [str(path) for path in links if "infiniband" in str(path)]


async def conform(rail, name):
    async with open_rdma() as rdma:
        link = await connect(rdma, rail)
        await conformance.run(getattr(conformance, name), link, DIALLER)
        await swap()
        link.close()
    assert open_nodes() == []


async def resize_under_load(rail):
    """Return the sizes of pool that the link had while bytes went both ways."""
    async with open_rdma() as rdma, trio.open_nursery() as nursery:
        link, sizes = await connect(rdma, rail, IdleUser()), set()
        await conformance.greet(link, DIALLER)
        nursery.start_soon(keep_resizing, link, DIALLER, 0.02)
        for seed in range(12):
            data = conformance.noise(seed, 100 * KIB)
            async with trio.open_nursery() as sending:
                sending.start_soon(conformance.send_all, link, data)
                assert await conformance.receive_exactly(link, len(data)) == data
            sizes.add(link.pool.size)
        await swap()
        nursery.cancel_scope.cancel()
    return sizes


async def load_until_failure(link, pause):
    async def flood():
        with suppress(LinkError):
            while True:
                await conformance.send_all(link, bytes(64 * KIB))
                await trio.sleep(pause)

    await greet(link, DIALLER)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(flood)
        await swap()
        return await failure(link)


async def suffer_resets(count):
    """Returns why each of so many iWARP links failed, under full load."""
    reasons = []
    async with open_rdma() as rdma:
        for _ in range(count):
            link = await connect(rdma, "siw")
            reasons.append(await load_until_failure(link, pause=0))
            link.close()
    return reasons


async def suffer(rail):
    """Load a link until it fails, then make another. Returns why the first failed."""
    async with open_rdma() as rdma:
        link = await connect(rdma, rail)
        # The pause leaves the guest's one processor to the fault.
        reason = await load_until_failure(link, pause=0.05)
        await swap()  # still holding the failed link, which must not hold up a removal
        link.close()
        await greet(await connect(rdma, rail), DIALLER)
        await swap()
    return reason


async def withdraw_a_loan(rail):
    """The listener takes back a loan while the dialler is writing to it."""
    async with open_rdma() as rdma:
        link = await connect(rdma, rail)
        await greet(link, DIALLER)
        buffer = bytearray(noise(6, MIB) if DIALLER else MIB)
        pinned = pin(link, buffer, writable=not DIALLER)
        loan = None if DIALLER else await conformance.lend(link, pinned, buffer)
        targets = await swap(loan and loan.targets)
        if DIALLER:
            with suppress(LinkError):
                while True:
                    await conformance.write_all(link, pinned, all_of(memoryview(buffer)), targets)
                    await conformance.send_all(link, b"!")
                    await link.wait_writable()
        else:
            await conformance.receive_exactly(link, 1)
            try:
                await conformance.take_back(link, pinned, loan)
            except LinkError:  # the next WRITE broke the link before the completion came
                link.close()  # which takes it back too, as the driver does
            buffer[:] = bytes(MIB)
            await failure(link)
            assert buffer == bytes(MIB)
        await swap()


async def idle_through_removal():
    """Hold an iWARP link while the other device, which only librdmacm has open, is removed."""
    async with open_rdma() as rdma:
        link = await connect(rdma, "siw")
        await swap()
        await greet(link, DIALLER)
        await swap()


async def open_to_nobody(rail):
    async with open_rdma() as rdma:
        pending = await rdma.open(*endpoints(rail, peer=99), mtu=4096, dialler=True)
        try:
            await pending.meet({**pending.token, "port": 9, "cookie": 1})
            await pending.established()
        except LinkError as error:
            return error.reason
        finally:
            pending.close()


async def as_ordinary_user(memlock, count):
    """Hold `count` links on each rail at once. Returns None, or why that could not be done."""
    guest.become_nobody(memlock)
    async with open_rdma() as rdma:
        try:
            links = [await connect(rdma, rail) for rail in RAILS for _ in range(count)]
        except LinkError as error:
            return error.reason
        for link in links:
            await greet(link, DIALLER)
        assert pin(links[-1], bytearray(MIB), writable=True)
        await swap()
    return None


def meddle(rdma, link, buffer, digest):
    assert hashlib.sha256(buffer).digest() == digest
    assert conformance.refuses(link.send, b"x", b"") == "link_closed"
    link.close()
    rdma.close()


async def fork_beside(rail):
    async with open_rdma() as rdma:
        link = await connect(rdma, rail)
        await greet(link, DIALLER)
        buffer = bytearray(noise(5, 100_001))
        assert pin(link, buffer, writable=True)
        digest = hashlib.sha256(buffer).digest()
        child = multiprocessing.get_context("fork").Process(
            target=meddle, args=(rdma, link, buffer, digest)
        )
        child.start()
        child.join()
        assert child.exitcode == 0
        inherited = await trio.run_process(["ls", "-l", "/proc/self/fd"], capture_stdout=True)
        assert b"infiniband" not in inherited.stdout
        await conformance.written_bytes_are_in_place_before_those_sent_later(link, DIALLER)
        await swap()
