"""What a cancelled call leaves behind, and how far a failure reaches. See also the sweeps."""

import logging
import resource
import signal
from dataclasses import replace
from functools import partial

import pytest
import trio

import messenger
from messenger import rpc
from messenger._driver.codec import Codec
from messenger._runtime import waiting
from messenger._runtime.tasks import open_background
from messenger._runtime.waiting import WaitQueue
from messenger.protocols import frames
from messenger.protocols.connection import ConnectionCore, inbound
from messenger.protocols.paths import PathMachine
from messenger.testing import Fault

from .dispatch.rig import Note, open_cluster
from .protocols.pair import HELLO
from .puppet import Process
from .support import KIB, MIB, active, connected, is_released, noise, simulated, transfer


@pytest.mark.parametrize("patience", [1e-5, 3e-4, 2e-3, 1])
@pytest.mark.parametrize("network", ["tcp", "rdma"])
@simulated
async def test_a_cancelled_call_releases_the_caller_s_buffer(fabric, network, patience):
    async def cancelled(call):
        """The exception is kept, as an enclosing `with` or a log would keep it."""
        with trio.move_on_after(patience):
            try:
                await call()
            except trio.Cancelled as error:
                kept.append(error)
                raise

    buffer, kept = bytearray(9 * MIB), []
    async with connected(fabric, window=KIB, rdma="off" if network == "tcp" else "prefer") as link:
        await active(link.ba, network, 3 if network == "tcp" else 2)
        await link.x.send(noise(8 * MIB))
        async with rpc.open_client(link.ab) as client:
            for call in [
                partial(link.x.send, buffer),
                partial(link.x.send, {"in": [buffer]}),
                partial(link.x.as_stream().send_all, buffer),
                partial(client.call, "put", buffer),
                partial(client.notify, "put", buffer),
                partial(link.x.receive_into, buffer),
            ]:
                await cancelled(call)
                assert is_released(buffer), call
        with link.a.allocate(MIB) as ours:
            await cancelled(partial(link.x.send_from, ours))
        await cancelled(partial(link.y.receive_into, buffer))
        assert is_released(buffer) and len(kept) >= 7
        link.ab._driver.abort("done")


@pytest.mark.parametrize("sizes", [range(1000, 3000), range(3000, 1000, -1)])
@simulated(networks=["tcp"])
async def test_sends_that_time_out_leave_nothing_queued(fabric, sizes):
    async with connected(fabric, window=4 * KIB) as link:
        await transfer(link.x, link.y, [b"first"])
        await link.x.send(bytes(3500))
        await link.x.flush()
        before = link.ab.statistics().rails[0].bytes_sent
        for size in sizes:
            with trio.move_on_after(0.001):
                await link.x.send(bytes(size))
        assert link.ab.statistics().rails[0].bytes_sent - before < 100
        assert await link.y.receive() == bytes(3500)
        await transfer(link.x, link.y, [bytes(4000), b"last", bytes(4000)])


def test_leaving_a_queue_takes_no_search(monkeypatch):
    class Task:
        def __eq__(self, other):
            pytest.fail("the queue was searched")

        __hash__, custom_sleep_data = object.__hash__, None

    monkeypatch.setattr(waiting, "current_task", Task)
    queue = WaitQueue()
    tasks = [queue.join() for _ in range(100)]
    for task in reversed(tasks[1:]):
        queue.leave(task)
    assert queue.first is tasks[0]


def fail_for(monkeypatch, owner, name, condition, error):
    """Have a method raise whenever `condition` is true of its arguments."""
    method = getattr(owner, name)

    def failing(*args, **kwargs):
        if condition(*args):
            raise error
        return method(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.interpreted
@pytest.mark.parametrize("step", ["allocate", "decode"])
@simulated
async def test_a_receive_that_finds_no_memory_can_be_repeated(fabric, monkeypatch, step):
    message = {"a": noise(MIB), "b": noise(2 * MIB)}
    async with connected(fabric, window=MIB) as link:
        await link.x.send(message)
        await link.x.send(b"next")
        with monkeypatch.context() as patch:
            if step == "allocate":
                fail_for(patch, inbound, "allocate", lambda size: size > MIB, MemoryError)
            else:
                fail_for(patch, Codec, "decode", lambda *_: True, MemoryError)
            for _ in range(3):
                with pytest.raises(MemoryError):
                    await link.y.receive()
        assert [await link.y.receive(), await link.y.receive()] == [message, b"next"]
        await transfer(link.x, link.y, [noise(100 * KIB)] * 30)


@pytest.mark.interpreted
@simulated
async def test_an_argument_that_does_not_fit_ends_only_its_own_connection(fabric, monkeypatch):
    service = rpc.Service()
    service.method(len)
    fail_for(monkeypatch, inbound, "allocate", lambda size: size > MIB, MemoryError)
    async with connected(fabric, window=MIB) as link, open_background() as nursery:
        await nursery.start(rpc.serve, link.b, service)
        async with (
            rpc.open_client(await link.a.connect("b:6800")) as greedy,
            rpc.open_client(await link.a.connect("b:6800")) as other,
        ):
            with pytest.raises(rpc.CallLost, match="no_memory"):
                await greedy.call("len", bytes(2 * MIB))
            assert await other.call("len", b"abc") == 3


@pytest.mark.interpreted
@simulated
async def test_a_message_that_does_not_fit_does_not_end_a_daemon(fabric, monkeypatch):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b", window=MIB)
        with monkeypatch.context() as patch:
            fail_for(patch, inbound, "allocate", lambda size: size > MIB, MemoryError)
            await a.send("b", Note(1, bytes(2 * MIB)))
            await trio.sleep(10)
        await a.flush("b")
        assert b.heard("a") == ["connect", 1]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((ConnectionCore, name) for name in ["try_send", "try_receive", "next_record", "tick"]),
        *((ConnectionCore, name) for name in ["receive_data", "drop_rail", "add_rail"]),
        *((PathMachine, name) for name in ["tick", "on_joined", "on_control", "on_host_changed"]),
        *((PathMachine, name) for name in ["on_drains_changed", "on_endpoints_failed"]),
    ],
)
@simulated
async def test_a_bug_in_one_connection_s_work_ends_only_that(fabric, monkeypatch, owner, name):
    async def use():
        with pytest.raises(messenger.ConnectionLost, match="internal_error"):
            while True:
                await link.x.send(b"there")
                await link.y.send(b"back")
                await link.x.receive()
                await trio.sleep(1)

    logged = []
    monkeypatch.setattr(logging.getLogger("messenger"), "error", lambda *_, **k: logged.append(k))
    async with connected(fabric) as link:
        other = await (await link.a.connect("b:6800")).open_channel("other")
        its_peer = await (await link.b.accept()).accept_channel()
        await trio.sleep(1)
        victims = link.ab._core, link.ab._paths._machine
        fail_for(monkeypatch, owner, name, lambda self, *_: self in victims, KeyError("a bug"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(use)
            link.a.drain("eth0")
            await fabric.play([Fault(0.1, "cut", "a", 1), Fault(2, "blackhole", "b", 2, 9)])
        await transfer(other, its_peer, [b"unharmed"])
        assert isinstance(logged[0]["exc_info"], KeyError)
        assert len(link.a.statistics().connections) == len(link.b.statistics().connections) == 1


@pytest.mark.interpreted
@simulated
async def test_ctrl_c_is_held_back_in_the_layers_and_not_in_their_handlers(fabric, monkeypatch):
    def note(where):
        seen.setdefault(where, set()).add(trio.lowlevel.currently_ki_protected())

    async def later(*_):
        note("handler")

    seen, service = {}, rpc.Service()
    service.method(lambda: note("handler"), name="plain")
    service.method(later)
    for owner, name in (Codec, "decode"), (WaitQueue, "wake"):
        fail_for(monkeypatch, owner, name, lambda *_: note("ours"), None)
    async with connected(fabric) as link, open_background() as nursery:
        await nursery.start(rpc.serve, link.ba, service)
        async with rpc.open_client(link.ab) as client:
            await client.call("plain")
            await client.call("later")
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        b.after_note = later
        await a.send("b", Note(1))
        await a.flush("b")
    assert seen == {"ours": {True}, "handler": {False}}


async def pack_after_failing():
    codec = Codec(replace(HELLO, max_message_size=1 << 30))
    value, limits = ["x" * (100 * MIB), bytearray()], resource.getrlimit(resource.RLIMIT_AS)
    for pack in frames.pack, codec.encode:  # all connections share the first
        pages = await trio.Path("/proc/self/statm").read_text()
        used = int(pages.split()[0]) * resource.getpagesize()
        # There is room for the packer's own buffer, but not for a copy of it.
        resource.setrlimit(resource.RLIMIT_AS, (used + 250 * MIB, limits[1]))
        with pytest.raises(MemoryError):
            pack(value)
    return [len(frames.pack([5])), len(codec.encode([bytearray()])[0])]


def test_a_packer_that_finds_no_memory_keeps_nothing_of_that_message():
    fresh = Process().start(pack_after_failing)  # whose heap has no room to spare
    assert fresh.result() == [2, 3]


async def pack_a_plain_value_with_no_room():
    codec = Codec(replace(HELLO, max_message_size=1 << 30))
    value, limits = ["x" * (100 * MIB)], resource.getrlimit(resource.RLIMIT_AS)
    pages = await trio.Path("/proc/self/statm").read_text()
    used = int(pages.split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 20 * MIB, limits[1]))
    with pytest.raises(MemoryError):
        codec.encode(value)
    return codec.encode([5])[0]


def test_a_plain_value_that_finds_no_memory_raises():
    assert Process().start(pack_a_plain_value_with_no_room).result() == b"\x91\x05"


@pytest.mark.parametrize("what", ["x", "ab"])
@pytest.mark.parametrize("after", [None, 0.5])
@simulated(networks=["tcp"])
async def test_a_close_that_ctrl_c_interrupts_can_be_repeated(fabric, what, after):
    @trio.lowlevel.enable_ki_protection
    async def press(delay):
        if delay:
            await trio.sleep(delay)
        signal.raise_signal(signal.SIGINT)

    async with connected(fabric) as link, open_background() as nursery:
        fabric.host("b").cards[0].stall()
        for message in (messages := [b"small", noise(MIB), b"last"]):
            await link.x.send(message)
        if after:
            nursery.start_soon(press, after)
        else:
            await press(0)
        with pytest.raises(KeyboardInterrupt):
            await getattr(link, what).aclose()
        fabric.heal()
        await getattr(link, what).aclose()
        assert link.x.statistics().acknowledged == 3
        assert [message async for message in link.y] == messages
