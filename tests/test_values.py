"""A value arrives as it was sent, or is refused."""

import collections
import ctypes
import inspect
import sys
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import messenger
from messenger._driver.codec import Codec
from messenger.protocols import features
from messenger.testing import strategies

from .protocols.pair import HELLO
from .support import KIB, MIB, connected, is_released, noise, simulated, transfer

OWN = msgpack.ExtType(127, b"\1\0\1")  # looks like our mark for a large buffer
NEW = replace(HELLO, features=features.ALL)


def crossed(value, terms=NEW):
    data, packed = Codec(terms).encode(value)
    parts = [bytes(part) for part in data] if isinstance(data, list) else [data]
    return Codec(terms).decode(parts) if packed else parts[0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.bool_(False), False),
        (np.int8(-5), -5),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float16(0.5), 0.5),
        (np.float32(0.25), 0.25),
        (np.float64(0.1), 0.1),
        (np.str_("text"), "text"),
        (np.bytes_(b"ab"), b"ab"),
    ],
    ids=repr,
)
def test_a_numpy_scalar_arrives_as_python_s_own(value, expected):
    inside = crossed({value: [value], (value,): 0})
    found = crossed(value), *list(inside)[:1], inside[expected][0], list(inside)[1][0]
    assert [(type(each), each) for each in found] == [(type(expected), expected)] * 4


@pytest.mark.parametrize(
    "value",
    [
        np.complex64(1),
        np.longdouble(1),
        np.timedelta64(1, "ns"),
        np.datetime64("2026-01-01"),
        np.array(["a"], dtype=object),
        np.zeros(100_000, dtype=object)[::2],
        np.zeros(1, dtype=[("n", "i4"), ("inner", [("o", "O")])]),
        np.zeros(1, dtype=[("o", "O")])[0],
        (ctypes.c_char_p * 2)(),
        (ctypes.c_wchar_p * 2)(),
        (ctypes.c_void_p * 2)(),
        ctypes.pointer(ctypes.c_int()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_has_no_meaning_elsewhere_is_refused(value):
    for message in value, {"in": [value]}:
        with pytest.raises(messenger.EncodeError, match=r"pointers|Convert it"):
            crossed(message)


@pytest.mark.parametrize("dtype", ["i2", "c16", "S3", [("O", "i4"), ("Pz", "f8")]], ids=str)
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_arrays_go_on_arriving_as_bytes(dtype, shape):
    array = np.ones(shape, dtype)
    assert crossed(array) == crossed([array])[0] == array.tobytes()


@simulated
async def test_nothing_is_received_into_pointers(fabric):
    async with connected(fabric) as link:
        await link.x.send(b"12345678")
        with pytest.raises(messenger.BufferMismatch, match="pointers"):
            await link.y.receive_into(np.zeros(4, dtype=object))
        assert await link.y.receive_into(np.zeros(4)) == 8


KEYS = st.recursive(
    st.none() | st.integers(0, 9) | st.text(max_size=2) | st.sampled_from([OWN, b"k"]),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
)


@given(st.dictionaries(KEYS, st.dictionaries(KEYS, st.sampled_from([[1], OWN, noise(65 * KIB)]))))
def test_any_keys_arrive_equal(value):
    same = crossed(value) == value
    assert same


def test_a_key_that_the_peer_could_not_take_is_refused():
    class Frozen(dict):
        __hash__ = object.__hash__

    with pytest.raises(messenger.EncodeError, match="Use a tuple"):
        crossed({(Frozen(),): 1})
    with pytest.raises(messenger.EncodeError, match="Upgrade"):
        crossed([{(1, 2): 3}], HELLO)


def doubled(leaf, times, pair=lambda one: [one, one]):
    for _ in range(times):
        leaf = pair(leaf)
    return leaf


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: doubled(0, 60), "max_elements"),
        (lambda: doubled(np.int8(0), 60, lambda one: {1: one, 2: one}), "max_elements"),
        (lambda: doubled(0, 60, lambda one: collections.OrderedDict(a=one, b=one)), "max_elements"),
        (lambda: ["x" * MIB] * 1_000_000, "max_message_size"),
        (lambda: [bytes(60 * KIB)] * 1_000_000, "max_message_size"),
        (lambda: [bytearray(60 * KIB)] * 1_000_000, "max_message_size"),
        (lambda: [msgpack.ExtType(1, bytes(MIB))] * 1_000_000, "max_message_size"),
    ],
)
def test_an_object_over_a_limit_is_refused_unpacked_though_its_parts_are_shared(make, limit):
    codec = Codec(NEW)
    codec._packer = codec._lift = None  # either would run out of memory or of time
    with pytest.raises(messenger.EncodeError, match=limit):
        codec.encode(make())


def test_an_object_at_its_limits_is_sent():
    terms = replace(NEW, max_depth=2, max_elements=5)
    assert crossed([OWN, {np.int8(1): OWN}, 0], terms) == [OWN, {1: OWN}, 0]


@pytest.mark.parametrize("count", [1023, 1024, 2047, 2048, 2500])
@simulated(networks=["tcp"])
async def test_thousands_of_large_buffers_all_travel_beside_the_object(fabric, count):
    some = [noise(64 * KIB + 1 + n, n) for n in range(7)]
    message = [some[n % 7] for n in range(count)]
    async with connected(fabric) as link:
        assert len(link.x._codec.encode(message)[0][0]) < 10 * count
        await transfer(link.x, link.y, [message, b"next"])


@simulated
async def test_an_object_that_is_refused_holds_none_of_its_buffers(fabric):
    buffer = bytearray(100 * KIB)
    async with connected(fabric, max_message_size=150 * KIB) as link:
        for message in [buffer, object()], [buffer, 2**64], [buffer, "é" * 40 * KIB]:
            with pytest.raises(messenger.EncodeError) as caught:
                await link.x.send(message)
            assert is_released(buffer), caught


@simulated(networks=["tcp"])
async def test_arrays_that_are_not_contiguous_are_copied_a_slice_at_a_time(fabric):
    square = np.frombuffer(noise(9 * MIB), "u8").reshape(1024, -1)
    arrays = [square.T, square[::-1], square[:, 3], square[:40, ::2], memoryview(noise(MIB))[::-1]]
    async with connected(fabric) as link:
        assert not any(part.c_contiguous for part in link.x._codec.encode(arrays)[0][1:])
        await link.x.send(arrays[0])
        assert await link.y.receive() == arrays[0].tobytes()
        await link.x.send(arrays)
        same = await link.y.receive() == [each.tobytes() for each in arrays]
        assert same


@given(strategies.messages(max_size=300).map(lambda value: (value, ())))
def test_plain_values_are_packed_and_unpacked_exactly_as_msgpack_would(value):
    data, codec = msgpack.packb(value), Codec(NEW)
    assert codec.encode(value)[0] == data
    assert repr(codec.decode([data])) == repr(msgpack.unpackb(data, strict_map_key=False))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 8, 16, 300, 70_000])
def test_an_extension_of_any_format_arrives_as_msgpack_s_own(size):
    for value in msgpack.ExtType(5, bytes(size)), msgpack.Timestamp(size << 20, size):
        (arrived,) = crossed([value])
        assert arrived == value and type(arrived) is type(value)


def test_a_deep_message_needs_little_of_the_caller_s_stack():
    def dive(frames):
        return dive(frames - 1) if frames else codec.decode([data])

    value = doubled(0, 400, lambda one: [one])
    codec, data = Codec(replace(NEW, max_depth=500)), msgpack.packb(value)
    assert dive(sys.getrecursionlimit() - len(inspect.stack(0)) - 100) == value
