"""A connection's channels, and what each frame does to them.

Frames arrive here once and in order. The dialler numbers its channels 1, 3, 5 and the listener
2, 4, 6. A channel is forgotten once both halves are finished, and late frames for it are ignored.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from . import frames
from .errors import ProtocolError, Reason, printable
from .frames import BATCH, FRAME, MAX_INLINE, OPEN, frame
from .inbound import Inbound
from .landing import Allocate, Landing
from .outbound import Outbound
from .records import Body
from .scheduler import Scheduler

CLOSED = Reason("channel_closed", "the peer closed the channel")
_MAX_URGENT = 250_000


@dataclass(frozen=True, slots=True)
class Limits:
    window: int
    max_message_size: int
    max_channels: int
    channel_backlog: int


class Flow:
    """Both halves of one channel."""

    def __init__(self, number: int, name: str, priority: int, channels: Channels) -> None:
        self.number, self.name, self.priority = number, name, priority
        window, scheduler = channels.limits.window, channels.scheduler
        self.outbound = Outbound(number, priority, window, scheduler)
        self.inbound = Inbound(
            number, window, channels.landing, scheduler.urgent, lambda: channels.touch(self)
        )
        self.owner: Any = None
        """The driver's, to find its own object."""


class Channels:
    def __init__(self, limits: Limits, allocate: Allocate, *, dialler: bool) -> None:
        self.limits = limits
        self.scheduler = Scheduler()
        self.landing = Landing(allocate)
        self.flows: dict[int, Flow] = {}
        self.changed: list[Flow] = []
        """For the driver to empty: flows whose waiters may now proceed, and new ones."""
        self.backlog = 0
        """Channels that the peer opened, less those that the driver says were accepted."""
        self.lingering: dict[Inbound, None] = {}
        self._next_ours, self._next_theirs = (1, 2) if dialler else (2, 1)

    def open(self, name: str, priority: int) -> Flow:
        flow = self.flows[self._next_ours] = Flow(self._next_ours, name, priority, self)
        self._next_ours += 2
        self.scheduler.urgent.append(frame(OPEN, flow.number, name, priority))
        return flow

    def close(self, flow: Flow, failure: Reason | None = None) -> None:
        """Discard unread input, and end the output: cleanly, unless there is a failure."""
        if flow.number in self.flows:
            # The end is queued first, but STOP is urgent and may overtake it.
            if failure:
                flow.outbound.reset(failure)
            else:
                flow.outbound.end()
            flow.inbound.stop(failure or CLOSED)
        flow.inbound.inbox.clear()
        self.touch(flow)

    def touch(self, flow: Flow) -> None:
        self.changed.append(flow)
        if flow.outbound.finished and flow.inbound.finished:
            self.flows.pop(flow.number, None)

    def abandon(self, reason: Reason, *, clean: bool) -> None:
        """The connection has ended."""
        self.landing.clear()
        self.scheduler.clear()
        self.lingering.clear()
        for flow in self.flows.values():
            flow.outbound.abandon(reason)
            flow.inbound.ended |= clean and not flow.inbound.failure
            flow.inbound.cut_short(reason)
            flow.inbound.stopped = True
            self.changed.append(flow)
        self.flows.clear()

    def expire_lingering(self, now: float) -> None:
        for inbound in [each for each in self.lingering if each.linger_until <= now]:
            del self.lingering[inbound]
            inbound.stop_lingering()

    def receive(self, segment: Body) -> None:
        end, size = 0, len(segment)
        while end < size:
            start = end + FRAME.size
            if start > size:
                raise ProtocolError("a segment ends inside a frame's header")
            kind, number, length = FRAME.unpack_from(segment, end)
            end = start + length
            if end > size or length > MAX_INLINE:
                raise ProtocolError("a frame overruns its segment or the limit")
            flow = self.flows.get(number)
            if flow is None:
                self._on_stranger(kind, number, segment[start:end])
            elif kind < BATCH:
                flow.inbound.on_message(bytes(segment[start:end]), kind)
                self.changed.append(flow)
            else:
                self._on_frame(flow, kind, frames.unpack(segment[start:end]))
                self.touch(flow)
        if len(self.scheduler.urgent) > _MAX_URGENT:
            raise ProtocolError("the peer asks for answers and does not read them")

    def _on_frame(self, flow: Flow, kind: int, fields: Any) -> None:
        inbound, outbound = flow.inbound, flow.outbound
        match kind, fields:
            case 2 | 3, _:
                inbound.on_batch(fields, kind - BATCH)
            case frames.OFFER, [int(number), frames.RAW | frames.PACKED as how, list(sizes), *_]:
                self._check_sizes(sizes, frames.MAX_PARTS if how else 1)
                inbound.on_offer(number, how, sizes)
                if inbound.linger_until:
                    self.lingering[inbound] = None
            case frames.GRANT, [int(number), int(message), list(loans), *_] if number > 0:
                outbound.on_grant(number, message, dict(map(_parse_loan, loans)))
            case frames.DONE, [int(number), *_]:
                outbound.on_done(number)
            case frames.CREDIT, [int(consumed), *_]:
                outbound.on_credit(consumed)
            case frames.WANT, [int(consumed), *_]:
                inbound.on_want(consumed)
            case frames.EOF, list():
                inbound.ended = not inbound.stopped
            case frames.RESET, [reason, *_]:
                inbound.stop(Reason.from_wire(reason))
            case frames.STOP, [reason, *_]:
                outbound.on_stop(Reason.from_wire(reason))
            case _:
                raise ProtocolError(f"the peer sent a malformed frame of kind {kind}")

    def _check_sizes(self, sizes: list[Any], most: int) -> None:
        if not 0 < len(sizes) <= most or any(type(size) is not int or size < 1 for size in sizes):
            raise ProtocolError("the peer offered a malformed message")
        total, limits = sum(sizes), self.limits
        if total > limits.max_message_size:
            raise ProtocolError(f"the peer offered {total} bytes, over max_message_size")
        # Each part costs us an object, which only large parts pay for.
        if total <= min(MAX_INLINE, limits.window - frames.OVERHEAD) or any(
            size < MAX_INLINE for size in sizes[1:]
        ):
            raise ProtocolError("the peer offered what it should have sent inline")

    def _on_stranger(self, kind: int, number: int, payload: Body) -> None:
        if kind == OPEN and number == self._next_theirs:
            self._next_theirs += 2
            match frames.unpack(payload):
                case [str(name), int(priority), *_]:
                    self._on_open(number, printable(name, 255), priority)
                case _:
                    raise ProtocolError("the peer opened a malformed channel")
            return
        ours = number % 2 == self._next_ours % 2
        if kind == OPEN or not 0 < number < (self._next_ours if ours else self._next_theirs):
            raise ProtocolError(f"the peer used channel {number} out of turn")

    def _on_open(self, number: int, name: str, priority: int) -> None:
        if refusal := self.excess(opened_by_peer=True):
            self.scheduler.urgent.append(frame(frames.STOP, number, refusal.to_wire()))
            self.scheduler.urgent.append(frame(frames.RESET, number, refusal.to_wire()))
            return
        self.flows[number] = Flow(number, name, priority, self)
        self.changed.append(self.flows[number])
        self.backlog += 1

    def excess(self, *, opened_by_peer: bool) -> Reason | None:
        """Why one more channel would be too many."""
        if len(self.flows) >= self.limits.max_channels:
            detail = f"the connection already has {len(self.flows)} channels"
            return Reason("too_many_channels", detail, "Close some, or raise max_channels.")
        if opened_by_peer and self.backlog >= self.limits.channel_backlog:
            detail = f"the peer has {self.backlog} channels that it has not accepted"
            return Reason("backlog_full", detail, "Accept them there, or raise channel_backlog.")
        return None


def _parse_loan(loan: object) -> tuple[int, tuple[int, int]]:
    match loan:
        case [int(rail), int(address), int(key), *_] if (
            0 <= address < 1 << 63 and 0 <= key < 1 << 32
        ):
            return rail, (address, key)
    raise ProtocolError("the peer sent a malformed loan")
