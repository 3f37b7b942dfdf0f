"""Moves one rail's bytes between the core and its link."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol

import trio

from .._runtime.runtime import Runtime
from .._runtime.tasks import WaitQueue
from ..protocols.connection import ConnectionCore, LastRecord
from ..protocols.errors import Reason
from ..protocols.records import Body
from ..protocols.transport import Traits
from ..transports.link import Link, LinkError, Region

_READS_PER_TURN = 16
_LINGER_TIMEOUT = 1.0


class RailOwner(Protocol):
    """What a rail needs of its `ConnectionDriver`."""

    def flush(self) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def spawn(self, job: Callable[..., Awaitable[None]], *args: object) -> None: ...


class RemoteWrite(NamedTuple):
    source: int
    arguments: tuple[Region, int, int, int, int]
    """For `Link.write`."""


class RailDriver:
    """Owns a link, and the task that reads it. Only its `ConnectionDriver` calls it.

    It holds at most one record that the link has not taken, and blocks the rail meanwhile.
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
        self._runtime, self._owner, self._core, self._now = runtime, owner, core, runtime.now
        self._number, self.link, self._lingers = number, link, traits.lingers
        self._unsent: tuple[bytes, Body, RemoteWrite | None] | None = None
        self._writer: WaitQueue | None = None
        self._open = True
        runtime.rail_count += 1

    # Writing

    def send(self, head: bytes, body: Body, write: RemoteWrite | None = None) -> None:
        """Send a record, after the write if there is one."""
        try:
            if write is None or self.link.write(*write.arguments):
                sent = self.link.send(head, body) - len(head)
                if sent == len(body):
                    return
                write = None
                head, body = (head[sent:], body) if sent < 0 else (b"", memoryview(body)[sent:])
            self._unsent = head, body, write
        except LinkError as error:
            # The peer's last record may be waiting to be read, and it says more than this does.
            reason, fail = error.reason, self._owner.fail
            self._core.block_rail(self._number, True)
            self._runtime.deferred.call_soon(partial(self._read_rest_and_drop, reason), fail)
            return
        except Exception:
            self.link.close()  # or what is sent next would pass for the rest of this record
            raise
        self._core.block_rail(self._number, True)
        if self._writer:
            self._writer.wake()
        else:
            self._writer = WaitQueue()
            self._owner.spawn(self._keep_writing, self._writer)

    async def _keep_writing(self, queue: WaitQueue) -> None:
        task = queue.join()
        while self._open:
            if self._unsent is None:
                await queue.sleep(task)
                continue
            try:
                await self.link.wait_writable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `send` will meet it too
            if self._unsent:
                self._send_unsent(*self._unsent)
                self._owner.flush()

    def _send_unsent(self, head: bytes, body: Body, write: RemoteWrite | None) -> None:
        self._core.block_rail(self._number, False)
        unsent = self._unsent
        self.send(head, body, write)
        if self._unsent is unsent:
            self._unsent = None

    def cancel_write(self, source: int) -> None:
        """The peer has the block by another rail. The notice still goes, as the ledger has it."""
        if self._unsent and (write := self._unsent[2]) and write.source == source:
            self._unsent = *self._unsent[:2], None

    def copy_unsent(self) -> None:
        """The rail has stalled, and must not keep its hold on the sender's memory."""
        if self._unsent:
            head, body, write = self._unsent
            self._unsent = head, bytes(body), write

    # Reading

    def read(self) -> int:
        """Read once, and return how many bytes came, or -1 if the rail has gone. Then `flush`."""
        buffer = self._core.receive_buffer(self._number)
        if buffer is None:
            return -1
        try:
            if count := self.link.receive_into(buffer):
                self._core.receive_data(self._number, count, self._now())
        except LinkError as error:
            self._core.drop_rail(self._number, error.reason, self._now())
            return -1
        except Exception as error:
            self._owner.fail(error)
            return -1
        return count

    def feed(self, data: bytes) -> None:
        """Take the first bytes of the first record, which the handshake has read."""
        if buffer := self._core.receive_buffer(self._number):
            buffer[: len(data)] = data
            self._core.receive_data(self._number, len(data), self._now())

    async def keep_reading(self) -> None:
        while self._open:
            try:
                await self.link.wait_readable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `read` will meet it too
            for _ in range(_READS_PER_TURN):
                if not self._open or self.read() <= 0 or self._core.has_events():
                    break
            self._owner.flush()

    def _read_rest_and_drop(self, reason: Reason) -> None:
        if self._open:
            for _ in range(_READS_PER_TURN):
                self.read()
            self._core.drop_rail(self._number, reason, self._now())
            self._owner.flush()

    # Closing

    def close(self) -> None:
        self._retire()
        self.link.close()

    def _retire(self) -> None:
        self._runtime.rail_count -= self._open
        self._open, self._unsent = False, None
        if self._writer:
            self._writer.wake()

    def close_with(self, last: LastRecord) -> None:
        """Send the connection's last record if the link will take it, and close. Safe twice."""
        unsent, runtime = self._unsent, self._runtime
        if self._lingers and (unsent or last.busy) and self._open:
            rest = b"".join([*(unsent[:2] if unsent else ()), last.data])
            self._retire()
            runtime.start_soon(self._linger, rest, closed := trio.Event())
            runtime.lingering[closed] = None
            return
        try:
            if unsent is None and self._open:
                self.link.send(last.data, b"")
        except LinkError:
            pass
        self.close()

    async def _linger(self, rest: bytes, closed: trio.Event) -> None:
        link = self.link
        try:
            with trio.move_on_after(_LINGER_TIMEOUT):
                while rest := rest[link.send(rest, b"") :]:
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
