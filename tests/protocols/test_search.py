"""The search for pairs that work, on hosts with many cards. A wrong pair gets no answer."""

import math
import random
from dataclasses import replace

import pytest

from messenger.protocols import paths
from messenger.protocols.endpoint import Endpoint
from messenger.protocols.errors import Reason
from messenger.protocols.offer import Offer
from messenger.protocols.paths.guesses import order_guesses
from messenger.protocols.paths.machine import MAX_RAILS

from .test_paths import Pair, ranked, tcp

CARDS = range(16)


def row(host, card, vlan=None, kind="roce2"):
    """Nothing in its names or addresses tells where it is cabled."""
    name, address = f"mlx5_{card}", f"172.{16 + host}.{vlan or 0}.{card + 1}"
    end = Endpoint(kind, address, 8, f"h{host}e{card}", vlan, device=name, port=1, mtu=4096)
    return replace(end, group=f"{name}:1")


def infiniband(host, card):
    end = row(host, card, kind="ib")
    return replace(end, address=f"fe80::{host}:{card + 1}", prefix=64, netdev=None, pkey=0xFFFF)


def hosts(ours=16, theirs=16, make=row, vlans=None):
    def rows(host, card):
        return [make(host, card, vlan) for vlan in vlans] if vlans else [make(host, card)]

    return tuple(
        Offer((*(end for card in range(count) for end in rows(host, card)), tcp(host)))
        for host, count in ((1, ours), (2, theirs))
    )


def card_of(end):
    return int(end.device.removeprefix("mlx5_"))


class Cabled(Pair):
    """Our card n reaches only the peer's `cables[n]`, and only by the rows that `passes`."""

    def __init__(self, cables, offers=None, passes=lambda path: True, **options):
        self.cables, self.passes, self.most_at_once = dict(cables), passes, 0
        self._open = set()
        super().__init__(offers=offers or hosts(), **options)

    def works(self, path):
        if not path.local.on_port:
            return True
        return self.cables.get(card_of(path.local)) == card_of(path.remote) and self.passes(path)

    def _do(self, machine, action):
        if isinstance(action, paths.StartProbe):
            self._open.add(action.number)
            self.most_at_once = max(self.most_at_once, len(self._open) + len(self.rails()))
        super()._do(machine, action)

    def _shake_hands(self, number):
        if number in self._open:
            super()._shake_hands(number)

    def _fail(self, number, reason):
        self._open.discard(number)
        super()._fail(number, reason)

    def join(self, number, path, mtu):
        self._open.discard(number)
        self.a.on_joined(number, path, mtu, self.now)
        if number in self.a.table.rails():
            self.b.on_joined(number, path.reversed(), mtu, self.now)

    def joined(self):
        rails = (entry.path for entry in self.a.table.rails().values())
        return {card_of(p.local): card_of(p.remote) for p in rails if p.local.on_port}

    def time_to_find(self, limit=120):
        while self.joined() != self.cables:
            assert self.now < limit, f"only {self.joined()}"
            self.run(0.25)
        assert self.most_at_once <= MAX_RAILS
        return self.now

    def probes(self, since=0):
        return sum(isinstance(a, paths.StartProbe) for at, a in self.actions[self.a] if at >= since)


def shuffled(seed):
    return dict(enumerate(random.Random(seed).sample(CARDS, 16)))


REVERSED = {n: 15 - n for n in CARDS}
PATTERNS = {
    "reversed": REVERSED,
    "rotated": {n: (n + 5) % 16 for n in CARDS},
    "swapped in pairs": {n: n ^ 1 for n in CARDS},
    "swapped in fours": {n: n ^ 4 for n in CARDS},
}


def next_guesses(offers, worked):
    listed, _ = ranked(*offers)
    taken = {claim for path in worked for claim in path.claims}
    return [listed[n] for n in order_guesses(listed, bytes(len(listed)), taken, worked, 14)]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_regular_cabling_is_inferred_from_two_pairs_that_work(name):
    cables = PATTERNS[name]
    worked = [paths.Path(row(1, n), row(2, cables[n])) for n in (2, 7)]
    guesses = next_guesses(hosts(), [*worked, paths.Path(tcp(1), tcp(2))])
    assert all(card_of(path.remote) == cables[card_of(path.local)] for path in guesses)


def test_cards_that_carry_tcp_are_tried_first_for_rdma():
    def plain(host, card):
        return replace(row(host, card), kind="tcp", device=None, port=None, group=f"tcp/{card}")

    offers = [Offer(tuple(f(h, n) for n in CARDS for f in (row, plain))) for h in (1, 2)]
    guess, *_ = next_guesses(offers, [paths.Path(plain(1, 3), plain(2, 11))])
    assert (guess.local, guess.remote) == (row(1, 3), row(2, 11))


@pytest.mark.parametrize("make", [row, infiniband])
def test_sixteen_rails_in_reverse_come_up_and_then_all_is_quiet(make):
    pair = Cabled(REVERSED, hosts(make=make))
    assert pair.time_to_find() < 2
    assert pair.run(10).a.deadline == math.inf


@pytest.mark.parametrize("seed", range(4))
def test_any_cabling_is_found_and_only_the_rails_are_shown(seed):
    pair = Cabled(shuffled(seed))
    assert pair.time_to_find() < 10
    for machine in pair.run(10).a, pair.b:
        shown = machine.table.notable(machine.ranked.is_unlikely)
        assert shown == list(machine.table.rails().values())


@pytest.mark.parametrize("make", [row, infiniband])
@pytest.mark.parametrize("card", [1, 9, 15])
def test_one_port_finds_its_fabric_among_sixteen(card, make):
    assert Cabled({0: card}, hosts(1, 16, make)).time_to_find() < 2
    assert Cabled({card: 0}, hosts(16, 1, make)).time_to_find() < 2


def test_the_one_pair_that_works_is_found_among_a_thousand():
    def passes(path):
        return (path.local.vlan, path.remote.vlan) == (2, 1)

    Cabled({13: 6}, hosts(vlans=[1, 2]), passes).time_to_find(limit=200)


def test_the_rows_that_pass_on_one_card_are_tried_first_on_the_others():
    offers = hosts(vlans=range(1, 5))
    pair = Cabled(REVERSED, offers, lambda path: path.local.vlan == path.remote.vlan == 3)
    while not pair.joined():
        pair.run(0.25)
    first = pair.now
    assert pair.time_to_find() < first + 6


def test_other_rows_between_the_likeliest_ports_do_not_wait_for_all_other_ports():
    offers = hosts(vlans=[1, 2])
    pair = Cabled({n: n for n in CARDS}, offers, lambda p: p.local.vlan == p.remote.vlan == 2)
    assert pair.time_to_find() < 2


@pytest.mark.parametrize("count", [1, 16])
def test_a_first_choice_that_fails_by_chance_does_not_wait_for_the_whole_search(count):
    offers = hosts(count, count, vlans=range(1, 31 if count == 1 else 3))
    pair = Cabled({}, offers, lambda path: path.local.vlan == path.remote.vlan == 1).run(2)
    pair.cables = {n: n for n in range(count)}
    assert pair.time_to_find() < 20


def test_a_guess_that_loses_large_packets_joins_with_a_smaller_mtu():
    pair = Cabled({0: 2}, hosts(1, 4))
    pair.mtu = 1024
    pair.time_to_find(limit=20)
    assert [each.mtu for each in pair.a.table.rails().values()] == [None, 1024]


def test_a_rail_that_was_found_returns_with_one_probe():
    pair = Cabled(shuffled(0))
    pair.time_to_find()
    pair.run(30)
    for end, number in pair.rails().items():
        if end.on_port:
            pair.lose(number)
    lost = pair.now
    assert pair.time_to_find() < lost + 0.5
    assert pair.probes(since=lost) <= 2 * 16  # the first choices have another chance too


def test_tcp_rails_are_found_too_and_are_redialled_first_once_every_rail_is_lost():
    def plain(host, card):
        return replace(row(host, card), kind="tcp", port=None, mtu=1500)

    class OnTcp(Cabled):
        def works(self, path):
            return bool(path.local.device and path.remote.device) and (
                self.cables[card_of(path.local)] == card_of(path.remote)
            )

    pair = OnTcp(shuffled(2), hosts(make=plain)).run(15)
    found = pair.rails()
    assert len(found) == 17
    for number in found.values():
        pair.lose(number)
    assert pair.run(1).rails().keys() == found.keys() - {tcp(1)}


def test_offers_that_keep_changing_do_not_restart_the_search():
    ours, theirs = hosts(8, 8, vlans=[1, 2])
    pair = Cabled({7: 2}, (ours, theirs), lambda p: (p.local.vlan, p.remote.vlan) == (2, 1))
    while not pair.joined():
        assert pair.now < 100
        pair.b.on_host_changed(replace(theirs, name=str(pair.now)), pair.now, {})
        pair.run(3)


@pytest.mark.parametrize("churn", [False, True])
def test_hosts_whose_pairs_never_work_are_probed_seldom_but_not_given_up(churn):
    pair = Cabled({}, hosts(4, 4))
    for _ in range(1200):
        if churn:
            pair.b.on_host_changed(pair.b.ours, pair.now, {})
        pair.run(1)
    assert pair.probes(since=600) < (300 if churn else 150)
    pair.cables = {n: 3 - n for n in range(4)}
    pair.time_to_find(limit=pair.now + 12 * 15)


def test_a_lack_of_memory_starts_no_search():
    class Starved(Cabled):
        def _shake_hands(self, number):
            self._fail(number, Reason("memlock", ""))

    pair = Starved(REVERSED).run(30)
    guesses = [a for a in pair.seen(paths.StartProbe) if pair.a.ranked.is_unlikely(a.path)]
    assert not guesses and 16 < pair.probes() <= 4 * 16


def test_the_next_connection_makes_one_probe_for_each_rail():
    memory = paths.PathMemory()
    Cabled(shuffled(1), memory=memory).time_to_find()
    again = Cabled(shuffled(1), memory=memory).run(0.01)
    assert again.joined() == again.cables and again.run(10).probes() == 16


def test_a_stale_memory_costs_only_time():
    memory = paths.PathMemory()
    for cables in shuffled(1), REVERSED, {n: n for n in CARDS}:
        Cabled(cables, memory=memory).time_to_find(limit=15)
    assert Cabled(cables, memory=memory).run(10).probes() == 16


def test_a_memory_never_costs_a_better_rail():
    memory = paths.PathMemory()
    offers = tuple(Offer((row(h, 0), row(h, 0, kind="roce1"), tcp(h))) for h in (1, 2))
    Cabled({0: 0}, offers, lambda path: path.local.roce == 1, memory=memory).time_to_find()
    assert row(1, 0) in Cabled({0: 0}, offers, memory=memory).run(5).rails()


def test_a_memory_never_costs_a_rail():
    class Mended(Cabled):
        def works(self, path):
            return (card_of(path.local), card_of(path.remote)) != (1, 0)

    memory, (ours, theirs) = paths.PathMemory(), hosts(2, 2)
    # Our second card is in a subnet with the peer's second only.
    ours = replace(ours, endpoints=(row(1, 0), replace(row(1, 1), kind="roce1"), tcp(1)))
    theirs = replace(theirs, endpoints=(*theirs.endpoints, row(2, 1, kind="roce1")))
    Cabled({0: 1}, (ours, theirs), memory=memory).time_to_find()
    assert Mended({}, (ours, theirs), memory=memory).run(5).joined() == {0: 0, 1: 1}


def test_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(paths.memory, "_MAX_REMEMBERED", 4)
    memory, (listed, _) = paths.PathMemory(), ranked(*hosts())
    for card in CARDS:
        memory.remember(paths.Path(row(1, card), row(2, 15 - card)))
    assert sorted(card_of(path.local) for path in memory.recall(listed)) == [12, 13, 14, 15]
