"""All the connections of one messenger."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import trio

from .._errors import ClosedError, ConnectError
from .._paths.agreement import Accepted, Agreement
from .._paths.dialler import request_connection
from .._paths.dials import DialDeadlines
from .._paths.driver import PathDriver
from .._runtime.runtime import Runtime
from .._runtime.waiting import WaitQueue
from ..fabric.address import Address
from ..protocols.errors import ProtocolError, Reason
from ..protocols.handshake import Refused
from ..protocols.requests import FIRST_RAIL, ID_SIZE
from ..transports.link import LinkError
from .connection import Connection
from .layer_router import LayerRouter

_ACCEPT_PAUSE = 0.5  # a program that has not called `accept` for this long has stopped accepting
_HUNG_UP_REMEDY = "Check that a messenger listens on that port. If one does, see its log."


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
        self._dialling: dict[trio.CancelScope, None] = {}
        self._handshaking: set[trio.CancelScope] = set()  # those that have no connection yet
        self._deadlines = DialDeadlines(runtime.timer, runtime.settings.connect_timeout)
        self._coming_up: set[Connection] = set()
        self._arrivals: deque[Connection] = deque()
        self._acceptors = WaitQueue()
        self._accepted_at = -math.inf
        self._waiting_for_room = trio.lowlevel.ParkingLot()
        self.router = LayerRouter(runtime)

    def __iter__(self) -> Iterator[Connection]:
        """Those that there are now, some of which may end meanwhile."""
        return iter(list(self._all))

    def close(self) -> None:
        self.closed = True
        self._acceptors.wake()
        self.router.close()
        self._waiting_for_room.unpark_all()
        for scope in self._dialling:
            scope.cancel()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"messenger {self._runtime.name!r} is closed")

    def _add(self, agreement: Agreement) -> Connection:
        connection = Connection(self._runtime, agreement, self._on_usable, self._remove)
        key = agreement.ticket[:ID_SIZE] if isinstance(agreement.side, Accepted) else None
        self._all[connection] = key
        if key:
            self._accepted[key] = connection
        return connection

    def _remove(self, connection: Connection) -> None:
        if key := self._all.get(connection):
            self._accepted.pop(key, None)
        self._all.pop(connection, None)
        self.router.on_ended(connection)
        if connection in self._coming_up:
            self._coming_up.remove(connection)
            self._waiting_for_room.unpark()

    def _check_count(self, under_way: int = 0) -> Reason | None:
        limit = self._runtime.settings.max_connections
        if len(self._all) + under_way < limit:
            return None
        detail = f"{self._runtime.name} already has {limit} connections"
        return Reason("too_many_connections", detail, "Close some, or raise max_connections.")

    # Dialling

    async def connect(self, address: Address, name: str | None) -> Connection:
        runtime = self._runtime
        if refusal := self._check_count(len(self._handshaking)):
            raise ConnectError(refusal)
        with trio.CancelScope() as scope:
            try:
                self._dialling[scope] = None
                self._handshaking.add(scope)
                if address.selectors:
                    await runtime.monitor.check(address.selectors)
                return await self._dial(address, name, scope)
            except (LinkError, Refused) as error:
                reason = error.reason
                if reason.code == "link_reset" and not reason.remedy:
                    reason = replace(reason, remedy=_HUNG_UP_REMEDY)
                raise ConnectError(reason) from None
            except ProtocolError as error:
                reason = Reason("protocol_error", str(error), "Check the address.")
                raise ConnectError(reason) from None
            finally:
                self._dialling.pop(scope, None)
                self._handshaking.discard(scope)
        raise ClosedError(f"messenger {runtime.name!r} was closed while it dialled")

    async def _dial(
        self, address: Address, name: str | None, scope: trio.CancelScope
    ) -> Connection:
        timeout, handshake, connection = self._runtime.settings.connect_timeout, None, None
        try:
            with self._deadlines.watch(address):
                agreement, handshake = await request_connection(self._runtime, address, name)
                connection = self._add(agreement)
                self._handshaking.remove(scope)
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
            if handshake:
                handshake.close_unless_rail()
            raise
        detail = f"{address} did not answer within {timeout:g} s"
        remedy = "Check the address, and that a messenger listens there, or raise connect_timeout."
        raise ConnectError(Reason("connect_timeout", detail, remedy))

    # Accepting

    async def accept(self) -> Connection:
        """It yields only for the last that waits, or a busy loop would take one in each pass."""
        await trio.lowlevel.checkpoint_if_cancelled()
        task = self._acceptors.join()
        try:
            if len(self._arrivals) == 1:
                await trio.lowlevel.checkpoint()
            while not (self._arrivals and self._acceptors.first is task):
                if not self._arrivals:
                    self.check_open()
                await self._acceptors.sleep(task)
        finally:
            self._acceptors.leave(task)
        self._accepted_at = trio.current_time()
        self._waiting_for_room.unpark()
        return self._arrivals.popleft()

    async def wait_for_room(self) -> Reason | None:
        name, backlog = self._runtime.name, self._runtime.settings.backlog
        while not self.closed:
            if len(self._coming_up) + len(self._arrivals) < backlog:
                return self._check_count()
            is_accepting = self._acceptors.first or self.router.is_in_use()
            active_at = trio.current_time() if is_accepting else self._accepted_at
            if trio.current_time() >= active_at + _ACCEPT_PAUSE:
                detail = f"{name} has {backlog} connections that it has not accepted"
                return Reason("backlog_full", detail, "Accept them there, or raise backlog.")
            with trio.move_on_at(active_at + _ACCEPT_PAUSE):
                await self._waiting_for_room.park()
        return Reason("refused", f"{name} is shutting down", "Try again when it is back.")

    @contextmanager
    def admit(self, agreement: Agreement) -> Iterator[PathDriver]:
        connection = self._add(agreement)
        try:
            if not agreement.terms.visitor:
                self._coming_up.add(connection)
            yield connection._paths
        except BaseException:
            connection._driver.abort("its handshake failed")
            raise

    def _on_usable(self, connection: Connection) -> None:
        if connection in self._coming_up and not self.closed:
            self._coming_up.remove(connection)
            self._arrivals.append(connection)
            self._acceptors.wake()
            self.route_arrivals()

    def route_arrivals(self) -> None:
        """While any layer serves, the layers take every connection."""
        while self._arrivals and self.router.is_in_use():
            self.router.add(connection := self._arrivals.popleft())
            if connection not in self._all:
                self.router.on_ended(connection)
            self._waiting_for_room.unpark()

    def find(self, connection: bytes) -> PathDriver | None:
        found = self._accepted.get(connection)
        return found._paths if found else None
