"""Whatever a peer sends, in whatever state, the only error is ProtocolError."""

import struct
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import msgpack
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import messenger
from messenger._bytes import check_msgpack, frame_head
from messenger._driver.codec import Codec
from messenger._pieces import address_of, unpack_pieces
from messenger.protocols import features, frames, records
from messenger.protocols.connection import (
    ChannelFinished,
    ChannelOpened,
    Ended,
    JobEnded,
    LoanEnded,
    MessageReleased,
    RailDropped,
    ReceiveState,
    SendState,
    SourceReleased,
    transfers,
)
from messenger.protocols.connection.channels import ChannelTable
from messenger.protocols.connection.inbound import Inbound, Incoming
from messenger.protocols.connection.outbound import Outbound
from messenger.protocols.connection.reassembly import Reassembly
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.shares import MARK
from messenger.testing import strategies

from ..support import is_released, noise
from .pair import HELLO, SEALS, TRANSPORTS, WINDOW, End, pieces, settle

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
STATES = ["new", "open", "announced", "granted", "landing", "ended", "closed"]
BIG = noise(300_000)  # enough to be lent
TAG = 9


@st.composite
def mutations(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, min(len(data), 600)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def ends_in(state, kind="writable"):
    """Two ends with traffic under way in both directions, stopped at some point of it."""
    a, b = End(True, kind), End(False, kind)
    stage = STATES.index(state)
    for end in a, b:
        end.source = bytearray(BIG)
    if stage >= 1:
        a.core.open_channel("one", 0)
        settle(a, b)
    if stage >= 2:
        for end in a, b:
            assert end.core.try_send(1, b"small", frames.RAW, 0)
            assert end.core.try_send(1, [memoryview(end.source)], frames.RAW, TAG)
    for _ in range(min(stage - 2, 2)):
        b.feed(a.output())
        a.feed(b.output() if stage > 3 else b"")
    if stage == 5:
        a.core.end_channel(1)
        settle(a, b)
    if stage == 6:
        b.core.close_channel(1)
    return a, b


def held(end, channel):
    """What a channel's unread messages take of its window."""
    sizes = [
        item.size if isinstance(item, Incoming) else len(item[0] if type(item) is tuple else item)
        for item in end.core._held[channel].inbound.inbox
    ]
    return sum(frames.cost_of(size, WINDOW) for size in sizes)


def survives(end, data):
    """The listener may refuse the data. Either way it must write, tick and end in good order."""
    with suppress(ProtocolError):
        end.feed(data)
        end.output()
        end.core.tick(0.01, 1)
    channels = [event.channel for event in end.seen(ChannelOpened)]
    for channel in channels:
        assert held(end, channel) <= WINDOW, "the window was overrun"

    end.core.end(Reason("protocol_error", ""), 0)
    assert sorted(each.channel for each in end.seen(ChannelFinished)) == channels, "not finished"
    # The end releases all the rest. To release one twice, or one unknown, would fail the driver.
    assert Counter(each.block for each in end.seen(LoanEnded)) <= Counter(end.lent)
    assert [each.tag for each in end.seen(MessageReleased)] in ([], [TAG])
    assert {each.source for each in end.seen(SourceReleased)} <= {w.source for w in end.writes}
    assert not end.core._reassembly._blocks, "a block is still open"
    end.writes.clear()
    assert is_released(end.source), "a buffer is still held"
    assert end.seen(Ended) == end.events[-1:] and not end.output()
    for channel in channels:
        end.received(channel)
        status = end.core.channel_status(channel)
        waits = end.core.unread(channel) or status.receiving is ReceiveState.OPEN
        assert not waits and status.sending is not SendState.OPEN, "a call would wait for ever"


def record(end, kind, number, body, unit=0, confirmed=None, acknowledged=0):
    confirmed = end.core._rails[1].confirmed if confirmed is None else confirmed
    return struct.pack("<HHIQQQ", kind, unit, len(body), number, confirmed, acknowledged) + body


def next_segment(end, body):
    return record(end, records.SEGMENT, end.core._segments_in.delivered + 1, body)


def raw_frame(kind, payload):
    return frame_head(kind, 1, len(payload)) + payload


SOUND = {
    "empty": raw_frame(frames.RAW, b""),
    "raw": raw_frame(frames.RAW, bytes(60_000)),
    "packed": raw_frame(frames.PACKED, bytes(60_000)),
    "batch": raw_frame(frames.BATCH, frames.pack([b""] * 4000)),
} | {
    f"{size} announced": frames.frame(frames.ANNOUNCE, 1, 0, frames.RAW, [size])
    for size in (100_000, WINDOW // 2, 2 * WINDOW)
}
FLOODS = st.lists(st.tuples(st.sampled_from(list(SOUND)), st.integers(1, 20)), max_size=3)


def flood(**options):
    @settings(max_examples=100, **options)
    @given(st.sampled_from(STATES), FLOODS)
    def run(state, some):
        _, b = ends_in(state)
        survives(b, next_segment(b, b"".join(SOUND[name] * count for name, count in some)))

    run()


@pytest.mark.hypothesis
def test_floods_of_sound_messages():
    flood()


def keep_open(self, reason):
    self._unfinished.clear()


@pytest.mark.hypothesis
@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "complaint"),
    [
        (Inbound, "_admit", lambda self, cost: self.state is ReceiveState.OPEN, "overrun"),
        (ChannelTable, "abandon", lambda self, *_, **__: self.active.clear(), "not finished"),
        (Reassembly, "clear", lambda self: None, "still open"),
        (Outbound, "abandon", Outbound._stop, "still held"),
        (Inbound, "stop", keep_open, "for ever"),
    ],
)
def test_the_checks_can_fail(monkeypatch, owner, name, sabotage, complaint):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=complaint):
        flood(phases=[Phase.generate], report_multiple_bugs=False)


@settings(max_examples=400)
@given(st.sampled_from(STATES), st.lists(strategies.frames(), max_size=5), st.binary(max_size=20))
def test_any_frames(state, some, tail):
    _, b = ends_in(state)
    survives(b, next_segment(b, b"".join(some) + tail))


@settings(max_examples=300)
@given(st.sampled_from(STATES), st.integers(0, 15), st.lists(VALUES, max_size=4))
def test_frames_with_any_fields(state, kind, fields):
    _, b = ends_in(state)
    survives(b, next_segment(b, frames.frame(kind, 1, *fields)))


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
@given(st.sampled_from(STATES), st.sampled_from(list(TRANSPORTS)), st.data())
def test_mutated_and_arbitrary_bytes(state, seal, data):
    a, b = ends_in(state, seal)
    survives(b, data.draw(mutations(a.output()) | st.binary(max_size=200)))


AREA = 2 * frames.UNIT  # enough to be lent
# Each area is filled with its letter, and "." is no part of any. "x" is a share that has ended.
AREAS = b".r.w.b.x.i.o."
SHARES = {b"r": "r", b"w": "w", b"b": "rw", b"x": "rw"}
MAY_CHANGE, MAY_LEAVE = b"wbi", b"rbo!"  # the peer writes only "!"


def in_transfers(kind):
    """A listener with shares, and with parts 2 and 4, which read into "i" and write from "o"."""
    b = End(False, kind, features.ALL)
    b.source = bytearray(b"".join(bytes([letter]) * AREA for letter in AREAS))

    def area(letter):
        return memoryview(b.source)[AREAS.index(letter) * AREA :][:AREA]

    b.jobs = [b.core.share(token, area(token), access) for token, access in SHARES.items()]
    b.core.stop_job(b.jobs[-1], 0, force=False)
    for letter in b"i", b"o":
        here, there = pieces(area(letter), (0, AREA)), pieces(None, (0, AREA))
        b.jobs.append(b.core.transfer(b"theirs", here, there, read=letter == b"i"))
    b.output()
    return b


def mostly(likely, unlikely):
    """Most frames must be sound, or few stories would get past their first."""
    return st.integers(0, 15).flatmap(lambda n: unlikely if n == 15 else likely)


def packed(layout, *fields):
    return st.tuples(*fields).map(lambda values: struct.pack(layout, *values))


EDGES = mostly(st.sampled_from([0, 1, AREA, AREA - 1, AREA + 1]), NUMBERS | st.just(2**63 - 1))
RUNS = st.sampled_from([(0, AREA), (AREA - 1, 1), (1, AREA)]) | st.tuples(EDGES, EDGES)
PIECES = mostly(
    st.lists(RUNS.map(lambda run: struct.pack("<QQ", *run)), min_size=1, max_size=2).map(b"".join),
    st.binary(max_size=20) | st.just(struct.pack("<QQ", 0, AREA) * 65),
)
TARGETS = packed("<QII", NUMBERS, st.just(7), st.just(AREA) | st.integers(0, 2**32 - 1))
LOANS = mostly(st.just([]), st.lists(st.tuples(NUMBERS, TARGETS) | VALUES, max_size=2))
PARTS, BLOCKS = mostly(st.integers(1, 5), NUMBERS), mostly(st.integers(1, 3), NUMBERS)
TOKENS, REASONS = st.sampled_from([*SHARES, b"?"]), mostly(st.just(["code", "why", ""]), VALUES)
NEW = mostly(st.none(), NUMBERS)  # None is the peer's next part
TRANSFER_STEPS = mostly(
    st.one_of(
        st.tuples(st.just(frames.READ), BLOCKS, NEW, LOANS, TOKENS, PIECES),
        st.tuples(st.just(frames.WRITE), NEW, TOKENS, PIECES),
        st.tuples(st.just("chunk"), BLOCKS, st.sampled_from([(0, AREA), (1, AREA // 2), (0, 1)])),
        st.tuples(st.just(frames.GRANT), BLOCKS, mostly(st.just(4), PARTS), LOANS),
        st.tuples(st.sampled_from([frames.DONE, frames.STOP, frames.RESET]), PARTS, REASONS),
        st.tuples(st.just("placed"), BLOCKS, st.tuples(st.integers(0, 2), EDGES)),
        st.tuples(st.just("stop"), st.integers(0, 5), st.booleans()),
    ),
    st.tuples(st.integers(0, 17), VALUES, VALUES, VALUES, VALUES, VALUES).flatmap(
        lambda step: st.integers(1, 6).map(lambda count: step[:count])
    ),
)


def take_step(b, step, part):
    match step:
        case "stop", job, force:
            b.core.stop_job(b.jobs[job], 0, force=force)
        case "chunk", block, (unit, size):
            b.feed(record(b, records.CHUNK, block, b"!" * size, unit))
        case "placed", block, (unit, size):
            b.feed(record(b, records.PLACED, block, struct.pack("<I", size % 2**32), unit))
        case kind, *fields:
            fields = [part if field is None else field for field in fields]
            b.feed(next_segment(b, frames.frame(kind, frames.TRANSFERS, *fields)))


def chunks_in(data):
    while data:
        kind, _, size = struct.unpack_from("<HHI", data)
        if kind == records.CHUNK:
            yield data[32 : 32 + size]
        data = data[32 + size :]


def fuzz_transfers(**options):
    @settings(max_examples=300, **options)
    @given(st.sampled_from(["writable", "plain"]), st.lists(TRANSFER_STEPS, min_size=3, max_size=8))
    def run(kind, steps):
        b = in_transfers(kind)
        with suppress(ProtocolError):
            for number, step in enumerate(steps):
                if b.core.rail_statuses():
                    take_step(b, step, 2 * number + 1)
                for chunk in chunks_in(b.output()):
                    assert not chunk.translate(None, MAY_LEAVE), "what is not shared was read"
        for number, letter in enumerate(AREAS):
            is_same = b.source.count(letter, number * AREA, (number + 1) * AREA) == AREA
            assert is_same or letter in MAY_CHANGE, "what is not shared was written"
        assert Counter(each.job for each in b.seen(JobEnded)) <= Counter(b.jobs)
        survives(b, b"")

    run()


@pytest.mark.hypothesis
def test_any_transfer_frames():
    fuzz_transfers()


def overrun(memory, where):
    """As if each share were a byte longer."""
    whole = memoryview(memory.obj)
    return unpack_pieces(whole[address_of(memory) - address_of(whole) :][: AREA + 1], where)


def share_all(self, token, memory, access, share=transfers.TransferTable.share):
    return share(self, token, memory, "rw")


@pytest.mark.hypothesis
@pytest.mark.parametrize(
    ("owner", "name", "sabotage"),
    [(transfers, "unpack_pieces", overrun), (transfers.TransferTable, "share", share_all)],
    ids=["bounds", "access"],
)
def test_the_checks_of_transfers_can_fail(monkeypatch, owner, name, sabotage):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match="not shared"):
        fuzz_transfers(phases=[Phase.generate], report_multiple_bugs=False)


ONE_BYTE = struct.pack("<QQ", 0, 1)


def ask(kind, part, where=ONE_BYTE, loans=()):
    fields = (1, part, loans) if kind == frames.READ else (part,)
    return frames.frame(kind, frames.TRANSFERS, *fields, b"b", where)


def on_transfers(kind, *fields):
    return frames.frame(kind, frames.TRANSFERS, *fields)


MALFORMED = {
    "our own number": (ask(frames.READ, 6), "out of turn"),
    "a number in use": (ask(frames.WRITE, 1) * 2, "out of turn"),
    "too many": (b"".join(ask(frames.WRITE, n) for n in range(1, 514, 2)), "too many"),
    "half a piece": (ask(frames.WRITE, 1, bytes(8)), "cut short"),
    "no bytes": (ask(frames.WRITE, 1, bytes(16)), "over the limit"),
    "too large": (ask(frames.READ, 1, struct.pack("<QQ", 0, AREA) * 65), "over the limit"),
    "too many pieces": (ask(frames.READ, 1, ONE_BYTE * 2049), "over the limit"),
    "a loan of another size": (ask(frames.READ, 1, loans=[[1, bytes(16)]]), "malformed loan"),
    "two grants": (on_transfers(frames.GRANT, 1, 4, []) * 2, "not announced"),
    "a grant for a read": (on_transfers(frames.GRANT, 1, 2, []), "direction"),
    "done before it is sent": (on_transfers(frames.DONE, 4), "not sent"),
    "a channel's frame": (on_transfers(frames.EOF), "malformed frame"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_transfer_is_refused(name):
    b, (body, complaint) = in_transfers("writable"), MALFORMED[name]
    with pytest.raises(ProtocolError, match=complaint):
        b.feed(next_segment(b, body))


def test_transfers_are_refused_unless_both_ends_have_them():
    _, b = ends_in("open")
    with pytest.raises(ProtocolError, match="channel 0"):
        b.feed(next_segment(b, ask(frames.READ, 1)))


@given(st.binary(max_size=30) | packed("<16xQB", NUMBERS, st.integers(0, 3)))
def test_any_handle_is_sound_or_a_decode_error(fields):
    codec = Codec(replace(HELLO, features=features.ALL), lambda handle: handle)
    with suppress(messenger.DecodeError):
        handle = codec.decode([msgpack.packb(msgpack.ExtType(127, MARK + fields))])
        assert (MARK + fields).startswith(handle.to_wire()) and handle.size < frames.MAX_COUNT


@pytest.mark.parametrize("seal", ["checksum", "cipher"])
def test_no_damaged_byte_is_delivered(seal):
    a, _ = ends_in("announced", seal)
    for at in range(len(a.output())):
        a, b = ends_in("announced", seal)
        data = bytearray(a.output())
        data[at] ^= 0x10
        b.feed(data)
        assert b.seen(RailDropped) and not b.core.unread(1)


@pytest.mark.parametrize("seal", SEALS)
@pytest.mark.parametrize("step", [7, 4099, 1 << 30])
def test_the_stream_may_be_cut_anywhere(seal, step):
    a, b = ends_in("announced", seal)
    settle(a, b, step)
    assert b.received(1) == [b"small", BIG]


def test_a_peer_cannot_send_past_the_window():
    _, b = ends_in("open")
    frame = frame_head(frames.RAW, 1, 60_000) + bytes(60_000)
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
    a.core.try_send(1, data, frames.RAW, 0)
    b.feed(a.output())
    chunk = record(b, records.CHUNK, 1, data)
    b.feed(chunk + chunk[:1000])
    (message,) = b.received(1)
    assert message == data
    b.feed(bytes(len(chunk) - 1000))  # the copy no longer lands in the message
    assert message == data
