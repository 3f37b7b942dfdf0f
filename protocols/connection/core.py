"""One end of a connection: delivery over any number of rails.

Sequence numbers, acknowledgements and credit belong here, never to a rail. Everything sent stays in
one rail's ledger until the peer confirms it. When a rail stalls or dies, what it held goes back in
the queue, and the receiver drops what it has seen. That one rule is striping, failover, fallback
and resumption.

Segments and control messages are numbered apart, so that a rail can be negotiated over TCP while
payload waits for RDMA.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container
from typing import Any

from ..._bytes import Header
from ..._pieces import Pieces, all_of
from .. import control, features, frames
from ..errors import ProtocolError, Reason
from ..frames import UNIT
from ..records import (
    ACK,
    CHUNK,
    CONTROL,
    END,
    PING,
    PLACED,
    SEGMENT,
    Body,
    ChecksumSeal,
    Cipher,
    CipherSeal,
    Damaged,
    Seal,
)
from ..traffic import TrafficMeter
from ..transport import Traits
from . import health
from .channels import FORGOTTEN, ChannelTable, Limits
from .events import Busy, ControlReceived, Ended, Event, JobEnded, RailDropped, RailsChanged
from .health import Health, Timeouts
from .outbound import Chunk, PushPolicy, Segment
from .outputs import ChannelStatus, Head, LastRecord, Message, RailStatus, Record, Release, Write
from .rail import ACK_EVERY, LONG_QUEUE, SHORT_QUEUE, Padding, Rail, Retransmittable
from .reader import RecordReader
from .reassembly import Reassembly
from .scheduler import Scheduler, SentSegments
from .sequence import MAX_HELD, Sequencer
from .states import CONNECTION, ConnectionState, Trigger, advance
from .striping import Striper

CLOSED = Reason("closed", "the connection was closed")
REVOKED = Reason(
    "revoked",
    "it was stopped to take back memory that its card was slow to finish with",
    "It is dialled again at once. If it recurs, check this path and the peer's event loop.",
)
_LOOK_AHEAD = 16  # blocks, for one whose rail is free
_TICK = 0.02
_CROWDED_TICK = 0.05  # half of the least patience
_CROWDED_HEARTBEAT = 4.0
_SEGMENT_SLACK = 128 << 10  # lets small messages pass a window that is full of chunks
_MAX_HEARTBEAT = 60.0
_SUSPENDED = 5.0
_TRICKLE = 4096  # bytes a second
_PING_JOB = 0  # shares and transfers count from 1


class _Control(Retransmittable):
    def __init__(self, number: int, body: bytes) -> None:
        self.number, self.body, self.size, self.arrived = number, body, len(body), False


class ConnectionCore:
    """The protocol state of one connection. It does no I/O, reads no clock and calls nothing back.

    Rails and channels are integers. A `Channel` makes the calls that name its channel, and the
    `ConnectionDriver` makes the rest. `now` never goes back.

    After any call that changes something, the driver takes `next_event` until that gives None,
    then `next_record` likewise, and arranges to call `tick` at `deadline`. After `try_send`,
    `open_channel` and `close_channel` it may put that off, so that more can join the record.

    If any call raises, but for `OutOfMemory`, the state may be broken: call `fail`.

    Attributes are for reading only.
    """

    def __init__(
        self, limits: Limits, timeouts: Timeouts, scratch: memoryview, *, dialler: bool
    ) -> None:
        """`scratch` is read into and emptied within each call, so connections may share it."""
        self.state = ConnectionState.OPEN
        self.reason: Reason | None = None
        """Why it ended."""
        self.was_usable = False
        """Whether a rail could ever carry payload, to a peer that had its end of the connection."""
        self.deadline = math.inf
        self.has_urgent = False
        """Whether a call has queued a frame for which either end may be waiting, such as credit."""

        self._timeouts, self._scratch, self._dialler = timeouts, scratch, dialler
        # A dialler that was cancelled in its handshake must leave the listener nothing to accept.
        self._peer_is_known = dialler
        self._events: deque[Event] = deque()
        self._scheduler = scheduler = Scheduler()
        self._urgent = scheduler.urgent
        self._reassembly = Reassembly(scheduler.urgent, self._events)
        self._channels = ChannelTable(
            limits, scheduler, self._reassembly, self._events, dialler=dialler
        )
        self._held = self._channels.held
        self.max_inline = self._channels.sizes.max_inline
        """The largest message that is copied into a segment, and not announced."""

        self._rails: dict[int, Rail] = {}
        self._striper = Striper()
        self._signals: dict[Rail, int] = {}  # PING or ACK, for each rail that is due one
        self._padding: tuple[Rail, int] | None = None
        self._traffic, self._dropped_bytes, self._next_report = TrafficMeter(), 0, 0.0
        self._pinged_at = math.inf  # until `start_ping` is answered

        self._next_header = Header()
        self._sent = SentSegments()
        self._segments_in = Sequencer()
        self._resend: deque[Segment | Chunk] = deque()
        self._sources = 0
        self._features = limits.features
        self._push = PushPolicy()
        self._controls_numbered = 0
        self._controls: deque[_Control] = deque()
        self._controls_in = Sequencer()

        self._busy, self._tick_interval = False, _TICK
        self._heartbeat = self._peer_heartbeat = timeouts.heartbeat
        self._unserved_since: float | None = None  # while no rail may carry payload
        self._last_loss: Reason | None = None
        self._last_records: list[LastRecord] = []

    # Messages

    def try_send(
        self, channel: int, message: bytes | list[memoryview], kind: int, tag: int
    ) -> bool:
        """Commit a message of `kind` RAW or PACKED. False means no room, or that it never will go.

        One of more than `max_inline` bytes may be given in parts, which are read until the peer
        holds them. Unless `tag` is 0, `MessageReleased` then says so.
        """
        outbound = self._held[channel].outbound
        if not outbound.commit(message, kind, tag, self._push):
            return False
        if not outbound.scheduled:
            self._scheduler.add(outbound)
        return True

    def has_room(self, channel: int, size: int) -> bool:
        """Whether `try_send` would commit that many bytes. If not, wait for `ChannelReady`."""
        has_room = self._held[channel].outbound.has_room(size)
        if self._urgent:
            self.has_urgent = True
        return has_room

    def unsent_size(self, channel: int) -> int:
        """How many bytes of its small messages wait for a rail."""
        return self._held[channel].outbound.unsent_size()

    def count_transmitted(self, channel: int) -> int:
        """How many of its messages, from the first on, have left whole."""
        return self._held[channel].outbound.transmitted

    def is_sending(self, channel: int) -> bool:
        """Whether it takes messages, now or once it has room."""
        return self._held[channel].outbound.is_open()

    def try_receive(self, channel: int, into: memoryview | None) -> Message | None:
        """Take the next message, if it is whole. Then look at `has_urgent`.

        A large raw message that has not begun to cross lands in `into`, and is returned as b"".
        Whoever gives a buffer must end with `release_buffer`.
        """
        message = self._held[channel].inbound.take(into)
        if self._urgent or (message is None and self._events):  # a grant may wait for its loan
            self.has_urgent = True
        return message

    def put_back(self, channel: int, message: tuple[bytes, ...]) -> None:
        """Undo the last `try_receive`, which gave this packed message."""
        self._held[channel].inbound.put_back(message)

    def peek(self, channel: int) -> Head | None:
        """Describe the next message, whole or not."""
        return self._held[channel].inbound.peek()

    def unread(self, channel: int) -> int:
        """How many messages have arrived or been announced, and not been received."""
        return len(self._held[channel].inbound.inbox)

    def release_buffer(self, channel: int, now: float, *, force: bool) -> Release:
        """Stop using the buffer that `try_receive` was given, losing nothing. Call until DONE.

        `force` drops the rails on which the peer may be writing to it.
        """
        inbound = self._held[channel].inbound
        step = inbound.release_buffer(now)
        if force and step is Release.LENT:
            self._revoke(inbound.rails_in_use(), now)
            step = Release.AGAIN
        self.has_urgent = bool(self._urgent)
        return step

    # Shared memory. Each share and transfer is a job, whose memory is in use until `JobEnded`.

    def share(self, token: bytes, memory: memoryview, access: str) -> int:
        """Let the peer read ("r") or write ("w") it by that token, until `stop_job`."""
        return self._channels.transfers.share(token, memory, access)

    def transfer(self, token: bytes, local: Pieces, remote: Pieces, *, read: bool) -> int:
        """Start to read or write what the peer has shared. Both have one size, above 0."""
        return self._channels.transfers.start(token, local, remote, read)

    def stop_job(self, job: int, now: float, *, force: bool) -> None:
        """`force` drops the rails whose cards may be using its memory."""
        self._channels.transfers.stop(job)
        if force:
            self._revoke(self._channels.transfers.rails_in_use(job), now)

    def _revoke(self, rails: set[int], now: float) -> None:
        for number in sorted(rails):
            self.drop_rail(number, REVOKED, now)

    # The driver's answers to events

    def lend(self, block: int, targets: bytes, now: float) -> None:
        """The peer can now write to these, or with none nothing is lent."""
        if unlent := self._reassembly.lend(block, targets, now):
            self._channels.on_block(unlent)

    def on_loan_returned(self, block: int, now: float) -> None:
        if returned := self._reassembly.on_loan_returned(block, now):
            self._channels.on_block(returned)

    def on_source_returned(self, source: int) -> None:
        self._channels.transfers.on_source_returned(source)

    # Channels

    def open_channel(self, name: str, priority: int) -> int | Reason:
        """Make a channel, or say why not."""
        return self.reason or self._channels.open(name, priority)

    def give_way(self, channel: int) -> None:
        """Let it take only half of a busy connection, whatever its priority."""
        self._held[channel].outbound.gives_way = True

    def share_window(self, channel: int) -> None:
        """Bound what it has sent and is unread, together with the others that are marked so."""
        if active := self._channels.active.get(channel):
            active.outbound.share_window(self._channels.shared_window)

    def accept_channel(self) -> None:
        """The user has taken one of those that the peer opened, which makes room for another."""
        self._channels.backlog -= 1

    def end_channel(self, channel: int) -> None:
        """End sending, after what was sent."""
        if active := self._channels.active.get(channel):
            active.outbound.end()
            self._channels.on_change(active)

    def close_channel(self, channel: int, failure: Reason | None = None) -> None:
        """Discard unread input, and end sending: cleanly, unless there is a failure."""
        self._channels.close(self._held[channel], failure)

    def forget_channel(self, channel: int) -> int:
        """Free it, and return a closed channel to name in its place. Safe from a finalizer."""
        self._held.pop(channel, None)
        return FORGOTTEN

    def channel_status(self, channel: int) -> ChannelStatus:
        return self._held[channel].status()

    def is_receiving(self, channel: int) -> bool:
        """Whether `try_receive` may yet give a message."""
        return self._held[channel].inbound.has_more()

    def watch_input(self, channel: int) -> None:
        """Give `ChannelReady` for the next message."""
        self._held[channel].awaited = True

    def watch_acknowledgements(self, channel: int) -> None:
        """From now on, give `ChannelReady` when the peer acknowledges its messages."""
        self._held[channel].outbound.watched = True

    def count_channels(self) -> int:
        return len(self._channels.active)

    # Closing

    def close(self) -> None:
        """Close every channel, and each that the peer opens from now on."""
        self.state = advance(CONNECTION, self.state, Trigger.CLOSE)
        self._channels.close_all()

    def finish_close(self) -> None:
        """All is delivered, so ask the peer to end the connection."""
        self.state = advance(CONNECTION, self.state, Trigger.EOF)
        self.send_control(control.Close())

    def end(self, reason: Reason, now: float, *, abort: bool = False) -> None:
        """End the connection now. With `abort`, also close it and its channels to the user."""
        self.state = advance(CONNECTION, self.state, Trigger.ABORT if abort else Trigger.STOP)
        if not self.reason:
            self.reason = reason
            self._let_go(reason, now, discard=abort)

    def fail(self, reason: Reason, now: float) -> None:
        """End it after an exception, even one that came while it ended. `Ended` is given anew."""
        self.state = advance(CONNECTION, self.state, Trigger.STOP)
        if not self.reason or self.reason.code == CLOSED.code:  # a clean end may have lost events
            self.reason = reason
        self._let_go(self.reason, now, discard=False)

    def fail_input(self, channel: int) -> None:
        """After `fail`: a message of this channel may be lost, so drop those behind it."""
        assert self.reason
        self._held[channel].inbound.fail(self.reason)

    def _let_go(self, reason: Reason, now: float, *, discard: bool) -> None:
        """Each step may be repeated, and trusts nothing that a failed call may have left."""
        self.deadline, self._unserved_since = math.inf, None
        self._channels.abandon(reason, clean=reason.code == CLOSED.code, discard=discard)
        body = frames.pack(reason.to_wire())
        for rail in self._rails.values():
            if not rail.dropped:
                data = b"".join(self._record(rail, END, 0, [body], None, now)[1])
                last = LastRecord(self._status(rail), data, rail.in_flight > ACK_EVERY)
                self._last_records.append(last)
                rail.dropped = True
            rail.flight.clear()
        for queue in self._sent, self._resend, self._controls, self._signals:
            queue.clear()
        self._segments_in, self._controls_in = Sequencer(), Sequencer()
        self._rails, self._striper.carriers, self._padding = {}, [], None
        self._events.append(Ended(reason, tuple(self._last_records)))

    def peer_hung_up(self) -> bool:
        """Whether there is no rail because the peer's host closed the last: it has likely died."""
        return not self._rails and bool(self._last_loss and self._last_loss.code == "link_reset")

    # Rails. One that has been dropped may still be named, to no effect.

    def add_rail(
        self,
        number: int,
        traits: Traits,
        rank: int | None,
        now: float,
        *,
        ciphers: tuple[Cipher, Cipher] | None = None,
        rtt: float,
    ) -> None:
        """Add a rail to a connection that has not ended. With no rank it never carries payload."""
        assert not self.reason and number not in self._rails
        seal = Seal()
        if ciphers:
            seal = CipherSeal(*ciphers)
        elif traits.needs_checksum:
            seal = ChecksumSeal()
        reader = RecordReader(seal, self._scratch, self._reassembly.place)
        rail = Rail(number, traits, rank, seal, reader, rtt)
        self._rails[number], self._signals[rail] = rail, PING
        self._reroute(now)

    def drop_rail(self, number: int, reason: Reason, now: float) -> None:
        if rail := self._rails.get(number):
            self.send_control(control.RailDown(number, reason))
            self._drop(rail, reason, now)

    def drain_rail(self, number: int, drained: bool, now: float) -> None:
        if rail := self._rails.get(number):
            rail.drained = drained
            self._reroute(now)

    def block_rail(self, number: int, blocked: bool) -> None:
        """Give no record for it while its link has yet to take the whole of the last."""
        if rail := self._rails.get(number):
            rail.blocked = blocked

    def rail_statuses(self) -> dict[int, RailStatus]:
        return {number: self._status(rail) for number, rail in self._rails.items()}

    def traffic(self, now: float) -> float:
        """Bytes of payload a second lately, both ways. A trickle counts as 0."""
        total = self._dropped_bytes
        for rail in self._rails.values():
            total += rail.bytes_sent + rail.bytes_received
        rate = self._traffic.rate(total, now)
        return rate if rate > _TRICKLE else 0.0

    def has_carriers(self) -> bool:
        """Whether any rail can carry payload now."""
        return bool(self._striper.carriers)

    def silence(self, now: float) -> float:
        """For how long the peer has owed an answer and sent nothing, beyond a few round trips."""
        rails = self._rails.values()
        asked = min([rail.progress + 4 * rail.rtt for rail in rails if rail.flight], default=now)
        return now - max(asked, max([rail.heard for rail in rails], default=asked))

    def overdue_rails(self, now: float) -> list[int]:
        """Those on which the peer is late to confirm something."""
        return [number for number, rail in self._rails.items() if rail.is_overdue(now)]

    def _status(self, rail: Rail) -> RailStatus:
        return rail.status(carries=rail in self._striper.carriers)

    def _drop(self, rail: Rail, reason: Reason, now: float) -> None:
        del self._rails[rail.number]
        rail.dropped = True
        self._dropped_bytes += rail.bytes_sent + rail.bytes_received
        self._signals.pop(rail, None)
        self._requeue(rail)
        rail.flight.clear()
        self._last_loss = reason
        self._events.append(RailDropped(self._status(rail), reason))
        self._reassembly.end_loans(rail.number)
        self._reroute(now)

    def _stall(self, rail: Rail, now: float) -> None:
        if rail.stalled is None:
            rail.stalled = now
            self._requeue(rail)
            self._signals[rail] = PING
            self._reroute(now)

    def _requeue(self, rail: Rail) -> None:
        for item, _, _ in reversed(rail.flight):
            if isinstance(item, _Control):
                self._controls.appendleft(item)
            elif isinstance(item, Segment | Chunk):
                self._resend.appendleft(item)

    def _reroute(self, now: float) -> None:
        """Choose the carriers again."""
        allowed = [rail for rail in self._rails.values() if rail.rank is not None]
        healthy = [rail for rail in allowed if rail.stalled is None]
        best = min(((rail.drained, rail.rank) for rail in healthy), default=None)
        carriers = [rail for rail in healthy if (rail.drained, rail.rank) == best]
        self._striper.carriers, self._padding = carriers, None
        self._reassembly.set_writable([rail.number for rail in carriers if rail.writable])
        self._choose_push()
        self.was_usable |= self._peer_is_known and bool(carriers)
        self._events.append(RailsChanged())
        self._tick_soon(now)
        if allowed:
            self._unserved_since = None
        elif self._unserved_since is None and self._last_loss:
            self._unserved_since = now
            if not self._timeouts.reconnect:
                self._give_up(now)

    def _choose_push(self) -> None:
        self._push.choose(self._striper.carriers if self._features & features.PUSH else [])

    # Output

    def next_event(self) -> Event | None:
        return self._events.popleft() if self._events else None

    def has_events(self) -> bool:
        return bool(self._events)

    def count_segments(self) -> int:
        """How many have been received."""
        return self._segments_in.delivered

    def is_idle(self) -> bool:
        """True only if there is no event and no record. It costs less than asking for both."""
        scheduler = self._scheduler
        return not (
            self._events
            or self._signals
            or self._padding
            or self._urgent
            or self._controls
            or self._resend
            or scheduler.with_frames
            or scheduler.with_chunks
        )

    def send_control(self, message: control.Message) -> None:
        """Send it once, in order, and over any rail at all."""
        if not self.reason:
            self._controls_numbered += 1
            self._controls.append(_Control(self._controls_numbered, control.encode(message)))

    def ping(self) -> None:
        """Make sure that every rail has something for the peer to confirm."""
        self._signals.update((rail, PING) for rail in self._rails.values() if not rail.flight)

    def start_ping(self, now: float) -> int:
        """Ping the rail that a small message would take: a job that ends with the peer's answer."""
        self._pinged_at = now
        if rail := self._rail_for_segment(now):
            self._signals[rail] = PING
        return _PING_JOB

    def request_acknowledgement(self) -> None:
        """Have the peer confirm at once the records that have been taken so far."""
        for rail in self._rails.values():
            if rail.flight and rail.flight[-1][0] is not None:
                self._signals[rail] = PING

    def next_record(self, now: float) -> Record | None:
        """Take the next record for a rail that is not blocked. It queues no event."""
        if (self._controls or self._resend) and (record := self._next_queued(now)):
            return record
        if self._sent.has_room() and (record := self._next_scheduled(now)):
            return record
        if self._signals:
            for rail, kind in self._signals.items():
                if not rail.blocked:
                    del self._signals[rail]
                    return self._record(rail, kind, int(self._heartbeat * 1000), [], None, now)
        if self._padding:
            (rail, size), self._padding = self._padding, None
            if not rail.blocked:
                pause = int(self._heartbeat * 1000)
                return self._record(rail, PING, pause, [bytes(size)], Padding(size), now)
        if self._striper.is_waiting:
            self._striper.is_waiting = False
            self._tick_soon(now)
        self.has_urgent = False
        return None

    def _next_scheduled(self, now: float) -> Record | None:
        scheduler = self._scheduler
        chunk_is_next = scheduler.chunk_is_next()
        if (self._urgent or (scheduler.with_frames and not chunk_is_next)) and (
            rail := self._rail_for_segment(now)
        ):
            segment = scheduler.take_segment(self._sent.numbered + 1, chunk_is_next, self._push)
            self._sent.add(segment)
            rail.bytes_sent += segment.size
            return self._record(
                rail, SEGMENT, segment.number, segment.body, segment, now, segment.unit
            )
        return self._next_chunk(now) if chunk_is_next else None

    def _next_chunk(self, now: float) -> Record | None:
        scheduler, striper = self._scheduler, self._striper
        grants = scheduler.next_grants()
        for index in range(min(len(grants), _LOOK_AHEAD)):
            grant = grants[index]
            if grant.loans and (writers := striper.writers(grant.loans)):
                if (rail := striper.for_write(writers, now)) is None:
                    continue
                size = rail.chunk_size if scheduler.may_be_overtaken() else rail.write_size()
            else:
                left = grant.size - grant.cut
                backlog = scheduler.backlog(True) - left if len(striper.carriers) > 1 else 0
                if (rail := striper.for_chunk(left, 0, max(backlog, 0), now)) is None:
                    break
                size = striper.chunk_size
            chunk = scheduler.take_chunk(index, size)
            self._sent.charge(grant.announced, chunk.size)  # which it may overtake
            number, parts, tag, _ = self._chunk_record(rail, chunk, now)
            return number, parts, tag, self._write_for(rail, chunk)
        return None

    def _rail_for_segment(self, now: float) -> Rail | None:
        if len(self._striper.carriers) != 1:
            # Segments are delivered in order, so a late one would hold up other channels too.
            backlog = self._scheduler.backlog(False) if len(self._channels.active) == 1 else 0
            size = self._scheduler.next_size()
            return self._striper.for_segment(size, _SEGMENT_SLACK, max(backlog - size, 0), now)
        rail = self._striper.carriers[0]
        return None if rail.blocked or rail.in_flight >= rail.window + _SEGMENT_SLACK else rail

    def _next_queued(self, now: float) -> Record | None:
        if self._controls:
            free = [r for r in self._rails.values() if not r.blocked and r.stalled is None]
            # The rail that answered last is the likeliest to be alive.
            if rail := max(free, key=lambda rail: rail.answered, default=None):
                message = self._controls.popleft()
                return self._record(rail, CONTROL, message.number, [message.body], message, now)
        while self._resend:
            item = self._resend[0]
            if item.arrived or (isinstance(item, Chunk) and item.grant.view is None):
                self._resend.popleft()
                continue
            # Extra slack, or new segments would take each opening while all wait for this one.
            recut = isinstance(item, Chunk) and self._features & features.RECUT
            slack, backlog = 2 * _SEGMENT_SLACK, item.size * (len(self._resend) - 1)
            if recut:
                rail = self._striper.for_chunk(item.size, slack, backlog, now)
            else:
                rail = self._striper.for_segment(item.size, slack, backlog, now)
            if rail is None:
                break
            self._resend.popleft()
            if isinstance(item, Chunk):
                if recut and item.size > self._striper.chunk_size:  # it was cut for a faster rail
                    item, rest = item.split(self._striper.chunk_size)
                    self._resend.appendleft(rest)
                # Never by remote write: the first copy may have arrived and ended the loan, and a
                # write to that would break this rail too.
                return self._chunk_record(rail, item, now)
            rail.bytes_sent += item.size
            return self._record(rail, SEGMENT, item.number, item.body, item, now, item.unit)
        return None

    def _chunk_record(self, rail: Rail, chunk: Chunk, now: float) -> Record:
        grant, offset = chunk.grant, chunk.offset
        assert grant.view is not None
        rail.bytes_sent += chunk.size
        body: Any = grant.view[offset : offset + chunk.size]
        if isinstance(body, Pieces) and not rail.writable:
            body = body.gather()  # shared memory may change, so what is sealed is a copy
        parts = self._record(rail, CHUNK, grant.number, [body], chunk, now, offset // UNIT)[1]
        return rail.number, parts, grant.outgoing.tag if grant.outgoing else 0, None

    def _write_for(self, rail: Rail, chunk: Chunk) -> Write | None:
        """The same chunk as a remote write. The ledger is the same whichever the driver uses."""
        grant, offset, size = chunk.grant, chunk.offset, chunk.size
        if not rail.writable or rail.number not in grant.loans:
            return None
        assert grant.view is not None
        if not grant.source:
            grant.source = self._sources = self._sources + 1
            grant.loans = {rail.number: grant.loans[rail.number]}  # so it is registered once
        header = self._header(rail, PLACED, grant.number, offset // UNIT, 4)
        notice = b"".join(rail.seal.encode(header, [size.to_bytes(4, "little")]))
        block = grant.view if isinstance(grant.view, Pieces) else all_of(grant.view)
        return Write(grant.source, block, offset, size, grant.loans[rail.number], notice)

    def _record(
        self,
        rail: Rail,
        kind: int,
        number: int,
        body: list[Body],
        item: Retransmittable | None,
        now: float,
        unit: int = 0,
    ) -> Record:
        size = 0
        for part in body:
            size += len(part)
        if kind < ACK:
            if not rail.flight:
                rail.progress = now
            rail.flight.append((item, size, now))
            rail.in_flight += size
            if not self._busy:
                self.deadline = min(self.deadline, now + rail.patience)
        rail.owed = 0
        if self._signals and self._signals.get(rail) == ACK:
            del self._signals[rail]
        parts = rail.seal.encode(self._header(rail, kind, number, unit, size), body)
        return rail.number, parts, 0, None

    def _header(self, rail: Rail, kind: int, number: int, unit: int, size: int) -> Header:
        header = self._next_header
        header.kind, header.unit, header.size, header.number = kind, unit, size, number
        header.confirmed, header.acknowledged = rail.received, self._segments_in.delivered
        return header

    # Input

    def receive_buffer(self, number: int) -> memoryview | None:
        """Where to read a rail's next bytes. It holds only until the next call on any core."""
        rail = self._rails.get(number)
        return rail.reader.room if rail else None

    def receive_data(self, number: int, count: int, now: float) -> None:
        """`count` bytes were read into `receive_buffer`. Raises ProtocolError."""
        rail = self._rails[number]
        rail.heard = now
        reader, is_partial = rail.reader, True
        reader.feed(count)
        try:
            while not rail.dropped and (body := reader.next_body()) is not None:
                self._on_record(rail, reader.header, body, now)
                is_partial = False
        except Damaged as error:
            remedy = "If it recurs, suspect a card, a cable or a middlebox on this path."
            self.drop_rail(number, Reason("damaged", str(error), remedy), now)
        if is_partial:
            rail.owed += 1  # an ACK shows the peer that a slow record is crossing
        if rail.owed and not self.reason:
            if is_due := rail.owed > ACK_EVERY and not rail.dropped:
                self._signals.setdefault(rail, ACK)
            if not self._busy and (not is_due or self._channels.lingering):
                self._tick_soon(now)

    def _on_record(self, rail: Rail, header: Header, body: Body, now: float) -> None:
        if header.confirmed != rail.confirmed:
            rail.confirm(header.confirmed, now)
            if rail.answered >= self._pinged_at:  # on any rail, since the first may have failed
                self._pinged_at = math.inf
                self._events.append(JobEnded(_PING_JOB, None))
            if rail.stalled is not None:
                rail.stalled = None
                self._reroute(now)
        while self._sent.acknowledged < header.acknowledged:
            self._on_acknowledged(self._sent.acknowledge_next())
        kind, size = header.kind, header.size
        if kind == SEGMENT:
            rail.bytes_received += size
            if self._segments_in.admit(header.number, header.unit, body):
                self._channels.on_segment(header.unit, body)
                while (early := self._segments_in.advance()) is not None:
                    self._channels.on_segment(early[0], early[1])
        elif kind in (CHUNK, PLACED):
            size = size if kind == CHUNK else int.from_bytes(body[:4], "little")
            chunk = body if kind == CHUNK else None
            self._channels.on_chunk(rail.number, header.number, header.unit, size, chunk)
            rail.bytes_received += size
        else:
            self._on_signal(kind, header.number, body, now)
            size = ACK_EVERY
        if max(self._segments_in.held + self._reassembly.held, self._controls_in.held) > MAX_HELD:
            raise ProtocolError("the peer ran too far ahead of our acknowledgements")
        if kind < ACK:
            rail.received += 1
            rail.owed += size + 1

    def _on_acknowledged(self, segment: Segment) -> None:
        for outbound, delivered in segment.receipts:
            outbound.delivered = delivered
            if outbound.watched and (channel := self._channels.active.get(outbound.channel)):
                self._channels.on_change(channel)

    def _on_signal(self, kind: int, number: int, body: Body, now: float) -> None:
        """Handle a record that carries no payload."""
        if kind == CONTROL:
            controls = self._controls_in
            if controls.admit(number, 0, body):
                self._on_control(body, now)
                while (early := controls.advance()) is not None:
                    self._on_control(early[1], now)
        elif kind in (PING, ACK):
            self._peer_heartbeat = min(number / 1000, _MAX_HEARTBEAT)
            if not self._peer_is_known:
                self._peer_is_known = True
                self._reroute(now)
        elif kind == END:
            self.end(Reason.from_wire(frames.unpack(body)), now)
        else:
            raise ProtocolError(f"the peer sent a record of unknown kind {kind}")

    def _on_control(self, body: Body, now: float) -> None:
        if self.reason:
            return
        match message := control.decode(body, from_dialler=not self._dialler):
            case control.RailDown(number, reason) if number in self._rails:
                self._drop(self._rails[number], reason, now)
            case control.RailStalled(number):
                if rail := self._rails.get(number):
                    self._stall(rail, now)
            case control.Close():
                self.end(CLOSED, now)
            case None:
                pass
            case _:
                self._events.append(ControlReceived(message))

    # Time

    def _tick_soon(self, now: float) -> None:
        self._busy = True
        self.deadline = min(self.deadline, now + self._tick_interval)

    def tick(self, now: float, heartbeat: float, unreachable: Container[int] = ()) -> None:
        """Ping, confirm and time out.

        First read the `overdue_rails`, or a busy loop looks like a dead rail. `unreachable` names
        those whose links say that the peer's kernel or card is silent too.
        """
        # Mere lateness needs no allowance, since the rails have just been read.
        if (late := now - self.deadline) > _SUSPENDED:
            for rail in self._rails.values():
                health.allow_for_suspension(rail, late, now)
            if self._unserved_since is not None:
                self._unserved_since = min(self._unserved_since + late, now)
        self._heartbeat = heartbeat
        # The heartbeat stretches with the messenger's rails, and so must their ticks.
        is_crowded = heartbeat > max(self._timeouts.heartbeat, _CROWDED_HEARTBEAT)
        self._tick_interval = _CROWDED_TICK if is_crowded else _TICK
        self._choose_push()
        self._channels.expire_lingering(now)
        for rail in list(self._rails.values()):
            if not rail.dropped:
                self._check(rail, now, unreachable=rail.number in unreachable)
        self._padding = self._striper.padding_due(now)
        if self.traffic(now) and now >= self._next_report:
            self._next_report = now + 1
            self._events.append(Busy())
        self._plan_tick(now)
        if self._unserved_since is not None:
            expiry = self._unserved_since + self._timeouts.reconnect
            self.deadline = min(self.deadline, expiry)
            if now >= expiry:
                self._give_up(now)

    def _plan_tick(self, now: float) -> None:
        """For when a rail is next due a ping, or could be overdue. What we owe is about to go."""
        rails = self._rails.values()
        # A long silence needs no close watch.
        is_close = any(rail.flight and now - rail.progress < 1 for rail in rails)
        soon = now + (self._tick_interval if is_close else 10 * _TICK)
        deadline = math.inf
        for inbound in self._channels.lingering:  # whose time is not known until its receive ends
            deadline = min(deadline, max(inbound.linger_until, soon), now + 10 * _TICK)
        for rail in rails:
            patience = rail.patience if rail.stalled is None else 0.0
            due = max(rail.progress + patience, soon) if rail.flight else rail.next_ping
            deadline = min(deadline, due)
        self.deadline, self._busy = deadline, is_close and deadline <= soon

    def _check(self, rail: Rail, now: float, *, unreachable: bool) -> None:
        senders = len(self._channels.active) + self._channels.transfers.is_in_use()
        rail.queue_time = SHORT_QUEUE if senders > 1 else LONG_QUEUE
        if rail.owed:
            self._signals.setdefault(rail, ACK)
        if not rail.flight:
            if now >= rail.next_ping:
                # A crowded peer asks for fewer pings, but must not undo our own timeout.
                pause = max(self._heartbeat, min(self._peer_heartbeat, self._timeouts.peer / 4))
                # Many rails' pings go in bunches, since waking costs far more than a ping.
                rail.next_ping = now + pause if pause < 4 else (now + pause) // 2 * 2
                self._signals[rail] = PING
            return
        if not rail.is_overdue(now):
            return
        silence = f"nothing was confirmed for {now - rail.progress:.1f} s"
        rails = self._rails.values()
        match health.assess(rail, rails, self._timeouts, now, unreachable=unreachable):
            case Health.UNCERTAIN:
                self.ping()
            case Health.STALLED:
                self._stall(rail, now)
                self.send_control(control.RailStalled(rail.number))
            case Health.DEAD:
                remedy = "Check the cable, the switch and any filter on this path."
                self.drop_rail(rail.number, Reason("silent", silence, remedy), now)
            case Health.PEER_SILENT:
                remedy = "Check that the peer is running, or raise peer_timeout."
                self.drop_rail(rail.number, Reason("peer_silent", silence, remedy), now)

    def _give_up(self, now: float) -> None:
        assert self._last_loss
        seconds, cause = self._timeouts.reconnect, self._last_loss
        detail = f"no rail returned within {seconds:g} s; the last was lost because {cause.detail}"
        remedy = "Check the peer and the network, or raise reconnect_timeout."
        self.end(Reason("reconnect_timeout", detail, remedy), now)
