"""A connection's paths: what both ends do about them. `_dialling` and `_answering` add the rest."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import trio

from ._board import Board, Entry
from ._engine import Engine
from ._greeting import Greeting
from ._log import log
from ._node import Node
from ._statistics import Peer
from .fabric.endpoint import Endpoint
from .fabric.inventory import Inventory
from .fabric.offer import Offer
from .fabric.pairing import Distance, Path, rank
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Hello
from .protocols.rail import Rail, Tier
from .protocols.session import CLOSED
from .transports.link import StreamLink

if TYPE_CHECKING:
    from ._connection import Connection

DIALLED = "dialled"
"""The slot of the path that the user dialled, where it is none of the offered pairs."""
MOST_RAILS = 64
TICKET_SIZE = 48


def field(message: dict[str, Any], key: str, kind: type[Any]) -> Any:
    if type(message.get(key)) is not kind:
        raise ProtocolError(f"the peer's handshake lacks a valid {key}")
    return message[key]


class Paths:
    connection: Connection

    def __init__(
        self, node: Node, peer: Hello, ticket: bytes, ours: Offer, theirs: Offer, *, dialler: bool
    ) -> None:
        self.node, self.terms = node, node.hello.agree(peer)
        self.ticket = ticket
        """Its first half names the connection. The whole is the key that rails join with."""
        self.engine = Engine(node, self.terms, self, dialler=dialler)
        self.board = Board(node, Peer(peer.name, peer.incarnation), self.engine.session)
        self.settled = trio.Event()
        """Set once some rail may carry payload, or the connection has ended."""
        self.was_usable = False
        self.when_ended: list[Callable[[], None]] = []
        self.ours, self.theirs = ours, theirs
        self._rank()
        # Only a listener looks a connection up, and a dialler did not choose the ticket.
        self._key = node.host.random(17) if dialler else ticket[:16]
        node.connections[self._key] = self

    def _rank(self) -> None:
        ranking = rank(self.ours, self.theirs)
        self.ranked, self.board.no_pair = ranking.paths, ranking.reason

    def set_offers(self, ours: Offer, theirs: Offer) -> None:
        self.ours, self.theirs = ours, theirs
        self._rank()
        self.board.publish()

    def dialled_path(self, link: StreamLink) -> Path:
        """The offered pair that an untied socket stands for, or else a path of its own."""
        for path in self.ranked:
            ours, theirs = path.local, path.remote
            if (
                (path.transport, ours.address, theirs.address)
                == ("tcp", link.local[0], link.remote[0])
                # Otherwise the routing table might send it by another card.
                and path.distance is Distance.SAME_SUBNET
                and not (ours.rivals or theirs.rivals)
            ):
                link.mark(ours.traffic_class)
                return path
        if marks := [each.tos for each in self.node.settings.rails if each.tos]:
            link.mark(marks[0])
        inventory = self.node.survey.inventory
        owner = next(
            (i for i in inventory.interfaces if i.prefix_of(link.local[0]) is not None), None
        )
        netdev, mtu = (owner.name, owner.mtu) if owner else (None, None)
        ours = Endpoint(
            "tcp", link.local[0], netdev=netdev, vlan=inventory.vlan(netdev), mtu=mtu, slot=DIALLED
        )
        return Path(ours, Endpoint("tcp", link.remote[0], slot=DIALLED))

    def tier(self, path: Path) -> Tier:
        if path.transport == "rdma":
            return Tier.RDMA
        if self.terms.require_rdma:
            return Tier.NEVER
        if path.local.slot != DIALLED:
            return Tier.TCP
        return Tier.NEVER if self.terms.rails_only else Tier.LAST_RESORT

    def attach(self, greeting: Greeting, number: int, path: Path, mtu: int | None = None) -> None:
        """Make a rail of a link whose handshake is done. The link is no longer the caller's."""
        engine = self.engine
        if engine.reason:
            return greeting.link.close()
        if (former := self.board.entry(path).rail) is not None:
            if former.number > number:  # a stale attempt, overtaken by a newer one
                return greeting.link.close()
            replaced = Reason("replaced", "the dialler has made this rail anew")
            engine.drop_rail(former, replaced)
            self.board.lower(self.board.entry(path), replaced)
        entry = self.board.entry(path)
        entry.rail = greeting.rail(number, self.tier(path), encrypt=self.terms.encrypt)
        entry.mtu = mtu or path.mtu
        entry.drained_here = entry.drained_by_peer = False
        entry.reason = self._remark(entry)
        if path.warning and path.transport == "tcp":  # its own reason is why RDMA is not in use
            self.node.survey.note(path.warning)
        engine.add_rail(entry.rail, greeting.link)
        self.apply_drains()
        engine.flush()
        return None

    def _remark(self, entry: Entry) -> Reason | None:
        path = entry.path
        if entry.mtu != path.mtu:
            return Reason(
                "mtu_reduced",
                f"packets of {path.mtu} bytes vanish on this path, so its MTU is {entry.mtu}",
                "Raise the MTU of the switches and routers on the way to that of the cards.",
            )
        if entry.reason and not path.warning:
            return Reason("returned", f"it works again, after: {entry.reason.detail}")
        return path.warning

    def apply_drains(self) -> None:
        """A rail is drained while either end has named it."""
        for entry in self.board.live():
            assert entry.rail
            end = entry.path.local
            beneath = self.node.survey.inventory.stack(end.netdev)
            names = {end.device, f"{end.device}:{end.port}", end.netdev, end.address}
            ours = bool(self.node.drained & (names | {each.name for each in beneath}))
            if ours != entry.drained_here:
                self.engine.tell("drain", entry.rail.number, ours)
            entry.drained_here, entry.rail.drained = ours, ours or entry.drained_by_peer
        self.engine.session.reroute(self.node.now())
        self.engine.flush_soon()
        self.on_rerouted()

    # What the host says

    def on_link_lost(self, netdev: str) -> None:
        detail = f"{netdev} on {self.node.name} went down or lost its carrier"
        reason = Reason("link_down", detail, "Check the cable and the switch port.")
        stack = self.node.survey.inventory.stack
        self._drop(lambda end: any(each.name == netdev for each in stack(end.netdev)), reason)

    def on_host_changed(self, former: Inventory) -> None:
        def holds(inventory: Inventory, end: Endpoint) -> bool:
            interface = inventory.interface(end.netdev)
            return interface is not None and interface.prefix_of(end.address) is not None

        now = self.node.survey.inventory
        reason = Reason("address_gone", f"{self.node.name} no longer has the rail's address")
        self._drop(lambda end: holds(former, end) and not holds(now, end), reason)
        # Only a link can tell that its device has gone: a scan may merely have failed to open it.
        gone = {port.device for port in former.ports} - {port.device for port in now.ports}
        reason = Reason("device_lost", f"{self.node.name} no longer has the rail's device")
        self.board.blame(lambda end: end.transport == "rdma" and end.device in gone, reason)

    def _drop(self, affected: Callable[[Endpoint], bool], reason: Reason) -> None:
        for entry in self.board.live():
            if entry.rail and affected(entry.path.local):
                self.engine.drop_rail(entry.rail, reason)
        self.engine.flush()
        self.board.blame(affected, reason)

    # What the engine says

    def on_told(self, message: list[Any]) -> None:
        """Messages that we do not know are a later release's, and are ignored."""
        match message:
            case ["drain", int(number), bool(drained), *_]:
                for entry in self.board.live():
                    if entry.rail and entry.rail.number == number:
                        entry.drained_by_peer = drained
                self.apply_drains()

    def on_dropped(self, rail: Rail, reason: Reason) -> None:
        for entry in self.board.live():
            if entry.rail is rail:
                self.on_lost(entry, reason)
        self.on_rerouted()

    def on_lost(self, entry: Entry, reason: Reason) -> None:
        self.board.lower(entry, reason)

    def is_usable(self) -> bool:
        return bool(self.engine.session.carriers)

    def on_rerouted(self) -> None:
        self.board.publish()
        if self.is_usable():
            self.was_usable = True
            self.settled.set()

    def on_ended(self, reason: Reason) -> None:
        del self.node.connections[self._key]
        for entry in self.board.entries.values():
            if entry.rail or not entry.reason:
                self.board.lower(entry, reason, None)
        self.board.closing = True
        self.board.publish()
        self.board.events.close()
        self.settled.set()
        level = logging.INFO if reason.code in (CLOSED.code, "aborted") else logging.WARNING
        log.log(level, "%s: connection to %s ended: %s", self.node.name, self.terms.name, reason)
        for callback in self.when_ended:
            callback()
