"""The sockets on which a messenger listens, and the handshakes that are under way on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

from .._log import log
from .._runtime.runtime import Runtime
from ..fabric.address import Address
from ..protocols.errors import ProtocolError, Reason
from ..protocols.handshake import Refused, refusal
from ..protocols.offer import Offer
from ..transports.link import LinkError, LinkListener, StreamLink
from .handshake import LinkHandshake

Answer: TypeAlias = Callable[[LinkHandshake, bool], Awaitable[None]]
"""Runs a handshake, and keeps its link unless it raises. It is told if this is the main socket."""


class Listener:
    """Accepts links, and bounds their handshakes in number and time. Its `Acceptor` owns it.

    Beside the main socket it has one on each offered address that the main one does not cover.
    """

    def __init__(
        self, runtime: Runtime, main: LinkListener, address: Address, answer: Answer
    ) -> None:
        self._runtime, self._main, self._narrow = runtime, main, address.selectors
        self._answer = answer
        self._extra: dict[str, LinkListener] = {}
        self._opening = trio.Lock()
        self._handshakes: dict[StreamLink, trio.CancelScope] = {}  # oldest first
        self._scopes: dict[LinkListener, trio.CancelScope] = {}
        self._serve(main)

    def close(self) -> None:
        for socket in list(self._scopes):
            self._close(socket)

    def _serve(self, socket: LinkListener) -> None:
        scope = self._scopes[socket] = trio.CancelScope()
        self._runtime.nursery.start_soon(self._keep_accepting, socket, scope)

    def _close(self, socket: LinkListener) -> None:
        self._scopes.pop(socket).cancel()
        socket.close()

    async def make_offer(self) -> tuple[Offer, dict[str, int]]:
        """Make our offer, listen on its dialable addresses, and give the port at each."""
        (host, port), traits = self._main.address, self._runtime.traits
        async with self._opening:
            bound = None if host in ("0.0.0.0", "::") else host
            offer = self._runtime.monitor.offer(bound, self._narrow)
            ends = {e.address: e for e in offer.endpoints if not traits[e.transport].negotiated}
            for address in self._extra.keys() - ends.keys():
                self._close(self._extra.pop(address))
            ports = {}
            for address, end in ends.items():
                if host in (address, "::", "0.0.0.0" if end.family == 4 else "::"):
                    ports[address] = port
                elif extra := await self._listen_on(
                    address, end.netdev if end.link_local else None
                ):
                    ports[address] = extra.address[1]
        return offer, ports

    async def _listen_on(self, address: str, zone: str | None) -> LinkListener | None:
        listen = self._runtime.platform.dialled.listen
        for port in (self._main.address[1], 0) if address not in self._extra else ():
            try:
                socket = await listen(f"{address}%{zone}" if zone else address, port)
            except OSError:
                continue
            self._extra[address] = socket
            self._serve(socket)
            break
        return self._extra.get(address)

    async def _keep_accepting(self, socket: LinkListener, scope: trio.CancelScope) -> None:
        settings, nursery = self._runtime.settings, self._runtime.nursery
        with scope:
            while True:
                try:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    link = await socket.accept()
                except trio.ClosedResourceError:
                    return
                except LinkError as error:
                    self._log("anyone", error.reason)
                    await trio.sleep(0 if self._evict() else 0.1)
                    continue
                if len(self._handshakes) >= settings.max_handshakes:
                    self._evict()
                deadline = trio.current_time() + settings.handshake_timeout
                limit = self._handshakes[link] = trio.CancelScope(deadline=deadline)
                nursery.start_soon(self._shake_hands, link, limit, socket is self._main)

    def _evict(self) -> bool:
        """Make room by dropping the oldest handshake of the address that has most."""
        sources = Counter(link.remote[0] for link in self._handshakes)
        most = max(sources.values(), default=0)
        oldest = next((link for link in self._handshakes if sources[link.remote[0]] == most), None)
        if oldest:
            self._handshakes.pop(oldest).cancel()
        return oldest is not None

    async def _shake_hands(self, link: StreamLink, limit: trio.CancelScope, main: bool) -> None:
        name, source, done = self._runtime.name, link.remote[0], False
        handshake = LinkHandshake(self._runtime, link, self._runtime.keys)
        try:
            with limit:
                await self._answer(handshake, main)
                done = True
            if not done:
                raise refusal("handshake_timeout")
        except ProtocolError as error:
            handshake.send_refusal(error)
            malformed = Reason("protocol_error", str(error))
            self._log(source, error.reason if isinstance(error, Refused) else malformed)
        except LinkError as error:
            log.debug("%s: %s left a handshake: %s", name, source, error)
        except Exception:
            log.exception("%s: a handshake with %s failed", name, source)
        finally:
            self._handshakes.pop(link, None)
            if not done:
                link.close()

    def _log(self, who: str, reason: Reason) -> None:
        level = self._runtime.repeats.level((who, reason.code, reason.detail[:25]))
        log.log(level, "%s: refused %s: %s", self._runtime.name, who, reason)
