"""A state machine over two real messengers: once, whole, in order, bounded, and live."""

from contextlib import asynccontextmanager

import pytest
import trio
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

from messenger.protocols.connection import core, inbound, sequence
from messenger.protocols.frames import OVERHEAD
from messenger.testing import Fabric

from .machines import CHECKPOINTS, FAULTS, SteppedMachine, cancel_after
from .support import KIB, connected, noise, rails

pytestmark = pytest.mark.hypothesis
WINDOW = 400 * KIB
SIZES = st.sampled_from([0, 100, 60 * KIB, 300 * KIB, 2 * WINDOW])
FLOWS = st.integers(0, 3)  # two channels, each way
CARDS = st.tuples(st.sampled_from("ab"), st.integers(0, 1))


def halves(channel):
    return channel._core._held[channel._end.number]


class Delivery(SteppedMachine):
    def __init__(self):
        super().__init__()
        self.expected = [[] for _ in range(4)]
        self.numbered = 0
        self.begin(Fabric(networks=["tcp", "rdma"], bandwidth=50e6), self._connect())

    @asynccontextmanager
    async def _connect(self):
        async with connected(self.fabric, window=WINDOW, reconnect_timeout=1e6) as link:
            p, q = await link.ba.open_channel("second"), await link.ab.accept_channel()
            self.link, self.ends = link, [(link.x, link.y), (link.y, link.x), (p, q), (q, p)]
            yield

    def attempt(self, checkpoints, call, *args):
        """Give up after that many turns of the scheduler, or else after a moment."""
        done = []

        async def main():
            async with trio.open_nursery() as nursery:
                with trio.move_on_after(0.03) as scope:
                    cancel_after(checkpoints, scope.cancel, nursery)
                    done.append(await call(*args))

        self.run(main)
        return done

    @rule(flow=FLOWS, size=SIZES, checkpoints=CHECKPOINTS)
    def try_to_send(self, flow, size, checkpoints):
        self.send(flow, size, checkpoints)

    def send(self, flow, size, checkpoints=None):
        self.numbered += 1
        message = noise(size, self.numbered)
        if done := self.attempt(checkpoints, self.ends[flow][0].send, bytearray(message)):
            self.expected[flow].append(message)
        return bool(done)

    @rule(flow=FLOWS)
    def fill_the_window(self, flow):
        while self.send(flow, 60 * KIB):
            assert sum(len(m) for m in self.expected[flow] if len(m) < WINDOW) <= WINDOW

    @rule(flow=FLOWS, checkpoints=CHECKPOINTS, into=st.booleans())
    def receive(self, flow, checkpoints=None, into=False):
        receiver, buffer = self.ends[flow][1], bytearray(2 * WINDOW)
        call = (receiver.receive_into, buffer) if into else (receiver.receive,)
        for result in self.attempt(checkpoints, *call):
            self.check(flow, buffer[:result] if into else result)

    def check(self, flow, message):
        same = self.expected[flow] and message == self.expected[flow].pop(0)
        assert same, "a message was repeated, damaged or out of order"

    @rule(card=CARDS, kind=FAULTS)
    def fault(self, card, kind):
        self.inflict(card, kind)

    @rule(seconds=st.sampled_from([0.001, 0.3, 1.5, 4]))
    def wait(self, seconds):
        self.run(trio.sleep, seconds)

    @invariant()
    def memory_is_bounded(self):
        for expected, (sender, receiver) in zip(self.expected, self.ends, strict=True):
            sizes = [len(message) + OVERHEAD for message in expected]
            assert sum(size for size in sizes if size <= WINDOW) <= WINDOW
            held = [getattr(item, "views", None) for item in halves(receiver).inbound.inbox]
            assert sum(len(views[0]) > WINDOW for views in held if views) <= 1
            assert sum(each.oversize for each in halves(sender).outbound._outgoing.values()) <= 1

    async def _heal_and_drain(self):
        self.fabric.heal()
        with trio.fail_after(40):
            for flow, (sender, receiver) in enumerate(self.ends):
                while self.expected[flow]:
                    self.check(flow, await receiver.receive())
                await sender.send(last := bytes(WINDOW - OVERHEAD))  # needs all credit back
                await sender.flush()
                self.expected[flow].append(last)
                self.check(flow, await receiver.receive())

    def teardown(self):
        self.finish(self._heal_and_drain)


def explore(**options):
    run_state_machine_as_test(
        Delivery, settings=settings(max_examples=100, stateful_step_count=25, **options)
    )


def test_delivery_holds_whatever_happens():
    explore()


def forget_duplicates(self, number, unit, body, admit=sequence.Sequencer.admit):
    if number > self.delivered:
        return admit(self, number, unit, body)
    self.delivered -= 1  # which `advance` undoes
    return True


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("owner", "name", "sabotage"),
    [
        (sequence.Sequencer, "admit", forget_duplicates),
        (core.ConnectionCore, "_requeue", lambda self, rail: None),
        (inbound.Inbound, "give_credit", lambda self: None),
    ],
    ids=["duplicate detection", "replay", "credit return"],
)
def test_it_has_teeth(monkeypatch, owner, name, sabotage):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises((AssertionError, trio.TooSlowError, trio.BrokenResourceError)):
        explore(phases=[Phase.generate], report_multiple_bugs=False)


# The stories below must be covered, so they are not left to chance.


@pytest.fixture
def machine():
    machine = Delivery()
    yield machine
    machine.memory_is_bounded()
    machine.teardown()


def test_both_windows_full_through_a_reset(machine):
    machine.fill_the_window(0)
    machine.fill_the_window(1)
    for card in 0, 1:
        machine.fault(("a", card), "reset")
    assert not machine.send(0, 60 * KIB)


def test_a_stalled_channel_beside_a_live_one(machine):
    machine.fill_the_window(0)
    for _ in range(10):
        assert machine.send(3, 300 * KIB)
        machine.receive(3)
    assert not machine.expected[3]


def test_a_stale_reconnect_that_arrives_after_a_newer_one(machine):
    for card in 0, 1:
        machine.fault(("b", card), "reset")
    machine.send(0, 100)
    machine.wait(0.00235)  # both redials have sent their requests
    machine.fault(("b", 0), "stall")
    machine.wait(4)
    assert rails(machine.link.ab, "rdma", "active")
    machine.send(0, 100)
    machine.fault(("b", 0), "heal")
    machine.wait(4)
    assert not rails(machine.link.ab, state="down")


def test_data_dropped_after_its_send_completed(machine):
    machine.fault(("a", 1), "out")
    assert machine.send(0, 100) and machine.send(0, 300 * KIB)
    machine.fault(("a", 1), "reset")


def test_a_lost_last_acknowledgement(machine):
    machine.fault(("a", 1), "in")
    machine.send(0, 100)
    machine.receive(0)
    assert not machine.expected[0] and machine.link.x.statistics().acknowledged == 0
    machine.fault(("a", 1), "reset")
    machine.run(machine.link.x.flush)


@pytest.mark.parametrize("size", [100, 300 * KIB, 2 * WINDOW])
def test_cancellation_at_every_checkpoint(machine, size):
    for checkpoints in range(12):
        machine.send(0, size, checkpoints)
        machine.receive(0, checkpoints, into=checkpoints % 2)
        machine.wait(0.001)
