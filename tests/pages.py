"""Has two puppets move pages of their pools: b shares its own, and a reads and writes it."""

import zlib
from contextlib import AsyncExitStack
from random import Random

from .support import noise


async def open_pool(puppet, size, is_owner):
    puppet.pool, puppet.stack = bytearray(noise(size, is_owner)), AsyncExitStack()
    puppet.region = puppet.stack.enter_context(puppet.m.register(puppet.pool))
    if is_owner:
        puppet.sharing = await puppet.stack.enter_async_context(AsyncExitStack())
        share = puppet.connection.share(puppet.region, "rw")
        await puppet.channel.send(await puppet.sharing.enter_async_context(share))
    else:
        puppet.remote = await puppet.channel.receive()


async def end_share(puppet):
    await puppet.sharing.aclose()


async def close(puppet):
    await puppet.stack.aclose()


async def transfer(puppet, call, there, here, page):
    await getattr(puppet.remote, call)(puppet.region, there, here, page)


async def checksums(puppet, offsets, page):
    with memoryview(puppet.pool) as view:
        return [zlib.crc32(view[offset : offset + page]) for offset in offsets]


def share(a, b, size):
    b.apply(open_pool, size, True)
    a.apply(open_pool, size, False)
    a.pool_size, a.random = size, Random(0)


def choose(a, page, count):
    return a.random.sample(range(0, a.pool_size - page + 1, page), count)


def move(a, b, page, count):
    """Read so many pages and write as many, and check each."""
    for call in "read", "write":
        there, here = choose(a, page, count), choose(a, page, count)
        source, target = ((b, there), (a, here))[:: 1 if call == "read" else -1]
        expected = source[0].apply(checksums, source[1], page)
        a.apply(transfer, call, there, here, page)
        assert target[0].apply(checksums, target[1], page) == expected
