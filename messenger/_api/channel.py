"""Channels.

Any yield after a message is committed is shielded, so a call that is cancelled has done nothing.

A call releases its views of the caller's memory, since a traceback may keep its frames alive.
One that meets an exception that is none of ours ends the connection, in `_contain`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, final

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._driver.channel import ChannelDriver
from .._driver.connection import ConnectionDriver
from .._driver.pins import pins_of
from .._driver.views import part_of, release, writable_view
from .._errors import ChannelBroken, ClosedError, CloseTimeout
from .._runtime.interrupts import protected
from .._statistics import ChannelStatistics
from ..protocols.connection import (
    CHANNEL_CLOSED,
    CLOSED,
    ChannelStatus,
    ReceiveState,
)
from ..protocols.errors import MessengerError, OutOfMemory, Reason
from ..protocols.frames import RAW, RESERVED
from .memory import Buffer, Region, open_region
from .stream import ChannelStream

ABANDONED = Reason("channel_abandoned", "the channel was abandoned, not closed")


@final
@protected
class Channel(trio.abc.Channel[Any]):
    """An ordered, flow-controlled, two-way stream of messages. See `Connection.open_channel`.

    Any number of tasks may share it. They are served in the order in which they came.
    """

    def __init__(self, driver: ConnectionDriver, number: int, name: str, priority: int) -> None:
        self._driver, self._core, self._codec = driver, driver.core, driver.codec
        self._name, self._priority = name, priority
        self._end = ChannelDriver(driver, number, name)
        self._waiters = waiters = self._end.waiters
        self._senders, self._receivers = waiters.senders, waiters.receivers
        self._close_interrupted = False
        self._slice = driver.runtime.time_slice
        self._loss_reported = name.startswith(RESERVED)  # our own layers do their own reporting

    def __del__(self) -> None:
        # Another finalizer may revive it, and then finds it closed, as it would a file.
        if hasattr(self, "_end"):  # unless memory ran out in `__init__`, which ends the connection
            self._end.number = self._core.forget_channel(self._end.number)

    def __repr__(self) -> str:
        return f"<messenger.Channel {self.name!r} with {self._driver.terms.name!r}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def priority(self) -> int:
        return self._priority

    def statistics(self) -> ChannelStatistics:
        status, unread = self._status(), self._core.unread(self._end.number)
        return ChannelStatistics(status.sent, status.acknowledged, status.credit, unread)

    def as_stream(self) -> trio.abc.HalfCloseableStream:
        """The channel as a byte stream. Use one or the other from then on."""
        terms = self._driver.terms
        return ChannelStream(self, min(terms.window // 4, terms.max_message_size, 1 << 20))

    def _status(self) -> ChannelStatus:
        return self._core.channel_status(self._end.number)

    # Sending

    async def send(self, value: Any) -> None:
        """Send a buffer, or anything that msgpack can carry. Waits while the window is full.

        If it is cancelled, nothing is sent. Once it returns, the caller may change its buffers.
        """
        try:
            if type(value) is bytes and self._end.send_at_once(value):
                return
        except Exception as error:
            self._contain(error)
            raise
        if is_due := self._end.needs_checkpoint():
            await checkpoint_if_cancelled()
        kind = RAW
        if type(value) is not bytes:
            value, kind = self._codec.encode(value)
        try:
            # A list holds views of memory that may have to be copied first.
            if type(value) is list or not self._end.try_send(value, kind):
                try:
                    await self._send_in_turn(value, kind)
                finally:
                    release(value)
            if is_due and self._end.must_yield_after_sending():
                await self._slice.yield_now()
        except Exception as error:
            self._contain(error)
            raise

    async def send_from(
        self, buffer: Region | Buffer, size: int | None = None, *, offset: int = 0
    ) -> trio.Event:
        """Send `size` bytes of a region, or all that follow `offset`, with no copy.

        Leave them alone until the event that this returns is set. That happens when the peer
        holds the message, or the channel has broken: `flush` tells which.
        """
        if is_due := self._end.needs_checkpoint():
            await checkpoint_if_cancelled()
        whole, pins = open_region(buffer, "send_from")
        with whole:
            view = part_of(whole, offset, size)
        regions, tag, size = self._driver.regions, 0, len(view)
        try:
            tag = regions.begin_send(view, pins, released := trio.Event())
            await self._send_in_turn([view], RAW, tag)
        except BaseException as error:
            view.release()
            self._contain(error)
            regions.release_send(tag)  # it did not commit
            raise
        try:
            if size <= self._core.max_inline:
                regions.release_send(tag)
            if is_due and self._end.must_yield_after_sending():
                await self._slice.yield_now()
        except Exception as error:
            self._contain(error)
            raise
        return released

    async def _send_in_turn(self, data: bytes | list[memoryview], kind: int, tag: int = 0) -> None:
        if not await self._end.send_in_turn(data, kind, tag):
            self._check_sendable()

    async def _wait_writable(self, size: int = 1) -> None:
        task = self._senders.join()
        try:
            if not await self._end.wait_for_room(task, size):
                self._check_sendable()
        finally:
            self._senders.leave(task)

    def _check_sendable(self) -> None:
        status = self._check_open()
        if status.sending.has_sent_end:
            raise ClosedError(f"channel {self.name!r} has sent its end")
        if status.stop_reason:
            raise self._broken(status.stop_reason)

    async def send_eof(self) -> None:
        """End sending, after the sends that are waiting. Receiving goes on."""
        await self._contained(self._send_eof)

    async def _send_eof(self) -> None:
        await checkpoint_if_cancelled()
        task = self._senders.join()
        try:
            await self._senders.wait_turn(task)
            self._check_open()
            self._core.end_channel(self._end.number)
        finally:
            self._senders.leave(task)
        self._driver.on_queued()
        await self._slice.yield_now()

    async def flush(self) -> None:
        """Wait until the peer holds, in memory, every message sent so far."""
        await self._contained(self._flush)

    async def _flush(self) -> None:
        def is_over() -> object:
            status = self._status()
            return status.acknowledged >= target or status.stop_reason or self._is_closed()

        await checkpoint_if_cancelled()
        status = self._check_open()
        if status.acknowledged >= (target := status.sent):
            return await self._slice.yield_now()
        self._request_acknowledgement()
        await self._waiters.until(is_over)
        if self._status().acknowledged < target:
            reason = self._check_open().stop_reason
            assert reason
            raise self._broken(reason)
        return None

    def _request_acknowledgement(self) -> None:
        self._core.watch_acknowledgements(self._end.number)
        self._driver.request_acknowledgement()

    # Receiving

    async def receive(self) -> Any:
        """The next message. Raises `trio.EndOfChannel` after the last. Cancelling loses nothing."""
        try:
            if self._end.needs_checkpoint():
                await self._slice.checkpoint()
            message = self._end.poll()
            if message is None and (message := await self._end.receive_in_turn()) is None:
                raise self._end_of_input()
            if type(message) is not tuple:
                return message
            try:
                return self._codec.decode(message)
            except MemoryError:
                self._core.put_back(self._end.number, message)
                raise OutOfMemory("the next message does not fit once it is unpacked") from None
        except Exception as error:
            self._contain(error, receiving=True)
            raise

    async def __anext__(self) -> Any:
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    async def receive_into(self, buffer: Any) -> int:
        """Receive a raw message into the start of a writable buffer or region, and return its size.

        A large message lands there with no copy, unless it came long before this call.
        """
        if self._end.needs_checkpoint():
            await self._slice.checkpoint()
        if type(buffer) is Region:
            with open_region(buffer, "receive_into")[0] as whole:
                view = writable_view(whole)
        else:
            view = writable_view(buffer)
        if pins := pins_of(view):
            pins.users.add(user := object())
        try:
            with view:
                size = await self._end.receive_into(view)
            if size is None:
                raise self._end_of_input()
            return size
        except Exception as error:
            self._contain(error, receiving=True)
            raise
        finally:
            if pins:
                pins.leave(user)

    def _end_of_input(self) -> Exception:
        failure = self._check_open().failure
        return self._broken(failure) if failure else trio.EndOfChannel()

    # Closing

    async def aclose(self) -> None:
        """Deliver what was sent, and discard unread input. The peer gets `trio.EndOfChannel`.

        Raises `CloseTimeout`, or why delivery failed if no other call has said so. If it is
        cancelled, the channel is abandoned and the peer gets an error. After Ctrl-C it goes on
        delivering, and may be called again to wait for that.
        """
        await self._contained(self._aclose)

    async def _aclose(self) -> None:
        if self._is_closed() and not self._close_interrupted:
            return await checkpoint()
        self._close_interrupted = False
        try:
            await checkpoint_if_cancelled()
            self._close()
            self._request_acknowledgement()
            deadline = trio.current_time() + self._driver.runtime.settings.close_timeout
            await self._wait_delivered(deadline)
            self._report_loss()
            await self._wait_finished(deadline)
        except KeyboardInterrupt:
            self._close_interrupted = True
            self._close()
            raise
        except BaseException:
            self._close(ABANDONED)
            raise
        return await self._slice.yield_now()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if exc_value is None or isinstance(exc_value, trio.EndOfChannel):
            await self.aclose()
        elif not self._is_closed():
            self._close(ABANDONED)

    def _close(self, failure: Reason | None = None) -> None:
        """Close without waiting. What was sent is still delivered while the connection lasts."""
        self._loss_reported |= failure is not None
        try:
            self._core.close_channel(self._end.number, failure)
            self._driver.flush_soon()
        except Exception as error:
            self._driver.fail(error)

    def _is_closed(self) -> bool:
        return self._status().receiving is ReceiveState.CLOSED

    def _check_open(self) -> ChannelStatus:
        if (status := self._status()).receiving is ReceiveState.CLOSED:
            raise ClosedError(f"channel {self.name!r} is closed")
        return status

    async def _wait_delivered(self, deadline: float) -> None:
        """Wait until the peer holds every message, or will take no more."""

        def is_delivered() -> object:
            status = self._status()
            return status.acknowledged == status.sent or status.stop_reason

        with trio.move_on_at(deadline):
            return await self._waiters.until(is_delivered)
        raise self._too_slow()

    async def _wait_finished(self, deadline: float) -> None:
        """Wait until the peer has the channel's end as well, or seems to have died."""

        def is_finished() -> object:
            status = self._status()
            return status.finished or status.stop_reason

        if not is_finished() and not await self._driver.wait_for_close(
            deadline, lambda: self._waiters.until(is_finished)
        ):
            raise self._too_slow()

    def _too_slow(self) -> CloseTimeout:
        detail = f"channel {self.name!r} was not delivered within close_timeout"
        remedy = "Check that the peer is receiving, or raise close_timeout."
        status, reason = self._status(), Reason("close_timeout", detail, remedy)
        return CloseTimeout(reason, status.acknowledged, status.sent - status.acknowledged)

    def _unreported_loss(self) -> Reason | None:
        """Why messages were lost, if not by the peer's choice, and if no call has said so."""
        if self._loss_reported:
            return None
        status = self._status()
        reason = status.stop_reason if status.acknowledged < status.sent else None
        return reason if reason and reason.code not in (CHANNEL_CLOSED.code, CLOSED.code) else None

    def _report_loss(self) -> None:
        if reason := self._unreported_loss():
            raise self._broken(reason)

    # Failures

    async def _contained(self, call: Callable[[], Awaitable[None]]) -> None:
        try:
            await call()
        except Exception as error:
            self._contain(error)
            raise

    def _contain(self, error: BaseException, *, receiving: bool = False) -> None:
        """Unless the caller is to see this exception, end the connection and raise for that."""
        if not isinstance(error, Exception) or isinstance(
            error, MessengerError | trio.EndOfChannel
        ):
            return
        # A layer serves other peers too, and would not repeat the call.
        if isinstance(error, OutOfMemory) and not self._name.startswith(RESERVED):
            return
        self._driver.fail(error)
        if receiving:
            self._core.fail_input(self._end.number)
        for queue in self._senders, self._receivers:
            queue.leave(trio.lowlevel.current_task())
        assert self._core.reason
        raise self._broken(self._core.reason) from error

    def _broken(self, reason: Reason) -> ChannelBroken:
        self._loss_reported, status = True, self._status()
        return self._driver.error(reason, status.acknowledged, status.sent - status.acknowledged)
