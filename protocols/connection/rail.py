"""One rail's ledger: what is in flight on it, and how fast that moves.

A rail delivers in order, so a count of the records that the peer has read says exactly which have
arrived. The ledger owns no data: whatever it still lists when the rail dies goes back to the
connection.

Its window holds two of the path's round trips and a short queue. Under load every sample includes
that queue, so now and then the window closes until one chunk has crossed alone, as BBR's does.
"""

from __future__ import annotations

from collections import deque
from typing import Final

from ..errors import ProtocolError
from ..frames import UNIT
from ..records import MAX_BODY, Seal
from ..transport import Traits
from .outputs import RailStatus
from .reader import RecordReader

ACK_EVERY: Final = 32 << 10
"""A reader confirms at once after this many bytes, and otherwise on its next tick."""

SHORT_QUEUE: Final = 0.003
"""How long another channel's message may wait behind bulk data."""
LONG_QUEUE: Final = 0.02
"""With one channel nothing can overtake, and this rides out a hiccup at either end."""

_CHUNK_TIME = 0.001
_CACHED_CHUNK = 512 << 10  # stays in a core's own cache between its seal and its copy
_MAX_WINDOW = 32 << 20
_GUESSED_RATE = 128e6
_LATE_SAMPLES = 3  # that must all be late before the path counts as longer


class Retransmittable:
    """Something that the connection sends until the peer has it."""

    arrived: bool
    size: int


class Padding(Retransmittable):
    """The body of a ping that times a rail. It is the exception, and is never sent again."""

    def __init__(self, size: int) -> None:
        self.size, self.arrived = size, False


class Rail:
    """The core's record of a link that has passed its handshake. The driver never sees one."""

    def __init__(
        self,
        number: int,
        traits: Traits,
        rank: int | None,
        seal: Seal,
        reader: RecordReader,
        rtt: float,
    ) -> None:
        self.number, self.traits, self.seal, self.reader = number, traits, seal, reader
        self.patience = traits.patience
        self.rank = rank
        """Payload uses only the lowest that has a healthy rail. None never carries any."""
        self.writable = traits.remote_write and type(seal) is Seal
        """Whether chunks may go by remote write, which no checksum or cipher covers."""
        self.dropped = False
        self.drained = False
        """Payload avoids it while any other rail can serve."""
        self.blocked = False
        """Whether its link has yet to take the whole of the last record."""

        self.flight: deque[tuple[Retransmittable | None, int, float]] = deque()  # None is a ping
        self.in_flight = 0
        self.confirmed = 0
        self.received = 0
        self.owed = 0
        """Bytes received since we last told the peer our count."""
        self.bytes_sent = self.bytes_received = 0

        self.progress = 0.0
        """When the peer last confirmed something, or else when we began to wait."""
        self.answered = 0.0
        """When the last record that the peer confirmed was sent."""
        self.heard = 0.0
        """When any bytes last came."""
        self.doubted: float | None = None
        self.stalled: float | None = None
        self.next_ping = 0.0

        self.rtt = self.path_rtt = rtt
        """The usual round trip of a ping, and the shortest lately of any record."""
        self._measured_at: float | None = None
        self._open_window = 0  # while `window` is closed to measure `path_rtt`
        self._samples: list[float] = []
        self.rate = _GUESSED_RATE
        self.queue_time = SHORT_QUEUE
        self._timed_bytes, self.timed_seconds = 2.0 * UNIT, 2 * UNIT / _GUESSED_RATE
        self.timed_at = 0.0
        self._min_chunk = traits.min_chunk
        self.chunk_size = self._min_chunk
        self.window = 4 * self._min_chunk

    def status(self, *, carries: bool) -> RailStatus:
        return RailStatus(
            number=self.number,
            carries=carries,
            stalled=self.stalled is not None,
            drained=self.drained,
            bytes_sent=self.bytes_sent,
            bytes_received=self.bytes_received,
            rtt=self.rtt,
            rate=self.rate if self.timed_at else None,
            answered=self.answered,
        )

    def delay(self, size: int, now: float) -> float:
        """When `size` more bytes would have crossed, in seconds from now."""
        delay = self.rtt
        if self.in_flight >= ACK_EVERY:  # less has likely arrived, and only awaits confirmation
            # A rail that is late is likely to be as late again.
            delay = max(delay + self.in_flight / self.rate, now - self.progress)
        return delay + size / self.rate

    def write_size(self) -> int:
        """A lent block is not striped, so it is cut only to be confirmed well within patience."""
        size = int(min(self.rate * self.patience / 3, MAX_BODY)) & -UNIT
        return max(size, self.chunk_size) if self.timed_at else self.chunk_size

    def is_overdue(self, now: float) -> bool:
        """Whether a confirmation is late enough to put its health in doubt."""
        is_late = self.stalled is not None or now - self.progress > self.patience
        return is_late and bool(self.flight)

    def confirm(self, count: int, now: float) -> None:
        """The peer has read `count` records in all."""
        flight = self.flight
        if not 0 < count - self.confirmed <= len(flight):
            raise ProtocolError("the peer confirmed records that were not sent")
        began, total, size, sent = now, 0, 0, now
        while self.confirmed < count:
            self.confirmed += 1
            item, size, sent = flight.popleft()
            total += size
            if item is not None:
                item.arrived = True
                if total >= ACK_EVERY and sent < began:
                    began = sent
            elif sent == self.progress:  # a ping with nothing ahead of it
                self._time_round_trip(now - sent)
        self.in_flight -= total
        if total >= ACK_EVERY:
            if self._open_window:
                self._time_path(size, sent, now)
            else:
                was_full = self.in_flight + total >= self.window
                self.path_rtt = min(self.path_rtt, now - sent)
                seconds = now - max(began, self.progress)
                if isinstance(item, Padding) and total > self.rate * seconds:
                    self._timed_bytes = self.timed_seconds = 0.0  # its slowness is over
                self._time_transfer(total, seconds, was_full)
                if was_full:
                    self._measure_if_due(now)
            self.timed_at = now
        self.progress, self.answered, self.doubted = now, sent, None

    def _time_round_trip(self, sample: float) -> None:
        # It rises slowly: a late answer is more often a busy peer than a longer path.
        self.rtt = min(sample, self.rtt + min(sample - self.rtt, self.rtt + 0.001) / 4)
        self.path_rtt = min(self.path_rtt, sample)

    def _measure_if_due(self, now: float) -> None:
        if self._measured_at is None:
            self._measured_at = now
        elif now - self._measured_at > min(max(40 * self.path_rtt, 1.0), 10.0):
            self._measured_at, self._open_window = now, self.window
            self.window, self.chunk_size = ACK_EVERY, self._min_chunk

    def _time_path(self, size: int, sent: float, now: float) -> None:
        assert self._measured_at is not None
        if sent > self._measured_at:
            samples = self._samples
            samples.append(max(now - sent - size / self.rate, 0.0))
            if samples[-1] < 1.25 * self.path_rtt + 0.001 or len(samples) == _LATE_SAMPLES:
                self.path_rtt, self._samples, self._measured_at = min(samples), [], now
                self.window, self._open_window = self._open_window, 0

    def _time_transfer(self, size: int, seconds: float, was_full: bool) -> None:
        # Averaging the two apart keeps bunched confirmations from looking like speed.
        self._timed_bytes = 0.9 * self._timed_bytes + size
        self.timed_seconds = 0.9 * self.timed_seconds + max(seconds, 1e-6)
        self.rate = rate = self._timed_bytes / self.timed_seconds
        self.chunk_size = max(min(int(rate * _CHUNK_TIME) & -UNIT, _CACHED_CHUNK), self._min_chunk)
        if self.writable and rate * _CHUNK_TIME >= self.chunk_size:
            self.chunk_size = MAX_BODY  # no processor reads it, so only the count of chunks matters
        if was_full and self.in_flight < ACK_EVERY:  # the window ran dry before the peer answered
            self.window = min(2 * self.window, _MAX_WINDOW)
        else:
            least = max(4 * self._min_chunk, 2 * self.chunk_size + ACK_EVERY)
            wanted = max(rate * (2 * self.path_rtt + self.queue_time), least)
            self.window += int(min(wanted, _MAX_WINDOW) - self.window) // 4
