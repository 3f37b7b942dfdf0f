"""A connection's channels, and what each frame does to them.

Frames arrive here once and in order. The dialler numbers its channels 1, 3, 5 and the listener
2, 4, 6. A channel is *active* until both halves are finished, and late frames for it are ignored,
unless it still counts in the `SharedWindow`.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, Final

from ..._bytes import FrameCursor
from .. import features, frames
from ..errors import ProtocolError, Reason, printable
from ..frames import BATCH, MAX_COUNT, MAX_INLINE, OPEN, PUSHED, RESERVED, TRANSFERS, frame
from ..records import Body
from .block import Block
from .events import ChannelFinished, ChannelOpened, ChannelReady, Event
from .inbound import Inbound
from .outbound import Outbound, SharedWindow
from .outputs import ChannelStatus
from .reassembly import Reassembly
from .scheduler import Scheduler
from .transfers import TransferTable

CHANNEL_CLOSED = Reason("channel_closed", "the peer closed the channel")
FORGOTTEN: Final = 0
"""No real channel has this number, and every call finds it closed."""
_MAX_URGENT = 250_000
_SHARED_WINDOW = 128 << 20
_MAX_UNREAD = 1024  # finished channels. Fewer than these fill the shared window


@dataclass(frozen=True, slots=True)
class Limits:
    window: int
    max_message_size: int
    max_channels: int
    channel_backlog: int
    features: int = 0


class ChannelCore:
    """Both halves of one channel."""

    def __init__(self, number: int, outbound: Outbound, inbound: Inbound) -> None:
        self.number, self.outbound, self.inbound = number, outbound, inbound
        self.ready = ChannelReady(number)  # made once, since most frames queue it
        self.awaited = False
        """Whether a receiver sleeps until the next message."""

    def status(self) -> ChannelStatus:
        outbound, inbound = self.outbound, self.inbound
        return ChannelStatus(
            outbound.state,
            inbound.state,
            outbound.stop_reason,
            inbound.failure,
            outbound.sent,
            outbound.acknowledged,
            outbound.finished,
            outbound.credit,
        )


def _make_closed() -> ChannelCore:
    outbound = Outbound(FORGOTTEN, 0, frames.Sizes(0, 0, 0), deque(), deque())
    inbound = Inbound(FORGOTTEN, 0, Reassembly(deque(), deque()), deque(), peer_pushes=False)
    outbound.on_stop(CHANNEL_CLOSED)
    inbound.discard()
    return ChannelCore(FORGOTTEN, outbound, inbound)


_ALWAYS_CLOSED = _make_closed()


class ChannelTable:
    """Opens, closes and forgets channels, and hands each frame to its own. For the core alone."""

    def __init__(
        self,
        limits: Limits,
        scheduler: Scheduler,
        reassembly: Reassembly,
        events: deque[Event],
        *,
        dialler: bool,
    ) -> None:
        self._limits, self._scheduler, self._reassembly = limits, scheduler, reassembly
        self._events = events
        self.sizes = frames.Sizes.within(limits.window, limits.max_message_size)
        self.transfers = TransferTable(scheduler, reassembly, events, dialler=dialler)
        self.active: dict[int, ChannelCore] = {}
        self.held = {FORGOTTEN: _ALWAYS_CLOSED}
        """Those that the user may still ask about, active or not."""
        self.backlog = 0
        """Channels that the peer opened, and the user has not accepted."""
        self.lingering: dict[Inbound, None] = {}
        """Those with a large message that waits for a receiver's buffer."""
        self.shared_window = SharedWindow(max(self.sizes.window, _SHARED_WINDOW))
        self._unread: dict[int, ChannelCore] = {}  # finished, but still in the shared window
        self._accepting = True
        self._ours = 0  # of the active
        self._next_ours, self._next_theirs = (1, 2) if dialler else (2, 1)

    def open(self, name: str, priority: int) -> int | Reason:
        if refusal := self._excess(len(self.active)):
            return refusal
        number = self._next_ours
        self._next_ours, self._ours = number + 2, self._ours + 1
        self.held[number] = self._add(number, priority)
        self._scheduler.urgent.append(frame(OPEN, number, name, priority))
        return number

    def _add(self, number: int, priority: int) -> ChannelCore:
        urgent = self._scheduler.urgent
        outbound = Outbound(number, priority, self.sizes, urgent, self._events)
        self._scheduler.first_rank = min(self._scheduler.first_rank, outbound.rank)
        pushes = bool(self._limits.features & features.PUSH)
        inbound = Inbound(number, self.sizes.window, self._reassembly, urgent, peer_pushes=pushes)
        channel = self.active[number] = ChannelCore(number, outbound, inbound)
        return channel

    def _is_ours(self, number: int) -> bool:
        return number % 2 == self._next_ours % 2

    def _excess(self, count: int) -> Reason | None:
        if count < self._limits.max_channels:
            return None
        detail = f"the connection already has {len(self.active)} channels"
        return Reason("too_many_channels", detail, "Close some, or raise max_channels.")

    def close(self, channel: ChannelCore, failure: Reason | None = None) -> None:
        """Discard unread input, and end the output: cleanly, unless there is a failure."""
        if channel.number not in self.active:
            if self._outlasts_finish(channel.inbound.uncredited()):
                channel.inbound.stop(CHANNEL_CLOSED)
            return channel.inbound.discard()
        # The end is queued first, but STOP is urgent and may overtake it.
        if failure:
            channel.outbound.reset(failure)
        else:
            channel.outbound.end()
        channel.inbound.stop(failure or CHANNEL_CLOSED)
        channel.inbound.discard()
        return self.on_change(channel)

    def close_all(self) -> None:
        """Close every channel, and from now on each that the peer opens."""
        self._accepting = False
        for channel in list(self.active.values()):
            self.close(channel)

    def on_change(self, channel: ChannelCore) -> None:
        """Schedule whatever an active channel has queued, and tell the driver."""
        outbound = channel.outbound
        self._scheduler.add(outbound)
        self._events.append(channel.ready)
        if outbound.finished and channel.inbound.finished:
            del self.active[channel.number]
            self._ours -= self._is_ours(channel.number)
            self._leave_shared_window(channel)
            self._events.append(ChannelFinished(channel.number))

    def _leave_shared_window(self, channel: ChannelCore) -> None:
        """A finished channel stays until most of its credit is back, or the peer says STOP."""
        outbound = channel.outbound
        is_held = outbound.shared and not outbound.stop_reason and len(self._unread) < _MAX_UNREAD
        if is_held and self._outlasts_finish(outbound.unread()):
            self._unread[channel.number] = channel
        else:
            outbound.share_window(None)

    def _outlasts_finish(self, unread: int) -> bool:
        """Both ends ask this, so that one says STOP whenever the other waits for it."""
        return unread > frames.OWN_WINDOW and bool(self._limits.features & features.CALLS)

    def abandon(self, reason: Reason, *, clean: bool, discard: bool) -> None:
        """The connection has ended. With `discard`, what has arrived cannot be received either."""
        self._reassembly.clear()
        self.transfers.clear()
        for channel in self.active.values():
            channel.outbound.abandon(reason)
            if clean:
                channel.inbound.on_eof()
            channel.inbound.abandon(reason)
            if discard:
                channel.inbound.discard()
            self._events += channel.ready, ChannelFinished(channel.number)
        self.active.clear()
        self._unread.clear()
        self.lingering.clear()
        self._scheduler.clear()

    def expire_lingering(self, now: float) -> None:
        for inbound in [each for each in self.lingering if each.linger_until <= now]:
            del self.lingering[inbound]
            inbound.stop_lingering()

    def on_chunk(self, rail: int, grant: int, unit: int, size: int, body: Body | None) -> None:
        if grant > PUSHED and not self._limits.features & features.PUSH:
            raise ProtocolError("a chunk was never granted")
        if block := self._reassembly.land(rail, grant, unit, size, body):
            self.on_block(block)

    def on_block(self, block: Block) -> None:
        """It is not lent, and is whole or has just been taken back."""
        if block.channel == TRANSFERS:
            self.transfers.on_block(block)
            return
        channel = self.active[block.channel]
        if not block.missing:
            channel.inbound.on_block(block)
        self.on_change(channel)

    def on_segment(self, unit: int, segment: Body) -> None:
        if unit and self._limits.features & features.PUSH:
            if len(segment) > min(frames.MAX_WHOLE, self.sizes.max_message):
                raise ProtocolError("a segment holds a message that is over the limit")
            self._on_payload(unit >> 1, unit & 1, bytes(segment))
            return
        cursor = FrameCursor(segment)
        while cursor.left:
            if not cursor.advance() or cursor.size > MAX_INLINE:
                raise ProtocolError("a frame overruns its segment or the limit")
            self._on_payload(cursor.channel, cursor.kind, cursor.payload())
        if len(self._scheduler.urgent) > _MAX_URGENT:
            raise ProtocolError("the peer asks for answers and does not read them")

    def _on_payload(self, number: int, kind: int, payload: bytes) -> None:
        channel = self.active.get(number)
        if channel is None:
            self._on_inactive(kind, number, payload)
        elif kind < OPEN:
            if kind < BATCH:
                channel.inbound.on_message(payload, kind)
            else:
                channel.inbound.on_batch(frames.unpack(payload), kind - BATCH)
            if channel.awaited:
                channel.awaited = False
                self._events.append(channel.ready)
        else:
            fields = frames.unpack(payload)
            last_pushed = self._last_pushed(fields) if kind == frames.ANNOUNCE else 0
            self._on_frame(channel, kind, fields, last_pushed)
            self.on_change(channel)
            self._land_early(last_pushed)

    def _on_frame(self, channel: ChannelCore, kind: int, fields: Any, last_pushed: int) -> None:
        inbound, outbound = channel.inbound, channel.outbound
        match kind, fields:
            case frames.ANNOUNCE, [int(number), frames.RAW | frames.PACKED as how, list(last), *_]:
                sizes, inbound.sizes = inbound.sizes + last, []
                self._check_sizes(sizes, len(last) <= frames.MAX_PARTS if how else len(sizes) == 1)
                inbound.on_announce(number, how, sizes, last_pushed)
                if inbound.linger_until:
                    self.lingering[inbound] = None
            case frames.DONE, [int(number), *_]:
                outbound.on_done(number)
            case frames.CREDIT, [int(consumed), *_] if 0 <= consumed < MAX_COUNT:
                outbound.on_credit(consumed)
            case frames.WANT, [int(consumed), *_] if 0 <= consumed < MAX_COUNT:
                inbound.on_want(consumed)
            case frames.GRANT, [int(number), int(message), list(loans), *_] if 0 < number < PUSHED:
                outbound.on_grant(number, message, loans)
            case frames.SIZES, list(sizes):
                inbound.sizes += sizes
                self._check_sizes(inbound.sizes, len(sizes) == frames.MAX_PARTS)
            case frames.PULL, [bool(pulled), *_]:
                outbound.pulled = pulled
            case frames.EOF, list():
                inbound.on_eof()
            case frames.RESET, [reason, *_]:
                inbound.stop(Reason.from_wire(reason))
            case frames.STOP, [reason, *_]:
                outbound.on_stop(Reason.from_wire(reason))
                self._scheduler.on_stop(outbound)
            case _:
                raise ProtocolError(f"the peer sent a malformed frame of kind {kind}")

    def _last_pushed(self, announcement: Any) -> int:
        """The number of its message's last block, or 0 if that waits for grants."""
        match announcement:
            case [_, _, _, last, *_] if self._limits.features & features.PUSH:
                if type(last) is not int or not PUSHED < last < PUSHED + MAX_COUNT:
                    raise ProtocolError("the peer announced a malformed message")
                return last
        return 0

    def _land_early(self, last_pushed: int) -> None:
        """Even for a message that was discarded, so that its chunks are no longer held."""
        if last_pushed:
            for number, unit, body in self._reassembly.take_early(last_pushed):
                self.on_chunk(0, number, unit, len(body), body)

    def _check_sizes(self, sizes: list[Any], well_formed: bool) -> None:
        if not (sizes and well_formed) or any(type(size) is not int or size < 1 for size in sizes):
            raise ProtocolError("the peer announced a malformed message")
        if (total := sum(sizes)) > self.sizes.max_message:
            raise ProtocolError(f"the peer announced {total} bytes, over max_message_size")
        # Each part costs us an object, which only large parts pay for.
        if total <= self.sizes.max_inline or any(size < MAX_INLINE for size in sizes[1:]):
            raise ProtocolError("the peer announced what it should have sent inline")

    def _on_inactive(self, kind: int, number: int, payload: Body) -> None:
        if number == TRANSFERS and self._limits.features & features.MEMORY:
            self.transfers.on_frame(kind, frames.unpack(payload))
            return
        if kind == OPEN and number == self._next_theirs:
            self._next_theirs += 2
            match frames.unpack(payload):
                case [str(name), int(priority), *_]:
                    self._on_open(number, printable(name, 255), priority)
                case _:
                    raise ProtocolError("the peer opened a malformed channel")
            return
        unused = self._next_ours if self._is_ours(number) else self._next_theirs
        if kind == OPEN or not 0 < number < unused:
            raise ProtocolError(f"the peer used channel {number} out of turn")
        if kind == frames.ANNOUNCE:
            self._land_early(self._last_pushed(frames.unpack(payload)))
        elif kind in (frames.CREDIT, frames.STOP) and (channel := self._unread.pop(number, None)):
            self._on_frame(channel, kind, frames.unpack(payload), 0)
            self._leave_shared_window(channel)

    def _on_open(self, number: int, name: str, priority: int) -> None:
        count, most = len(self.active), self._limits.channel_backlog
        if name.startswith(RESERVED):
            # A layer waits for `max_channels` alone, and its OPEN may have crossed some of ours.
            count, most = count - self._ours, max(most, self._limits.max_channels)
        refusal = self._excess(count)
        if not refusal and self.backlog >= most:
            detail = f"the peer has {self.backlog} channels that it has not accepted"
            refusal = Reason("backlog_full", detail, "Accept them there, or raise channel_backlog.")
        if refusal:
            self._scheduler.urgent.append(frame(frames.STOP, number, refusal.to_wire()))
            self._scheduler.urgent.append(frame(frames.RESET, number, refusal.to_wire()))
        elif self._accepting:
            self.held[number] = self._add(number, priority)
            self.backlog += 1
            self._events.append(ChannelOpened(number, name, priority))
        else:
            self.close(self._add(number, priority))
