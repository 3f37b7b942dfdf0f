"""Fault schedules, and the base class for state machines."""

import signal

import pytest
import trio
from hypothesis import Phase, find, given, settings
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

import messenger
from messenger.testing import Fabric, Fault, Stuck, strategies
from messenger.testing._faults import KINDS
from messenger.testing.stateful import FabricMachine

from .rig import answers, dial, echo, said

HOSTS = ["a", "b", "c"]


def sample(count, hosts=HOSTS, **options):
    found = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(strategies.fault_schedules(hosts, **options))
    def collect(faults):
        found.append(faults)

    collect()
    return found


def test_over_half_of_the_default_schedules_cut_a_host_off_and_none_stops_one():
    schedules = sample(500)
    bite = [
        any(f.kind == "partition" and f.lasting >= 2 and not f.one_way for f in faults)
        for faults in schedules
    ]
    assert sum(bite) > len(bite) / 2
    assert {f.kind for faults in schedules for f in faults} == set(strategies.NETWORK_FAULTS)
    assert not {"crash", "pause", "restart"} & set(strategies.NETWORK_FAULTS)


@pytest.mark.parametrize(
    ("hosts", "options"),
    [
        (list("abcde"), {"kinds": KINDS, "seconds": 2.5, "max_faults": 5}),
        (["a"], {"kinds": ["partition", "cut"], "cards": 1}),
        (["a", "b"], {"kinds": ["restart"], "seconds": 0}),
        (HOSTS, {"max_faults": 0}),
        ("ab", {}),  # as release 1 took them
    ],
)
def test_every_schedule_can_be_played_and_has_healed_in_time(hosts, options):
    async def main(faults):
        await fabric.play(faults)
        return trio.current_time()

    for faults in sample(100, hosts, **options):
        fabric = Fabric(networks=["tcp"] * options.get("cards", 3))
        for name in hosts:
            fabric.host(name)
        assert fabric.run(main, faults) <= options.get("seconds", 5) + 1e-9
        assert len(faults) <= options.get("max_faults", 8)
        assert {each.kind for each in faults} <= set(options.get("kinds", KINDS))
        for host in map(fabric.host, hosts):
            assert not (host._boot.is_over or host._loop.is_paused or host._nics[0].cut_off_from)


def test_partitions_come_in_every_shape():
    faults = [f for each in sample(300, list("abcde"), kinds=["partition"]) for f in each]
    assert any(f.one_way for f in faults) and any(not f.apart_from for f in faults)
    assert any(len(f.beside) == 1 and len(f.apart_from) == 3 for f in faults)
    assert any(not f.beside and len(f.apart_from) == 1 for f in faults)


@pytest.mark.parametrize("kind", ["partition", "crash"])
def test_a_schedule_shrinks_to_the_fewest_and_shortest_faults(kind):
    def is_bad(faults):
        return any(f.kind == kind and f.host == "b" and f.lasting >= 1 for f in faults)

    (fault,) = find(strategies.fault_schedules(HOSTS, kinds=KINDS), is_bad)
    assert fault == Fault(0, kind, "b", lasting=fault.lasting) and fault.lasting < 1.1


@pytest.mark.parametrize(
    "options", [{"hosts": [1]}, {"hosts": []}, {"kinds": ["flood"]}, {"kinds": "crash"}], ids=str
)
def test_wrong_arguments_are_refused(options):
    with pytest.raises(messenger.ConfigError, match="is a list of"):
        strategies.fault_schedules(**{"hosts": HOSTS} | options)


class Counter(FabricMachine):
    """A count that a host keeps on its disk."""

    syncs = True

    def __init__(self):
        super().__init__(Fabric(), ["a"], kinds=["crash", "pause", "partition"])
        self.host, self.count = self.fabric.host("a"), 0
        self.host.start(echo)

    @rule()
    def add(self):
        self.host.disk["count"] = b"%d" % (self.count + 1)
        if self.syncs:
            self.run(self.host.disk.sync)
        self.count += 1

    @invariant()
    def nothing_is_lost(self):
        assert int(self.host.disk.get("count", 0)) == self.count

    async def after_healing(self):
        async with self.fabric.host("client").open_messenger("client") as m:
            assert await answers(await dial(m, "a"))


def explore(machine):
    run_state_machine_as_test(machine, settings=settings(max_examples=50, stateful_step_count=10))


def test_a_sound_machine_passes_and_heals_at_the_end():
    class Watched(Counter):
        async def after_healing(self):
            await super().after_healing()
            lines.extend(said(self.fabric))

    lines = []
    explore(Watched)
    assert {"a crashes", "a pauses", "client receives from a on echo: 'ping'"} <= set(lines)
    assert lines.count("a crashes") == lines.count("a boots") and not trio.lowlevel.in_trio_run()


def test_a_machine_shrinks_a_failure_and_tells_its_story():
    class Careless(Counter):
        syncs = False

    with pytest.raises(AssertionError) as caught:
        explore(Careless)
    notes = "\n".join(caught.value.__notes__)
    assert notes.count("state.add()") == notes.count("state.inflict(") == 1
    assert "a loses unsynced changes to 'count'" in notes and not trio.lowlevel.in_trio_run()


def test_a_machine_s_time_passes_only_in_its_calls_and_their_errors_are_the_rule_s():
    async def wrong():
        raise KeyError

    machine = Counter()
    machine.inflict(Fault(0, "crash", "a", lasting=2))
    machine.wait(1)
    with pytest.raises(KeyError):
        machine.run(wrong)
    assert trio.current_time() == 1 and "a boots" not in said(machine.fabric)
    machine.teardown()
    assert "a boots" in said(machine.fabric)


def test_a_machine_that_makes_no_progress_after_healing_is_stuck():
    class Idle(Counter):
        async def after_healing(self):
            await trio.sleep(1000)

    with pytest.raises(Stuck, match="in after_healing"):
        Idle().teardown()
    assert not trio.lowlevel.in_trio_run()


def test_a_program_s_exception_is_raised_in_the_rule_that_runs():
    async def program(host):
        await trio.sleep(1)
        raise KeyError("mine")

    Counter().wait(1)  # and is never torn down
    machine = Counter()
    machine.host.start(program)
    with pytest.raises(KeyError, match="mine"):
        machine.wait(2)
    machine.teardown()
    assert not trio.lowlevel.in_trio_run()


def test_ctrl_c_stops_a_rule_at_once():
    machine = Counter()
    machine.wait(1)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    machine.teardown()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
