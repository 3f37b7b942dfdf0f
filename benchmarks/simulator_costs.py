"""Prints what some simulations cost, in processor time, with whichever messenger it imports."""

import contextlib
import itertools
import json
import logging
import runpy
import time
from pathlib import Path
from random import Random

import trio

from messenger import dispatch
from messenger.testing import Fabric, Host

RAFT = Path(__file__).parents[1] / "examples/raft.py"
IS_RELEASE = not hasattr(Host, "start")


def idle_minute():
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            opened = (
                fabric.host(name).open_messenger(name, listen="0.0.0.0:1") for name in "abcde"
            )
            messengers = [await stack.enter_async_context(each) for each in opened]
            for a, b in itertools.combinations(messengers, 2):
                await a.connect(f"{b.name}:1")
            await trio.sleep(2)
            began = time.process_time()
            await trio.sleep(60)
            return time.process_time() - began

    fabric = Fabric()
    return fabric.run(main)


class PlainDisk(dict):
    async def sync(self):
        await trio.sleep(0.001)


def load_raft():
    if IS_RELEASE:  # its messages have no ttl, which only makes them cheaper
        plain = dispatch.message
        dispatch.message = lambda type_id, ttl: plain(type_id)
    return runpy.run_path(RAFT)


def consensus(raft, seconds, seeds=5):
    async def main(fabric, seed):
        history = raft["History"]()
        with trio.move_on_after(seconds):
            async with trio.open_nursery() as nursery:
                for host in map(fabric.host, raft["NODES"]):
                    if IS_RELEASE:
                        host.disk, host.log = PlainDisk(), lambda text: None
                        host.random = Random(f"{seed} {host.name} program")
                    nursery.start_soon(raft["serve"], history, None, host)
        assert history.log

    began = time.process_time()
    for seed in range(seeds):
        fabric = Fabric(seed)
        fabric.run(main, fabric, seed)
    return (time.process_time() - began) / seeds


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    raft = load_raft()
    consensus(raft, 5, seeds=1)  # fills the caches, as the first of many examples does
    print(json.dumps([idle_minute(), consensus(raft, 5), consensus(raft, 30)]))
