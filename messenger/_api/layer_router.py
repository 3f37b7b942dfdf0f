"""Lets several layers serve on one messenger."""

from __future__ import annotations

from collections import Counter, defaultdict

import trio

from .._log import log
from .._runtime.runtime import Runtime
from .connection import Connection

_UNSERVED_AFTER = 5.0  # a daemon starts its layers one after another


class LayerRouter:
    """Gives each accepted connection to the layer of the first reserved channel that it opens.

    While any layer serves, the `ConnectionTable` gives this all that arrives.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._servers = Counter[str]()
        self._layers: dict[Connection, str | None] = {}  # of those that no server has taken
        self._queues = defaultdict[str, dict[Connection, None]](dict)
        self._waiting = trio.lowlevel.ParkingLot()
        self._closed = False

    def is_in_use(self) -> bool:
        return any(self._servers.values())

    def add_server(self, layer: str) -> None:
        self._servers[layer] += 1

    def remove_server(self, layer: str) -> list[Connection]:
        """After the last, return the connections that none has taken, for the caller to close."""
        self._servers[layer] -= 1
        left = [] if self.is_in_use() else list(self._layers)
        for connection in left:
            self._forget(connection)
        return left

    def add(self, connection: Connection) -> None:
        self._layers[connection] = None
        connection._call_on_first_layer(self._route)

    def _route(self, connection: Connection, layer: str) -> None:
        if connection in self._layers:
            self._layers[connection] = layer
            self._queues[layer][connection] = None
            self._waiting.unpark_all()
            if not self._servers[layer]:
                connection._driver.spawn(self._warn_if_unserved, connection, layer)

    async def _warn_if_unserved(self, connection: Connection, layer: str) -> None:
        await trio.sleep(_UNSERVED_AFTER)
        if connection in self._layers:
            runtime, text = self._runtime, "%s: %s waits for %s, which is not served here"
            level = runtime.repeats.level((text, layer))
            log.log(level, text, runtime.name, connection.peer.name, layer)

    def on_ended(self, connection: Connection) -> None:
        """One whose layer is served still goes to it, since what it sent can yet be read."""
        if connection in self._layers and not self._servers[self._layers[connection] or ""]:
            self._forget(connection)

    def _forget(self, connection: Connection) -> None:
        if layer := self._layers.pop(connection):
            del self._queues[layer][connection]
            if not self._queues[layer]:
                del self._queues[layer]

    async def accept(self, layer: str) -> Connection | None:
        """None once the messenger closes. It does not yield while any waits."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._closed:
            if queue := self._queues.get(layer):
                self._forget(connection := next(iter(queue)))
                return connection
            await self._waiting.park()
        return None

    def close(self) -> None:
        self._closed = True
        self._waiting.unpark_all()
