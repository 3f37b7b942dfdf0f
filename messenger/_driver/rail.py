"""Moves one rail's bytes between the core and its link."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from heapq import heappop, heappush
from typing import Any, Protocol

import trio

from .._bytes import SocketIO
from .._pieces import Pieces
from .._runtime.runtime import Runtime
from .._runtime.waiting import WaitQueue
from ..protocols.connection import ConnectionCore, LastRecord
from ..protocols.errors import Reason
from ..protocols.records import Body, Encryption
from ..protocols.transport import Traits
from ..transports.link import Link, LinkError, Pin

_READS_PER_TURN = 16
_LINGER_TIMEOUT = 1.0
_GATHER_SIZE, _GATHER_PARTS = 256 << 10, 128  # what one system call is given, at most


class RailOwner(Protocol):
    """What a rail needs of its `ConnectionDriver`."""

    finished: deque[Callable[[], None]]
    """What was waiting for a card. The next `flush` calls each."""

    def flush(self) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def spawn(self, job: Callable[..., Awaitable[None]], *args: object) -> None: ...


class RemoteWrite:
    """A chunk to write into the peer's memory. The link may take it a little at a time."""

    def __init__(self, pin: Pin, pieces: Pieces, targets: bytes, offset: int) -> None:
        self.pin, self.targets = pin, targets
        self.pieces: Pieces | None = pieces
        """What the link has yet to take, which goes at `offset`."""
        self.offset = offset
        self.ticket = 0
        self.then: Callable[[], None] | None = None


class RailDriver:
    """Owns a link, and has it read. Only its `ConnectionDriver` calls it.

    It gathers records into one write, and blocks the rail until the link has taken all of that.
    """

    def __init__(
        self,
        runtime: Runtime,
        owner: RailOwner,
        core: ConnectionCore,
        number: int,
        link: Link,
        traits: Traits,
    ) -> None:
        self._runtime, self._owner, self._core, self._clock = runtime, owner, core, runtime.clock
        self._number, self.link, self._lingers = number, link, traits.lingers
        self._has_ring, self._io = link.has_ring, link.native_io()
        self._socket = self._io if isinstance(self._io, SocketIO) else None
        # What the link has yet to take, in this order.
        self._write: RemoteWrite | None = None
        self._parts: list[Body] = []
        self._encryption: Encryption | None = None
        self._size = 0  # of the parts
        self._tags: set[int] = set()
        self._blocked = False
        self._tickets: list[tuple[int, int, Callable[[], None]]] = []  # a heap
        self._waits = 0
        self._writer: WaitQueue | None = None
        self._open = True
        self._was_used = False  # since `rearm`
        self.is_drained = False
        """Whether the last read took all that had come."""
        runtime.rail_count += 1

    # Writing

    def queue(self, parts: list[Any], tag: int = 0, write: RemoteWrite | None = None) -> None:
        """Take a record, to be sent after the write if there is one. Then call `transmit`."""
        if type(last := parts[-1]) is Encryption:
            if self._has_ring:
                self._encryption = parts.pop()
            else:
                parts[-1], tag = last.rest(), 0
        elif type(last) is Pieces:
            parts[-1] = last.gather()
        if tag:
            self._tags.add(tag)
        self._write, self._was_used = write, True
        self._parts += parts
        for part in parts:
            self._size += len(part)
        is_enough = self._size >= _GATHER_SIZE or len(self._parts) >= _GATHER_PARTS
        if is_enough or self._has_ring or write is not None:
            self.transmit()

    def transmit(self) -> None:
        """Give the link what it will take. A task gives it the rest."""
        if self._blocked:
            return
        try:
            if self._send_write() and self._send_parts() and self._send_encryption():
                self._tags.clear()
                return
            self._blocked = True
        except LinkError as error:
            # The peer's last record may be waiting to be read, and it says more than this does.
            reason, fail = error.reason, self._owner.fail
            self._discard_unsent()
            self._core.block_rail(self._number, True)
            self._runtime.deferred.call_soon(partial(self._read_rest_and_drop, reason), fail)
            return
        except Exception:
            self.close()  # or what is sent next would pass for the rest of this record
            raise
        self._core.block_rail(self._number, True)
        if self._writer is not None:
            self._writer.wake()
        else:
            self._writer = WaitQueue()
            self._owner.spawn(self._keep_writing, self._writer)

    def _send_write(self) -> bool:
        write = self._write
        if write is None or write.pieces is None:
            return True
        count = self.link.write(write.pin, write.pieces, write.targets, write.offset)
        if count < len(write.pieces):
            write.pieces, write.offset = write.pieces[count:], write.offset + count
            return False
        self._end_write()
        return True

    def _end_write(self) -> None:
        """The link gets no more of it."""
        write, self._write = self._write, None
        if write is not None:
            write.pieces, write.ticket = None, self.link.ticket()
            if write.then is not None:
                self.when_finished(write.ticket, write.then)

    def _send_parts(self) -> bool:
        parts = self._parts
        if not parts:
            return True
        sent = self.link.send(*parts) if self._io is None else self._io.send(parts)
        self._size -= sent
        if not self._size:
            parts.clear()
            return True
        while sent >= len(parts[0]):
            sent -= len(parts.pop(0))
        parts[0] = memoryview(parts[0])[sent:]
        return False

    def _send_encryption(self) -> bool:
        while self._encryption is not None:
            with self.link.reserve() as room:
                if not room:
                    return False
                self.link.commit(self._encryption.fill(room))
            if not self._encryption.left:
                self._encryption = None
        return True

    async def _keep_writing(self, queue: WaitQueue) -> None:
        task = queue.join()
        while self._open:
            if not self._blocked:
                await queue.sleep(task)
                continue
            try:
                await self.link.wait_writable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `transmit` will meet it too
            if self._blocked:
                self._blocked = False
                self._core.block_rail(self._number, False)
                self.transmit()
                self._owner.flush()

    def release(self, tag: int) -> None:
        """Copy what is unsent, if that holds the memory of this message."""
        if tag in self._tags:
            rest = [] if self._encryption is None else [self._encryption.rest()]
            data = b"".join(self._parts + rest)
            self._parts, self._size, self._encryption = [data], len(data), None
            self._tags.clear()

    def _discard_unsent(self) -> None:
        self._encryption, self._size, self._blocked = None, 0, False
        self._parts.clear()
        self._end_write()

    # Waiting for the card

    def when_written(self, write: RemoteWrite, then: Callable[[], None], drop_rest: bool) -> None:
        """With `drop_rest` its notice still goes, as the ledger has it, and counts as a repeat."""
        if write is not self._write:
            self.when_finished(write.ticket, then)
            return
        write.then = then
        if drop_rest:
            self._end_write()

    def when_finished(self, ticket: int, then: Callable[[], None]) -> None:
        """Have the owner call it once the link has finished that, or is closed."""
        self._waits, self._was_used = self._waits + 1, True
        heappush(self._tickets, (ticket, self._waits, then))
        self._collect_finished()

    def is_waiting(self) -> bool:
        return bool(self._tickets) or (self._write is not None and self._write.then is not None)

    def _collect_finished(self) -> bool:
        count = len(self._tickets)
        while self._tickets and self.link.has_finished(self._tickets[0][0]):
            self._owner.finished.append(heappop(self._tickets)[2])
        return len(self._tickets) < count

    # Reading

    def start_reading(self) -> None:
        poller = self._runtime.poller
        if poller is not None and self._socket is not None:
            poller.add(self._socket.fd, self._on_readable, self._owner.fail)
        elif not self.link.watch(self._on_readable, self._owner.fail):
            self._owner.spawn(self._keep_reading)

    def read(self) -> int:
        """Read once. Return 0 if nothing has happened, or -1 if the rail has gone. Then `flush`."""
        buffer = self._core.receive_buffer(self._number)
        if buffer is None:
            return -1
        try:
            io = self._io
            count = self.link.receive_into(buffer) if io is None else io.receive_into(buffer)
            self.is_drained = count < len(buffer)
            if count:
                self._core.receive_data(self._number, count, self._clock.now())
            if self._tickets and self._collect_finished():
                count += 1
            if count:
                self._was_used = True
        except LinkError as error:
            self._core.drop_rail(self._number, error.reason, self._clock.now())
            return -1
        except Exception as error:
            self._owner.fail(error)
            return -1
        return count

    def feed(self, data: bytes) -> None:
        """Take the first bytes of the first record, which the handshake has read."""
        if buffer := self._core.receive_buffer(self._number):
            buffer[: len(data)] = data
            self._core.receive_data(self._number, len(data), self._clock.now())

    async def _keep_reading(self) -> None:
        while self._open:
            try:
                await self.link.wait_readable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `read` will meet it too
            self._on_readable()

    def rearm(self) -> None:
        """The caller is about to look for a ready descriptor, and has read this rail itself.

        That takes a system call, so an idle rail is left to its own task.
        """
        if self._was_used and self._socket is None and not self._blocked:
            self._was_used = False
            self.link.rearm()

    def _on_readable(self) -> None:
        """Stop at the first messages. Any more would leave the cache before they were received."""
        core, segments = self._core, self._core.count_segments()
        for _ in range(_READS_PER_TURN):
            if not self._open or self.read() <= 0:
                break
            if core.has_events() or core.count_segments() > segments:
                break
        self._owner.flush()

    def _read_rest_and_drop(self, reason: Reason) -> None:
        if self._open:
            for _ in range(_READS_PER_TURN):
                self.read()
            self._core.drop_rail(self._number, reason, self._clock.now())
            self._owner.flush()

    # Closing

    def close(self) -> None:
        self._retire()
        self.link.close()
        self._collect_finished()

    def _retire(self) -> None:
        self._runtime.rail_count -= self._open
        self._open = False
        self._discard_unsent()
        if self._socket is not None and (poller := self._runtime.poller):
            poller.remove(self._socket.fd)
        self.link.unwatch()
        if self._writer is not None:
            self._writer.wake()

    def close_with(self, last: LastRecord) -> None:
        """Send the connection's last record if the link will take it, and close. Safe twice."""
        unsent, runtime = self._blocked or bool(self._parts), self._runtime
        if self._lingers and (unsent or last.busy) and self._open:
            rest = b"".join([*self._parts, last.data])
            self._retire()
            runtime.start_soon(self._linger, rest, closed := trio.Event())
            runtime.lingering[closed] = None
            return
        try:
            if not unsent and self._open:
                self.link.send(last.data)
        except LinkError:
            pass
        self.close()

    async def _linger(self, rest: bytes, closed: trio.Event) -> None:
        link = self.link
        try:
            with trio.move_on_after(_LINGER_TIMEOUT):
                while rest := rest[link.send(rest) :]:
                    await link.wait_writable()
                while True:  # until the peer closes
                    await link.wait_readable()
                    link.receive_into(self._runtime.scratch)
        except (LinkError, MemoryError):
            pass
        finally:
            link.close()
            self._runtime.lingering.pop(closed, None)
            closed.set()
