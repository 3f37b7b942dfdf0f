"""The core through its interface alone: closing, memory, and transports that it has never met."""

from dataclasses import replace

import pytest

from messenger.protocols.connection import (
    REVOKED,
    TARGET,
    ChannelFinished,
    ChannelReady,
    ConnectionState,
    Ended,
    LoanEnded,
    LoanWanted,
    MessageReleased,
    RailDropped,
    ReceiveState,
    Release,
    SendState,
    SourceReleased,
    states,
)
from messenger.protocols.errors import Reason
from messenger.protocols.frames import RAW
from messenger.protocols.transport import Traits
from messenger.transports.traits import RDMA

from ..support import MIB, noise
from .pair import WINDOW, End, settle, wire_bytes

GAVE_UP = Reason("channel_abandoned", "")


def opened(kind="plain"):
    a, b = End(True, kind), End(False, kind)
    a.core.open_channel("one", 0)
    settle(a, b)
    return a, b


def halves(end):
    status = end.core.channel_status(1)
    return status.sending, status.receiving


@pytest.mark.parametrize("table", [states.CONNECTION, states.SENDING, states.RECEIVING])
def test_a_table_reaches_every_state_and_never_goes_back(table):
    order = list(type(next(iter(table))))
    assert list(table) == order
    assert {order[0], *(after for row in table.values() for after in row.values())} == set(order)
    for state, row in table.items():
        assert all(order.index(after) > order.index(state) for after in row.values())


def test_a_channel_closes_cleanly():
    a, b = opened()
    a.core.try_send(1, b"last", RAW, 0)
    a.core.close_channel(1)
    assert halves(a) == (SendState.ENDED, ReceiveState.CLOSED)
    assert not a.core.try_send(1, b"too late", RAW, 0)
    a.core.request_acknowledgement()
    settle(a, b)
    assert halves(b) == (SendState.STOPPED, ReceiveState.ENDED) and b.received(1) == [b"last"]
    assert b.seen(ChannelFinished) and not b.core.count_channels()


@pytest.mark.parametrize("eof_first", [False, True])
def test_an_abandoned_channel_never_looks_whole(eof_first):
    a, b = opened()
    a.core.try_send(1, b"whole", RAW, 0)
    a.core.try_send(1, bytes(2 * WINDOW), RAW, 0)
    if eof_first:
        a.core.end_channel(1)
    a.core.close_channel(1, GAVE_UP)
    assert halves(a)[0] is SendState.RESET
    settle(a, b)
    assert b.received(1) == [b"whole"] and b.core.channel_status(1).failure == GAVE_UP
    assert (halves(a)[0], halves(b)[1]) == (SendState.DONE, ReceiveState.FAILED)


def test_a_connection_closes_cleanly_and_refuses_channels_meanwhile():
    a, b = opened()
    a.core.close()
    late = b.core.open_channel("late", 0)
    settle(a, b)
    assert a.core.state is ConnectionState.CLOSING
    assert b.core.channel_status(late).stop_reason.code == "channel_closed"
    a.core.finish_close()
    assert a.core.state is ConnectionState.CLOSE_SENT
    settle(a, b)
    a.feed(b.seen(Ended)[0].last[0].data)
    assert (a.core.state, b.core.state) == (ConnectionState.CLOSED, ConnectionState.ENDED)
    assert a.core.reason.code == b.core.reason.code == "closed"


def test_only_a_receiver_that_sleeps_is_woken_for_a_message():
    a, b = opened()
    for watching in False, True, False:
        b.events.clear()
        if watching:
            b.core.watch_input(1)
        a.core.try_send(1, b"message", RAW, 0)
        settle(a, b)
        assert bool(b.seen(ChannelReady)) == watching


def test_the_window_holds_as_much_however_it_is_batched():
    a, b = opened()
    sent = 0
    while a.core.try_send(1, bytes(904), RAW, 0):
        sent += 1
        assert a.core.channel_status(1).credit == WINDOW - 1000 * sent
        if sent % 97 == 0:
            settle(a, b)
    assert sent == WINDOW // 1000


def test_memory_is_lent_and_released_by_events():
    a, b = opened("writable")
    data = noise(MIB // 2)
    a.core.try_send(1, [memoryview(data)], RAW, 5)
    b.handle_events = lambda: b.events.extend(iter(b.core.next_event, None))  # a slow card
    b.feed(a.output())
    (wanted,) = b.seen(LoanWanted)
    a.feed(b.output())
    assert a.core.next_record(0) is None  # there is no grant until the peer can write
    b.core.lend(wanted.block, targets := TARGET.pack(4096, 7, len(data)), 0)
    a.feed(b.output())
    ((_, _, tag, write),) = iter(lambda: a.core.next_record(0), None)
    assert (tag, write.targets, write.size) == (5, targets, len(data))
    wanted.pieces[:] = write.block.gather()  # as a card would
    b.feed(write.notice)
    assert b.seen(LoanEnded) and b.received(1) == []  # nor a message until it no longer can
    b.core.on_loan_returned(wanted.block, 0)
    assert b.received(1) == [data]
    assert not a.seen(MessageReleased)
    a.feed(b.output())
    assert a.seen(SourceReleased | MessageReleased) == [
        SourceReleased(write.source, True),
        MessageReleased(5),
    ]


def test_a_lent_buffer_is_copied_only_after_its_loan_has_been_taken_back():
    a, b = opened("writable")
    data, buffer = noise(2 * WINDOW), bytearray(2 * WINDOW)
    a.core.try_send(1, data, RAW, 0)
    b.feed(a.output())
    assert b.core.try_receive(1, memoryview(buffer)) is None
    a.feed(b.output())
    b.feed(a.core.next_record(0)[3].notice)
    assert b.core.release_buffer(1, 0, force=False) is Release.LENT
    assert b.core.release_buffer(1, 0, force=True) is Release.AGAIN
    buffer[:MIB] = data[:MIB]
    assert b.core.release_buffer(1, 0, force=False) is Release.LENT
    assert b.seen(LoanEnded) and b.seen(RailDropped)[0].reason.code == "revoked"
    assert b.core.release_buffer(1, 0, force=True) is Release.DONE
    buffer[:] = bytes(len(buffer))
    a.core.drop_rail(1, REVOKED, 0)
    for end in a, b:
        end.rail = 2
        end.core.add_rail(2, RDMA, 1, 0, rtt=0.001)
    settle(a, b)
    assert b.received(1) == [data]


PIGEON = Traits(
    name="pigeon",
    rank=0,
    needs_checksum=True,
    remote_write=False,
    patience=5.0,
    min_chunk=96 << 10,
    negotiated=True,
    lingers=False,
)


def test_a_new_transport_is_used_as_it_describes_itself():
    a, _ = opened()
    a.core.add_rail(2, PIGEON, PIGEON.rank, 0, rtt=0.001)
    assert [rail.carries for rail in a.core.rail_statuses().values()] == [False, True]
    a.core.try_send(1, b"small", RAW, 0)
    records = iter(lambda: a.core.next_record(0), None)
    assert {(rail, len(parts[0])) for rail, parts, *_ in records} == {(2, 40)}


@pytest.mark.parametrize(("patience", "dropped"), [(0.1, True), (5.0, False)])
def test_a_transport_s_patience_decides_when_silence_is_failure(patience, dropped):
    a, _ = opened()
    a.core.add_rail(2, replace(PIGEON, patience=patience), 0, 0, rtt=0.001)
    a.output()
    a.core.tick(3, 1, unreachable=[2])
    assert (2 not in a.core.rail_statuses()) == dropped


def test_a_message_counts_as_transmitted_once_all_of_it_has_gone_to_a_rail():
    a, b = opened()
    for message in b"small", noise(200_000), b"behind it":
        assert a.core.try_send(1, message, RAW, 0)
    assert a.core.count_transmitted(1) == 0
    b.feed(a.output())  # the large one waits for its grant
    assert a.core.count_transmitted(1) == 1
    settle(a, b)
    assert a.core.try_send(1, b"never", RAW, 0)
    a.core.end(GAVE_UP, 0)
    assert a.core.count_transmitted(1) == 3


@pytest.mark.parametrize("gives_way", [False, True])
def test_an_urgent_channel_that_gives_way_takes_half_of_a_busy_rail(gives_way):
    a, b = opened()
    urgent = a.core.open_channel("urgent", 1)
    if gives_way:
        a.core.give_way(urgent)
    for channel in [1, urgent] * 16:
        assert a.core.try_send(channel, bytes(60_000), RAW, 0)
    while a.core.count_transmitted(urgent) < 16:
        if record := a.core.next_record(0):
            b.feed(wire_bytes(record[1]))
        else:
            a.feed(b.output())
    assert a.core.count_transmitted(1) in (range(12, 17) if gives_way else [0])
