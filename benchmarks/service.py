"""An RPC service in trouble: ten times the calls that it can serve, or a replica killed."""

import itertools
import logging
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import trio

import messenger
from messenger import rpc

from .report import bounded, ratio

CAPACITY = 100  # calls a second, by the design of each method
DEADLINE = 0.3
WARM_UP = 1.0
LIFETIME = 300

service, pool = rpc.Service(), trio.Semaphore(4)


@service.method
def compute(_):
    end = time.perf_counter() + 1 / CAPACITY
    while time.perf_counter() < end:
        pass


@service.method
async def fetch_and_compute(data):
    await trio.sleep(0.002)
    compute(data)


@service.method
async def use_pool(_):
    async with pool:
        await trio.sleep(4 / CAPACITY)


@service.method
@rpc.idempotent
async def read():
    await trio.sleep(0.005)


async def serve():
    async with messenger.open_messenger("replica", listen="127.0.0.1:0", rdma="off") as m:
        print(m.address, flush=True)
        with trio.move_on_after(LIFETIME):
            await rpc.serve(m, service)


@contextmanager
def replica():
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as process:
        try:
            yield process, process.stdout.readline().decode().strip()
        finally:
            process.kill()


async def goodput(address, method, data, rate, seconds):
    """Calls a second that end in time. They are made at a rate, whatever becomes of them."""
    in_time = 0

    async def call(due):
        nonlocal in_time
        with trio.move_on_at(due + DEADLINE):
            await client.call(method, data)
            in_time += start <= trio.current_time() <= min(due + DEADLINE, start + seconds)

    async with (
        messenger.open_messenger("client") as m,
        rpc.connect(m, address) as client,
        trio.open_nursery() as nursery,
    ):
        start = trio.current_time() + WARM_UP
        for number in range(int(rate * (WARM_UP + seconds))):
            if (due := start - WARM_UP + number / rate) > trio.current_time():
                await trio.sleep_until(due)
            nursery.start_soon(call, due)
    return in_time / seconds


async def slowest_through_a_kill(replicas):
    """Any call that fails ends the run."""
    slowest = 0.0

    async def keep_calling():
        nonlocal slowest
        while True:
            began = trio.current_time()
            await client.call("read")
            slowest = max(slowest, trio.current_time() - began)

    async with (
        messenger.open_messenger("client") as m,
        rpc.connect(m, [address for _, address in replicas]) as client,
        trio.open_nursery() as nursery,
    ):
        for _ in range(64):
            nursery.start_soon(keep_calling)
        await trio.sleep(0.5)
        replicas[0][0].kill()
        await trio.sleep(3)
        nursery.cancel_scope.cancel()
    return slowest


def run(options):
    logging.getLogger("messenger").setLevel(logging.ERROR)
    seconds = max(options.seconds, 3)
    methods = {
        "compute": "a plain handler that computes",
        "fetch_and_compute": "a handler that waits, then computes",
        "use_pool": "handlers that share a pool of 4",
    }
    for (method, title), size in itertools.product(methods.items(), (0, 100_000)):
        with replica() as (_, address):
            at_capacity, beyond = (
                trio.run(goodput, address, method, bytes(size), times * CAPACITY, seconds)
                for times in (1, 10)
            )
        work = f"in time at 10x capacity: {title}{', 100 kB' * bool(size)}"
        yield ratio(work, beyond, "at capacity", at_capacity, "/s", 0.8)
    with ExitStack() as stack:
        replicas = [stack.enter_context(replica()) for _ in range(3)]
        slowest = trio.run(slowest_through_a_kill, replicas)
    yield bounded("the slowest idempotent call as 1 of 3 replicas is killed", slowest, "s", 2)


if __name__ == "__main__":
    trio.run(serve)
