"""Accepts sockets, and turns those that authenticate into connections or rails."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import trio

from ._answering import UNKNOWN, Answerer
from ._connection import Connection
from ._greeting import Greeting
from ._log import log
from ._node import Node
from ._paths import field
from .fabric.address import Address, is_loopback
from .fabric.offer import Offer
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Refused, refusal
from .transports.link import LinkError, Listener, StreamLink


class Doorway:
    def __init__(self, node: Node, listener: Listener, address: Address) -> None:
        self._node, self._main, self._narrow = node, listener, address.selectors
        self._host = listener.address[0]
        self._side_doors: dict[str, Listener] = {}
        self._opening = trio.Lock()
        self._handshakes: dict[Greeting, trio.CancelScope] = {}  # oldest first
        self._pending = 0
        self._scopes: dict[Listener, trio.CancelScope] = {}
        self._announce, self.arrivals = trio.open_memory_channel[Connection](math.inf)
        self._serve(listener)

    def _serve(self, listener: Listener) -> None:
        scope = self._scopes[listener] = trio.CancelScope()
        self._node.nursery.start_soon(self._keep_accepting, listener, scope)

    def _shut(self, listener: Listener) -> None:
        self._scopes.pop(listener).cancel()
        listener.close()

    def refuse_newcomers(self) -> None:
        """Rails may still join, so that connections can finish closing."""
        self._announce.close()

    def close(self) -> None:
        self.refuse_newcomers()
        for listener in list(self._scopes):
            self._shut(listener)

    async def offer(self) -> tuple[Offer, dict[str, int]]:
        """Our offer, and the port at each of its TCP addresses.

        Where the main socket does not cover one, a side door opens that takes only rails.
        """
        wildcard = self._host in ("0.0.0.0", "::")
        async with self._opening:
            offer = self._node.survey.offer(None if wildcard else self._host, self._narrow)
            ends = {end.address: end for end in offer.endpoints if end.transport == "tcp"}
            for address in self._side_doors.keys() - ends.keys():
                self._shut(self._side_doors.pop(address))
            doors = {}
            for address, end in ends.items():
                if self._host in (address, "::", "0.0.0.0" if end.family == 4 else "::"):
                    doors[address] = self._main.address[1]
                elif door := await self._side_door(address, end.netdev if end.link_local else None):
                    doors[address] = door.address[1]
        return offer, doors

    async def _side_door(self, address: str, scope: str | None) -> Listener | None:
        for port in (self._main.address[1], 0) if address not in self._side_doors else ():
            try:
                door = await self._node.host.listen(
                    f"{address}%{scope}" if scope else address, port
                )
            except OSError:
                continue
            self._side_doors[address] = door
            self._serve(door)
            break
        return self._side_doors.get(address)

    async def _keep_accepting(self, listener: Listener, scope: trio.CancelScope) -> None:
        node = self._node
        with scope:
            while True:
                try:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    link = await listener.accept()
                except trio.ClosedResourceError:
                    return
                except LinkError as error:
                    self._log("anyone", error.reason)
                    await trio.sleep(0 if self._evict() else 0.1)
                    continue
                if len(self._handshakes) >= node.settings.max_handshakes:
                    self._evict()
                greeting = Greeting(node, link, node.keys)
                deadline = trio.current_time() + node.settings.handshake_timeout
                self._handshakes[greeting] = trio.CancelScope(deadline=deadline)
                node.nursery.start_soon(
                    self._greet, greeting, self._handshakes[greeting], listener is self._main
                )

    def _evict(self) -> bool:
        """Make room by dropping the oldest handshake of the address that has most."""
        sources = Counter(greeting.source for greeting in self._handshakes)
        most = max(sources.values(), default=0)
        victim = next((each for each in self._handshakes if sources[each.source] == most), None)
        if victim:
            self._handshakes.pop(victim).cancel()
        return victim is not None

    async def _greet(self, greeting: Greeting, scope: trio.CancelScope, main: bool) -> None:
        link, done = greeting.link, False
        assert isinstance(link, StreamLink)
        try:
            with scope:
                request = await greeting.hear_request()
                if "connection" in request or not main:
                    await self._join(greeting, request)
                else:
                    await self._admit(greeting, request, link)
                done = True
            if not done:
                raise refusal("handshake_timeout")
        except ProtocolError as error:
            greeting.send_refusal(error)
            malformed = Reason("protocol_error", str(error))
            self._log(link.remote[0], error.reason if isinstance(error, Refused) else malformed)
        except LinkError as error:
            log.debug("%s: %s left a handshake: %s", self._node.name, link.remote[0], error)
        except Exception:
            log.exception("%s: a handshake with %s failed", self._node.name, link.remote[0])
        finally:
            self._handshakes.pop(greeting, None)
            if not done:
                link.close()

    def _log(self, who: str, reason: Reason) -> None:
        level = self._node.repeats.level((who, reason.code, reason.detail[:25]))
        log.log(level, "%s: refused %s: %s", self._node.name, who, reason)

    async def _join(self, greeting: Greeting, request: dict[str, Any]) -> None:
        paths = self._node.connections.get(field(request, "connection", bytes))
        if not isinstance(paths, Answerer):
            raise greeting.handshake.refuse(UNKNOWN)
        await paths.join(greeting, request)

    async def _admit(self, greeting: Greeting, request: dict[str, Any], link: StreamLink) -> None:
        node, theirs = self._node, Offer.from_wire(request.get("offer"))
        number = field(request, "rail", int)
        if loopback := is_loopback(link.local[0]):
            ours, doors = await node.survey.loopback_offer(), dict[str, int]()
        else:
            await node.survey.start()
            ours, doors = await self.offer()
        if excess := self._excess():
            raise greeting.handshake.refuse(excess)
        paths = Answerer(node, greeting.peer, ours, theirs, None if loopback else self)
        connection = Connection(paths)
        self._pending += 1
        try:
            await greeting.say({"ticket": paths.ticket, "offer": ours.to_wire(), "doors": doors})
            paths.attach(greeting, number, paths.dialled_path(link))
        except BaseException:
            connection._abort("its handshake failed")
            raise
        finally:
            node.nursery.start_soon(self._announce_when_usable, paths)

    def _excess(self) -> Reason | None:
        node, settings = self._node, self._node.settings
        if self._node.closing:
            return Reason("refused", f"{node.name} is shutting down", "Try again when it is back.")
        if self._pending + self.arrivals.statistics().current_buffer_used >= settings.backlog:
            detail = f"{node.name} has {settings.backlog} connections that it has not accepted"
            return Reason("backlog_full", detail, "Accept them there, or raise backlog.")
        return node.excess()

    async def _announce_when_usable(self, paths: Answerer) -> None:
        if not paths.settled.is_set():
            await paths.settled.wait()
        self._pending -= 1
        if paths.was_usable and not self._node.closing:
            self._announce.send_nowait(paths.connection)
