"""What a channel carries, over real sockets."""

import array
import collections
import mmap
import tracemalloc

import msgpack
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger.testing import Fabric, strategies

from .support import KIB, MIB, SECRET, connected, noise, transfer, undecodable

EDGES = [0, 1, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, 4 * MIB, 4 * MIB + 1, 16 * MIB - 96, 17 * MIB]


@pytest.mark.parametrize("options", [{}, {"secret": SECRET}, {"secret": SECRET, "encrypt": False}])
async def test_every_size_crosses_both_ways(options):
    messages = [noise(size, size) for size in EDGES]
    async with connected(**options) as link, trio.open_nursery() as nursery:
        nursery.start_soon(transfer, link.x, link.y, messages)
        nursery.start_soon(transfer, link.y, link.x, messages)


async def test_a_gibibyte_crosses_with_the_default_limits_and_no_copy():
    message = noise(1 << 30)
    async with connected() as link:
        tracemalloc.start()
        try:
            await transfer(link.x, link.y, [{"op": "write", "data": message}])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 1.02 * len(message)


@settings(max_examples=60)
@given(st.lists(strategies.messages(), max_size=5), st.sampled_from([1024, 100_000, 16 * MIB]))
def test_any_message_arrives_equal(messages, window):
    async def main():
        async with connected(fabric, window=window) as link:
            await transfer(link.x, link.y, messages)

    fabric = Fabric()
    fabric.run(main)


@pytest.mark.parametrize("size", [0, 8, 200 * KIB])
async def test_buffers_of_any_kind_arrive_as_bytes(size):
    data = noise(size)
    doubled = bytearray(2 * size)
    doubled[::2] = data
    buffers = [bytearray(data), memoryview(data), array.array("I", data), memoryview(doubled)[::2]]
    if size:
        buffers += [mmap.mmap(-1, size), memoryview(data).cast("B", (2, size // 2))]
        buffers[-2][:] = data
    async with connected() as link:
        for buffer in buffers:
            await link.x.send(buffer)
            await link.x.send([{"in": buffer}])
            received = await link.y.receive(), (await link.y.receive())[0]["in"]
            assert received == (data, data)
            assert set(map(type, received)) == {bytes}


async def test_objects_arrive_as_msgpack_gives_them():
    point = collections.namedtuple("point", "x y")(1, 2)
    own = msgpack.ExtType(127, b"\1\0\1")  # looks like our mark for a large buffer
    big = noise(100 * KIB)
    async with connected() as link:
        for sent, received in [
            ((1, (2, 3)), [1, [2, 3]]),
            ({1: "a", -2: None, b"k": 1.5}, {1: "a", -2: None, b"k": 1.5}),
            (collections.OrderedDict(a=point), {"a": [1, 2]}),
            ([own], [own]),
            ([own, big], [own, big]),
            ([big] * 1100, [big] * 1100),
        ]:
            await link.x.send(sent)
            assert await link.y.receive() == received


@pytest.mark.parametrize("size", [10, 10 * MIB])
async def test_the_caller_may_change_its_buffer_after_send(size):
    buffer = bytearray(noise(size))
    async with connected(window=64 * MIB) as link:
        await link.x.send(buffer)
        await link.x.send({"data": buffer})
        buffer[:] = b"shorter"
        assert await link.y.receive() == noise(size)
        assert await link.y.receive() == {"data": noise(size)}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (object(), "cannot send a object"),
        ({"a": {1, 2}}, "cannot send a set"),
        (2**64, "cannot encode"),
        ("\ud800", "cannot encode"),
        (circular(), "max_depth"),
        (nested(9), "max_depth"),
        ([[0] * 60] * 2, "max_elements"),
        (bytes(1001), "max_message_size"),
        (["x" * 1001], "max_message_size"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
async def test_a_message_that_cannot_go_raises_and_sends_nothing(message, words):
    limits = {"max_depth": 8, "max_elements": 100, "max_message_size": 1000}
    async with connected(b=limits) as link:  # the peer's limits bind us too
        with pytest.raises(messenger.EncodeError, match=words):
            await link.x.send(message)
        await transfer(link.x, link.y, [nested(8), [0] * 100, bytes(1000)])


async def test_a_message_that_cannot_be_decoded_is_consumed():
    async with connected() as link:
        await link.x.send(undecodable())
        await link.x.send("next")
        with pytest.raises(messenger.DecodeError):
            await link.y.receive()
        assert await link.y.receive() == "next"
