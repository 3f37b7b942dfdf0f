"""Large messages that go with no grant, between cores back to back.

Records that are fed out of their order stand for those that took different rails.
"""

import gc
import struct
from collections import deque
from typing import NamedTuple

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from messenger.protocols import features
from messenger.protocols.connection import MessageReleased, ReceiveState, Release
from messenger.protocols.connection.outbound import Outbound, PushPolicy
from messenger.protocols.connection.sequence import MAX_HELD, SEND_AHEAD
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.frames import (
    ANNOUNCE,
    BLOCK,
    DONE,
    GRANT,
    MAX_COUNT,
    MAX_WHOLE,
    MIN_PIN,
    MIN_PULL,
    OVERHEAD,
    PACKED,
    PULL,
    PUSHED,
    RAW,
    UNIT,
    WANT,
    Sizes,
    frame,
)
from messenger.protocols.records import CHUNK, PLACED, SEGMENT

from ..support import KIB, MIB, is_released, noise
from .pair import FAST, SEALS, WINDOW, End, settle, wire_bytes

GAVE_UP = Reason("channel_abandoned", "")
HEAD = struct.Struct("<HHIQQQ")
FIRST = PUSHED + 1
SIZE = 4 * UNIT
"""A large message that fits in a new rail's window."""


class Record(NamedTuple):
    kind: int
    number: int
    body: bytes
    unit: int = 0

    def __repr__(self):
        return f"<{self.kind} {self.number} {self.unit}: {len(self.body)} bytes>"


def parse(data):
    """The segments and chunks in what a plain rail carried."""
    found, start = [], 0
    while start < len(data):
        kind, unit, size, number, _, _ = HEAD.unpack_from(data, start)
        start += HEAD.size + size
        found.append(Record(kind, number, data[start - size : start], unit))
    return [record for record in found if record.kind in (SEGMENT, CHUNK)]


def fields(data, wanted):
    """Those of each frame of one kind."""
    found = []
    for record in parse(data):
        body = record.body if record.kind == SEGMENT and not record.unit else b""
        while body:
            kind, _, size = struct.unpack_from("<BQI", body)
            if kind == wanted:
                found.append(msgpack.unpackb(body[13 : 13 + size]))
            body = body[13 + size :]
    return found


def opened(kind="plain", shared=features.ALL, **options):
    a, b = End(True, kind, shared, **options), End(False, kind, shared, **options)
    a.core.open_channel("one", 0)
    deliver(a, b)
    return a, b


def deliver(a, b):
    """As `settle`, but until each has confirmed all that the other said."""
    said = settle(a, b)
    for end in a, b:
        end.core.request_acknowledgement()
    return said + settle(a, b)


def send(end, message, channel=1, kind=RAW, tag=0):
    assert end.core.try_send(channel, message, kind, tag)


def feed(end, *records, step=1 << 30):
    """They confirm and acknowledge nothing new."""
    confirmed = end.core._rails[1].confirmed
    for kind, number, body, unit in records:
        end.feed(HEAD.pack(kind, unit, len(body), number, confirmed, 0) + body, step)


def feed_frames(end, *frames):
    feed(end, Record(SEGMENT, end.core.count_segments() + 1, b"".join(frames)))


def has(end, *messages, channel=1):
    """Whether exactly these can be received. pytest would print all of a large one."""
    return end.received(channel) == list(messages)


def held(end):
    return end.core._reassembly.held


def finish_receiving_into(end, now):
    while end.core.release_buffer(1, now, force=True) is not Release.DONE:
        pass


# What is pushed


@pytest.mark.parametrize("kind", [*SEALS, *FAST, "writable"])
@pytest.mark.parametrize("size", [64 * KIB + 1, 200 * KIB])
def test_a_message_arrives_with_no_word_from_the_receiver(kind, size):
    a, b = opened(kind)
    send(a, noise(size))
    b.feed(a.output())
    assert has(b, noise(size))
    deliver(a, b)
    assert a.core.channel_status(1).acknowledged == 1


@pytest.mark.parametrize(
    ("kind", "shared", "size", "is_granted"),
    [
        ("plain", features.ALL, WINDOW - OVERHEAD, False),
        ("plain", features.ALL, WINDOW - OVERHEAD + 1, True),
        ("writable", features.ALL, MIN_PIN - 1, False),
        ("writable", features.ALL, MIN_PIN, True),
        ("plain", features.ALL & ~features.PUSH, SIZE, True),
        ("fast", features.ALL & ~features.PUSH, SIZE, True),
    ],
)
def test_what_still_waits_for_a_grant(kind, shared, size, is_granted):
    a, _ = opened(kind, shared, window=2 * MIN_PIN if kind == "writable" else WINDOW)
    send(a, bytes(size))
    said = a.output()
    assert (len(said) < 100) == is_granted
    assert (fields(said, ANNOUNCE) == [[0, RAW, [size]]]) == is_granted


def test_the_blocks_of_every_part_and_channel_share_one_count():
    a, b = opened(window=16 * MIB)
    a.core.open_channel("three", 0)
    parts = noise(10), noise(BLOCK + 1, 1), noise(64 * KIB, 2)
    send(a, [*map(memoryview, parts)], kind=PACKED, tag=7)
    send(a, noise(SIZE), channel=3)
    said = deliver(a, b)
    assert [each[3] - PUSHED for each in fields(said, ANNOUNCE)] == [4, 5]
    assert has(b, parts) and has(b, noise(SIZE), channel=3)
    assert a.seen(MessageReleased) == [MessageReleased(7)]


def test_the_bytes_of_the_new_frames_and_records():
    def little(number, width=8):
        return number.to_bytes(width, "little")

    a, b = opened()
    send(a, noise(SIZE))
    said = a.output()
    announcement = bytes.fromhex("05 0100000000000000 12000000 94 00 00 91ce00020000")
    assert parse(said)[0].body == announcement + bytes.fromhex("cf 4000000000000001")
    head = bytes.fromhex("0100 0200 00000100 0100000000000040")
    assert said[-64 * KIB - 32 :][:16] == head
    b.feed(said)
    b.core.try_receive(1, memoryview(bytearray(SIZE)))
    done = bytes.fromhex("07 0100000000000000 0a000000 91 cf4000000000000001")
    assert parse(b.output())[0].body == done + bytes.fromhex("0e 0100000000000000 02000000 91c3")

    a, _ = opened("fast")
    send(a, noise(SIZE), kind=PACKED)
    said = a.output()
    assert said[:16] == little(SEGMENT, 2) + little(2 * 1 + PACKED, 2) + little(SIZE, 4) + little(2)
    assert said[32:] == noise(SIZE)


# Chunks that overtake their announcement


def pushed(a, data):
    send(a, data)
    announcement, *chunks = parse(a.output())
    return announcement, chunks


def test_early_chunks_are_held_until_their_announcement():
    a, b = opened()
    announcement, chunks = pushed(a, noise(SIZE))
    feed(b, *reversed(chunks))
    assert held(b) >= SIZE and has(b)
    feed(b, announcement)
    assert not held(b) and has(b, noise(SIZE))


def test_an_announcement_releases_only_its_own_chunks():
    _, b = opened()
    feed(b, *[Record(CHUNK, FIRST + number, noise(SIZE, number)) for number in (0, 1)])
    for number in 0, 1:
        assert held(b)
        feed_frames(b, frame(ANNOUNCE, 1, number, RAW, [SIZE], FIRST + number))
        assert has(b, noise(SIZE, number))


@pytest.mark.parametrize("is_finished", [False, True])
def test_early_chunks_for_a_closed_channel_are_let_go(is_finished):
    a, b = opened()
    b.core.close_channel(1)
    if is_finished:
        deliver(b, a)
    assert b.core.count_channels() == (not is_finished)
    feed(b, Record(CHUNK, FIRST, bytes(UNIT)))
    assert held(b)
    feed_frames(b, frame(ANNOUNCE, 1, 0, RAW, [SIZE], FIRST))
    feed(b, Record(CHUNK, FIRST, bytes(UNIT), 1))
    assert not held(b) and has(b)


def test_copies_of_early_chunks_take_no_more_room_however_they_are_cut():
    _, b = opened()
    feed(b, Record(CHUNK, FIRST, bytes(SIZE)))
    once = held(b)
    feed(b, *[Record(CHUNK, FIRST, bytes(SIZE - unit * UNIT), unit) for unit in range(4)])
    assert held(b) == once


@pytest.mark.parametrize("segments", [0, 16])
def test_early_chunks_and_early_segments_share_one_bound(segments):
    _, b = opened()
    feed(b, *[Record(SEGMENT, 10 + number, bytes(MIB)) for number in range(segments)])
    for number in range(MAX_HELD // MIB - 1 - segments):
        feed(b, Record(CHUNK, FIRST + number, bytes(MIB)))
    with pytest.raises(ProtocolError, match="too far ahead"):
        feed(b, Record(CHUNK, FIRST + 100, bytes(MIB)))


def test_a_sender_whose_announcement_is_late_stops_within_that_bound():
    a, b = opened(window=64 * MIB)
    for channel in 1, a.core.open_channel("three", 0), a.core.open_channel("five", 0):
        send(a, bytes(12 * MIB), channel)
    late, *chunks = parse(a.output())
    feed(b, late._replace(number=1), *chunks)
    settle(b, a)  # the rail's records are all confirmed, but that segment is not acknowledged
    assert SEND_AHEAD // 2 < held(b) < SEND_AHEAD + BLOCK


@settings(max_examples=60)
@given(
    cuts=st.lists(st.tuples(st.integers(0, 5), st.integers(1, 6)), max_size=6),
    step=st.sampled_from([5000, MIB]),
    data=st.data(),
)
def test_chunks_may_come_in_any_order_twice_and_cut_anew(cuts, step, data):
    a, b = opened()
    message = noise(5 * UNIT + 7)
    announcement, chunks = pushed(a, message)
    copies = [Record(CHUNK, FIRST, message[at * UNIT :][: count * UNIT], at) for at, count in cuts]
    feed(b, *data.draw(st.permutations([announcement, announcement, *chunks, *copies])), step=step)
    assert has(b, message) and not held(b)
    assert fields(b.output(), DONE) == [[FIRST]]


def replace_rail(*ends, kind):
    for end in ends:
        end.core.drop_rail(1, Reason("link_reset", ""), 0)
        end.core.add_rail(2, (SEALS | FAST)[kind], 1, 0, rtt=0.001)


def converse_on_the_new_rail(a, b):
    """Return what `a` said."""
    said = b""
    for _ in range(20):
        for source, target in (a, b), (b, a):
            while record := source.core.next_record(0):
                data = wire_bytes(record[1])
                said += data if source is a else b""
                while data:
                    room = target.core.receive_buffer(2)
                    count = min(len(room), len(data))
                    room[:count], data = data[:count], data[count:]
                    target.core.receive_data(2, count, 0)
    return said


@pytest.mark.parametrize("arrived", [0, 100, 600 * KIB])
def test_what_a_lost_rail_held_is_pushed_again_in_smaller_chunks(arrived):
    a, b = opened("fast")
    send(a, noise(900 * KIB))
    b.feed(a.output()[:arrived])
    replace_rail(a, b, kind="plain")
    said = converse_on_the_new_rail(a, b)
    assert len(parse(said)[1].body) == 64 * KIB
    assert has(b, noise(900 * KIB)) and a.core.channel_status(1).acknowledged == 1


# Ending in the middle of a message


def test_stop_drops_what_is_unsent_and_lets_go_of_the_memory():
    a, b = opened()
    buffers = [bytearray(600 * KIB), bytearray(SIZE)]
    for tag, buffer in enumerate(buffers, 1):
        send(a, [memoryview(buffer)], tag=tag)
    b.feed(a.output())
    b.core.close_channel(1)
    assert not [record for record in parse(deliver(b, a)) if record.kind == CHUNK]
    assert sorted(event.tag for event in a.seen(MessageReleased)) == [1, 2]
    assert all(map(is_released, buffers))
    assert b.core.rail_statuses()[1].bytes_received < 600 * KIB
    assert not a.core.count_channels() and not b.core.count_channels()
    assert a.core.channel_status(1).acknowledged == 0


def test_chunks_that_follow_a_stop_are_ignored_and_other_channels_go_on():
    a, b = opened()
    send(a, noise(SIZE))
    said = a.output()
    b.feed(said[:-1000])
    b.core.close_channel(1)
    b.feed(said[-1000:])
    back = b.output()
    assert not fields(back, DONE)
    a.feed(back)
    send(a, noise(SIZE, 1), a.core.open_channel("three", 0))
    deliver(a, b)
    assert has(b, noise(SIZE, 1), channel=3)


def test_a_reset_keeps_only_the_messages_before_the_one_that_it_cuts():
    a, b = opened()
    for message in b"before", bytes(900 * KIB), b"after":
        send(a, message)
    b.feed(a.output())
    a.core.close_channel(1, GAVE_UP)
    deliver(a, b)
    status = b.core.channel_status(1)
    assert has(b, b"before") and (status.receiving, status.failure) == (
        ReceiveState.FAILED,
        GAVE_UP,
    )
    assert not b.core._reassembly._blocks and not a.core.count_channels()


def test_a_clean_end_that_overtakes_the_chunks_loses_nothing():
    a, b = opened()
    send(a, noise(900 * KIB))
    a.core.close_channel(1)
    deliver(a, b)
    assert has(b, noise(900 * KIB)) and b.core.channel_status(1).failure is None


# PULL


def pulling(**options):
    a, b = opened(**options)
    buffer = memoryview(bytearray(WINDOW))
    for _ in range(2):
        assert b.core.try_receive(1, buffer) is None
    assert fields(deliver(b, a), PULL) == [[True]]
    return a, b, buffer


@pytest.mark.parametrize("kind", ["plain", "fast"])
def test_a_message_waits_for_the_buffer_of_a_receiver_that_pulls(kind):
    a, b, buffer = pulling(kind=kind)
    send(a, noise(MIN_PULL))
    assert len(deliver(a, b)) < KIB
    assert b.core.try_receive(1, buffer) is None
    deliver(b, a)
    assert b.core.try_receive(1, buffer) == b"" and buffer[:MIN_PULL] == noise(MIN_PULL)


@pytest.mark.parametrize(("size", "rtt"), [(MIN_PULL - 1, 0.001), (MIN_PULL, 0.05)])
def test_a_pull_is_not_heeded_where_a_copy_costs_less_than_a_round_trip(size, rtt):
    a = End(True, "fast", features.ALL, rtt=rtt)
    a.core.open_channel("one", 0)
    feed_frames(a, frame(PULL, 1, True))
    send(a, noise(size))
    assert len(a.output()) > size


@pytest.mark.parametrize("by_receiving", [False, True])
def test_pushing_resumes_once_the_receiver_brings_no_buffer(by_receiving):
    a, b, _ = pulling()
    finish_receiving_into(b, 0)
    send(a, noise(MIN_PULL))
    deliver(a, b)
    if by_receiving:
        assert has(b)
    else:
        b.core.tick(0.3, 1)
    assert fields(deliver(b, a), PULL) == [[False]] and has(b, noise(MIN_PULL))
    send(a, noise(MIN_PULL))
    assert len(a.output()) > 64 * KIB


def test_a_peer_without_the_feature_is_sent_no_pull():
    _, b = opened(shared=features.ALL & ~features.PUSH)
    b.core.try_receive(1, memoryview(bytearray(WINDOW)))
    assert not parse(b.output())


# Segments that are one message


def test_whole_messages_keep_their_place_and_kind_among_others():
    a, b = opened("fast", window=4 * MIB)
    whole, cut = noise(MAX_WHOLE), noise(MAX_WHOLE + 1)
    for message, kind in (b"1", RAW), (whole, RAW), (whole, PACKED), (b"2", RAW), (cut, RAW):
        send(a, message, kind=kind)
    said = deliver(a, b)
    assert [record.unit for record in parse(said) if record.kind == SEGMENT][:4] == [0, 2, 3, 0]
    assert fields(said, ANNOUNCE) == [[4, RAW, [MAX_WHOLE + 1], FIRST]]
    assert has(b, b"1", whole, (whole,), b"2", cut)
    assert a.core.channel_status(1).acknowledged == 5


def test_whole_messages_may_come_out_of_order_and_twice():
    a, b = opened("fast")
    messages = [noise(SIZE, seed) for seed in range(3)]
    for message, kind in zip(messages, (RAW, PACKED, RAW), strict=True):
        send(a, message, kind=kind)
    first, second, third = parse(a.output())
    feed(b, third, second, third)
    assert has(b)
    feed(b, first, second, first)
    assert has(b, messages[0], (messages[1],), messages[2])


def test_a_whole_message_is_sent_again_after_its_rail_is_lost():
    a, b = opened("fast")
    send(a, noise(SIZE), kind=PACKED)
    b.feed(a.output()[:-1])
    replace_rail(a, b, kind="plain")
    converse_on_the_new_rail(a, b)
    assert has(b, (noise(SIZE),))


def test_whole_messages_are_held_to_the_window():
    a, b = opened("fast")
    send(a, bytes(MAX_WHOLE))
    assert not a.core.try_send(1, bytes(MAX_WHOLE), RAW, 0)
    deliver(a, b)
    assert has(b, bytes(MAX_WHOLE))
    deliver(b, a)
    assert a.core.channel_status(1).credit == WINDOW


@pytest.mark.parametrize(("channel", "is_whole"), [((1 << 15) - 1, True), (1 << 15, False)])
def test_only_a_channel_that_a_header_can_name_sends_whole_messages(channel, is_whole):
    outbound, push = Outbound(channel, 0, Sizes.within(MIB, MIB), deque(), deque()), PushPolicy()
    push.choose(opened("fast")[0].core._striper.carriers)
    assert outbound.commit(bytes(SIZE), RAW, 0, push)
    assert outbound.needs_own_segment() == is_whole


# Malformed uses


def announce(last, size=SIZE):
    return frame(ANNOUNCE, 1, 0, RAW, [size], last)


def segment(*frames):
    return Record(SEGMENT, 2, b"".join(frames))


MALFORMED = {
    "a block numbered as a grant": [segment(announce(1))],
    "the number between the two": [segment(announce(PUSHED))],
    "a block numbered too high": [segment(announce(PUSHED + MAX_COUNT))],
    "a block that is no integer": [segment(announce(float(FIRST + 4095)))],
    "a block that is nil": [segment(announce(None))],
    "one number twice": [segment(announce(FIRST), announce(FIRST))],
    "numbers that go back": [segment(announce(FIRST + 1), announce(FIRST))],
    "too few numbers for its parts": [segment(frame(ANNOUNCE, 1, 0, PACKED, [SIZE] * 2, FIRST))],
    "a message larger than the window": [segment(announce(FIRST, WINDOW))],
    "messages past the window": [segment(*[announce(FIRST + n, WINDOW // 2) for n in (0, 1)])],
    "a chunk outside its block": [segment(announce(FIRST)), Record(CHUNK, FIRST, bytes(UNIT), 4)],
    "an early one outside": [Record(CHUNK, FIRST, bytes(UNIT), 4), segment(announce(FIRST))],
    "an early one cut short": [Record(CHUNK, FIRST, bytes(10)), segment(announce(FIRST))],
    "a chunk with the number between": [Record(CHUNK, PUSHED, bytes(UNIT))],
    "a remote write": [segment(announce(FIRST)), Record(PLACED, FIRST, UNIT.to_bytes(4, "little"))],
    "a pull that is no bool": [segment(frame(PULL, 1, 1))],
    "an empty pull": [segment(frame(PULL, 1))],
    "a whole message over the limit": [Record(SEGMENT, 2, bytes(MAX_WHOLE + 1), 2)],
    "whole messages past the window": [Record(SEGMENT, n, bytes(MAX_WHOLE), 2) for n in (2, 3)],
    "a whole message on no channel": [Record(SEGMENT, 2, bytes(SIZE), 1)],
    "a whole message on an unopened channel": [Record(SEGMENT, 2, bytes(SIZE), 6)],
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_receiver_refuses(name):
    _, b = opened()
    with pytest.raises(ProtocolError):
        feed(b, *MALFORMED[name])


@pytest.mark.parametrize(
    "answer",
    [frame(GRANT, 1, 1, 0, ()), frame(GRANT, 1, FIRST + 1, 1, ()), frame(DONE, 1, FIRST)],
    ids=["a grant of what is pushed", "a grant numbered as a push", "done before it was sent"],
)
def test_a_sender_refuses(answer):
    a, _ = opened()
    send(a, bytes(900 * KIB))
    send(a, bytes(2 * WINDOW))
    a.output()
    with pytest.raises(ProtocolError):
        feed_frames(a, answer)


def test_a_peer_without_the_feature_may_not_push():
    _, b = opened(shared=features.ALL & ~features.PUSH)
    with pytest.raises(ProtocolError):
        feed(b, segment(announce(FIRST)), Record(CHUNK, FIRST, bytes(UNIT)))


def test_a_large_message_that_leaves_no_room_for_its_like_asks_for_credit_in_its_own_segment():
    a, _ = opened()
    send(a, [memoryview(bytes(WINDOW // 2))])
    data = a.output()
    assert fields(data, WANT) == [[2 * OVERHEAD]] and fields(data, ANNOUNCE)
    assert [record.kind for record in parse(data)].count(SEGMENT) == 1


@pytest.mark.parametrize("size", [KIB, 16 * KIB, 256 * KIB], ids=["batched", "framed", "whole"])
def test_queued_messages_give_the_garbage_collector_no_work(size):
    """They live long enough to bring on full collections, whose cost grows with the peers."""
    window, push, message = 64 * MIB, PushPolicy(), bytes(size)
    push.always = push.unless_pulled = push.whole = MAX_WHOLE
    outbound = Outbound(1, 0, Sizes.within(window, window), deque(), deque())
    gc.collect()
    gc.disable()
    try:
        while outbound.commit(message, RAW, 0, push):
            pass
        tracked = len(gc.get_objects(0))
    finally:
        gc.enable()
    assert outbound.sent == window // (size + OVERHEAD)
    assert tracked < 10
