"""Joins a rail to its link."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from ._tasks import Line
from .protocols.errors import Reason
from .protocols.rail import ACK_EVERY, Rail
from .protocols.records import Body
from .protocols.session import Write
from .transports.link import Link, LinkError, StreamLink

if TYPE_CHECKING:
    from ._engine import Engine

_READS_PER_TURN = 16
_PARTING = 1.0


class Pump:
    def __init__(self, engine: Engine, rail: Rail, link: Link) -> None:
        self._engine, self._rail, self._link = engine, rail, link
        self._session, self._reader, self._now = engine.session, rail.reader, engine.node.now
        self._unsent: tuple[bytes, Body, Write | None] | None = None
        self._writer: Line | None = None
        self._open = True

    def send(self, head: bytes, body: Body, write: Write | None) -> None:
        try:
            if write is None or write[0].view is None or self._link.write(*write[1]):
                sent = self._link.send(head, body) - len(head)
                if sent == len(body):
                    return
                write = None
                head, body = (head[sent:], body) if sent < 0 else (b"", memoryview(body)[sent:])
        except LinkError as error:
            # The peer's last words may be waiting to be read, and they say more than this does.
            self._rail.blocked = True
            self._engine.node.pace.soon(lambda: self._drain_and_drop(reason))
            reason = error.reason
            return
        self._unsent, self._rail.blocked = (head, body, write), True
        if self._writer:
            self._writer.wake()
        elif not self._engine.reason:
            self._writer = Line()
            self._engine.spawn(self._keep_writing, self._writer)

    def _drain_and_drop(self, reason: Reason) -> None:
        for _ in range(_READS_PER_TURN):
            self.read()
        self._engine.drop_rail(self._rail, reason)
        self._engine.flush()

    async def _keep_writing(self, line: Line) -> None:
        task = line.join()
        while self._open:
            if self._unsent is None:
                await line.sleep(task)
                continue
            try:
                await self._link.wait_writable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `send` will meet it too
            if self._unsent:
                unsent, self._unsent, self._rail.blocked = self._unsent, None, False
                self.send(*unsent)
                del unsent
                self._engine.flush()

    def read(self) -> int:
        """Read once, and return how many bytes came, or -1 if the rail failed. Then `flush`."""
        if self._rail.dropped:
            return -1
        try:
            if count := self._link.receive_into(self._reader.room):
                self._session.receive(self._rail, count, self._now())
        except LinkError as error:
            self._engine.drop_rail(self._rail, error.reason)
            return -1
        except Exception as error:
            self._engine.fail(error)
            return -1
        return count

    async def keep_reading(self) -> None:
        engine, changed = self._engine, self._engine.channels.changed
        while self._open:
            try:
                await self._link.wait_readable()
            except LinkError:
                await trio.lowlevel.checkpoint()  # `read` will meet it too
            for _ in range(_READS_PER_TURN):
                if self.read() <= 0 or changed:
                    break
            engine.flush()

    def close(self) -> None:
        if self._open:
            self._retire()
            self._link.close()

    def _retire(self) -> None:
        self._open, self._unsent = False, None
        self._engine.node.rail_count -= 1
        if self._writer:
            self._writer.wake()

    def let_go(self) -> None:
        """The rail has stalled, and must not keep its hold on the sender's memory."""
        if self._unsent:
            head, body, write = self._unsent
            self._unsent = head, bytes(body), write

    def part(self, last: bytes) -> None:
        """Send the connection's last record, and close."""
        link, node, unsent = self._link, self._engine.node, self._unsent
        busy = unsent is not None or self._rail.in_flight + self._rail.owed > ACK_EVERY
        if busy and isinstance(link, StreamLink):
            # To close now would reset the socket, and lose whatever is queued in it.
            self._retire()
            node.partings.append(parted := trio.Event())
            rest = b"".join([*(unsent[:2] if unsent else ()), last])
            node.nursery.start_soon(self._linger, rest, parted)
        else:
            if unsent is None:
                self.send(last, b"", None)
            self.close()

    async def _linger(self, rest: bytes, parted: trio.Event) -> None:
        link, node = self._link, self._engine.node
        try:
            with trio.move_on_after(_PARTING):
                while rest := rest[link.send(rest, b"") :]:
                    await link.wait_writable()
                while True:  # until the peer closes
                    await link.wait_readable()
                    link.receive_into(node.scratch)
        except LinkError:
            pass
        finally:
            link.close()
            node.partings.remove(parted)
            parted.set()
