"""Changing a bare link's pool, on the stand-in and in the lab."""

from random import Random

import trio

from messenger.transports.rdma._pools import _BUSY_POOLS, IDLE


class IdleUser:
    """Its links never join, so only the test resizes them."""

    def traffic(self):
        return 0.0

    def needs_links(self):
        return False


async def keep_resizing(link, seed, pause=0.0):
    random = Random(seed)
    for _ in range(10**7):
        if link.finish_resize():
            link.resize(random.choice([IDLE, *_BUSY_POOLS]))
        await trio.sleep(random.choice([pause, pause, pause + 0.001]))


async def keep_reading(link):
    """As a rail's task does, though nothing is sent."""
    while not link.receive_into(memoryview(bytearray(1))):
        await link.wait_readable()
