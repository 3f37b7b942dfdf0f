"""The listener's side of a connection's paths. It only answers: the dialler decides what to try."""

from __future__ import annotations

import hmac
from typing import TYPE_CHECKING, Any, get_args

import trio

from ._greeting import Greeting
from ._node import Node
from ._paths import MOST_RAILS, TICKET_SIZE, Paths, field
from ._statistics import Step
from .fabric.inventory import Inventory
from .fabric.offer import Offer, endpoint_from_wire
from .fabric.pairing import Path
from .fabric.selectors import MTUS
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Hello
from .transports.link import LinkError, StreamLink

if TYPE_CHECKING:
    from ._listening import Doorway

UNKNOWN = Reason("unknown_connection", "the peer no longer has this connection", "Connect again.")
_TOO_MANY = Reason(
    "too_many_rails", f"a connection has at most {MOST_RAILS} rails", "Narrow rails=."
)


class Answerer(Paths):
    def __init__(
        self, node: Node, peer: Hello, ours: Offer, theirs: Offer, doorway: Doorway | None
    ) -> None:
        """With no doorway, the connection was made to loopback and its offer never changes."""
        super().__init__(node, peer, node.host.random(TICKET_SIZE), ours, theirs, dialler=False)
        self._doorway = doorway
        self._attempts: dict[int, trio.CancelScope] = {}

    def _offered(self, theirs: object, ours: object) -> Path:
        """The path that the dialler names, if our end of it is on offer."""
        remote, wanted = endpoint_from_wire(theirs), endpoint_from_wire(ours)
        for end in self.ours.endpoints:
            if end.key == wanted.key and (end.kind, end.family) == (remote.kind, remote.family):
                return Path(end, remote)
        detail = f"{self.node.name} does not offer {wanted} now"
        raise LinkError(Reason("not_offered", detail, "It is tried again when the offer changes."))

    async def join(
        self, greeting: Greeting, request: dict[str, Any], path: Path | None = None, mtu: int = 0
    ) -> None:
        """Finish the handshake of a further rail."""
        handshake, link, number = greeting.handshake, greeting.link, field(request, "rail", int)
        proof = field(request, "proof", bytes)
        if greeting.peer.incarnation != self.terms.incarnation or not hmac.compare_digest(
            proof, handshake.proof(self.ticket, dialler=True)
        ):
            raise handshake.refuse(UNKNOWN)
        if len(self.engine.session.rails) >= MOST_RAILS:
            raise handshake.refuse(_TOO_MANY)
        if path is None:
            assert isinstance(link, StreamLink)
            try:
                path = self._tcp_path(link, request.get("path"))
            except LinkError as error:
                raise handshake.refuse(error.reason) from None
        await greeting.say({"proof": handshake.proof(self.ticket, dialler=False)}, 2 * mtu)
        await greeting.listen()
        if len(self.engine.session.rails) >= MOST_RAILS:  # others have joined meanwhile
            raise LinkError(_TOO_MANY)
        self.attach(greeting, number, path, mtu)

    def _tcp_path(self, link: StreamLink, ends: object) -> Path:
        match ends:
            case None:
                return self.dialled_path(link)
            case [theirs, ours, *_] if (path := self._offered(theirs, ours)).transport == "tcp":
                link.tie(path.local)
                return path
        raise ProtocolError("the peer named a malformed path")

    async def _answer_rdma(self, number: int, path: Path, mtu: int, token: object) -> None:
        try:
            with trio.move_on_after(2 * self.node.settings.handshake_timeout):
                await self._prove_rdma(number, path, mtu, token)
        except LinkError as error:
            self._refuse(number, error.reason)
        except ProtocolError:
            pass  # the dialler's probe fails too, and it says why
        finally:
            del self._attempts[number]

    async def _prove_rdma(self, number: int, path: Path, mtu: int, token: object) -> None:
        pending = await self.node.rdma.open(path.local, path.remote, mtu=mtu, dialler=False)
        try:
            await pending.meet(token)
            self.engine.tell("ready", number, pending.token)
            link = await pending.established()
        finally:
            pending.close()
        try:
            greeting = Greeting(self.node, link, self.node.keys)
            await self.join(greeting, await greeting.hear_request(), path, mtu)
        except BaseException:
            link.close()
            raise

    def _refuse(self, number: int, reason: Reason) -> None:
        named = Reason(reason.code, f"on {self.node.name}, {reason.detail}", reason.remedy)
        self.engine.tell("refused", number, named.to_wire())

    def _on_rdma(self, number: int, path: Path, mtu: int, token: object) -> None:
        if path.transport != "rdma" or mtu not in MTUS or number in self._attempts:
            raise ProtocolError("the peer asked for a malformed RDMA rail")
        if len(self._attempts) + len(self.engine.session.rails) >= MOST_RAILS:
            raise LinkError(_TOO_MANY)
        if mtu > (path.local.mtu or 0):
            raise LinkError(Reason("not_offered", f"an MTU of {mtu} is more than the port has now"))
        self._attempts[number] = self.engine.spawn(self._answer_rdma, number, path, mtu, token)
        self.board.entry(path)
        self.board.publish()

    def on_told(self, message: list[Any]) -> None:
        match message:
            case ["offer", offer, *_]:
                self.set_offers(self.ours, Offer.from_wire(offer))
            case ["rdma", int(number), theirs, ours, int(mtu), token, *_]:
                try:
                    self._on_rdma(number, self._offered(theirs, ours), mtu, token)
                except LinkError as error:
                    self._refuse(number, error.reason)
            case ["failed", int(number), theirs, ours, reason, step, *_]:
                if number in self._attempts:
                    self._attempts[number].cancel()
                entry = self.board.entry(Path(endpoint_from_wire(ours), endpoint_from_wire(theirs)))
                if entry.rail is None:
                    known = step if step in get_args(Step) else None
                    self.board.lower(entry, Reason.from_wire(reason), known)
                elif entry.rail.number <= number:
                    self.engine.drop_rail(entry.rail, Reason.from_wire(reason))
                self.board.publish()
            case _:
                super().on_told(message)

    def is_usable(self) -> bool:
        """A dialler that was cancelled in its handshake must leave us nothing to accept."""
        return self.engine.session.heard and super().is_usable()

    def on_host_changed(self, former: Inventory) -> None:
        if self._doorway:
            super().on_host_changed(former)
            self.engine.spawn(self._offer_again, self._doorway)

    async def _offer_again(self, doorway: Doorway) -> None:
        """Even the same offer tells the dialler that its failed paths are worth another try."""
        ours, doors = await doorway.offer()
        self.engine.tell("offer", ours.to_wire(), doors)
        if ours != self.ours:
            self.set_offers(ours, self.theirs)
