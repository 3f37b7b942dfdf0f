"""Turns the links that authenticate into connections, or into further rails of one."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._runtime.runtime import Runtime
from ..fabric.address import Address, is_loopback
from ..fabric.overflow import fit
from ..protocols.errors import Reason
from ..protocols.paths import UNKNOWN_CONNECTION
from ..protocols.requests import (
    TICKET_SIZE,
    ConnectAnswer,
    ConnectRequest,
    JoinRequest,
    parse_request,
)
from ..transports.link import LinkListener, StreamLink
from .admission import check_admitted, check_not_downgraded
from .agreement import Accepted, Agreement
from .driver import PathDriver
from .handshake import LinkHandshake
from .listener import Listener


class Connections(Protocol):
    """What an acceptor needs of its messenger's connections."""

    async def wait_for_room(self) -> Reason | None:
        """Wait while the backlog is full and the program is accepting, or say why there is none."""

    def admit(self, agreement: Agreement) -> AbstractContextManager[PathDriver]:
        """Make one. It is aborted if the block raises."""

    def find(self, connection: bytes) -> PathDriver | None:
        """Look up one that was accepted, by the start of its ticket."""


class Acceptor:
    """Answers the request that ends each handshake. A `Messenger` that listens owns one."""

    def __init__(
        self, runtime: Runtime, socket: LinkListener, address: Address, connections: Connections
    ) -> None:
        self._runtime, self._connections = runtime, connections
        self._listener = Listener(runtime, socket, address, self._answer)

    def close(self) -> None:
        self._listener.close()

    async def _answer(self, handshake: LinkHandshake, fields: dict[str, Any], main: bool) -> None:
        request = parse_request(fields) if main else JoinRequest.from_wire(fields)
        if isinstance(request, ConnectRequest):
            await self._connect(handshake, request)
        elif paths := self._connections.find(request.connection):
            await paths.join(handshake, request)
        else:
            raise handshake.state.refuse(UNKNOWN_CONNECTION)

    async def _connect(self, handshake: LinkHandshake, request: ConnectRequest) -> None:
        runtime, link = self._runtime, handshake.link
        assert isinstance(link, StreamLink)
        check_not_downgraded(runtime, handshake)
        await check_admitted(runtime, handshake)
        if loopback := is_loopback(link.local[0]):
            ours, ports = await runtime.monitor.loopback_offer(), dict[str, int]()
        else:
            await runtime.monitor.start()
            ours, ports = await self._listener.make_offer()
            ours = fit(ours, request.offer)
        if refusal := await self._connections.wait_for_room():
            raise handshake.state.refuse(refusal)
        handshake.check_waiting()  # or it would hold its place until reconnect_timeout
        ours = runtime.monitor.fit_routes(ours, request.offer)
        terms, ticket = runtime.hello.agree(handshake.peer), runtime.platform.random(TICKET_SIZE)
        side = Accepted(self._listener.make_offer)
        keys, chains = handshake.state.link_keys, handshake.state.chains
        agreement = Agreement(terms, ticket, (ours, request.offer), loopback, side, keys, chains)
        with self._connections.admit(agreement) as paths:
            await handshake.send(ConnectAnswer(ticket, ours, ports).to_wire())
            paths.add_first_rail(request.rail, handshake)
