"""A state machine over replicas and a client: whatever fails, no call runs twice unless it may."""

from contextlib import asynccontextmanager

import pytest
import trio
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

from messenger import rpc
from messenger.testing import Fabric

from ..machines import CHECKPOINTS, FAULTS, SteppedMachine, cancel_after
from .cluster import open_cluster

pytestmark = pytest.mark.hypothesis
REPLICAS = st.sampled_from("ab")
SECONDS = st.sampled_from([0, 0.0005, 0.002, 0.01, 0.3, 1.5])
PADDING = st.sampled_from([0, 0, 50_000, 100_000, 1_200_000])


class Replicas(SteppedMachine):
    def __init__(self):
        super().__init__()
        self.kinds, self.fates, self.open, self.stopping = [], {}, 0, set()
        self.begin(Fabric(networks=["tcp"], latency=0.001, bandwidth=100e6), self._open())

    @asynccontextmanager
    async def _open(self):
        options = {"reconnect_timeout": 3, "connect_timeout": 3, "close_timeout": 3}
        async with open_cluster(self.fabric, "ab", started="", **options) as self.cluster:
            for name in "ab":
                await self.cluster.start(name, max_concurrency=2)
            await trio.sleep(1)
            yield

    def spawn(self, function, *args):
        async def start():
            self.cluster.nursery.start_soon(function, *args)

        self.run(start)

    async def _call(self, name, kind, seconds, padding, checkpoints):
        client, args = self.cluster.client, (name, seconds, bytes(padding))
        try:
            with trio.CancelScope() as scope:
                cancel_after(checkpoints, scope.cancel, self.cluster.nursery)
                if kind == "notify":
                    await client.notify("write", *args)
                elif kind == "stream":
                    async for _ in self.cluster.ledger.follow(name, 2, seconds):
                        pass
                elif kind == "dump":
                    await self.cluster.ledger.dump(name, padding)
                else:
                    await client.call(kind, *args)
                self.fates[name] = "sent" if kind == "notify" else "answered"
        except rpc.CallLost as error:
            self.fates[name] = "in doubt" if error.may_have_run else "never ran"
        finally:
            self.open -= 1

    @rule(
        kind=st.sampled_from(["write", "write", "read", "notify", "stream", "dump"]),
        count=st.integers(1, 6),
        seconds=SECONDS,
        padding=PADDING,
        checkpoints=st.none() | CHECKPOINTS,
        pause=SECONDS,
    )
    def call(self, kind, count, seconds, padding, checkpoints, pause):
        for _ in range(count):
            self.kinds.append(kind)
            self.open += 1
            self.spawn(self._call, len(self.kinds) - 1, kind, seconds, padding, checkpoints)
        self.wait(min(pause, 0.01))

    @rule(seconds=SECONDS)
    def wait(self, seconds):
        self.run(trio.sleep, seconds)

    @rule(host=st.sampled_from(["a", "b", "client"]), kind=FAULTS)
    def fault(self, host, kind):
        self.inflict((host, 0), kind)

    @rule(name=REPLICAS, how=st.sampled_from(["kill", "cut_power", "stop"]), seconds=SECONDS)
    def restart(self, name, how, seconds):
        async def restart():
            await getattr(self.cluster, how)(name, *[seconds] * (how == "stop"))
            await trio.sleep(seconds)
            await self.cluster.start(name, max_concurrency=2)
            self.stopping.remove(name)

        if name not in self.stopping:
            self.stopping.add(name)
            self.spawn(restart)

    @invariant()
    def each_call_ran_as_often_as_its_caller_was_told(self):
        for name, kind in enumerate(self.kinds):
            runs, fate = len(self.cluster.runs.get(name, ())), self.fates.get(name)
            assert runs <= (4 if kind == "read" else 1), (name, kind)
            assert fate != "never ran" or not runs, (name, kind)
            assert fate != "answered" or runs, (name, kind)

    async def _recover(self):
        self.fabric.heal()
        for _ in range(300):
            if not self.open and not self.stopping:
                break
            await trio.sleep(0.5)
        await trio.sleep(5)  # for whatever was still on its way
        assert not self.open, "a call hangs"
        self.each_call_ran_as_often_as_its_caller_was_told()
        assert {await self.cluster.ledger.write(-1) for _ in range(2)} == {"a", "b"}
        assert not any(table.count_open() for table in self.cluster.client._router.tables)

    def teardown(self):
        self.finish(self._recover)


def explore(examples):
    options = settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate])
    run_state_machine_as_test(Replicas, settings=options)


def test_no_call_runs_twice_unless_it_is_idempotent():
    explore(30)


def test_the_machine_finds_a_client_that_repeats_whatever_is_lost(monkeypatch):
    monkeypatch.setattr(rpc.CallLost, "may_have_run", False)
    with pytest.raises((AssertionError, ExceptionGroup)):
        explore(30)
