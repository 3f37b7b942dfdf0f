"""Messengers."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any, Self, Unpack, final

import trio

from . import _dialling
from ._config import load
from ._connection import Connection, check_name
from ._errors import ChannelBroken, ClosedError, ConfigError, ConnectError
from ._greeting import need_secret
from ._host import Host, Linux
from ._listening import Doorway
from ._log import log
from ._memory import Buffer
from ._node import Node
from ._settings import Options, Settings, StrPath
from ._statistics import MessengerStatistics, RailEvent
from ._status import serve_status
from ._tasks import open_background
from .fabric.address import Address, is_loopback, parse_address
from .fabric.inventory import Inventory
from .fabric.offer import check_selectors


def open_messenger(
    name: str, *, config: StrPath | None = None, **options: Unpack[Options]
) -> AbstractAsyncContextManager[Messenger]:
    """Open a named endpoint. docs/configuration.md lists the options.

    They override `MESSENGER_*` variables, which override the TOML file that `config` names.

    Leaving normally closes every connection cleanly. Leaving by an exception or by cancellation
    aborts them.
    """
    check_name(name, "a messenger")
    return open_here(name, load(name, config, options).settings)


@asynccontextmanager
async def open_here(name: str, settings: Settings) -> AsyncIterator[Messenger]:
    """Open it on this machine, with its status socket."""
    with ExitStack() as stack:
        async with open_on(Linux(), name, settings) as messenger:
            if settings.status:
                stack.enter_context(serve_status(messenger))
            yield messenger


@asynccontextmanager
async def open_on(host: Host, name: str, settings: Settings) -> AsyncIterator[Messenger]:
    check_name(name, "a messenger")
    async with open_background() as nursery:
        messenger = Messenger(Node(name, settings, host, nursery))
        why = "it was cancelled while closing"
        try:
            await messenger._start()
            yield messenger
            await messenger._close_cleanly()
        except BaseException as error:
            why = f"it stopped with {type(error).__name__}"
            raise
        finally:
            await messenger._abort(why)


@final
class Messenger:
    """One named endpoint in one process. See `open_messenger`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._doorway: Doorway | None = None
        self._address: str | None = None
        self._closed = False
        self._dialling: list[trio.CancelScope] = []
        node.survey.link_lost, node.survey.changed = self._on_link_lost, self._on_host_changed

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def incarnation(self) -> int:
        return self._node.hello.incarnation

    @property
    def address(self) -> str | Any:
        """Where it listens, as bound: "host:port". None if it only dials."""
        return self._address

    def __repr__(self) -> str:
        return f"<messenger.Messenger {self.name!r} at {self._address}>"

    async def _start(self) -> None:
        node, settings, listen = self._node, self._node.settings, self._node.settings.listen
        beyond_loopback = trusting = settings.may_leave_loopback
        if listen:
            beyond_loopback = not all(map(is_loopback, await node.host.resolve(listen.host)))
            if beyond_loopback and not trusting:
                raise need_secret(f"listening on {listen}")
        selectors = settings.rails + (listen.selectors if listen else ())
        if beyond_loopback or selectors or settings.rdma == "require":
            await node.survey.start()
            node.survey.note(*check_selectors(node.survey.inventory, selectors, rdma=settings.rdma))
        if listen:
            try:
                listener = await node.host.listen(listen.host, listen.port)
            except (OSError, UnicodeError) as error:
                cure = "Choose a free port, and an address that this host has."
                raise ConfigError(f"cannot listen on {listen}: {error}. {cure}") from error
            if not (trusting or is_loopback(listener.address[0])):  # a name may resolve anew
                listener.close()
                raise need_secret(f"listening on {listen}")
            self._doorway = Doorway(node, listener, listen)
            self._address = str(Address(*listener.address))

    async def connect(self, address: str, *, name: str | None = None) -> Connection:
        """Make a new connection, or raise `ConnectError`. With `name`, refuse any other peer."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        node, target = self._node, parse_address(address)
        if excess := node.excess(len(self._dialling)):
            raise ConnectError(excess)
        with trio.CancelScope() as scope:
            self._dialling.append(scope)
            try:
                if target.selectors:
                    await node.survey.start()
                    rdma = "off" if node.settings.rdma == "off" else "prefer"
                    node.survey.note(
                        *check_selectors(node.survey.inventory, target.selectors, rdma=rdma)
                    )
                return await _dialling.connect(node, target, name)
            finally:
                self._dialling.remove(scope)
        raise ClosedError(f"messenger {self.name!r} was closed while it dialled")

    async def accept(self) -> Connection:
        """The next connection that a peer has made."""
        self._check_open()
        if self._doorway is None:
            raise ConfigError(f"{self.name!r} only dials. To accept, open it with listen=.")
        try:
            return await self._doorway.arrivals.receive()
        except trio.EndOfChannel:
            raise ClosedError(f"messenger {self.name!r} is closed") from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    def allocate(self, size: int) -> Buffer:
        """Memory that messages can leave and enter with no copy."""
        if not isinstance(size, int) or size < 1:
            raise ConfigError(f"a buffer's size is a positive number of bytes, not {size!r}")
        return Buffer._create(size)

    def statistics(self) -> MessengerStatistics:
        connections = (paths.connection.statistics() for paths in self._node.connections.values())
        return MessengerStatistics(self.name, self._address, tuple(connections))

    def rail_events(self) -> AsyncIterator[RailEvent]:
        """As `Connection.rail_events`, for every connection, until the messenger closes."""
        return self._node.events.follow()

    def drain(self, card: str) -> None:
        """Keep payload, both ways, off the rails of a device, netdev or local address.

        They stay up, and are still used by a connection that has no other. Nothing is lost.
        """
        inventory = self._node.survey.inventory
        known = {each.name for each in inventory.interfaces}
        known.update(a.partition("/")[0] for each in inventory.interfaces for a in each.addresses)
        known.update(name for port in inventory.ports for name in (port.device, str(port)))
        known.update(rail.local for each in self.statistics().connections for rail in each.rails)
        if card not in known:
            raise ConfigError(f"cannot drain {card!r}. Name one of: {', '.join(sorted(known))}")
        self._set_drained(self._node.drained | {card})

    def restore(self, card: str) -> None:
        """Undo `drain`."""
        if card not in self._node.drained:
            drained = ", ".join(sorted(self._node.drained)) or "nothing"
            raise ConfigError(f"{card!r} is not drained. What is: {drained}")
        self._set_drained(self._node.drained - {card})

    def _set_drained(self, cards: set[str]) -> None:
        self._node.drained = cards
        for paths in list(self._node.connections.values()):
            paths.apply_drains()

    def _on_link_lost(self, netdev: str) -> None:
        for paths in list(self._node.connections.values()):
            paths.on_link_lost(netdev)

    def _on_host_changed(self, former: Inventory) -> None:
        for paths in list(self._node.connections.values()):
            paths.on_host_changed(former)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"messenger {self.name!r} is closed")

    async def _close_cleanly(self) -> None:
        async def close(connection: Connection) -> None:
            try:
                await connection.aclose()
            except ChannelBroken as error:
                log.warning(
                    "%s: closing the connection to %s: %s", self.name, connection.peer.name, error
                )

        self._refuse_newcomers()
        async with trio.open_nursery() as nursery:
            for paths in self._node.connections.values():
                nursery.start_soon(close, paths.connection)

    def _refuse_newcomers(self) -> None:
        self._closed = self._node.closing = True
        for scope in self._dialling:
            scope.cancel()
        if self._doorway:
            self._doorway.refuse_newcomers()

    async def _abort(self, why: str) -> None:
        self._refuse_newcomers()
        if self._doorway:
            self._doorway.close()
        for paths in list(self._node.connections.values()):
            paths.connection._abort(why)
        try:
            with trio.CancelScope(shield=True):  # each is brief, by its own deadline
                for parted in list(self._node.partings):
                    await parted.wait()
        finally:
            self._node.close()
