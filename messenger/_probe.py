"""One attempt, by the dialler, to make a rail of a path. Only a round trip proves a path."""

from __future__ import annotations

import hmac
import math
from typing import TYPE_CHECKING, Any

import trio

from ._errors import Explained
from ._greeting import Greeting, dial
from ._paths import field
from ._statistics import Step
from ._tasks import open_background
from .fabric.offer import endpoint_to_wire
from .fabric.pairing import Path
from .protocols.errors import Reason
from .protocols.handshake import Hello, Refused
from .transports.link import Link, LinkError, StreamLink

if TYPE_CHECKING:
    from ._dialling import Dialler, Prospect


class Restarted(Explained):
    """Another incarnation has answered."""

    def __init__(self, known: Hello, met: Hello) -> None:
        detail = f"{known.name} has restarted, and what it held in memory is gone"
        super().__init__(Reason("peer_restarted", detail, "Connect again."))
        self.as_stranger = _stranger(known, met)


def _stranger(known: Hello, met: Hello) -> Reason:
    detail = f"another messenger, {met.name!r}, answers at this address of {known.name!r}"
    return Reason("wrong_peer", detail, "Give each host addresses of its own, or narrow rails=.")


class Probe:
    def __init__(self, paths: Dialler, number: int, path: Path | None, prospect: Prospect) -> None:
        self._paths, self._node = paths, paths.node
        self.number, self.path, self.prospect = number, path, prospect
        self.began = self._node.now()
        self.step: Step = "connect"
        self.mtu = None
        if path and path.transport == "rdma":
            self.mtu = prospect.mtu or path.mtu
        self._answer: Any = None
        self._answered = trio.Event()

    def timed_out(self, failure: Reason) -> bool:
        return failure.code in ("probe_timeout", "retry_exceeded")

    def on_answer(self, answer: object) -> None:
        self._answer = answer
        self._answered.set()

    async def run(self) -> None:
        """Raises LinkError, ProtocolError or Restarted, and `step` says how far it got."""
        async with open_background() as nursery:
            with trio.CancelScope() as scope:
                nursery.start_soon(self._watch, scope)
                link = await self._connect()
                try:
                    return await self._greet(link)
                except BaseException:
                    link.close()
                    raise
        waited = self._node.now() - self.began
        raise LinkError(Reason("probe_timeout", f"no answer came in {waited:.1f} s"))

    async def _watch(self, scope: trio.CancelScope) -> None:
        """Cancel a step that gets nowhere, though not for the fault of a peer that is busy."""
        unit = self._paths.unit
        while True:
            step = self.step
            if step == "connect" and self.mtu is None:  # the peer's kernel answers this
                await trio.sleep(1.2 * unit)
            else:
                await trio.sleep(3 * unit if step == "connect" else unit)
                if not await self.peer_answers(within=math.inf):
                    await trio.sleep(min(self.prospect.failures, 4) * unit / 2)
                await trio.sleep(unit / 2)
            if self.step == step:
                return scope.cancel()

    async def peer_answers(self, within: float) -> bool:
        """Whether the peer confirms something, on any rail, that is sent from now on."""
        session, asked = self._paths.engine.session, self._node.now()
        with trio.move_on_after(within):
            while session.rails:
                if any(rail.proof >= asked for rail in session.rails):
                    return True
                session.ping()
                self._paths.engine.flush_soon()
                await trio.sleep(0.05)
        return False

    async def _connect(self) -> Link:
        paths, path, host = self._paths, self.path, self._node.host
        if path is None:
            return await dial(self._node, paths.address)
        if self.mtu is None:
            port = paths.doors.get(path.remote.address, paths.address.port)
            return await host.dial(path.remote.address, port, path.local)
        pending = await self._node.rdma.open(path.local, path.remote, mtu=self.mtu, dialler=True)
        try:
            ends = endpoint_to_wire(path.local), endpoint_to_wire(path.remote)
            paths.engine.tell("rdma", self.number, *ends, self.mtu, pending.token)
            await self._answered.wait()
            if isinstance(self._answer, Reason):
                raise LinkError(self._answer)
            await pending.meet(self._answer)
            return await pending.established()
        finally:
            pending.close()

    async def _greet(self, link: Link) -> None:
        paths, path = self._paths, self.path
        self.step = "probe"
        greeting = Greeting(self._node, link, self._keys())
        await greeting.begin()
        known, met = paths.terms, greeting.peer
        if met.incarnation != known.incarnation:
            if path is None or met.name == known.name:
                raise Restarted(known, met)
            raise Refused(_stranger(known, met))
        self.step = "mtu" if self.mtu else "join"
        request = {
            "rail": self.number,
            "connection": paths.ticket[:16],
            "proof": greeting.handshake.proof(paths.ticket, dialler=True),
            "path": path and [endpoint_to_wire(path.local), endpoint_to_wire(path.remote)],
        }
        verdict = await greeting.request(request, 2 * (self.mtu or 0))
        expected = greeting.handshake.proof(paths.ticket, dialler=False)
        if not hmac.compare_digest(field(verdict, "proof", bytes), expected):
            raise Refused(_stranger(known, met))
        await greeting.say({})  # the listener cannot know otherwise that its answer crossed
        if path is None:
            assert isinstance(link, StreamLink)
            paths.adopt(greeting, self.number, paths.dialled_path(link), raw=True)
        else:
            paths.adopt(greeting, self.number, path, self.mtu, raw=False)

    def _keys(self) -> list[bytes]:
        """The key that has worked. But a peer that has restarted may now have only another."""
        ours, known = self._node.keys, self._paths.keys
        if self._paths.engine.session.rails or not known:
            return known
        return [ours[(ours.index(known[0]) + self.prospect.failures) % len(ours)]]
