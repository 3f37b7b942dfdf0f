"""The path machine, which both ends of a connection run.

The ends swap offers, and rank the pairs by one pure function. The dialler decides what to try: it
probes the paths that no rail conflicts with, in its `PathSearch`'s order, and again after each
failure or loss. The listener only answers. Only a round trip proves a path, so a probe is a whole
handshake on it.

The dialler numbers the probes, and a rail keeps its probe's number. The ends agree on their rails
by two rules. The dialler alone chooses among links, before the listener has any of them as a rail.
And at both ends the rails of one path have rising numbers, so the listener keeps the higher of two,
in whichever order they reach it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Mapping, Set
from dataclasses import replace
from enum import Enum, auto
from typing import Final, TypeAlias

from .. import features
from ..control import (
    Drain,
    LinkReady,
    LinkRefused,
    LinkRequest,
    NewOffer,
    PathMessage,
    ProbeFailed,
    RailDown,
    Step,
)
from ..endpoint import MTUS, Endpoint
from ..errors import ProtocolError, Reason
from ..handshake import Hello
from ..offer import Offer
from ..requests import FIRST_RAIL
from ..transport import Traits
from .actions import (
    AbortAttempt,
    AcceptLink,
    Action,
    AddRail,
    AnswerProbe,
    DrainRail,
    DropRail,
    PingRails,
    Redial,
    SendControl,
    StartProbe,
)
from .memory import PathMemory
from .path import Distance, Path, missing_lanes
from .peer import Contact, is_same_place
from .probe import Probe
from .ranked import PathList
from .retry import MAX_WAIT, SHORTAGES, RetryState, Shortage
from .search import PathSearch
from .table import PathEntry, PathTable

MAX_RAILS: Final = 64
UNKNOWN_CONNECTION = Reason(
    "unknown_connection", "the peer no longer has this connection", "Connect again."
)
_TOO_MANY = Reason(
    "too_many_rails", f"a connection has at most {MAX_RAILS} rails", "Narrow rails=."
)
_REPLACED = Reason("replaced", "the dialler has made this rail anew")
_NOT_NEEDED = Reason("replaced", "another probe has made this rail")
_OUTRANKED = Reason("outranked", "another pair has its port")
_MAX_WITH_LANES = MAX_RAILS - 8  # which leaves room for other pairs' probes
_LAST_RESORT = 1 << 16  # a rank after any transport's
_PROBES_PER_SECOND = 100  # of paths that have worked, for all of a messenger's connections
_PROBES_PER_WAIT = 8  # of one connection's favourites that never have

Rank: TypeAlias = Callable[[Offer, Offer], tuple[PathList, Reason | None]]
"""A pure function of our offer and the peer's: the paths, best first, and why none is RDMA."""


class Role(Enum):
    DIALLER = auto()
    LISTENER = auto()


class PathMachine:
    """Decides which paths are rails. It does no I/O and reads no clock.

    Its `PathDriver` calls an `on_` method for each thing that happens, and `tick` at `deadline`.
    After each it takes `next_action` until that gives None. `now` never goes back.

    Attributes are for reading only.
    """

    def __init__(
        self,
        role: Role,
        name: str,
        terms: Hello,
        transports: Mapping[str, Traits],
        rank: Rank,
        offers: tuple[Offer, Offer],
        chance: Callable[[], float],
        *,
        patience: float,
        contact: Contact | None = None,
        ports: Mapping[str, int] | None = None,
        rtt: float = 0.0,
        memory: PathMemory | None = None,
    ) -> None:
        """`offers` are ours and the peer's, and `chance` draws a number from 0 to 1.

        `patience` is how long a redial waits for a busy peer. A dialler has the rest from its first
        rail.
        """
        self._is_dialler, self._name, self._terms = role is Role.DIALLER, name, terms
        self._transports, self._rank = transports, rank
        self.table = PathTable()
        self.ours, self.theirs = offers
        self.ranked, self.no_rdma = rank(*offers)
        """Why the offers give no RDMA path."""
        self._drained: Set[str] = frozenset()
        self._actions: deque[Action] = deque()
        self._ended = False

        # The listener's
        self._accepting: set[int] = set()
        self._early_drains: dict[int, bool] = {}  # of rails that have yet to join here

        # The dialler's
        self._contact, self._ports = contact, dict(ports or {})
        self._chance, self._patience = chance, patience
        self._step_time = 1.0 + min(8 * rtt, 4.0)  # about the longest that a step of a probe takes
        self._search = PathSearch(self.ranked, memory or PathMemory(), self._step_time)
        self._numbered = FIRST_RAIL
        self._probes: dict[int, Probe] = {}
        self._retries: dict[object, RetryState] = {}
        self._shortage = Shortage()
        self.is_refused = False
        """Whether nothing listened at the user's address, when that was last dialled again."""
        self._dialled: Path | None = None  # where the user's address last led
        self._dialable: dict[object, Path] = {}  # those offered lately that need no other rail
        self._next_review = math.inf

    # Output

    def next_action(self) -> Action | None:
        return self._actions.popleft() if self._actions else None

    @property
    def deadline(self) -> float:
        return min([self._next_review, *(probe.deadline for probe in self._probes.values())])

    def can_serve(self) -> bool:
        """Whether any offered path could carry payload, if it worked."""
        return any(self._rank_of(path) is not None for path in self.ranked.first_choices)

    def fallbacks(self) -> list[int]:
        """The rails that are not negotiated, and may carry payload."""
        return [
            number
            for number, entry in self.table.rails().items()
            if not self._is_negotiated(entry.path) and self._rank_of(entry.path) is not None
        ]

    def _is_negotiated(self, path: Path) -> bool:
        return self._transports[path.transport].negotiated

    def pair_for(self, transport: str, local: str, remote: str) -> Path | None:
        """The offered pair that a link between these addresses stands for, though it is untied."""
        for path in self.ranked.of(transport):
            ours, theirs = path.local, path.remote
            if (
                (ours.address, theirs.address) == (local, remote)
                # Otherwise the routing table might send it by another card.
                and path.distance is Distance.SAME_SUBNET
                and not (ours.rivals or theirs.rivals)
            ):
                return path
        return None

    def _send(self, message: PathMessage) -> None:
        self._actions.append(SendControl(message))

    def _rank_of(self, path: Path) -> int | None:
        traits = self._transports[path.transport]
        if self._terms.require_rdma and not traits.remote_write:
            return None
        if path.is_dialled:
            return None if self._terms.rails_only else _LAST_RESORT
        return traits.rank

    # Rails

    def on_joined(self, number: int, path: Path, mtu: int | None, now: float) -> None:
        """A link has passed its handshake. Unless an `AddRail` follows, it is to be closed."""
        if self._ended:
            return
        rails, entry = self.table.rails(), self.table.entry(path)
        is_outranked = self._is_dialler and any(path.conflicts(e.path) for e in rails.values())
        if self._is_dialler:
            self._note_success(number, path, now)
            self._note_outcome(path, _OUTRANKED if is_outranked else None)
        if is_outranked:
            if entry.rail is None:
                self._report_failure(number, path, _OUTRANKED, None, now)
        elif number > entry.newest and number not in rails:
            self._add_rail(number, path, mtu, now)
            self._abort_twins(path)
            self._abort_guesses(path)
        self._review(now)

    def _add_rail(self, number: int, path: Path, mtu: int | None, now: float) -> None:
        if (former := self.table.entry(path)).rail is not None:
            self._actions.append(DropRail(former.rail, _REPLACED))
            former.mark_down(_REPLACED, "traffic", now)
        entry = self.table.entry(path)
        lanes = [each for each in self.table.rails().values() if each.path.pair == path.pair]
        entry.rail, entry.newest, entry.mtu = number, number, mtu or path.mtu
        entry.drained_here = entry.drained_by_peer = False
        entry.reason = lanes[0].reason if lanes else _remark(entry)
        self._actions.append(AddRail(number, path, self._rank_of(path)))
        if self._early_drains.pop(number, False):
            self._set_drain(number, entry, False, True)
        self._apply_drain(number, entry)

    def on_rail_lost(self, number: int, reason: Reason, now: float) -> None:
        if (entry := self.table.rails().get(number)) is None:
            return
        entry.mark_down(reason, "traffic", now)
        if self._is_dialler:
            self._retry(None if entry.path.is_dialled else entry.path).on_lost(now)
            if reason.code in SHORTAGES:
                self._shortage.on_refused(now, self._chance())
            self._actions.append(PingRails())  # the others may have gone the same way
            self._review(now)

    def on_ended(self, reason: Reason, now: float) -> None:
        self._ended, self._next_review = True, math.inf
        self._probes.clear()
        for entry in self.table:
            if entry.rail is not None or not entry.reason:
                entry.mark_down(reason, None, now)

    # This host

    def on_endpoints_failed(
        self, ends: Container[Endpoint], cause: Reason, now: float, *, drop: bool = True
    ) -> None:
        """The host says that these local endpoints have stopped working, and why."""
        for number, entry in self.table.rails().items():
            if drop and entry.path.local in ends:
                self._actions.append(DropRail(number, cause))
        self.table.explain_losses(ends, cause, now)

    def on_host_changed(self, ours: Offer, now: float, ports: dict[str, int] | None = None) -> None:
        """This is our offer now. A listener also gives its `ports`."""
        # Even the same offer tells a dialler that its failed paths are worth another try.
        if ours != self.ours or not self._is_dialler:
            self._send(NewOffer(ours, ports))
        self._set_offers(ours, self.theirs, now)

    def _set_offers(self, ours: Offer, theirs: Offer, now: float) -> None:
        if is_new := (ours, theirs) != (self.ours, self.theirs):
            self._note_dialable()
            self.ours, self.theirs = ours, theirs
            self.ranked, self.no_rdma = self._rank(ours, theirs)
            self._search.on_ranked(self.ranked)
            self._forget_old_paths()
        if is_new or self._search.heed_change(now):
            for retry in self._retries.values():
                retry.on_host_changed()
        self._review(now)

    def on_drains_changed(self, names: Set[str]) -> None:
        """These devices, ports, netdevs, addresses and paths of ours are to carry no payload."""
        self._drained = names
        for number, entry in self.table.rails().items():
            self._apply_drain(number, entry)

    def _apply_drain(self, number: int, entry: PathEntry) -> None:
        end = entry.path.local
        names = {end.device, f"{end.device}:{end.port}", end.netdev, end.address, str(entry.path)}
        if (ours := not names.isdisjoint(self._drained)) != entry.drained_here:
            self._send(Drain(number, ours))
            self._set_drain(number, entry, ours, entry.drained_by_peer)

    def _set_drain(self, number: int, entry: PathEntry, ours: bool, theirs: bool) -> None:
        """A rail is drained while either end has named it."""
        entry.drained_here, entry.drained_by_peer = ours, theirs
        self._actions.append(DrainRail(number, ours or theirs))

    # The peer

    def on_control(self, message: PathMessage, now: float) -> None:
        """Raises ProtocolError."""
        match message:
            case Drain(number, drained):
                if entry := self.table.rails().get(number):
                    self._set_drain(number, entry, entry.drained_here, drained)
                else:  # it may have overtaken its rail's handshake, by another rail
                    self._early_drains[number] = drained
                    if len(self._early_drains) > MAX_RAILS:
                        del self._early_drains[min(self._early_drains)]
            case NewOffer(offer, ports):
                self._ports |= ports or {}
                self._set_offers(self.ours, offer, now)
            case LinkRequest():
                self._on_link_request(message)
            case RailDown(number, reason) if reason.code in SHORTAGES:
                self.table.explain_loss(number, reason)  # its link was seen to close first
            case LinkRefused(number, why) if why.code in SHORTAGES and number in self._probes:
                self._actions.append(AbortAttempt(number, why))  # it may come at any step
            case LinkReady(number, answer) | LinkRefused(number, answer):
                if number in self._probes:
                    self._actions.append(AnswerProbe(number, answer))
            case ProbeFailed():
                self._on_failure_report(message, now)

    def on_token(self, number: int, token: object) -> None:
        """Our end of a negotiated link is made, and the peer needs this to make or use its own."""
        if number in self._accepting:
            self._send(LinkReady(number, token))
        elif (probe := self._probes.get(number)) and probe.path and probe.mtu:
            path = probe.path
            self._send(LinkRequest(number, path.local, path.remote, probe.mtu, token, path.lane))

    # The listener

    def check_room(self) -> Reason | None:
        """Why one more rail would be too many."""
        return _TOO_MANY if len(self.table.rails()) >= MAX_RAILS else None

    def offered_path(self, dialler: Endpoint, listener: Endpoint) -> Path | Reason:
        """The path that the dialler names, if our end of it is on offer."""
        for end in self.ours.endpoints:
            if end.key == listener.key and (end.kind, end.family) == (dialler.kind, dialler.family):
                return Path(end, dialler)
        detail = f"{self._name} does not offer {listener} now"
        return Reason("not_offered", detail, "It is tried again when the offer changes.")

    def _on_link_request(self, request: LinkRequest) -> None:
        number, mtu = request.rail, request.mtu
        path = self.offered_path(request.dialler, request.listener)
        if isinstance(path, Reason):
            return self._refuse(number, path)
        path = replace(path, lane=request.lane)
        if not self._is_negotiated(path) or mtu not in MTUS or number in self._accepting:
            raise ProtocolError("the peer asked for a malformed RDMA rail")
        if len(self._accepting) + len(self.table.rails()) >= MAX_RAILS:
            return self._refuse(number, _TOO_MANY)
        if mtu > (path.local.mtu or 0):
            detail = f"an MTU of {mtu} is more than the port has now"
            return self._refuse(number, Reason("not_offered", detail))
        self._accepting.add(number)
        self.table.entry(path)
        return self._actions.append(AcceptLink(number, path, mtu, request.token))

    def on_attempt_ended(self, number: int, failure: Reason | None) -> None:
        """An `AcceptLink` is over. A failure is one that the dialler could not see for itself."""
        self._accepting.remove(number)
        if failure:
            self._refuse(number, failure)

    def _refuse(self, number: int, reason: Reason) -> None:
        named = Reason(reason.code, f"on {self._name}, {reason.detail}", reason.remedy)
        self._send(LinkRefused(number, named))

    def _on_failure_report(self, report: ProbeFailed, now: float) -> None:
        if report.rail in self._accepting:
            self._actions.append(AbortAttempt(report.rail, report.reason))
        entry = self.table.entry(Path(report.listener, report.dialler, lane=report.lane))
        if entry.rail is None:
            entry.mark_down(report.reason, report.step, now)
        elif entry.rail == report.rail:
            self._actions.append(DropRail(entry.rail, report.reason))

    # The dialler

    def tick(self, now: float, answered: float | None) -> None:
        """`answered` is when we sent the newest record that the peer has confirmed.

        It is None if there is no rail.
        """
        for probe in self._probes.values():
            if probe.deadline > now or not (action := probe.tick(now, answered)):
                continue
            if probe.has_timed_out and answered is None and not probe.mtu and self._is_only(probe):
                probe.wait_for_busy_peer(self._patience, now)
                probe.retry.probing_since, self._next_review = None, now
                probe.retry.on_failed(now, self._step_time, None, self._chance())
            else:
                self._actions.append(action)
        if self._next_review <= now:
            self._review(now)

    def on_busy(self, now: float) -> None:
        """Payload is flowing, which may earn the connection memory that it was refused."""
        if self._shortage.on_busy(now):
            self._review(now)

    def _is_only(self, probe: Probe) -> bool:
        return all(each is probe or each.retry is not probe.retry for each in self._probes.values())

    def on_probe_queued(self, number: int) -> None:
        """It waits behind the messenger's others, and is not late until `on_probe_begun`."""
        if probe := self._probes.get(number):
            probe.deadline = probe.retry.probing_since = math.inf

    def on_probe_begun(self, number: int, now: float) -> None:
        if probe := self._probes.get(number):
            probe.begin(now)
            if probe.retry.probing_since == math.inf:
                probe.retry.probing_since = now
                self._review(now)

    def on_probe_step(self, number: int, step: Step) -> None:
        if probe := self._probes.get(number):
            probe.step = step

    def on_other_incarnation(
        self, number: int, met: Hello, contact: Contact | None, now: float
    ) -> None:
        """A probe has reached a messenger that is not our peer. It waits to be aborted.

        A negotiated link has no `contact`.
        """
        if (probe := self._probes.get(number)) is None:
            return
        name, stranger = self._terms.name, self.wrong_peer(met)
        if (probe.path and met.name != name) or (contact and not self._is_peer_s(probe, contact)):
            probe.deadline = math.inf
            self._actions.append(AbortAttempt(number, stranger))
        else:
            detail = f"{name} has restarted, and what it held in memory is gone"
            restarted = Reason("peer_restarted", detail, "Connect again.")
            probe.on_other_incarnation(stranger, restarted, now)

    def _is_peer_s(self, probe: Probe, contact: Contact) -> bool:
        assert self._contact
        has_worked = probe.path is not None and probe.retry.joined_at is not None
        known = has_worked or contact.reached == self._contact.reached
        return is_same_place(self._contact, contact, self.theirs, self._ports, is_known_path=known)

    def wrong_peer(self, met: Hello) -> Reason:
        detail = f"another messenger, {met.name!r}, answers at this address of {self._terms.name!r}"
        remedy = "Unless it is a replica, give each host addresses of its own, or narrow rails=."
        return Reason("wrong_peer", detail, remedy)

    def on_probe_failed(
        self, number: int, failure: Reason, diagnosis: Reason, now: float, all_rails: int
    ) -> None:
        """`diagnosis` is the likely cause, and `all_rails` counts the whole messenger's."""
        if (probe := self._finish_probe(number)) and probe.path:
            self._note_outcome(probe.path, failure, reached_peer=probe.step == "mtu")
        if probe is None or probe.superseded:
            return self._review(now)
        retry, path = probe.retry, probe.path or self._own_path()
        if probe.path is None:
            self.is_refused = failure.code == "refused"
        vanished = probe.step == "mtu" and failure.code in ("probe_timeout", "retry_exceeded")
        smaller_mtu = probe.mtu // 2 if vanished and probe.mtu and probe.mtu > MTUS[0] else None
        if failure.code in SHORTAGES and self._is_served():
            self._shortage.on_refused(now, self._chance(), all_rails)
        else:
            retry.on_failed(now, self._max_wait(retry, all_rails), smaller_mtu, self._chance())
        if path and (entry := self.table.entry(path)).rail is None:
            step: Step | None = probe.step
            if probe.path and retry.joined_at is None:
                failure = diagnosis
            elif entry.reason and failure.code not in ("wrong_peer", *SHORTAGES):
                failure, step = entry.reason, entry.step  # it is still down for that reason
            self._report_failure(number, path, failure, step, now)
        return self._review(now)

    def _note_success(self, number: int, path: Path, now: float) -> None:
        probe = self._finish_probe(number)
        self._retry(path).on_joined(now)
        self.is_refused = False
        if self._is_negotiated(path):
            self._shortage.on_granted()
        if probe is None or probe.path is None:  # it was dialled by the user's address
            self._dialled = path
            self._retry(None).on_joined(now)

    def _note_outcome(
        self, path: Path, failure: Reason | None, *, reached_peer: bool = False
    ) -> None:
        if path.lane:
            return  # its pair is known to work
        if failure is None:
            self._search.on_joined(path)
        elif self._search.on_failed(path, failure, reached_peer=reached_peer):
            self._retries.pop(path.key, None)

    def _own_path(self) -> Path | None:
        """The path to the user's address, unless that is one of the offered pairs."""
        return self._dialled if self._dialled and self._dialled.is_dialled else None

    def _abort_twins(self, path: Path) -> None:
        """Stop the other probes that lead to this path, which has become a rail."""
        for probe in self._probes.values():
            target = probe.path or self._dialled
            if target and target.key == path.key and not probe.mtu:
                probe.superseded, probe.deadline, probe.retry.probing_since = True, math.inf, None
                self._actions.append(AbortAttempt(probe.number, _NOT_NEEDED))

    def _abort_guesses(self, rail: Path) -> None:
        for probe in self._probes.values():
            if probe.path and self._search.is_outranked(probe.path, rail):
                probe.deadline = math.inf
                self._actions.append(AbortAttempt(probe.number, _OUTRANKED))

    def _finish_probe(self, number: int) -> Probe | None:
        if (probe := self._probes.pop(number, None)) and not probe.superseded:
            probe.retry.probing_since = None
        return probe

    def _report_failure(
        self, number: int, path: Path, reason: Reason, step: Step | None, now: float
    ) -> None:
        entry = self.table.entry(path)
        is_news = entry.reason is None or entry.reason.code != reason.code
        entry.mark_down(reason, step, now)
        # The listener holds its end of a negotiated link until it hears.
        if not path.is_dialled and (is_news or self._is_negotiated(path)):
            self._send(ProbeFailed(number, path.local, path.remote, reason, step, path.lane))

    def _retry(self, path: Path | None) -> RetryState:
        """None stands for dialling the user's address afresh."""
        return self._retries.setdefault(path and path.key, RetryState())

    def _is_served(self) -> bool:
        return any(self._rank_of(entry.path) is not None for entry in self.table.rails().values())

    def _max_wait(self, retry: RetryState, all_rails: int) -> float:
        """A path that has worked is expected back soon, and one that never has is not."""
        if not self._is_served():
            return self._step_time
        if retry.joined_at is None:
            wanted = self._search.favourites(entry.path for entry in self.table.rails().values())
            return MAX_WAIT * max(len(wanted) / _PROBES_PER_WAIT, 1)
        return max(self._step_time / 2, all_rails / _PROBES_PER_SECOND)

    def _review(self, now: float) -> None:
        """Start every probe that is due, and note when the next will be."""
        if self._ended or not self._is_dialler:
            return
        self._next_review = math.inf
        live, served = [entry.path for entry in self.table.rails().values()], self._is_served()
        better: list[tuple[Path, RetryState]] = []
        for path in self._wanted(live):
            retry = self._retry(path)
            # A connection with no rail at all takes even one that flaps.
            due = max(retry.retry_at, retry.held_until if served else 0)
            if path:
                due = max(due, self._memory_due(path) if served else 0)
                rivals = (rival for other, rival in better if other.conflicts(path))
                due = max([due, *(rival.preferred_until(self._step_time) for rival in rivals)])
                better.append((path, retry))
            if retry.probing_since is not None or (not path and self._waits_for_pair(better)):
                continue
            if due > now:
                self._next_review = min(self._next_review, due)
            elif len(self._probes) + len(live) < MAX_RAILS:
                self._start_probe(path, retry, now)
        if live:
            self._guess(live, better, now)

    def _guess(self, live: list[Path], better: list[tuple[Path, RetryState]], now: float) -> None:
        """Give the search the room and the ports that its favourites leave."""
        holds = (
            (path, max(retry.preferred_until(self._step_time), self._memory_due(path)))
            for path, retry in better
        )
        held = {path: until for path, until in holds if until > now}
        self._next_review = min([self._next_review, *held.values()])
        while len(self._probes) + len(live) < MAX_RAILS:
            guess = self._search.next_guess(live, list(held), now)
            if not isinstance(guess, Path):
                self._next_review = min(self._next_review, guess)
                break
            self._start_probe(guess, self._retry(guess), now)

    def _memory_due(self, path: Path) -> float:
        return self._shortage.retry_at if self._is_negotiated(path) else 0.0

    def _waits_for_pair(self, wanted: list[tuple[Path, RetryState]]) -> bool:
        """The user's address is dialled only once the pair that it last led to has failed."""
        key = self._dialled and self._dialled.key
        return any(path.key == key and not retry.failures for path, retry in wanted)

    def _note_dialable(self) -> None:
        for name, traits in self._transports.items():
            for path in () if traits.negotiated else self._search.best(name, MAX_RAILS // 2):
                self._dialable.pop(path.key, None)
                self._dialable[path.key] = path

    def _wanted(self, live: list[Path]) -> list[Path | None]:
        if not live:  # the peer's offer may be stale, and there is no rail to negotiate over
            self._note_dialable()
            return [*list(self._dialable.values())[-MAX_RAILS // 2 :], None]
        wanted: list[Path | None] = [*self._search.favourites(live)]
        if self._own_path() and not any(path.is_dialled for path in live):
            wanted.append(None)
        if self._terms.features & features.LANES:
            lanes = missing_lanes(list(filter(self._is_negotiated, live)))
            wanted += lanes[: max(_MAX_WITH_LANES - len(live), 0)]
        return wanted

    def _start_probe(self, path: Path | None, retry: RetryState, now: float) -> None:
        self._numbered = number = self._numbered + 1
        mtu = port = None
        if path:
            self.table.entry(path)
            if self._transports[path.transport].negotiated:
                mtu = retry.mtu or path.mtu
            else:
                port = self._ports.get(path.remote.address)
        retry.probing_since, redial = now, None
        probe = self._probes[number] = Probe(number, path, mtu, retry, self._step_time)
        if retry.failures and not self.table.rails():
            redial = Redial.AGAIN if self._is_only(probe) else Redial.SPARE
        else:
            probe.begin(now)
        has_worked = retry.joined_at is not None
        self._actions.append(
            StartProbe(number, path, mtu, port, retry.failures, has_worked, redial)
        )

    def _forget_old_paths(self) -> None:
        """Addresses come and go, and what we remember of them must not grow for ever."""
        self._dialable = dict(list(self._dialable.items())[-MAX_RAILS // 2 :])
        live = [entry.path for entry in self.table.rails().values()]
        paths = [*self._dialable.values(), *self.ranked, *live, *missing_lanes(live)]
        keys, addresses = {None, *(p.key for p in paths)}, {p.remote.address for p in paths}
        addresses.update(end.address for end in self.theirs.endpoints)
        self._retries = {key: each for key, each in self._retries.items() if key in keys}
        self._ports = {each: port for each, port in self._ports.items() if each in addresses}


def _remark(entry: PathEntry) -> Reason | None:
    """What there is to say of a path that has just become a rail."""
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
