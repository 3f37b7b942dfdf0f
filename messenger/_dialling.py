"""The dialler's side: making a connection, and keeping every path that can work in use."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import trio

from ._board import Entry
from ._connection import Connection
from ._errors import ConnectError
from ._greeting import Greeting, dial, need_secret
from ._node import Node
from ._paths import DIALLED, MOST_RAILS, TICKET_SIZE, Paths, field
from ._probe import Probe, Restarted
from ._statistics import Step
from .fabric.address import Address, is_loopback
from .fabric.diagnosis import explain
from .fabric.inventory import Inventory
from .fabric.offer import Offer, endpoint_to_wire
from .fabric.pairing import Path
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Refused
from .protocols.rail import Tier
from .transports.link import LinkError, StreamLink

_STEADY = 10.0  # a rail that lives this long is not flapping
_LONGEST_WAIT = 30.0


async def connect(node: Node, address: Address, name: str | None) -> Connection:
    settings, paths = node.settings, None
    try:
        with trio.move_on_after(settings.connect_timeout):
            trusting = settings.may_leave_loopback
            if not trusting and not all(map(is_loopback, await node.host.resolve(address.host))):
                raise need_secret(f"dialling {address}")
            paths = await _first_rail(node, address, name)
            if not paths.settled.is_set() and all(
                paths.tier(p) is Tier.NEVER for p in paths.ranked
            ):
                raise ConnectError(paths.why_unusable())
            await paths.settled.wait()
            if paths.engine.reason and not paths.was_usable:
                raise ConnectError(paths.engine.reason)
            return paths.connection
        if paths:
            raise ConnectError(paths.why_unusable())
        detail = f"{address} did not answer within {settings.connect_timeout:g} s"
        remedy = "Check the address, and that a messenger listens there, or raise connect_timeout."
        raise ConnectError(Reason("connect_timeout", detail, remedy))
    except BaseException as error:
        if paths:
            paths.connection._abort("it never became usable")
        if isinstance(error, LinkError | Refused):
            raise ConnectError(error.reason) from None
        if isinstance(error, ProtocolError):
            raise ConnectError(Reason("protocol_error", str(error), "Check the address.")) from None
        raise


async def _first_rail(node: Node, address: Address, name: str | None) -> Dialler:
    """Try each of our secrets in turn, since the peer may not have the newest yet."""
    choices = [[key] for key in node.keys] or [[]]
    while True:
        keys, link = choices.pop(0), await dial(node, address)
        try:
            return await _introduce(node, address, name, link, keys)
        except BaseException as error:
            link.close()
            if not (choices and isinstance(error, Refused) and error.reason.code == "wrong_secret"):
                raise


async def _introduce(
    node: Node, address: Address, name: str | None, link: StreamLink, keys: list[bytes]
) -> Dialler:
    if loopback := is_loopback(link.remote[0]):
        ours = await node.survey.loopback_offer()
    else:
        await node.survey.start()
        ours = node.survey.offer(narrow=address.selectors)
    greeting = Greeting(node, link, keys)
    await greeting.begin()
    if name is not None and greeting.peer.name != name:
        detail = f"{address} is {greeting.peer.name!r}, not {name!r}"
        raise Refused(Reason("wrong_peer", detail, "Check the address, or the name."))
    verdict = await greeting.request({"rail": 1, "offer": ours.to_wire()})
    await trio.lowlevel.checkpoint_if_cancelled()  # the messenger may have closed
    paths = Dialler(node, greeting, verdict, ours, address, keys, loopback=loopback)
    Connection(paths)
    paths.adopt(greeting, 1, paths.dialled_path(link), raw=True)
    if not loopback:
        paths.on_host_changed(node.survey.inventory)  # it may have, while we waited
    return paths


def _doors(value: object) -> dict[str, int]:
    if not isinstance(value, dict) or not all(
        type(port) is int and 0 < port < 65536 for port in value.values()
    ):
        raise ProtocolError("the peer sent malformed port numbers")
    return value


@dataclass(slots=True)
class Prospect:
    """How our attempts on one path have gone."""

    probing_since: float | None = None
    retry_at: float = 0.0
    held_until: float = 0.0
    joined_at: float | None = None
    failures: int = 0
    flaps: int = 0
    mtu: int | None = None
    """Set once full-size packets have vanished."""

    def preferred_until(self, unit: float) -> float:
        """Until when lesser alternatives to this path should wait for it."""
        if self.joined_at is not None and self.failures < 3:
            return math.inf  # it has worked, so it is the likeliest to work again
        if self.probing_since is not None and not self.failures:
            return self.probing_since + unit
        return math.inf if self.mtu else 0.0


class Dialler(Paths):
    def __init__(
        self,
        node: Node,
        greeting: Greeting,
        verdict: dict[str, Any],
        ours: Offer,
        address: Address,
        keys: list[bytes],
        *,
        loopback: bool,
    ) -> None:
        theirs = Offer.from_wire(verdict.get("offer"))
        self.doors = _doors(verdict.get("doors"))
        """The port at each of the peer's addresses."""
        ticket = field(verdict, "ticket", bytes)
        if len(ticket) != TICKET_SIZE:
            raise ProtocolError("the peer sent a malformed ticket")
        super().__init__(node, greeting.peer, ticket, ours, theirs, dialler=True)
        self.address, self.keys, self._loopback = address, keys, loopback
        self.unit = 1.0 + min(8 * greeting.rtt, 4.0)
        """About the longest that one step of a probe takes between these two hosts."""
        self.probes: dict[int, Probe] = {}
        self._numbered = 1
        self._prospects: dict[object, Prospect] = {}
        self._dialled: Path | None = None
        self._known: dict[object, Path] = {}

    def why_unusable(self) -> Reason:
        if self.terms.require_rdma:
            cause = self.board.why_not_rdma()
            return Reason(cause.code, f"RDMA is required, but {cause.detail}", cause.remedy)
        causes = [e.reason for e in self.board.entries.values() if e.reason and not e.rail]
        detail = "fallback='rails' keeps payload off the dialled path, and no other rail works"
        if causes:
            detail += f": {causes[0].detail}"
        return Reason("no_rail", detail, "Check rails= at both ends, or allow fallback='any'.")

    def _prospect(self, path: Path | None) -> Prospect:
        """None stands for dialling the user's address afresh."""
        return self._prospects.setdefault(path and path.key, Prospect())

    def review(self) -> None:
        """Start every probe that is due, and set the timer for the next."""
        if self.engine.reason:
            return
        now, wake = self.node.now(), math.inf
        live = [entry.path for entry in self.board.live()]
        better: list[tuple[Path, Prospect]] = []
        for path in self._wanted(live):
            prospect = self._prospect(path)
            # A connection with no rail at all takes even one that flaps.
            due = max(prospect.retry_at, prospect.held_until if self._is_served() else 0)
            if path:
                rivals = (rival for other, rival in better if other.conflicts(path))
                due = max([due, *(rival.preferred_until(self.unit) for rival in rivals)])
                better.append((path, prospect))
            if prospect.probing_since is not None:
                continue
            if due > now:
                wake = min(wake, due)
            elif len(self.probes) + len(live) < MOST_RAILS:
                self._numbered += 1
                prospect.probing_since = now
                probe = self.probes[self._numbered] = Probe(self, self._numbered, path, prospect)
                if path:
                    self.board.entry(path)
                self.engine.spawn(self._probe, probe)
        self.node.timer.set(self.review, wake)
        self.board.publish()

    def _is_served(self) -> bool:
        return any(rail.tier is not Tier.NEVER for rail in self.engine.session.rails)

    def _wanted(self, live: list[Path]) -> list[Path | None]:
        self._known |= {path.key: path for path in self.ranked if path.transport == "tcp"}
        if not live:  # the peer's offer may be stale, and only TCP can bring a new one
            return [None, *list(self._known.values())[-MOST_RAILS // 2 :]]
        wanted: list[Path | None] = [p for p in self.ranked if not any(map(p.conflicts, live))]
        if self._dialled and not any(path.local.slot == DIALLED for path in live):
            wanted.append(None)
        return wanted

    async def _probe(self, probe: Probe) -> None:
        prospect = probe.prospect
        try:
            await probe.run()
        except Restarted as restarted:
            # While the peer that we know still answers, this is some other messenger.
            if await probe.peer_answers(within=self.unit):
                await self._on_failure(probe, restarted.as_stranger)
            else:
                self.engine.end(restarted.reason)
        except (LinkError, Refused) as error:
            if (
                isinstance(error, Refused)
                and error.authentic
                and error.reason.code == "unknown_connection"
            ):
                self.engine.end(error.reason)
            else:
                await self._on_failure(probe, error.reason)
        except ProtocolError as error:
            await self._on_failure(probe, Reason("protocol_error", str(error)))
        prospect.probing_since = None
        del self.probes[probe.number]
        self.review()

    def adopt(
        self, greeting: Greeting, number: int, path: Path, mtu: int | None = None, *, raw: bool
    ) -> None:
        """Take a proven link as a rail, unless an alternative has won meanwhile."""
        if raw:
            self._dialled = path if path.local.slot == DIALLED else None
        for key in (path, None) if raw else (path,):
            prospect = self._prospect(key)
            prospect.joined_at, prospect.failures = self.node.now(), 0
        if any(path.conflicts(entry.path) for entry in self.board.live()):
            greeting.link.close()
            if not self.board.entry(path).rail:
                self._report(number, path, Reason("outranked", "another pair has its port"), None)
        else:
            self.attach(greeting, number, path, mtu)
        self.review()

    async def _on_failure(self, probe: Probe, failure: Reason) -> None:
        prospect, path = probe.prospect, probe.path or self._dialled
        prospect.failures += 1
        wait = min(0.05 * 2.0 ** min(prospect.failures, 16), self._longest_wait(prospect))
        if probe.step == "mtu" and probe.mtu and probe.mtu > 256 and probe.timed_out(failure):
            prospect.mtu, wait = probe.mtu // 2, 0
        else:
            prospect.mtu = None
        prospect.retry_at = self.node.now() + wait
        if path is None or self.board.entry(path).rail:
            return
        entry = self.board.entry(path)
        step: Step | None = probe.step
        if probe.path and prospect.joined_at is None:
            if prospect.failures == 1:
                await self.node.survey.refresh()  # for the neighbour entries that the probe made
            inventory = self.node.survey.inventory
            failure = explain(path, failure, probe.step, self.ours, self.theirs, inventory)
        elif entry.reason:
            failure, step = entry.reason, entry.step  # it is still down for the reason that we gave
        if not entry.rail:
            self._report(probe.number, path, failure, step)

    def _longest_wait(self, prospect: Prospect) -> float:
        """A path that has worked is expected back soon, and one that never has is not."""
        if not self._is_served():
            return self.unit
        if prospect.joined_at is None:
            return _LONGEST_WAIT
        return max(self.unit / 2, self.node.rail_count / 100)

    def _report(self, number: int, path: Path, reason: Reason, step: Step | None) -> None:
        entry = self.board.entry(path)
        news = entry.reason is None or entry.reason.code != reason.code
        self.board.lower(entry, reason, step)
        if path.local.slot != DIALLED and (news or path.transport == "rdma"):
            ends = endpoint_to_wire(path.local), endpoint_to_wire(path.remote)
            self.engine.tell("failed", number, *ends, reason.to_wire(), step)

    def on_lost(self, entry: Entry, reason: Reason) -> None:
        path, now = entry.path, self.node.now()
        inventory = self.node.survey.inventory
        self.board.lower(entry, explain(path, reason, "traffic", self.ours, self.theirs, inventory))
        prospect = self._prospect(None if path.local.slot == DIALLED else path)
        steady = prospect.joined_at is None or now - prospect.joined_at > _STEADY
        prospect.flaps = 0 if steady else min(prospect.flaps + 1, 16)
        prospect.retry_at, prospect.mtu = now + 0.002 * prospect.flaps, None
        if prospect.flaps > 2:
            prospect.held_until = now + min(2.0 ** (prospect.flaps - 3), _LONGEST_WAIT)
        self.engine.session.ping()  # the others may have gone the same way
        self.review()

    def on_host_changed(self, former: Inventory) -> None:
        if not self._loopback:
            super().on_host_changed(former)
            ours = self.node.survey.offer(narrow=self.address.selectors)
            if ours != self.ours:
                self.engine.tell("offer", ours.to_wire())
            self.set_offers(ours, self.theirs)

    def set_offers(self, ours: Offer, theirs: Offer) -> None:
        if (ours, theirs) != (self.ours, self.theirs):
            super().set_offers(ours, theirs)
            self._forget_the_oldest()
        for prospect in self._prospects.values():
            prospect.retry_at, prospect.failures = 0.0, min(prospect.failures, 3)
        self.review()

    def _forget_the_oldest(self) -> None:
        """Addresses come and go, and what we remember of them must not grow for ever."""
        self._known = dict(list(self._known.items())[-MOST_RAILS // 2 :])
        paths = [*self._known.values(), *self.ranked, *(e.path for e in self.board.live())]
        keys, addresses = {None, *(p.key for p in paths)}, {p.remote.address for p in paths}
        addresses.update(end.address for end in self.theirs.endpoints)
        self._prospects = {key: each for key, each in self._prospects.items() if key in keys}
        self.doors = {address: port for address, port in self.doors.items() if address in addresses}

    def on_told(self, message: list[Any]) -> None:
        match message:
            case ["offer", offer, doors, *_] if not self._loopback:
                self.doors |= _doors(doors)
                self.set_offers(self.ours, Offer.from_wire(offer))
            case ["ready" | "refused" as answer, int(number), value, *_]:
                if probe := self.probes.get(number):
                    probe.on_answer(value if answer == "ready" else Reason.from_wire(value))
            case _:
                super().on_told(message)

    def on_ended(self, reason: Reason) -> None:
        self.node.timer.set(self.review, math.inf)
        super().on_ended(reason)
