"""Both ends' path machines, back to back, with no I/O and no clock."""

import heapq
import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger.fabric.pairing import rank
from messenger.protocols import control, paths
from messenger.protocols.endpoint import Endpoint
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.offer import Offer
from messenger.protocols.paths import Path, PathMachine, Role
from messenger.transports.traits import RDMA, TCP

from .pair import HELLO

RESET = Reason("link_reset", "")
LATENCY = 0.001


def tcp(host):
    return Endpoint("tcp", f"10.0.0.{host}", 24, "eth0", group="eth0")


def roce(host, card, kind="roce2"):
    name = f"rdma{card}"
    address = f"10.{card}.0.{host}"
    return Endpoint(kind, address, 24, f"eth{card}", device=name, port=1, mtu=4096, group=name)


def offer(host, cards=(1, 2)):
    rows = [roce(host, card, kind) for card in cards for kind in ("roce2", "roce1")]
    return Offer((*rows, tcp(host)))


def ranked(ours, theirs):
    ranking = rank(ours, theirs)
    return paths.PathList(ranking.paths), ranking.reason


def make_machine(role, offers, terms=HELLO, traits=None, chance=lambda: 0.0, memory=None):
    name, traits = "a" if role is Role.DIALLER else "b", traits or {"tcp": TCP, "rdma": RDMA}
    contact = paths.Contact((tcp(2).address, 6800), None)
    return PathMachine(
        role,
        name,
        terms,
        traits,
        ranked,
        offers,
        chance,
        patience=20,
        contact=contact,
        memory=memory,
    )


class Pair:
    """Stands for both drivers and the network. A probe on a `broken` path gets no answer."""

    def __init__(self, terms=HELLO, transports=(TCP, RDMA), broken=(), offers=None, memory=None):
        traits = {each.name: each for each in transports}
        offers = offers or (offer(1), offer(2))
        self.a = make_machine(Role.DIALLER, offers, terms, traits, memory=memory)
        self.b = make_machine(Role.LISTENER, offers[::-1], terms, traits)
        self.broken, self.mtu, self.peer_is_busy = set(broken), 4096, False
        self.now, self._agenda, self._order = 0.0, [], itertools.count()
        self.actions = {self.a: [], self.b: []}
        self._probes, self._accepting = {}, set()
        self.join(1, Path(tcp(1), tcp(2)), None)

    def later(self, function, *args):
        heapq.heappush(self._agenda, (self.now + LATENCY, next(self._order), function, args))

    def run(self, seconds):
        end = self.now + seconds
        self.act()
        while (due := min(self._agenda[0][0] if self._agenda else math.inf, self.a.deadline)) < end:
            self.now = max(self.now, due)
            if self._agenda and self._agenda[0][0] <= self.now:
                _, _, function, args = heapq.heappop(self._agenda)
                function(*args)
            else:
                answered = 0.0 if self.peer_is_busy else self.now
                self.a.tick(self.now, answered if self.a.table.rails() else None)
            self.act()
        self.now = end
        return self

    def act(self):
        for machine in self.a, self.b:
            for action in iter(machine.next_action, None):
                self.actions[machine].append((self.now, action))
                self._do(machine, action)

    def _do(self, machine, action):
        match action:
            case paths.SendControl(message):
                self.later(self._deliver, control.encode(message), machine is self.a)
            case paths.StartProbe(number):
                self._probes[number] = action
                if action.redial:
                    self.a.on_probe_begun(number, self.now)
                if action.mtu:
                    self.a.on_token(number, "token")
                else:
                    self.later(self._shake_hands, number)
            case paths.AcceptLink(number):
                self._accepting.add(number)
                self.b.on_token(number, "token")
            case paths.AnswerProbe(number, Reason() as reason):
                self._fail(number, reason)
            case paths.AnswerProbe(number):
                self.later(self._shake_hands, number)
            case paths.AbortAttempt(number, reason) if machine is self.a:
                self._fail(number, reason)
            case paths.AbortAttempt(number):
                self._end_accepting(number)
            case paths.DropRail(number, reason):
                self.lose(number, reason)

    def _deliver(self, body, from_dialler):
        message = control.decode(body, from_dialler=from_dialler)
        (self.b if from_dialler else self.a).on_control(message, self.now)

    def works(self, path):
        return path.local not in self.broken

    def _shake_hands(self, number):
        order = self._probes[number]
        path = order.path or Path(tcp(1), tcp(2))
        self.a.on_probe_step(number, "probe")
        if self.works(path):
            self.a.on_probe_step(number, "mtu" if order.mtu else "join")
            if (order.mtu or 0) <= self.mtu:
                self._end_accepting(number)
                self.join(number, path, order.mtu)

    def _end_accepting(self, number):
        if number in self._accepting:
            self._accepting.remove(number)
            self.b.on_attempt_ended(number, None)

    def _fail(self, number, reason):
        self.a.on_probe_failed(number, reason, reason, self.now, 1)

    def join(self, number, path, mtu):
        self.a.on_joined(number, path, mtu, self.now)
        if number in self.a.table.rails():
            self.b.on_joined(number, Path(path.remote, path.local), mtu, self.now)

    def lose(self, number, reason=RESET):
        for machine in self.a, self.b:
            machine.on_rail_lost(number, reason, self.now)

    def rails(self):
        """The number of the rail on each of the dialler's endpoints. The ends must agree."""
        ours = {entry.path.local: number for number, entry in self.a.table.rails().items()}
        assert ours == {entry.path.remote: number for number, entry in self.b.table.rails().items()}
        return ours

    def seen(self, kind, machine=None):
        return [each for _, each in self.actions[machine or self.a] if isinstance(each, kind)]

    def probe_times(self, end):
        starts = ((at, a) for at, a in self.actions[self.a] if isinstance(a, paths.StartProbe))
        return [at for at, start in starts if start.path and start.path.local == end]


BEST = {tcp(1), roce(1, 1), roce(1, 2)}


def test_the_best_row_of_each_port_joins_and_then_all_is_quiet():
    pair = Pair().run(1)
    assert set(pair.rails()) == BEST and len(pair.seen(paths.StartProbe)) == 2
    assert pair.a.deadline == pair.b.deadline == math.inf


def test_a_lesser_row_waits_for_a_better_one_and_then_takes_its_port():
    pair = Pair(broken=[roce(1, 1)]).run(10)
    assert set(pair.rails()) == BEST - {roce(1, 1)} | {roce(1, 1, "roce1")}
    assert pair.probe_times(roce(1, 1, "roce1")) == [1.0]
    for machine in pair.a, pair.b:
        assert [each.reason.code for each in machine.table if each.rail is None] == [
            "probe_timeout"
        ]


def test_a_path_that_has_never_worked_is_tried_less_and_less_often():
    pair = Pair(broken=[roce(1, 1), roce(1, 1, "roce1")]).run(600)
    gaps = [later - sooner for sooner, later in itertools.pairwise(pair.probe_times(roce(1, 1)))]
    assert all(b > a - 0.01 for a, b in itertools.pairwise(gaps)) and 30 < gaps[-1] < 36
    pair.broken.clear()
    pair.b.on_host_changed(offer(2), pair.now, {})
    assert len(pair.run(6).rails()) == 3


def test_a_rail_that_flaps_is_held_back_for_longer_each_time():
    pair, waits = Pair().run(1), []
    for _ in range(6):
        pair.lose(pair.rails()[roce(1, 1)])
        lost = pair.now
        while roce(1, 1) not in pair.rails():
            pair.run(0.1)
        waits.append(round(pair.probe_times(roce(1, 1))[-1] - lost))
    assert waits == [0, 0, 1, 2, 4, 8]


def test_a_path_that_loses_large_packets_joins_with_a_smaller_mtu():
    pair = Pair()
    pair.mtu, pair.broken = 1024, {roce(1, card, "roce1") for card in (1, 2)}
    assert set(pair.run(20).rails()) == BEST
    for machine in pair.a, pair.b:
        rdma = [each for each in machine.table.rails().values() if each.path.local.on_port]
        assert {(each.mtu, each.reason.code) for each in rdma} == {(1024, "mtu_reduced")}


def test_a_probe_does_not_time_out_while_the_peer_is_busy():
    pair = Pair(broken=[roce(1, 1), roce(1, 1, "roce1")])
    pair.peer_is_busy = True
    assert not pair.run(60).seen(paths.AbortAttempt) and pair.seen(paths.PingRails)
    pair.peer_is_busy = False
    assert pair.run(5).seen(paths.AbortAttempt)


@pytest.mark.parametrize("known_peer_answers", [True, False])
def test_another_incarnation_is_a_restart_only_if_the_known_one_is_silent(known_peer_answers):
    pair = Pair(broken=[roce(1, 1)]).run(0.5)
    pair.peer_is_busy = not known_peer_answers
    pair.a.on_other_incarnation(2, replace(HELLO, incarnation=2), None, pair.now)
    (outcome,) = pair.run(1.2).seen(paths.AbortAttempt | paths.EndConnection)
    assert outcome.reason.code == ("wrong_peer" if known_peer_answers else "peer_restarted")


def test_a_rail_is_drained_while_either_end_names_it_even_after_it_rejoins():
    def drained(machine):
        return {each.number: each.drained for each in pair.seen(paths.DrainRail, machine)}

    pair = Pair().run(1)
    number = pair.rails()[roce(1, 1)]
    pair.a.on_drains_changed({"rdma1"})
    pair.b.on_drains_changed({"eth1"})
    pair.run(1).a.on_drains_changed(set())
    assert drained(pair.run(1).a) == drained(pair.b) == {number: True}
    pair.lose(number)
    again = pair.run(1).rails()[roce(1, 1)]
    assert drained(pair.a)[again] and drained(pair.b)[again]
    pair.b.on_drains_changed(set())
    assert not drained(pair.run(1).a)[again] and not drained(pair.b)[again]


@pytest.mark.parametrize(
    ("number", "expected"),
    [(9, [paths.DropRail, paths.AddRail]), (0, []), (1, [])],
)
def test_of_two_rails_on_a_path_the_listener_keeps_the_newer(number, expected):
    listener = Pair().run(1).b
    listener.on_joined(number, Path(tcp(2), tcp(1)), None, 1)
    assert [type(action) for action in iter(listener.next_action, None)] == expected


def test_the_listener_refuses_what_it_does_not_offer():
    pair = Pair()
    pair.b.on_host_changed(offer(2, cards=[1]), 0, {})
    assert set(pair.run(5).rails()) == BEST - {roce(1, 2)}
    (refusal,) = (e.answer for e in pair.seen(paths.AnswerProbe) if isinstance(e.answer, Reason))
    assert refusal.code == "not_offered"
    with pytest.raises(ProtocolError):
        pair.b.on_control(control.LinkRequest(9, tcp(1), tcp(2), 4096, None), 5)


@pytest.mark.parametrize(
    ("terms", "tcp_traits", "ranks"),
    [
        (HELLO, TCP, {"tcp": 1, "rdma": 0}),
        (HELLO, replace(TCP, rank=-1), {"tcp": -1, "rdma": 0}),
        (replace(HELLO, require_rdma=True), TCP, {"tcp": None, "rdma": 0}),
        (replace(HELLO, require_rdma=True), replace(TCP, remote_write=True), {"tcp": 1, "rdma": 0}),
    ],
)
def test_a_rail_s_rank_comes_from_its_traits_and_not_its_name(terms, tcp_traits, ranks):
    pair = Pair(terms, [tcp_traits, RDMA]).run(1)
    assert {each.path.transport: each.rank for each in pair.seen(paths.AddRail)} == ranks


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["lose", "break", "heal"]),
            st.sampled_from(offer(1).endpoints),
            st.sampled_from([0, LATENCY, 3 * LATENCY, 0.3, 5]),
        ),
        max_size=12,
    )
)
def test_once_faults_stop_every_port_has_one_rail_and_all_is_quiet(faults):
    pair = Pair()
    for fault, end, pause in faults:
        if fault == "heal":
            pair.broken.discard(end)
        elif number := pair.rails().get(end):
            pair.lose(number)
        if fault == "break":
            pair.broken.add(end)
        pair.run(pause)
    pair.broken.clear()
    assert sorted(end.group for end in pair.run(120).rails()) == ["eth0", "rdma1", "rdma2"]
    assert pair.a.deadline == math.inf
