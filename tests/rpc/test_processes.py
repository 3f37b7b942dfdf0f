"""Replicas in processes of their own, on loopback."""

import itertools
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio

import messenger
from messenger import rpc

REPLICA = """
import os, signal, sys, trio, messenger
from messenger import rpc

service = rpc.Service()

@service.method
async def write(padding):
    await trio.sleep(0.005)
    return os.getpid(), padding

@service.method
@rpc.idempotent
async def read(padding):
    return await write(padding)

async def main():
    async with messenger.open_messenger("replica", listen=sys.argv[1], rdma="off") as m:
        async with trio.open_nursery() as nursery:
            server = await nursery.start(rpc.serve, m, service)
            with trio.open_signal_receiver(signal.SIGTERM) as signals:
                print(m.address, flush=True)
                await anext(signals)
                await server.shutdown()

trio.run(main)
"""


async def start(nursery, address="127.0.0.1:0"):
    async def run(task_status):
        command = [sys.executable, "-c", REPLICA, address]
        await trio.run_process(
            command, stdout=subprocess.PIPE, check=False, task_status=task_status
        )

    process = await nursery.start(run)
    return process, (await process.stdout.receive_some()).decode().strip()


@asynccontextmanager
async def under_load(method):
    """Give three replicas, and a way to wait until a process has answered some calls."""

    async def call(size):
        while True:
            pid, _ = await client.call(method, bytes(size))
            answered.append(pid)
            changed.unpark_all()

    async def wait_answers(process):
        since = len(answered)
        while answered[since:].count(process.pid) < 20:
            await changed.park()

    answered, changed = [], trio.lowlevel.ParkingLot()
    async with messenger.open_messenger("client") as m, trio.open_nursery() as nursery:
        replicas = [await start(nursery) for _ in range(3)]
        async with (
            rpc.connect(m, [address for _, address in replicas]) as client,
            trio.open_nursery() as load,
        ):
            for size in itertools.islice(itertools.cycle([0, 0, 100_000, 2_000_000]), 12):
                load.start_soon(call, size)
            yield nursery, replicas, wait_answers
            load.cancel_scope.cancel()
        nursery.cancel_scope.cancel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "how", "status"), [("write", signal.SIGTERM, 0), ("read", signal.SIGKILL, -9)]
)
async def test_no_call_fails_as_each_replica_is_replaced(method, how, status):
    async with under_load(method) as (nursery, replicas, wait_answers):
        for process, address in replicas:
            await wait_answers(process)
            process.send_signal(how)
            assert await process.wait() == status
            await wait_answers((await start(nursery, address))[0])
