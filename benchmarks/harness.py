"""Measures one peer at one kind of work, between two processes over loopback TCP.

rtt   ping-pong: median, p99 and mean, in microseconds
rate  one-way messages a second, one awaited send each, counted at the receiver
rpc   echo calls a second, with 64 in flight and a small msgpack body
crowd the same, on 256 connections that each have one call of `size` bytes in flight

Blocking peers are coroutines that never suspend, so all peers share one set of workloads.
"""

from __future__ import annotations

import asyncio
import itertools
import multiprocessing
import os
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter as now
from typing import Any, ClassVar

import msgpack
import trio
import uvloop

HOST = "127.0.0.1"
SMALL, BULK, IN_FLIGHT, CROWD = 64, 4 << 20, 64, 256
WARMUP = 0.2  # seconds of every run that are not counted
MAX_OPS = 20_000_000  # loops are bounded in count as well as in time
END = b"."  # the only one-byte message
BODY = {"method": "echo", "key": "user:12345", "n": 42, "value": b"x" * 16}

Result = dict[str, float]
Job = Callable[[], Coroutine[Any, Any, None]]


class Blocking:
    def run(self, job: Job) -> None:
        for _ in job().__await__():
            raise RuntimeError("a blocking peer suspended")

    async def gather(self, jobs: list[Job]) -> None:
        (job,) = jobs
        await job()


class Trio:
    Event, run = trio.Event, staticmethod(trio.run)

    async def gather(self, jobs: list[Job]) -> None:
        async with trio.open_nursery() as nursery:
            for job in jobs:
                nursery.start_soon(job)


class Uvloop:
    Event = asyncio.Event

    def run(self, job: Job) -> None:
        uvloop.run(job())

    async def gather(self, jobs: list[Job]) -> None:
        await asyncio.gather(*(job() for job in jobs))


class Peer:
    """One end of a connection that carries whole messages, in order."""

    name: ClassVar[str]
    runtime: ClassVar[type[Any]]
    send: Callable[..., Awaitable[Any]]
    recv: Callable[..., Awaitable[Any]]

    def __init__(self, work: str, size: int) -> None:
        self.work, self.loop, self.size = work, self.runtime(), size
        self.bulky = size > 65536
        self.body, self.in_flight = BODY, IN_FLIGHT
        if work == "crowd":
            self.body, self.in_flight = BODY | {"value": bytes(size)}, 1

    async def open(self, server: bool, side: Connection) -> None:
        """Connect the two ends; `side` is a pipe to the other, for addresses."""
        raise NotImplementedError

    async def open_another(self, server: bool, side: Connection) -> Peer:
        """A further connection between the same two processes."""
        other = type(self)(self.work, self.size)
        await other.open(server, side)
        return other

    async def serve_rpc(self) -> None:
        while len(data := await self.recv()) > 1:  # inline: no task for each call
            await self.send(msgpack.packb(msgpack.unpackb(data)))
        await self.send(END)

    async def run_rpc(self, meter: Meter) -> None:
        """What a user builds by hand: caller tasks, call ids and one reader task."""
        waiting, replies = dict[int, Any](), dict[int, Any]()
        ids, callers, body = itertools.count(), self.in_flight, self.body

        async def reader() -> None:
            while len(data := await self.recv()) > 1:
                call_id, replies[call_id] = msgpack.unpackb(data)
                waiting.pop(call_id).set()

        async def caller() -> None:
            nonlocal callers
            for call_id in ids:
                done = waiting[call_id] = self.loop.Event()
                await self.send(msgpack.packb((call_id, body)))
                await done.wait()
                assert replies.pop(call_id) == body
                if not meter.tick():
                    break
            if not (callers := callers - 1):
                await self.send(END)

        if self.runtime is not Blocking:
            await self.loop.gather([reader, *[caller] * self.in_flight])
            return
        for _ in range(IN_FLIGHT):  # no tasks: keep a sliding window full instead
            await self.send(msgpack.packb((next(ids), BODY)))
        while meter.tick():
            assert msgpack.unpackb(await self.recv())[1] == BODY
            await self.send(msgpack.packb((next(ids), BODY)))
        await self.send(END)


class Meter:
    """Counts events once the warm-up is over and says when to stop."""

    def __init__(self, seconds: float) -> None:
        self.first, self.last, self.start = 0.0, 0.0, now() + WARMUP
        self.stop, self.count = self.start + seconds, 0

    def tick(self) -> bool:
        if (time := now()) > self.stop or self.count >= MAX_OPS:
            return False
        if time >= self.start:
            self.first, self.last, self.count = self.first or time, time, self.count + 1
        return True

    def per_second(self) -> float:
        return (self.count - 1) / (self.last - self.first)


async def serve(peers: list[Peer], seconds: float) -> None:
    peer = peers[0]
    send, recv = peer.send, peer.recv
    if peer.work in ("rpc", "crowd"):
        await peer.loop.gather([each.serve_rpc for each in peers])
    elif peer.work == "rtt":
        while len(data := await recv()) > 1:
            await send(data)
    else:
        meter, total, size = Meter(seconds), 0, peer.size
        while len(await recv()) == size:
            total += 1
            meter.tick()
        await send(msgpack.packb((total, meter.per_second())))


async def measure(peers: list[Peer], seconds: float) -> Result:
    peer = peers[0]
    send, recv, meter = peer.send, peer.recv, Meter(seconds)
    payload, sent = os.urandom(peer.size), 0
    if peer.work in ("rpc", "crowd"):
        await peer.loop.gather([partial(each.run_rpc, meter) for each in peers])
        return {"rpc_per_s": meter.per_second()}
    if peer.work == "rtt":
        times = []
        while meter.tick():
            start = now()
            await send(payload)
            await recv()
            if meter.count:
                times.append((now() - start) * 1e6)
        await send(END)
        times.sort()
        return {
            "rtt_p50_us": times[len(times) // 2],
            "rtt_p99_us": times[len(times) * 99 // 100],
            "rtt_mean_us": sum(times) / len(times),
        }
    while meter.tick():
        await send(payload)
        sent += 1
    await send(END)
    received, rate = msgpack.unpackb(await recv())
    if received != sent:
        raise RuntimeError(f"sent {sent} messages, {received} arrived whole")
    return {"rate_per_s": rate, "mb_per_s": rate * peer.size / 1e6}


def child(
    kind: type[Peer], work: str, size: int, seconds: float, server: bool, side: Any, out: Any
) -> None:
    async def job() -> None:
        try:
            await peer.open(server, side)
            others = range(CROWD - 1 if work == "crowd" else 0)
            peers = [peer, *[await peer.open_another(server, side) for _ in others]]
            if server:
                await peer.send(await peer.recv())  # both ends are up before any clock starts
                await serve(peers, seconds)
            else:
                await peer.send(END)
                await peer.recv()
                out.send(await measure(peers, seconds))
            for _ in range(2 * IN_FLIGHT):  # keep flushing until the parent ends this process
                await peer.recv()
        except Exception as error:
            out.send(repr(error))
        os._exit(0)  # library shutdown is not under test

    peer = kind(work, size)
    peer.loop.run(job)


def run_once(kind: type[Peer], work: str, size: int, seconds: float) -> Result | str:
    spawn = multiprocessing.get_context("spawn")
    results, out = spawn.Pipe(duplex=False)
    ends = [
        spawn.Process(
            target=child, args=(kind, work, size, seconds, server, side, out), daemon=True
        )
        for server, side in zip((True, False), spawn.Pipe(), strict=True)
    ]
    try:
        for end in ends:
            end.start()
        return results.recv() if results.poll(3 * seconds + 15) else "timed out"
    finally:
        for end in ends:
            end.kill()
            end.join()
