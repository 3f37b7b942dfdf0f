"""Drives one `ConnectionCore`: moves its records over links, and wakes its tasks.

Nothing here awaits while the core has events, so any task may read or write any rail. A task that
waits for a message does so itself; the `Poller` or a rail's own task covers the rest of the time.

An exception anywhere in a connection's work, a MemoryError included, goes to `fail`. It may come at
any step, even of ending, so every step of ending may be repeated.
"""

from __future__ import annotations

import math
import os
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias

import trio

from .._errors import ChannelBroken, ConnectionLost, PeerRestarted
from .._log import log
from .._runtime.runtime import Runtime
from ..protocols.connection import (
    CLOSED,
    REVOKED,
    Busy,
    ChannelFinished,
    ChannelOpened,
    ChannelReady,
    ConnectionCore,
    ControlReceived,
    Ended,
    Event,
    JobEnded,
    Limits,
    LoanEnded,
    LoanWanted,
    MessageReleased,
    RailDropped,
    RailsChanged,
    SourceReleased,
    Timeouts,
)
from ..protocols.errors import NO_MEMORY, ProtocolError, Reason
from ..protocols.handshake import Hello
from ..protocols.records import Cipher
from ..protocols.shares import ShareHandle
from ..protocols.transport import Traits
from ..transports.link import Link
from .codec import Codec
from .rail import RailDriver
from .regions import RegionTable
from .waiters import Waiters

CARD_GRACE: Final = 1.0
"""How long a call that must give memory back lets writes that are under way finish."""
_DEAD_PEER_GRACE = 5.0
_WORTH_WRITING = 256 << 10  # more would only leave the cache while it waited
_MAX_FAILURES = 8  # a fault in ending itself would otherwise recur for ever

PathEvent: TypeAlias = RailsChanged | RailDropped | Busy | ControlReceived | Ended
OwnerEvent: TypeAlias = ChannelOpened | ChannelFinished | PathEvent
"""The core's events that also concern the driver's owner."""


class ConnectionDriver:
    """Does the I/O of one connection, whose `Connection` owns it.

    That, its channels and its `PathDriver` call the core through `core`, and then one of `flush`,
    `flush_soon` and `on_queued`. `on_event` is called within `flush`, so it must not call that.
    """

    def __init__(
        self,
        runtime: Runtime,
        terms: Hello,
        on_event: Callable[[OwnerEvent], None],
        on_share: Callable[[ShareHandle], object],
        *,
        dialler: bool,
    ) -> None:
        settings = runtime.settings
        self.runtime, self.terms, self._on_event = runtime, terms, on_event
        limits = Limits(
            terms.window,
            terms.max_message_size,
            settings.max_channels,
            settings.channel_backlog,
            terms.features,
        )
        timeouts = Timeouts(
            settings.heartbeat,
            settings.rail_timeout,
            settings.peer_timeout,
            settings.reconnect_timeout,
        )
        self.core = ConnectionCore(limits, timeouts, runtime.scratch, dialler=dialler)
        self.codec = Codec(terms, on_share)
        self.regions = RegionTable(runtime, self.core)
        self.jobs: dict[int, Callable[[Reason | None], None]] = {}
        """What to call when each share or transfer ends."""
        self.finished: deque[Callable[[], None]] = deque()
        self.ended = trio.Event()
        self.flush_is_due = False
        self._corked, self._queued, self._is_waking = False, 0, False
        self._rails: dict[int, RailDriver] = {}
        self._carriers: list[RailDriver] = []
        self._dropped: list[RailDriver] = []
        self._stalled: list[int] = []
        self._waiters: dict[int, Waiters] = {}
        self._scopes: set[trio.CancelScope] = set()
        self._deadline = math.inf
        self._failures = 0
        self._clock, self._slice, self._timer = runtime.clock, runtime.time_slice, runtime.timer
        self._deferred, self._spinner = runtime.deferred, runtime.spinner

    def add_channel(self, channel: int) -> Waiters:
        """Give a new channel somewhere to wait."""
        waiters = self._waiters[channel] = Waiters()
        return waiters

    def add_rail(
        self,
        number: int,
        link: Link,
        traits: Traits,
        rank: int | None,
        ciphers: tuple[Cipher, Cipher],
        rtt: float,
    ) -> RailDriver:
        """Take over a link whose handshake is done, if the connection has not ended."""
        rail = self._rails[number] = RailDriver(self.runtime, self, self.core, number, link, traits)
        self.core.add_rail(
            number,
            traits,
            rank,
            self._clock.now(),
            ciphers=ciphers if self.terms.encrypt else None,
            rtt=rtt,
        )
        rail.start_reading()
        return rail

    def spawn(self, job: Callable[..., Awaitable[None]], *args: object) -> None:
        """Run it until the connection ends. Its failure is the connection's and goes no further."""
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    await job(*args)
                self._scopes.discard(scope)
            except Exception as error:
                self.fail(error)

        if not self.ended.is_set():
            self._scopes.add(scope)
            self.runtime.start_soon(run, name=job)

    def contain(self, work: Callable[..., None], *args: object) -> None:
        """Do some of this connection's work for a caller that serves many."""
        try:
            work(*args)
        except Exception as error:
            self.fail(error)

    # Output

    def on_queued(self, size: int = 0) -> None:
        """A message was queued. Write it at once if we were idle, or else let more join it."""
        self._queued += size
        if self._corked and self._queued < _WORTH_WRITING:
            self.flush_soon()
        else:
            self._corked = True
            self.flush()

    def uncork(self) -> None:
        """The senders are about to wait for input, so the next message is written at once."""
        self._corked = False

    def flush_soon(self) -> None:
        """Flush once the tasks that are now runnable have run."""
        if not self.flush_is_due:
            self.flush_is_due = True
            self._deferred.call_soon(self._flush_if_due, self.fail)

    def _flush_if_due(self) -> None:
        if self.flush_is_due:
            self._corked = False
            self.flush()

    def flush(self) -> None:
        """Act on all that has happened, and write all that can be written."""
        if self._is_waking:
            return  # a channel's callback has sent something, within a flush that goes on
        self.flush_is_due, self._queued = False, 0
        core = self.core
        try:
            while True:
                self._handle_events()
                if not core.is_idle():
                    self._send_records()
                while self._dropped:  # only now, so that the peer hears why before it sees it close
                    self._dropped[0].close()
                    del self._dropped[0]
                if not self.finished and not (self._stalled and self._drop_stalled()):
                    break
            if core.deadline != self._deadline:
                self._deadline = core.deadline
                self._timer.set(self._tick, core.deadline, self.fail)
        except Exception as error:
            self.fail(error)

    def _handle_events(self) -> None:
        while True:
            if (event := self.core.next_event()) is None:
                if not self.finished:
                    return
                self.finished.popleft()()
            elif type(event) is not ChannelReady:
                self._handle(event)
            elif (waiters := self._waiters.get(event.channel)) is not None:
                self._wake(waiters)

    def call_back(self, waiters: Waiters) -> None:
        """As if their channel had changed."""
        self.contain(self._wake, waiters)
        self.flush()

    def _wake(self, waiters: Waiters) -> None:
        self._is_waking = True
        try:
            waiters.wake()
        finally:
            self._is_waking = False

    def _drop_stalled(self) -> bool:
        """A card that is stuck gives memory back only once its link is stopped."""
        for number in self._stalled:
            if number in self._rails and self._rails[number].is_waiting():
                self.core.drop_rail(number, REVOKED, self._clock.now())
        return self.core.has_events()

    def _send_records(self) -> None:
        now = self._clock.now()
        while (record := self.core.next_record(now)) is not None:
            number, parts, tag, write = record
            rail = self._rails[number]
            if write is not None and (remote := self.regions.prepare(write, tag, rail)):
                rail.queue([write.notice], 0, remote)
            else:
                rail.queue(parts, tag)
        for rail in self._rails.values():
            rail.transmit()

    def request_acknowledgement(self) -> None:
        """Write what is queued, and have the peer confirm it at once."""
        self.flush()
        self.core.request_acknowledgement()
        self.flush()

    def _handle(self, event: Event) -> None:
        match event:
            case LoanWanted():
                self.regions.lend(event, self._rails[event.rail])
            case LoanEnded(block):
                self.regions.end_loan(block)
            case SourceReleased(source, is_whole):
                self.regions.release_source(source, is_whole)
            case JobEnded(job, failure):
                self.jobs.pop(job)(failure)
            case MessageReleased(tag):
                for rail in self._rails.values():
                    rail.release(tag)
                self.regions.release_send(tag)
            case ChannelFinished(channel):
                if waiters := self._waiters.get(channel):
                    self._wake(waiters)
                    del self._waiters[channel]
            case RailsChanged():
                self._on_rails_changed()
            case RailDropped(status):
                self._dropped.append(self._rails[status.number])
                del self._rails[status.number]
            case Ended():
                self._on_ended(event)
        if isinstance(event, OwnerEvent):
            self._on_event(event)

    def _on_rails_changed(self) -> None:
        statuses, was_down = self.core.rail_statuses().values(), not self._carriers
        self._carriers = [self._rails[each.number] for each in statuses if each.carries]
        self._stalled = [each.number for each in statuses if each.stalled]
        if not self.terms.encrypt:
            domains = [rail.link.domain for rail in self._carriers]
            self.regions.domains = [each for each in domains if each and each.has_windows]
        if was_down != (not self._carriers):
            for waiters in self._waiters.values():
                if waiters.callback is not None:
                    self._wake(waiters)

    # Input

    def poll(self, spin: bool = True) -> bool:
        """A task is about to wait for input. Write what is queued, and say if anything comes.

        It waits only while no other task is ready, and gives up once one is about to be.
        """
        self._corked = False
        if self.flush_is_due or self.core.has_urgent:
            self.flush()
            if self.core.reason:
                return True
        if self._deferred.call_if_alone():
            return True
        run_queue = self._spinner.run_queue
        if not self._carriers or not run_queue.is_empty():
            is_drained = len(self._carriers) == 1 and self._carriers[0].is_drained
            return not is_drained and self.read_carriers()
        if self.read_carriers():
            return True
        self._rearm()
        if spin and self._spinner.spin(self.read_carriers):
            return True
        return self._slice.block(run_queue) and self.read_carriers()

    def catch_up(self) -> None:
        """Do what the messenger's own tasks would, for less than it costs to yield to them."""
        self.read_carriers()
        self._deferred.call_if_alone()

    def must_yield(self) -> bool:
        """Whether the time slice is over. It begins anew if trio would find nothing to do."""
        if not self._slice.is_over():
            return False
        if self._spinner.run_queue.is_empty():
            self._rearm()
            if self._spinner.run_queue.is_idle():
                self._slice.renew()
                return False
        return True

    def _rearm(self) -> None:
        for rail in self._carriers:
            rail.rearm()

    def read_carriers(self) -> bool:
        for rail in self._carriers:
            if rail.read():
                if not self.core.is_idle() or self.core.deadline != self._deadline or self.finished:
                    self.flush()
                return True
        return False

    def _tick(self) -> None:
        core, unreachable = self.core, []
        self._deadline = math.inf
        for number in core.overdue_rails(self._clock.now()):
            # Read pending input first, or a busy loop looks like a dead rail.
            if (
                (rail := self._rails.get(number))
                and rail.read() >= 0
                and rail.link.is_unreachable()
            ):
                unreachable.append(number)
        core.tick(self._clock.now(), self.runtime.heartbeat, unreachable)
        self._corked = False
        self.flush()

    # Ending

    def fail(self, error: Exception) -> None:
        """End the connection for an exception. `on_event` must not call this."""
        traceback.clear_frames(error.__traceback__)  # they may hold views of the user's buffers
        if isinstance(error, ProtocolError):
            reason = Reason("protocol_error", str(error), "Check that both ends are up to date.")
        elif isinstance(error, MemoryError):
            reason = NO_MEMORY
        else:
            log.error("%s: a connection failed", self.runtime.name, exc_info=error)
            reason = Reason("internal_error", repr(error), "Please report this, with the log.")
        self._failures += 1
        if self._failures <= _MAX_FAILURES:
            self.contain(self.core.fail, reason, self._clock.now())
            self.flush()

    def abort(self, why: str) -> None:
        """End the connection now, and close it to the user. What is queued is written first."""
        try:
            self.flush()
            reason = Reason("aborted", f"{self.runtime.name} aborted the connection: {why}")
            self.core.end(reason, self._clock.now(), abort=True)
            self.flush()
        except Exception as error:
            self.fail(error)

    def _on_ended(self, event: Ended) -> None:
        for scope in self._scopes:
            scope.cancel()
        self.ended.set()
        self._carriers, self._stalled, self.regions.domains = [], [], []
        # A forked child must not speak for its parent, or use its nonces.
        records = event.last if os.getpid() == self.runtime.pid else ()
        for last in records:
            if rail := self._rails.get(last.rail.number):
                rail.close_with(last)
                del self._rails[last.rail.number]
        for rail in *self._rails.values(), *self._dropped:
            rail.close()
        self._rails.clear()
        self.finished.clear()
        self.regions.release_all()
        for on_ended in self.jobs.values():
            on_ended(event.reason)
        self.jobs.clear()
        for waiters in self._waiters.values():
            self._wake(waiters)

    async def wait_for_close(self, deadline: float, wait: Callable[[], Awaitable[object]]) -> bool:
        """Wait for the end of a close. Return False if the deadline passes first.

        A peer that seems to have died is given only a few seconds, since it holds every message.
        """
        with trio.move_on_at(deadline):
            while True:
                with trio.move_on_after(_DEAD_PEER_GRACE):
                    await wait()
                    return True
                if self.core.peer_hung_up():
                    return True
        return False

    def error(self, reason: Reason, acknowledged: int = 0, in_doubt: int = 0) -> ChannelBroken:
        """Make the exception for a channel that has broken, or could not be opened."""
        if reason is not self.core.reason or reason.code == CLOSED.code:
            return ChannelBroken(reason, acknowledged, in_doubt)
        kind = PeerRestarted if reason.code == "peer_restarted" else ConnectionLost
        return kind(reason, acknowledged, in_doubt)
