"""Both ends of the path protocol, with every message, handshake step and timer in any order.

Nothing happens here until a rule makes it happen. So a handshake may finish at one end long before
the other, control may overtake it, and one end may hear of a reset long after the other.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from messenger.protocols import control, paths
from messenger.protocols.errors import Reason
from messenger.protocols.paths import Path, Role

from .test_paths import RESET, make_machine, offer, tcp

A, B = 0, 1
ENDS, INDEX = st.sampled_from([A, B]), st.integers(0, 7)


@dataclass(eq=False)
class Link:
    order: paths.StartProbe
    path: Path
    steps: deque = field(default_factory=deque)
    """What is still to happen on it, in order."""
    is_probing: bool = True
    is_broken: bool = False
    is_closed: list = field(default_factory=lambda: [False, False])


class BothEnds(RuleBasedStateMachine):
    """Stands for both drivers, both cores and the network."""

    confirms_every_link = False
    """As release 1 did, even those that the dialler then closes."""
    keeps_early_drains = True

    def __init__(self):
        super().__init__()
        offers = offer(1, cards=[1]), offer(2, cards=[1])
        self.ends = make_machine(Role.DIALLER, offers), make_machine(Role.LISTENER, offers[::-1])
        self.now, self.added, self.latency = 0.0, 0, 0.01
        self.links, self.accepting = {}, set()
        self.rails = {}, {}  # by number, whether each is drained
        self.control = deque(), deque()  # from each end
        self.drains = [set(), set()]
        first = paths.StartProbe(1, None, None, None, 0, False, None)
        self.links[1] = link = Link(first, Path(tcp(1), tcp(2)))
        self.join_dialler(link)
        self.settle(5)

    # The drivers

    def act(self):
        while actions := [(e, a) for e in (A, B) for a in iter(self.ends[e].next_action, None)]:
            for end, action in actions:
                self.carry_out(end, action)

    def carry_out(self, end, action):
        match action:
            case paths.SendControl(message):
                self.control[end].append(message)
            case paths.StartProbe(number, path):
                link = self.links[number] = Link(action, path or Path(tcp(1), tcp(2)))
                link.steps.append(self.begin)
            case paths.AcceptLink(number):
                self.accepting.add(number)
                self.ends[B].on_token(number, "token")
            case paths.AnswerProbe(number, Reason() as reason):
                self.fail(self.links[number], reason)
            case paths.AnswerProbe(number):
                self.links[number].steps += self.greet, self.join_dialler
            case paths.AbortAttempt(number, reason) if end == A:
                self.fail(self.links[number], reason)
            case paths.AbortAttempt(number):
                self.links[number].is_closed[B] = True
                self.stop_accepting(number)
            case paths.AddRail(number):
                self.rails[end][number] = False
                self.added += 1
            case paths.DrainRail(number, drained) if number in self.rails[end]:
                self.rails[end][number] = drained
            case paths.DropRail(number, reason):
                self.drop(end, number, reason)

    def begin(self, link):
        if link.order.redial:
            self.ends[A].on_probe_begun(link.order.number, self.now)
        if link.order.mtu:
            self.ends[A].on_token(link.order.number, "token")
        else:
            link.steps += self.greet, self.join_dialler

    def greet(self, link):
        self.ends[A].on_probe_step(link.order.number, "probe")

    def join_dialler(self, link):
        number, link.is_probing = link.order.number, False
        self.ends[A].on_joined(number, link.path, link.order.mtu, self.now)
        self.act()
        link.is_closed[A] = number not in self.rails[A]
        if self.confirms_every_link or not link.is_closed[A]:
            link.steps.append(self.join_listener)

    def join_listener(self, link):
        number, path = link.order.number, Path(link.path.remote, link.path.local)
        self.stop_accepting(number)
        if not self.keeps_early_drains:
            self.ends[B]._early_drains.clear()
        if not link.is_closed[B]:
            self.ends[B].on_joined(number, path, link.order.mtu, self.now)
            self.act()
            link.is_closed[B] = number not in self.rails[B]

    def stop_accepting(self, number):
        if number in self.accepting:
            self.accepting.remove(number)
            self.ends[B].on_attempt_ended(number, None)

    def fail(self, link, reason):
        if link.is_probing:
            link.is_probing, link.is_closed[A] = False, True
            link.steps.clear()
            self.ends[A].on_probe_failed(link.order.number, reason, reason, self.now, 1)

    def drop(self, end, number, reason, *, tell=True):
        if number in self.rails[end]:
            del self.rails[end][number]
            self.links[number].is_closed[end] = True
            if tell:
                self.control[end].append(control.RailDown(number, reason))
            self.ends[end].on_rail_lost(number, reason, self.now)

    # The network

    def working(self):
        both = self.rails[A].keys() & self.rails[B].keys()
        return [number for number in both if not self.links[number].is_broken]

    def events(self):
        """All that could happen next."""
        for end in A, B:
            if self.control[end] and self.working():
                yield self.deliver, end
        for number, link in self.links.items():
            if link.steps and not link.is_broken:
                yield self.step, link
                continue
            for end in A, B:
                if not link.is_closed[end] and (link.is_broken or link.is_closed[1 - end]):
                    yield self.notice, end, number

    def deliver(self, end):
        message = control.decode(control.encode(self.control[end].popleft()), from_dialler=end == A)
        if isinstance(message, control.RailDown):
            self.drop(1 - end, message.rail, message.reason, tell=False)
        else:
            self.ends[1 - end].on_control(message, self.now)

    def step(self, link):
        link.steps.popleft()(link)

    def notice(self, end, number):
        self.drop(end, number, RESET)
        if end == A:
            self.fail(self.links[number], RESET)
        else:
            self.stop_accepting(number)
        self.links[number].is_closed[end] = True

    def pass_time(self, seconds):
        """Fire the timers that fall due. The peer answers at once on any rail that works."""
        until, dialler = self.now + seconds, self.ends[A]
        while dialler.deadline <= until:
            self.now = max(self.now, dialler.deadline)
            dialler.tick(self.now, (self.now if self.working() else 0) if self.rails[A] else None)
            self.act()
        self.now = until

    def settle(self, seconds):
        """No more faults. All that is due happens together, as on a link with some latency."""
        until = self.now + seconds
        for _ in range(2000):
            self.act()
            events = list(self.events())
            for event in events:
                if event in self.events():
                    event[0](*event[1:])
                    self.act()
            self.links = {n: link for n, link in self.links.items() if self.matters(n, link)}
            if not events and self.ends[A].deadline > until:
                return
            self.pass_time(
                self.latency if events else max(self.ends[A].deadline - self.now, 0) + 1e-9
            )
        raise AssertionError("the ends never stop redialling")

    def matters(self, number, link):
        return not all(link.is_closed) or number in self.accepting or any(self.control)

    # The rules

    @initialize(latency=st.sampled_from([0.0001, 0.01, 0.02, 0.2]))
    def choose_latency(self, latency):
        self.latency = latency

    @rule(choices=st.lists(INDEX, min_size=1, max_size=6))
    def let_happen(self, choices):
        for choice in choices:
            if events := list(self.events()):
                function, *args = events[choice % len(events)]
                function(*args)
                self.act()

    @rule(seconds=st.sampled_from([0.01, 0.3, 1.6, 5, 25]))
    def delay(self, seconds):
        self.pass_time(seconds)

    @rule(choice=INDEX)
    def break_link(self, choice):
        """A reset, or a loss: each end notices when a rule has it do so, or times out."""
        if links := [link for link in self.links.values() if not all(link.is_closed)]:
            links[choice % len(links)].is_broken = True

    @rule()
    def break_every_link(self):
        for link in self.links.values():
            link.is_broken = True

    @rule(end=ENDS, names=st.sets(st.sampled_from(["eth0", "rdma1"])))
    def drain(self, end, names):
        self.drains[end] = names
        self.ends[end].on_drains_changed(names)
        self.act()

    @rule(end=ENDS)
    def change_host(self, end):
        self.ends[end].on_host_changed(self.ends[end].ours, self.now, {} if end == B else None)
        self.act()

    def teardown(self):
        self.settle(600)
        dialler, listener = (machine.table.rails() for machine in self.ends)
        assert sorted(each.path.local.group for each in dialler.values()) == ["eth0", "rdma1"]
        assert dialler.keys() == listener.keys() == self.rails[A].keys() == self.rails[B].keys()
        named = self.drains[A] | self.drains[B]
        drained = {number: each.path.local.group in named for number, each in dialler.items()}
        assert self.rails[A] == self.rails[B] == drained, "a drain was lost"
        assert self.ends[A].deadline == math.inf and not self.accepting

        for number, entry in dialler.items():  # and from here, one reset costs one rail, once
            self.added, self.links[number].is_broken = 0, True
            self.settle(600)
            assert self.added == 2, f"a reset of {entry.path} cost more than its rail"


def check(ends, examples=400, **options):
    chosen = settings(max_examples=examples, stateful_step_count=25, **options)
    run_state_machine_as_test(ends, settings=chosen)


def test_once_faults_stop_the_ends_agree_and_stay_quiet():
    check(BothEnds)


def test_it_finds_the_endless_redialling_when_that_is_put_back(monkeypatch):
    """Two probes of one path; the dialler keeps the first to join, and the listener the higher."""

    class AsReleased(BothEnds):
        confirms_every_link = True

    monkeypatch.setattr(paths.PathMachine, "_waits_for_pair", lambda self, wanted: False)
    monkeypatch.setattr(paths.PathMachine, "_abort_twins", lambda self, path: None)
    with pytest.raises(AssertionError, match="never stop redialling"):
        check(AsReleased, phases=[Phase.generate], report_multiple_bugs=False)


def test_the_dialler_s_choice_alone_prevents_that(monkeypatch):
    monkeypatch.setattr(paths.PathMachine, "_waits_for_pair", lambda self, wanted: False)
    monkeypatch.setattr(paths.PathMachine, "_abort_twins", lambda self, path: None)
    check(BothEnds, 100)


def test_it_finds_a_lost_drain_when_that_is_put_back():
    class AsReleased(BothEnds):
        keeps_early_drains = False

    with pytest.raises(AssertionError, match="a drain was lost"):
        check(AsReleased, phases=[Phase.generate], report_multiple_bugs=False)
