"""One end of a connection: delivery over any number of rails.

Sequence numbers, acknowledgements and credit belong here, never to a rail. Everything sent is a
parcel that stays in one rail's ledger until the peer confirms it. When a rail stalls or dies its
parcels go back in the queue, and the receiver drops what it has seen. That one rule is striping,
failover, fallback and resumption.

Segments and control messages are numbered apart, so that a rail can be negotiated over TCP while
payload waits for RDMA.

The driver calls `receive` when bytes arrive and `tick` at `deadline`. After those, and after
touching a channel, it calls `transmit` until that gives None, and then empties `events` and
`channels.changed`. A ProtocolError from `receive` must end the connection.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from . import frames, health
from .channels import Channels
from .errors import ProtocolError, Reason
from .frames import UNIT
from .health import Timeouts, Verdict
from .outbound import Chunk, Grant, Outbound
from .rail import ACK_EVERY, LONG_QUEUE, SHORT_QUEUE, Parcel, Rail, Region, Tier, quickest
from .records import ACK, CHUNK, CONTROL, END, PING, PLACED, SEGMENT, Body, Damaged, Header
from .scheduler import Segment, Tallies
from .sequence import PARCEL_COST, SEND_AHEAD, Sequencer

TICK = 0.02
CLOSED = Reason("closed", "the connection was closed")
_SEGMENT_SLACK = 128 << 10  # lets small messages pass a window that is full of chunks
_LONGEST_HEARTBEAT = 60.0
_SUSPENDED = 5.0

Write: TypeAlias = tuple[Grant, tuple[Region, int, int, int, int]]
"""Goes before its record, unless the grant is done by then: source, offset, size, address, key."""
Transmission: TypeAlias = tuple[Rail, bytes, Body, Write | None]


@dataclass(frozen=True, slots=True)
class Told:
    """A control message that is for the driver."""

    message: list[Any]


@dataclass(frozen=True, slots=True)
class Dropped:
    rail: Rail
    reason: Reason


@dataclass(frozen=True, slots=True)
class Ended:
    """The driver should call `end`."""

    reason: Reason


class Rerouted:
    """A rail has stalled or recovered, or the peer was first `heard`."""


class Hastened:
    """`deadline` has come closer."""


Event: TypeAlias = Told | Dropped | Ended | Rerouted | Hastened


class Control(Parcel):
    __slots__ = ("body", "number")

    def __init__(self, number: int, body: bytes) -> None:
        self.number, self.body, self.size, self.arrived = number, body, len(body), False


class Session:
    def __init__(self, channels: Channels, timeouts: Timeouts) -> None:
        self.channels = channels
        self._scheduler = channels.scheduler
        self._timeouts = timeouts
        self.events: list[Event] = []
        self.rails: list[Rail] = []
        self.carriers: list[Rail] = []
        """The rails that carry payload now."""
        self.heard = False
        """Whether the peer has shown that it has its end of the connection."""

        self._numbered = 0
        self._unacknowledged: deque[Segment] = deque()
        self._ahead = 0
        self._segments_in = Sequencer()
        self._resend: deque[Segment | Chunk] = deque()
        self._controls_numbered = 0
        self._controls: deque[Control] = deque()
        self._controls_in = Sequencer()
        self._signals: dict[Rail, int] = {}  # PING or ACK, for each rail that is due one

        self.deadline = math.inf
        self._busy = False
        self.heartbeat = self._peer_heartbeat = timeouts.heartbeat
        """A crowded driver may stretch this. The longer of the two ends' is used."""
        self._stranded: float | None = None  # since when no rail may carry payload
        self._last_loss: Reason | None = None

    # Rails

    def add_rail(self, rail: Rail, now: float) -> None:
        rail.reader.place = partial(self._place, rail)
        self.rails.append(rail)
        self._signals[rail] = PING
        self.reroute(now)

    def drop_rail(self, rail: Rail, reason: Reason, now: float, *, tell: bool = True) -> None:
        if rail not in self.rails:
            return
        self.rails.remove(rail)
        rail.dropped = True
        self._signals.pop(rail, None)
        self._rescue(rail)
        rail.flight.clear()
        self._last_loss = reason
        if tell:
            self.tell("down", rail.number, reason.to_wire())
        self.events.append(Dropped(rail, reason))
        self.reroute(now)

    def reroute(self, now: float) -> None:
        """Choose the carriers again. Call this after changing a rail's tier."""
        allowed = [rail for rail in self.rails if rail.tier is not Tier.NEVER]
        healthy = [rail for rail in allowed if rail.stalled is None]
        best = min(((rail.drained, rail.tier) for rail in healthy), default=None)
        self.carriers = [rail for rail in healthy if (rail.drained, rail.tier) == best]
        self.channels.landing.rails = self.carriers
        if allowed:
            self._stranded = None
        elif self._stranded is None and self._last_loss:
            self._stranded = now
            if not self._timeouts.reconnect:
                self._give_up()
        self.wake(now)

    def _stall(self, rail: Rail, now: float) -> None:
        if rail.stalled is None:
            rail.stalled = now
            self._rescue(rail)
            self._signals[rail] = PING
            self.events.append(Rerouted())
            self.reroute(now)

    def _rescue(self, rail: Rail) -> None:
        for parcel, _, _ in reversed(rail.flight):
            if isinstance(parcel, Control):
                self._controls.appendleft(parcel)
            elif isinstance(parcel, Segment | Chunk):
                self._resend.appendleft(parcel)

    # Sending

    def tell(self, *message: object) -> None:
        """Send a control message: once, in order, and over any rail at all."""
        self._controls_numbered += 1
        self._controls.append(Control(self._controls_numbered, frames.pack(message)))

    def ask_for_acknowledgement(self) -> None:
        for rail in self.rails:
            if rail.flight and rail.flight[-1][0] is not None:
                self._signals[rail] = PING

    @property
    def peer_hung_up(self) -> bool:
        """Whether there is no rail because the peer's host closed the last: it has likely died."""
        return not self.rails and bool(self._last_loss and self._last_loss.code == "link_reset")

    def ping(self) -> None:
        """Make sure that every rail has something for the peer to confirm."""
        self._signals.update((rail, PING) for rail in self.rails if not rail.flight)

    def has_work(self) -> bool:
        """False only if `transmit` has nothing to give and there are no events."""
        scheduler = self._scheduler
        return bool(
            self.events
            or self._signals
            or self._controls
            or self._resend
            or scheduler.urgent
            or scheduler.talkers
            or scheduler.bulk
        )

    def transmit(self, now: float) -> Transmission | None:
        """The next record for a rail that is not blocked."""
        if (self._controls or self._resend) and (record := self._transmit_queued(now)):
            return record
        scheduler = self._scheduler
        chunk_is_next = bool(scheduler.bulk) and scheduler.chunk_is_next()
        if (scheduler.urgent or (scheduler.talkers and not chunk_is_next)) and (
            self._ahead < SEND_AHEAD and (rail := self._rail_for_segment())
        ):
            return self._segment_record(rail, *scheduler.take_frames(chunk_is_next), now)
        if chunk_is_next and (rail := quickest(self.carriers, 0, 0)):
            chunk = scheduler.take_chunk(rail.chunk_size)
            return self._chunk_record(rail, chunk, chunk.grant.source(rail), now)
        for rail, kind in self._signals.items():
            if not rail.blocked:
                del self._signals[rail]
                return self._record(rail, kind, int(self.heartbeat * 1000), b"", None, now)
        return None

    def transmit_alone(
        self, outbound: Outbound, data: bytes, kind: int, now: float
    ) -> Transmission | None:
        """Commit a small message and give its record, if nothing need go before it."""
        scheduler = self._scheduler
        if scheduler.urgent or scheduler.talkers or scheduler.bulk or self._resend:
            return None
        rail = self._rail_for_segment() if self._ahead < SEND_AHEAD else None
        if rail is None or (framed := outbound.frame_alone(data, kind)) is None:
            return None
        return self._segment_record(rail, framed[0], [(outbound, framed[1])], now)

    def _segment_record(
        self, rail: Rail, body: bytes, tallies: Tallies, now: float
    ) -> Transmission:
        self._numbered = number = self._numbered + 1
        self._unacknowledged.append(segment := Segment(number, body, tallies))
        self._ahead += len(body) + PARCEL_COST
        rail.bytes_sent += len(body)
        return self._record(rail, SEGMENT, number, body, segment, now)

    def _rail_for_segment(self) -> Rail | None:
        if len(self.carriers) != 1:
            return quickest(self.carriers, self._scheduler.next_size(), _SEGMENT_SLACK)
        rail = self.carriers[0]
        return None if rail.blocked or rail.in_flight >= rail.window + _SEGMENT_SLACK else rail

    def _transmit_queued(self, now: float) -> Transmission | None:
        if self._controls:
            free = [rail for rail in self.rails if not rail.blocked and rail.stalled is None]
            # The rail that answered last is the likeliest to be alive.
            if rail := max(free, key=lambda rail: rail.proof, default=None):
                control = self._controls.popleft()
                return self._record(rail, CONTROL, control.number, control.body, control, now)
        while self._resend:
            parcel = self._resend[0]
            if parcel.arrived or (isinstance(parcel, Chunk) and parcel.grant.view is None):
                self._resend.popleft()
                continue
            # Extra slack, or new segments would take each opening while all wait for this one.
            if not (rail := quickest(self.carriers, parcel.size, 2 * _SEGMENT_SLACK)):
                break
            self._resend.popleft()
            if isinstance(parcel, Chunk):
                # Never by WRITE: the first copy may have arrived and ended the loan, and a
                # write to that would break this rail too.
                return self._chunk_record(rail, parcel, None, now)
            rail.bytes_sent += parcel.size
            return self._record(rail, SEGMENT, parcel.number, parcel.body, parcel, now)
        return None

    def _chunk_record(
        self, rail: Rail, chunk: Chunk, source: Region | None, now: float
    ) -> Transmission:
        grant, offset, size = chunk.grant, chunk.offset, chunk.size
        assert grant.view is not None
        rail.bytes_sent += size
        if source:
            address, key = grant.loans[rail.number]
            body = size.to_bytes(4, "little")
            record = self._record(rail, PLACED, grant.number, body, chunk, now, offset // UNIT)
            return *record[:3], (grant, (source, offset, size, address + offset, key))
        view = grant.view[offset : offset + size]
        return self._record(rail, CHUNK, grant.number, view, chunk, now, offset // UNIT)

    def _record(
        self,
        rail: Rail,
        kind: int,
        number: int,
        body: Body,
        parcel: Parcel | None,
        now: float,
        unit: int = 0,
    ) -> Transmission:
        if kind < ACK:
            if not rail.flight:
                rail.progress = now
            size = parcel.size if parcel else 0
            rail.flight.append((parcel, size, now))
            rail.in_flight += size
            if not self._busy:
                self.wake(now)
        rail.owed = 0
        if self._signals and self._signals.get(rail) == ACK:
            del self._signals[rail]
        header = kind, unit, len(body), number, rail.received, self._segments_in.delivered
        head, body = rail.seal.close(header, body)
        return rail, head, body, None

    # Receiving

    def receive(self, rail: Rail, count: int, now: float) -> None:
        """`count` bytes were read into `rail.reader.room`."""
        try:
            records = rail.reader.advance(count)
        except Damaged as error:
            remedy = "If it recurs, suspect a card, a cable or a middlebox on this path."
            self.drop_rail(rail, Reason("damaged", str(error), remedy), now)
            return
        for (kind, unit, size, number, confirmed, acknowledged), body in records:
            if rail.dropped:  # by one of these very records
                return
            if confirmed != rail.confirmed:
                rail.confirm(confirmed, now)
                if rail.stalled is not None:
                    rail.stalled = None
                    self.events.append(Rerouted())
                    self.reroute(now)
            if self._unacknowledged and acknowledged >= self._unacknowledged[0].number:
                self._on_acknowledged(acknowledged)
            if kind == SEGMENT:
                rail.bytes_received += size
                self._segments_in.receive(number, body, self.channels.receive)
            else:
                size = self._on_record(rail, kind, unit, number, body, now)
                if kind >= ACK:
                    continue
            rail.received += 1
            rail.owed += size + 1
        if rail.owed:
            if rail.owed > ACK_EVERY and not rail.dropped:
                self._signals.setdefault(rail, ACK)
            elif not self._busy:
                self.wake(now)

    def _place(self, rail: Rail, header: Header) -> memoryview | None:
        kind, unit, size, number = header[:4]
        return self.channels.landing.place(rail, number, unit, size) if kind == CHUNK else None

    def _on_acknowledged(self, acknowledged: int) -> None:
        if acknowledged > self._numbered:
            raise ProtocolError("the peer acknowledged segments that were not sent")
        waiting = self._unacknowledged
        while waiting and waiting[0].number <= acknowledged:
            segment = waiting.popleft()
            segment.arrived = True
            self._ahead -= segment.size + PARCEL_COST
            for outbound, delivered in segment.tallies:
                outbound.delivered = delivered
                if outbound.watched and (flow := self.channels.flows.get(outbound.channel)):
                    self.channels.touch(flow)

    def _on_record(
        self, rail: Rail, kind: int, unit: int, number: int, body: Body, now: float
    ) -> int:
        """Handle any but a segment, and return how much it adds to the urge to confirm."""
        if kind in (CHUNK, PLACED):
            size = len(body) if kind == CHUNK else int.from_bytes(body[:4], "little")
            self.channels.landing.land(rail, number, unit, size, body if kind == CHUNK else None)
            rail.bytes_received += size
            return size
        if kind == CONTROL:
            self._controls_in.receive(number, body, partial(self._on_control, now))
        elif kind in (PING, ACK):
            self._peer_heartbeat = min(number / 1000, _LONGEST_HEARTBEAT)
            if not self.heard:
                self.heard = True
                self.events.append(Rerouted())
        elif kind == END:
            self.events.append(Ended(Reason.from_wire(frames.unpack(body))))
        else:
            raise ProtocolError(f"the peer sent a record of unknown kind {kind}")
        return ACK_EVERY

    def _on_control(self, now: float, body: Body) -> None:
        rails = {rail.number: rail for rail in self.rails}
        match frames.unpack(body):
            case ["down", int(number), reason, *_]:
                if number in rails:
                    self.drop_rail(rails[number], Reason.from_wire(reason), now, tell=False)
            case ["stalled", int(number), *_]:
                if number in rails:
                    self._stall(rails[number], now)
            case ["close", *_]:
                self.events.append(Ended(CLOSED))
            case [str(), *_] as message:
                self.events.append(Told(message))
            case _:
                raise ProtocolError("the peer sent a malformed control message")

    # Time

    def wake(self, now: float) -> None:
        """Tick soon."""
        self._busy = True
        if now + TICK < self.deadline:
            self.deadline = now + TICK
            self.events.append(Hastened())

    def tick(self, now: float) -> None:
        # Mere lateness needs no allowance, since the driver reads the rails before each tick.
        if (late := now - self.deadline) > _SUSPENDED:
            for rail in self.rails:
                health.excuse(rail, late, now)
            if self._stranded is not None:
                self._stranded = min(self._stranded + late, now)
        self._busy = True
        self.channels.expire_lingering(now)
        for rail in self.rails[:]:
            self._check(rail, now)
        self._busy = bool(self.channels.lingering) or any(rail.flight for rail in self.rails)
        if self._busy:
            # A long silence needs no close watch, and `transmit` is about to confirm what we owe.
            recent = any(rail.flight and now - rail.progress < 1 for rail in self.rails)
            self.deadline, self._busy = now + (TICK if recent else 10 * TICK), recent
        else:
            self.deadline = min((rail.next_ping for rail in self.rails), default=math.inf)
        if self._stranded is not None:
            expiry = self._stranded + self._timeouts.reconnect
            self.deadline = min(self.deadline, expiry)
            if now >= expiry:
                self._give_up()

    def _check(self, rail: Rail, now: float) -> None:
        rail.queue_time = SHORT_QUEUE if len(self.channels.flows) > 1 else LONG_QUEUE
        if rail.owed:
            self._signals.setdefault(rail, ACK)
        if not rail.flight:
            if now >= rail.next_ping:
                pause = max(self.heartbeat, self._peer_heartbeat)
                # A crowd's pings go in bunches, since waking costs far more than a ping.
                rail.next_ping = now + pause if pause < 4 else (now + pause) // 2 * 2
                self._signals[rail] = PING
                rail.forget_slowness(now)
            return
        silence = f"nothing was confirmed for {now - rail.progress:.1f} s"
        match health.judge(rail, self.rails, self._timeouts, now):
            case Verdict.NEEDS_WITNESS:
                self.ping()
            case Verdict.STALLED:
                self._stall(rail, now)
                self.tell("stalled", rail.number)
            case Verdict.DEAD:
                remedy = "Check the cable, the switch and any filter on this path."
                self.drop_rail(rail, Reason("silent", silence, remedy), now)
            case Verdict.PEER_SILENT:
                remedy = "Check that the peer is running, or raise peer_timeout."
                self.drop_rail(rail, Reason("peer_silent", silence, remedy), now)

    def _give_up(self) -> None:
        assert self._last_loss
        seconds, cause = self._timeouts.reconnect, self._last_loss
        detail = f"no rail returned within {seconds:g} s; the last was lost because {cause.detail}"
        remedy = "Check the peer and the network, or raise reconnect_timeout."
        self.events.append(Ended(Reason("reconnect_timeout", detail, remedy)))

    def end(self, reason: Reason, now: float) -> list[Transmission]:
        """End every channel, and give each rail, blocked or not, a last record that says why."""
        self.deadline, self._stranded = math.inf, None
        body = frames.pack(reason.to_wire())
        last = [self._record(rail, END, 0, body, None, now) for rail in self.rails]
        self.channels.abandon(reason, clean=reason.code == CLOSED.code)
        for queue in self._unacknowledged, self._resend, self._controls, self._signals:
            queue.clear()
        for rail in self.rails:
            rail.flight.clear()
            rail.dropped = True
        self._segments_in, self._controls_in = Sequencer(), Sequencer()
        self.rails, self.carriers = [], []
        return last
