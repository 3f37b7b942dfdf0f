"""Scattered pages, read from or written to a pool in another process over loopback TCP.

A contestant is a context manager that runs at both ends. At the asker it yields a function that
moves one batch. At the owner of the remote pool it serves for as long as it is open.
"""

import importlib.util
import logging
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading
import uuid
from contextlib import asynccontextmanager, contextmanager

import numpy as np

import messenger
from tests import namespaces
from tests.lab import guest
from tests.puppet import Process

from .harness import HOST, Meter
from .report import Row, ratio

PAGE, POOL, BATCH, PER_CALL = 32 << 10, 4096, 2048, 64
REMOTE, LOCAL = (np.random.default_rng(seed).permutation(POOL)[:BATCH] for seed in (1, 2))


def new_pool(owner):
    """A row for each page. No two words are alike, in this pool or the other."""
    words = POOL * PAGE // 8
    return np.arange(owner * words, (owner + 1) * words).view(np.uint8).reshape(POOL, PAGE)


def is_right(pool, owner, writing):
    expected = new_pool(owner)
    if owner == writing:
        here, there = (REMOTE, LOCAL) if owner else (LOCAL, REMOTE)
        expected[here] = new_pool(not owner)[there]
    return np.array_equal(pool, expected)


async def swap(value=None):
    """Returns what the other end passed."""
    guest.send(value)
    return await guest.receive()


@asynccontextmanager
async def ours(pool, owner, writing):
    async with messenger.open_messenger("bench", listen=f"{HOST}:0" if owner else None) as m:
        address = await swap(m.address)
        with m.register(pool) as region:
            if owner:
                connection = await m.accept()
                channel = await connection.accept_channel()
                async with connection.share(region, "rw") as handle:
                    await channel.send({"pool": handle})
                    yield
            else:
                channel = await (await m.connect(address)).open_channel("bench")
                remote = (await channel.receive())["pool"]
                move = remote.write if writing else remote.read
                yield lambda: move(region, REMOTE * PAGE, LOCAL * PAGE, PAGE)


def scatter_or_gather(call, pages, numbers):
    for first in range(0, BATCH, PER_CALL):
        views = [pages[number] for number in numbers[first : first + PER_CALL]]
        while views:
            whole, part = divmod(call(views) + PAGE - len(views[0]), PAGE)
            del views[:whole]
            if part:
                views[0] = views[0][part - PAGE :]


@asynccontextmanager
async def sockets(pool, owner, writing):
    """A request names the remote pages. A write is answered with one byte."""

    def receive(views):
        if not (count := peer.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]):
            raise EOFError
        return count

    def serve():
        while request := peer.recv(2 * BATCH, socket.MSG_WAITALL):
            numbers = np.frombuffer(request, np.uint16).tolist()
            scatter_or_gather(receive if writing else peer.sendmsg, pages, numbers)
            if writing:
                peer.sendall(b".")

    async def move():
        peer.sendall(REMOTE.astype(np.uint16))
        scatter_or_gather(peer.sendmsg if writing else receive, pages, LOCAL.tolist())
        if writing:
            peer.recv(1)

    pages = [memoryview(page) for page in pool]
    with socket.create_server((HOST, 0)) as listener:
        address = await swap(listener.getsockname())
        peer = listener.accept()[0] if owner else socket.create_connection(address)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if owner:
        threading.Thread(target=serve, daemon=True).start()
    yield move


@asynccontextmanager
async def nixl(pool, owner, writing):
    """The pools are described once, and a batch names pages by number. The asker polls."""
    os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    from nixl_cu12 import nixl_agent, nixl_agent_config

    def describe(name, base):
        pages = [(base + number * PAGE, PAGE, 0) for number in range(POOL)]
        return agent.prep_xfer_dlist(name, pages, "DRAM")

    async def move():
        local, remote = LOCAL.astype(np.int32), REMOTE.astype(np.int32)
        handle = agent.make_prepped_xfer("WRITE" if writing else "READ", here, local, there, remote)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE"
        handle.release()

    agent = nixl_agent(str(owner), nixl_agent_config(enable_prog_thread=owner))
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    metadata, base = await swap((agent.get_agent_metadata(), pool.ctypes.data))
    here, there = describe("", pool.ctypes.data), describe(agent.add_remote_agent(metadata), base)
    yield move


def nixl_tuned(pool, owner, writing):
    os.environ.update(UCX_TCP_TX_SEG_SIZE="1M", UCX_TCP_RX_SEG_SIZE="1M")
    return nixl(pool, owner, writing)


@asynccontextmanager
async def mooncake(pool, owner, writing):
    os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
    from mooncake.engine import TransferEngine

    async def move():
        call = engine.batch_transfer_sync_write if writing else engine.batch_transfer_sync_read
        local, remote = pool.ctypes.data + LOCAL * PAGE, base + REMOTE * PAGE
        assert call(f"{HOST}:{port}", local.tolist(), remote.tolist(), [PAGE] * BATCH) == 0

    engine = TransferEngine()
    assert engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(pool.ctypes.data, pool.nbytes) == 0
    port, base = await swap((engine.get_rpc_port(), pool.ctypes.data))
    yield move


NAMES = {
    ours: "messenger",
    sockets: f"blocking sockets, {PER_CALL} pages a call",
    nixl: "NIXL",
    nixl_tuned: "NIXL, 1 MiB segments",
    mooncake: "Mooncake",
}
# These choose where they listen, so they run only where there is nothing but loopback.
CONFINED = {nixl: "nixl_cu12", nixl_tuned: "nixl_cu12", mooncake: "mooncake"}


async def end(contestant, owner, writing, seconds):
    signal.alarm(int(3 * seconds) + 30)  # which bounds every loop and every wait
    logging.getLogger("messenger").setLevel(logging.ERROR)
    os.dup2(2, 1)  # a library's log stays out of the table
    # Or the scheduler may keep two ends that block on one core, and halve their speed.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[owner::2] or cores)
    pool, rate = new_pool(owner), None
    async with contestant(pool, owner, writing) as move:
        if not owner:
            await move()
            meter = Meter(seconds)
            while meter.tick():
                await move()
            rate = meter.per_second() * BATCH * PAGE / 1e6
        await swap()
        guest.send((is_right(pool, owner, writing), rate))
        await guest.receive()  # it is killed here: library shutdown is not under test


def run_once(host, contestant, writing, seconds):
    """Returns MB/s."""
    try:
        jobs = [host.start(end, contestant, owner, writing, seconds) for owner in (False, True)]
        for _ in range(2):
            for job, value in zip(reversed(jobs), [job.receive() for job in jobs], strict=True):
                job.send(value)
        (right_here, rate), (right_there, _) = (job.receive() for job in jobs)
    finally:
        host.kill_jobs()
    if not (right_here and right_there):
        raise RuntimeError(f"{NAMES[contestant]} left the wrong bytes")
    return rate


@contextmanager
def open_host():
    """A namespace that has only loopback or, failing that, this machine."""
    if not namespaces.available():
        yield Process()
        return
    host = namespaces.Namespace(f"messenger-pages-{uuid.uuid4().hex[:8]}")
    subprocess.run(["ip", "netns", "add", host.name], check=True)
    try:
        host.sh("ip link set lo up")
        yield host
    finally:
        subprocess.run(["ip", "netns", "delete", host.name], check=False)


def can_run(contestant, host):
    return contestant not in CONFINED or (
        isinstance(host, namespaces.Namespace) and importlib.util.find_spec(CONFINED[contestant])
    )


def contest(host, writing, targets, options):
    """The contestants take turns, so that a noisy spell falls on all alike."""
    title = f"{'Write' if writing else 'Read'} {BATCH:,} pages of {PAGE >> 10} KiB"
    runs = {contestant: [] for contestant in [ours, *targets] if can_run(contestant, host)}
    for _ in range(options.repeat):
        for contestant, rates in runs.items():
            try:
                rates.append(run_once(host, contestant, writing, options.seconds))
            except (EOFError, ConnectionError):
                print(f"{NAMES[contestant]}: a process failed or timed out", file=sys.stderr)
    figures = {contestant: statistics.median(rates) for contestant, rates in runs.items() if rates}
    for rival, target in targets.items():
        if rival not in figures:
            yield Row(title, "", f"{NAMES[rival]}: did not run")
        elif ours not in figures:
            yield Row(title, "did not run", f"{NAMES[rival]}: {figures[rival]:,.0f}")
        else:
            yield ratio(title, figures[ours], NAMES[rival], figures[rival], "MB/s", target)


def run(options, libraries=True):
    rivals = {nixl: 3, nixl_tuned: None, mooncake: 3} if libraries else {}
    with open_host() as host:
        yield from contest(host, False, {sockets: 0.8} | rivals, options)
        yield from contest(host, True, {sockets: 0.8}, options)


def beside_sockets(options):
    return run(options, libraries=False)
