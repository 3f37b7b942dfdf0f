"""Whatever a peer sends, in whatever state, the only error is ProtocolError."""

from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger._bytes import check_msgpack
from messenger._codec import Codec
from messenger.protocols import frames, records
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.outbound import Outgoing
from messenger.testing import strategies

from ..support import noise
from .pair import HELLO, SEALS, End, settle

NUMBERS = st.integers(0, 5) | st.integers(0, 2**64 - 1)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 2**64 - 1)
    | st.text(max_size=6)
    | st.binary(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=8,
)
STATES = ["new", "open", "offered", "granted", "landing", "ended", "closed"]
BIG = noise(200_000)


@st.composite
def mutations(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, min(len(data), 600)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def ends_in(state, seal="plain"):
    """Two ends with traffic under way in both directions, stopped at some point of it."""
    a, b = End(True, seal), End(False, seal)
    stage = STATES.index(state)
    if stage >= 1:
        a.channels.open("one", 0)
        settle(a, b)
    if stage >= 2:
        for end in a, b:
            end.channels.flows[1].outbound.push(b"small", frames.RAW)
            end.channels.flows[1].outbound.offer(
                Outgoing([memoryview(BIG)], None, None), frames.RAW
            )
    for _ in range(min(stage - 2, 2)):
        b.feed(a.output())
        a.feed(b.output() if stage > 3 else b"")
    if stage == 5:
        a.channels.flows[1].outbound.end()
        settle(a, b)
    if stage == 6:
        b.channels.close(b.channels.flows[1])
    return a, b


def survives(end, data):
    """The end may refuse the data. Either way it must still write, tick and end in good order."""
    with suppress(ProtocolError):
        end.feed(data)
        end.output()
        end.session.tick(0.01)
    held = [
        len(item)
        for flow in end.channels.flows.values()
        for item in flow.inbound.inbox
        if type(item) is bytes
    ]
    assert sum(held) <= 8 << 20
    end.session.end(Reason("protocol_error", ""), 0)
    assert not end.channels.flows


def record(end, kind, number, body, unit=0, confirmed=None, acknowledged=0):
    confirmed = end.rail.confirmed if confirmed is None else confirmed
    head, body = records.Seal().close(
        (kind, unit, len(body), number, confirmed, acknowledged), body
    )
    return head + body


@settings(max_examples=400)
@given(st.sampled_from(STATES), st.lists(strategies.frames(), max_size=5), st.binary(max_size=20))
def test_any_frames(state, some, tail):
    _, b = ends_in(state)
    number = b.session._segments_in.delivered + 1
    survives(b, record(b, records.SEGMENT, number, b"".join(some) + tail))


@settings(max_examples=300)
@given(st.sampled_from(STATES), st.integers(0, 13), st.lists(VALUES, max_size=4))
def test_frames_with_any_fields(state, kind, fields):
    _, b = ends_in(state)
    number = b.session._segments_in.delivered + 1
    survives(b, record(b, records.SEGMENT, number, frames.frame(kind, 1, *fields)))


@settings(max_examples=400)
@given(
    st.sampled_from(STATES),
    st.lists(
        st.tuples(
            st.integers(0, 8),
            NUMBERS,
            st.binary(max_size=9)
            | st.sampled_from([bytes(frames.UNIT), bytes(2 * frames.UNIT)])
            | st.tuples(st.sampled_from(["down", "stalled", "close"]), NUMBERS, VALUES).map(
                frames.pack
            ),
            st.integers(0, 8),
            st.none() | NUMBERS,
            NUMBERS,
        ),
        max_size=4,
    ),
)
def test_any_records(state, some):
    _, b = ends_in(state)
    survives(b, b"".join(record(b, *each) for each in some))


@settings(max_examples=300)
@given(st.sampled_from(STATES), st.sampled_from(list(SEALS)), st.data())
def test_mutated_and_arbitrary_bytes(state, seal, data):
    a, b = ends_in(state, seal)
    survives(b, data.draw(mutations(a.output()) | st.binary(max_size=200)))


@pytest.mark.parametrize("seal", ["checksum", "cipher"])
def test_no_damaged_byte_is_delivered(seal):
    a, _ = ends_in("offered", seal)
    for at in range(len(a.output())):
        a, b = ends_in("offered", seal)
        data = bytearray(a.output())
        data[at] ^= 0x10
        b.feed(data)
        assert b.rail.dropped and not b.channels.flows[1].inbound.inbox


@pytest.mark.parametrize("seal", SEALS)
@pytest.mark.parametrize("step", [7, 4099, 1 << 30])
def test_the_stream_may_be_cut_anywhere(seal, step):
    a, b = ends_in("offered", seal)
    settle(a, b, step)
    small, large = b.channels.flows[1].inbound.inbox
    assert (small, large.missing, large.parts) == (b"small", 0, [BIG])


def test_a_peer_cannot_send_past_the_window():
    _, b = ends_in("open")
    frame = frames.FRAME.pack(frames.RAW, 1, 60_000) + bytes(60_000)
    with pytest.raises(ProtocolError, match="window"):
        for number in range(2, 21):
            b.feed(record(b, records.SEGMENT, number, frame))


def test_a_peer_cannot_fill_memory_with_early_segments():
    _, b = ends_in("new")
    with pytest.raises(ProtocolError, match="too far ahead"):
        for number in range(2, 40):
            b.feed(record(b, records.SEGMENT, number, bytes(1 << 20)))


@settings(max_examples=500)
@given(st.binary(max_size=300) | VALUES.map(msgpack.packb).flatmap(mutations), st.integers(0, 2))
def test_decoding_any_message_raises_only_decode_errors(data, attachments):
    with suppress(messenger.DecodeError):
        value = Codec(HELLO).decode([data] + [b"part"] * attachments)
        assert check_msgpack(data, 500, 1000) == 0, value


def measure(value):
    """Its depth, and the elements in it."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if not isinstance(value, list):
        return 0, 0
    inner = [measure(item) for item in value]
    return 1 + max((d for d, _ in inner), default=0), len(value) + sum(n for _, n in inner)


@given(
    strategies.messages(max_size=70_000)
    | st.just([[0.5] * 70_000, {n: "é" * n for n in range(200)}])
)
def test_the_msgpack_walker_counts_exactly(value):
    data, (depth, elements) = msgpack.packb(value), measure(value)
    assert check_msgpack(data, depth, elements) == 0
    assert check_msgpack(data[:-1], depth, elements) != 0
    assert not depth or check_msgpack(data, depth - 1, elements) != 0
    assert not elements or check_msgpack(data, depth, elements - 1) != 0


def test_a_chunk_and_the_start_of_its_copy_in_one_read():
    a, b = ends_in("open")
    data = BIG[:100_000]
    a.channels.flows[1].outbound.offer(Outgoing([memoryview(data)], None, None), frames.RAW)
    b.feed(a.output())
    chunk = record(b, records.CHUNK, 1, data)
    b.feed(chunk + chunk[:1000])
    (incoming,) = b.channels.flows[1].inbound.inbox
    assert (incoming.missing, incoming.parts) == (0, [data])
    b.feed(bytes(len(chunk) - 1000))  # the copy no longer lands in the message
    assert incoming.parts == [data]
