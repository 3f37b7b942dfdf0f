"""All the connections of one messenger."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from .._errors import ClosedError, ConnectError
from .._paths.agreement import Accepted, Agreement
from .._paths.dialler import request_connection
from .._paths.driver import PathDriver
from .._runtime.runtime import Runtime
from ..fabric.address import Address
from ..fabric.offer import check_selectors
from ..protocols.errors import ProtocolError, Reason
from ..protocols.handshake import Refused
from ..protocols.requests import FIRST_RAIL, ID_SIZE
from ..transports.link import LinkError
from .connection import Connection


class ConnectionTable:
    """Makes connections within the limits, and holds each until it ends.

    Its `Messenger` dials and accepts through it, and the `Acceptor` gives it what peers ask for.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.closed = False
        """No more are made. Rails may still join, so that those that remain can finish closing."""
        self._all: dict[Connection, bytes | None] = {}
        self._accepted: dict[bytes, Connection] = {}  # only a listener looks one up by its id
        self._dialling: list[trio.CancelScope] = []
        self._coming_up = 0
        self._announce, self._arrivals = trio.open_memory_channel[Connection](math.inf)

    def __iter__(self) -> Iterator[Connection]:
        """Those that there are now, some of which may end meanwhile."""
        return iter(list(self._all))

    def close(self) -> None:
        self.closed = True
        self._announce.close()
        for scope in self._dialling:
            scope.cancel()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"messenger {self._runtime.name!r} is closed")

    def _add(self, agreement: Agreement) -> Connection:
        connection = Connection(self._runtime, agreement, self._remove)
        key = agreement.ticket[:ID_SIZE] if isinstance(agreement.side, Accepted) else None
        self._all[connection] = key
        if key:
            self._accepted[key] = connection
        return connection

    def _remove(self, connection: Connection) -> None:
        if key := self._all.pop(connection):
            del self._accepted[key]

    def _check_count(self, under_way: int = 0) -> Reason | None:
        limit = self._runtime.settings.max_connections
        if len(self._all) + under_way < limit:
            return None
        detail = f"{self._runtime.name} already has {limit} connections"
        return Reason("too_many_connections", detail, "Close some, or raise max_connections.")

    # Dialling

    async def connect(self, address: Address, name: str | None) -> Connection:
        runtime, monitor = self._runtime, self._runtime.monitor
        if refusal := self._check_count(len(self._dialling)):
            raise ConnectError(refusal)
        with trio.CancelScope() as scope:
            self._dialling.append(scope)
            try:
                if address.selectors:
                    await monitor.start()
                    rdma = "off" if runtime.settings.rdma == "off" else "prefer"
                    monitor.warn(*check_selectors(monitor.inventory, address.selectors, rdma=rdma))
                return await self._dial(address, name)
            except (LinkError, Refused) as error:
                raise ConnectError(error.reason) from None
            except ProtocolError as error:
                reason = Reason("protocol_error", str(error), "Check the address.")
                raise ConnectError(reason) from None
            finally:
                self._dialling.remove(scope)
        raise ClosedError(f"messenger {runtime.name!r} was closed while it dialled")

    async def _dial(self, address: Address, name: str | None) -> Connection:
        timeout, connection = self._runtime.settings.connect_timeout, None
        try:
            with trio.move_on_after(timeout):
                agreement, handshake = await request_connection(self._runtime, address, name)
                connection = self._add(agreement)
                paths = connection._paths
                paths.add_first_rail(FIRST_RAIL, handshake)
                if not paths.can_become_usable():
                    raise ConnectError(paths.why_unusable())
                if not await paths.wait_usable():
                    raise ConnectError(await connection.wait_closed())
                return connection
            if connection:
                raise ConnectError(connection._paths.why_unusable())
        except BaseException:
            if connection:
                connection._driver.abort("it never became usable")
            raise
        detail = f"{address} did not answer within {timeout:g} s"
        remedy = "Check the address, and that a messenger listens there, or raise connect_timeout."
        raise ConnectError(Reason("connect_timeout", detail, remedy))

    # Accepting

    async def accept(self) -> Connection:
        try:
            return await self._arrivals.receive()
        except trio.EndOfChannel:
            raise ClosedError(f"messenger {self._runtime.name!r} is closed") from None

    def check_backlog(self) -> Reason | None:
        name, backlog = self._runtime.name, self._runtime.settings.backlog
        if self.closed:
            return Reason("refused", f"{name} is shutting down", "Try again when it is back.")
        if self._coming_up + self._arrivals.statistics().current_buffer_used >= backlog:
            detail = f"{name} has {backlog} connections that it has not accepted"
            return Reason("backlog_full", detail, "Accept them there, or raise backlog.")
        return self._check_count()

    @contextmanager
    def admit(self, agreement: Agreement) -> Iterator[PathDriver]:
        connection = self._add(agreement)
        self._coming_up += 1
        self._runtime.nursery.start_soon(self._announce_when_usable, connection)
        try:
            yield connection._paths
        except BaseException:
            connection._driver.abort("its handshake failed")
            raise

    async def _announce_when_usable(self, connection: Connection) -> None:
        usable = await connection._paths.wait_usable()
        self._coming_up -= 1
        if usable and not self.closed:
            self._announce.send_nowait(connection)

    def find(self, connection: bytes) -> PathDriver | None:
        found = self._accepted.get(connection)
        return found._paths if found else None
