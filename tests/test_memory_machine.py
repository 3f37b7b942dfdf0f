"""A state machine over two real messengers, for the five promises of shared memory.

1. When `read` or `write` returns, every byte is in place, and a later message finds it so.
2. Once it has raised or been cancelled, it never touches the caller's memory.
3. Once a share has ended, the peer never touches the region, and gets AccessError.
4. A repeat never overwrites a later write, and a read never returns bytes from after the share.
5. The transport makes no difference.

Memory is arrays of words, each of which says which write made it and where it belongs. Memory that
has been given back is filled with poison at once, which must neither change nor travel.
"""

from collections import Counter
from contextlib import asynccontextmanager

import numpy as np
import pytest
import trio
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

import messenger
from messenger._api import sharing
from messenger._driver.connection import CARD_GRACE
from messenger._driver.jobs import JobDriver
from messenger._runtime.tasks import open_background
from messenger.protocols.connection import JobEnded
from messenger.protocols.connection.transfers import MAX_PIECES, TransferTable
from messenger.testing import Fabric
from messenger.testing._queue_pair import SimulatedPin

from .machines import CHECKPOINTS, FAULTS, KINDS, SteppedMachine, cancel_after
from .support import KIB, SECRET, connected

pytestmark = pytest.mark.hypothesis
TRANSPORTS = {
    "windows": {},
    "no windows": {},
    "tcp": {"rdma": "off"},
    "encrypted": {"secret": SECRET},
}
WORD, POISON, UNREAD = 8, -1, -2
LANE = 1152 * KIB // WORD
"""The words of a pool on which transfers take turns, so that the model knows which is later."""
SHAPES = {  # how many pieces, of how many words, and how far apart they are in the pool
    "pages": (6, 32 * KIB // WORD, 64 * KIB // WORD),
    "one block": (1, LANE, LANE),  # enough to be pinned, and to fill a link
    "three parts": (2 * MAX_PIECES + 1, 4, 32),
    "lent and not": (MAX_PIECES + 1, 4, 8),
    "a word": (1, 1, 1),
}
SIDES, LANES = st.sampled_from("ab"), st.integers(0, 1)
CARDS = st.tuples(SIDES, st.sampled_from([1, 2, 0]))
CALLS = ["write", "read"]
SOON = [0, 60e-6, 120e-6, 0.001, 0.005, 0.02]  # the latency is 50 µs
LATER = [0.001, 0.03, 0.3, 1.5, 4]
MOMENTS = st.sampled_from(SOON)


def layout(shape, lane):
    """Where each piece starts in the pool, its size, and every word of them all."""
    count, size, step = SHAPES[shape]
    starts, sizes = np.arange(count)[::-1] * step, np.full(count, size)
    if shape == "lent and not":
        starts[-1], sizes[-1] = LANE // 8, LANE - LANE // 8
    starts += lane * LANE
    local = np.cumsum(sizes) - sizes
    return starts, local, sizes, np.repeat(starts - local, sizes) + np.arange(sizes.sum())


LAYOUTS = {(shape, lane): layout(shape, lane) for shape in SHAPES for lane in (0, 1)}


class Pool:
    """The memory of one share, and what it should hold."""

    def __init__(self):
        self.words = np.arange(2 * LANE)
        self.expected = self.words.copy()
        self.in_doubt = np.zeros(2 * LANE, bool)
        """Where a write is under way or has failed, and none has succeeded since."""
        self.stop, self.has_ended = trio.Event(), False
        self.remote = None

    def check(self):
        assert self.words.min() >= 0, "poison reached the peer"
        is_right = ((self.words == self.expected) | self.in_doubt).all()
        assert is_right, "a later write was overwritten, or one strayed"


class Memory(SteppedMachine):
    def __init__(self, transport, seed=0):
        super().__init__()
        self.pools = []
        self.shared, self.known = {}, {}  # each side's own pool, and the peer's latest that it has
        self.locks = {(side, lane): trio.Lock() for side in "ab" for lane in (0, 1)}
        self.cancels = {}
        self.poisoned, self.errors, self.outcomes = [], [], Counter()
        self.writes = self.busy = 0
        self.had_fault = False
        self.begin(Fabric(seed, bandwidth=50e6), self._connect(transport))

    @asynccontextmanager
    async def _connect(self, transport):
        for card in (*self.fabric.host("a").cards, *self.fabric.host("b").cards):
            card._nic.has_windows = transport != "no windows"
        options = TRANSPORTS[transport] | {"reconnect_timeout": 1e6}
        async with connected(self.fabric, **options) as link, open_background() as self.nursery:
            self.ends = {"a": (link.a, link.ab, link.x), "b": (link.b, link.ba, link.y)}
            await trio.sleep(0.1)
            for side in "ab":
                for task in self._keep_sharing, self._keep_receiving, self._watch_rails:
                    self.spawn(task, side)
            yield

    def spawn(self, task, *args):
        async def run():
            try:
                await task(*args)
            except Exception as error:
                self.errors.append(error)

        self.nursery.start_soon(run)

    def poison(self, words):
        words[:] = POISON
        self.poisoned.append(words)

    async def _keep_sharing(self, side):
        m, connection, channel = self.ends[side]
        while True:
            self.pools.append(pool := Pool())
            self.shared[side] = pool
            with m.register(pool.words) as region:
                async with connection.share(region, "rw") as handle:
                    await channel.send(["shared", self.pools.index(pool), handle])
                    await pool.stop.wait()
                    began = trio.current_time()
            assert trio.current_time() <= began + CARD_GRACE, "a share was slow to end"
            words, pool.words, pool.has_ended = pool.words, pool.words.copy(), True
            self.poison(words)
            pool.check()

    async def _keep_receiving(self, side):
        async for kind, number, detail in self.ends[side][2]:
            pool = self.pools[number]
            if kind == "shared":
                pool.remote, self.known[side] = detail, pool
            else:
                shape, lane, write = detail
                found = pool.words[LAYOUTS[shape, lane][3]].min() >> 32
                assert found >= write, "a message overtook a write"

    async def _watch_rails(self, side):
        async for event in self.ends[side][1].rail_events():
            assert self.had_fault, f"a rail changed with no fault: {event}"

    async def _transfer(self, side, lane, call, shape, checkpoints):
        m, _, channel = self.ends[side]
        pool, (remote, local, sizes, places) = self.known[side], LAYOUTS[shape, lane]
        scope, cancelled, was_late = trio.CancelScope(), [], pool.has_ended
        if call == "write":
            self.writes = write = self.writes + 1
            words = places + (write << 32)
            pool.in_doubt[places] = True
        else:
            words = np.full(len(places), UNREAD)

        def cancel():
            cancelled.append(trio.current_time())
            scope.cancel()

        self.cancels[side, lane], outcome = cancel, "cancelled"
        cancel_after(checkpoints, cancel, self.nursery)
        try:
            with m.register(words) as region, scope:
                await getattr(pool.remote, call)(region, remote * WORD, local * WORD, sizes * WORD)
                outcome = "done"
        except messenger.AccessError as error:
            assert pool.stop.is_set() and "no longer" in str(error), error
            outcome = "refused"
        del self.cancels[side, lane]
        self.outcomes[outcome] += 1
        result = words.copy()
        self.poison(words)
        assert not cancelled or trio.current_time() <= cancelled[0] + CARD_GRACE, "slow to cancel"
        assert not (result == POISON).any(), "poison reached the peer"
        if outcome != "done":
            return
        assert not was_late, "a share was used after its end"
        assert (pool.words[places] == result).all(), "not all is in place"
        if call == "write":
            pool.expected[places], pool.in_doubt[places] = result, False
            await channel.send(["wrote", self.pools.index(pool), [shape, lane, write]])

    async def _take_turn(self, side, lane, *how):
        try:
            async with self.locks[side, lane]:
                await self._transfer(side, lane, *how)
        finally:
            self.busy -= 1

    def act(self, then, action, *args):
        """Call it in trio's thread, and let that much time pass."""

        async def step():
            action(*args)
            await trio.sleep(then)

        self.run(step)

    @rule(
        side=SIDES,
        lane=LANES,
        call=st.sampled_from(CALLS),
        shape=st.sampled_from(list(SHAPES)),
        checkpoints=st.none() | CHECKPOINTS,
        then=MOMENTS,
    )
    def start(self, side, lane, call, shape, checkpoints=None, then=0):
        self.busy += 1
        self.act(then, self.spawn, self._take_turn, side, lane, call, shape, checkpoints)

    @initialize(random=st.randoms(use_true_random=True))
    def begin_with_trouble(self, random):
        self.trouble(random)

    @rule(random=st.randoms(use_true_random=True))
    def trouble(self, random):
        """A fault in mid-transfer, and what follows. Single rules would seldom line that up."""
        for side, lane in self.locks:
            for _ in range(random.randint(0, 2)):
                self.start(side, lane, random.choice(CALLS), random.choice(list(SHAPES)))
        self.wait(random.choice(SOON))
        side, kind = random.choice("ab"), random.choice([*KINDS, "stall", "stall"])
        for card in random.choice([[1], [2], [1, 2], [0, 1, 2], [0, 1, 2]]):
            self.fault((side, card), kind)
        for end in random.sample([self.cancel, self.end_share], random.randint(0, 2)):
            end(random.choice("ab"), random.choice(SOON))
        self.wait(random.choice(LATER))
        if random.random() < 0.7:
            self.act(random.choice(LATER), self.fabric.heal)

    @rule(side=SIDES, then=MOMENTS)
    def cancel(self, side, then=0):
        for lane in 0, 1:
            self.act(then * lane, self.cancels.get((side, lane), lambda: None))

    @rule(side=SIDES, then=MOMENTS)
    def end_share(self, side, then=0):
        """Its owner then shares a new pool."""
        self.act(then, self.shared[side].stop.set)

    @rule(card=CARDS, kind=FAULTS)
    def fault(self, card, kind):
        self.had_fault = True
        self.inflict(card, kind)

    @rule(seconds=st.sampled_from(LATER))
    def wait(self, seconds):
        self.run(trio.sleep, seconds)

    @invariant()
    def promises_hold(self):
        if self.errors:
            raise self.errors[0]
        for pool in self.shared.values():
            pool.check()

    async def _until_quiet(self):
        for _ in range(400):
            await trio.sleep(0.1)
            if self.errors or not (self.busy or any(p.stop.is_set() for p in self.known.values())):
                return self.promises_hold()
        raise AssertionError("it hangs")

    async def _heal_and_check(self):
        self.fabric.heal()
        await self._until_quiet()
        done = self.outcomes["done"]
        for side in "ab":
            self.busy += 1
            self.spawn(self._take_turn, side, 0, "read", "pages", None)
        await self._until_quiet()
        assert self.outcomes["done"] == done + 2
        await trio.sleep(3)  # for whatever is late
        self.promises_hold()
        assert all((words == POISON).all() for words in self.poisoned), "touched after its end"
        for _, connection, _ in self.ends.values():
            assert not leftovers(connection._driver), "something was left behind"

    def teardown(self):
        self.finish(self._heal_and_check)


def leftovers(driver):
    """Whatever a connection holds beyond its one share."""
    table, regions = driver.core._channels.transfers, driver.regions
    held = {name: getattr(table, name) for name in ("_ours", "_theirs", "_landing", "_writing")}
    held |= {"waiting": table._waiting, "ahead": table._ahead, "uncut": table._outbound.uncut}
    held |= {"loans": regions._loans, "sources": regions._sources}
    held |= {"blocks": driver.core._reassembly._blocks, "jobs": len(driver.jobs) - 1}
    return {name: each for name, each in held.items() if each}


def explore(transport, examples, **options):
    run_state_machine_as_test(
        lambda: Memory(transport),
        settings=settings(max_examples=examples, stateful_step_count=12, **options),
    )


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_promises_hold_whatever_happens(transport):
    explore(transport, 15 if transport == "windows" else 5)


def keep_memory_in_reach(monkeypatch):
    """A released view or a closed pin raises, which would stop an access short of the poison."""
    monkeypatch.setattr(SimulatedPin, "close", lambda self: None)
    share, parse = JobDriver.share, sharing.parse_pieces
    monkeypatch.setattr(JobDriver, "share", lambda s, t, view, a: share(s, t, view[:], a))
    monkeypatch.setattr(sharing, "parse_pieces", lambda view, *rest: parse(view[:], *rest))


def ignore_writes_under_way(self, part, is_whole, release=TransferTable._release_source):
    release(self, part, is_whole=is_whole)
    if part.grant:
        self.on_source_returned(part.grant.source)


def end_with_the_first_part(self, part, release=TransferTable._release):
    if not part.job.is_open and part.job.failure is None and part.job.number in self._jobs:
        self._events.append(JobEnded(self._jobs.pop(part.job.number).number, None))
    release(self, part)


def keep_the_token(self, job, reason, stop=TransferTable._stop_job):
    shares = dict(self._shares)
    stop(self, job, reason)
    self._shares = shares


def ignore_stop(self, part, reason, on_stopped=TransferTable._on_stopped):
    if part.block:
        on_stopped(self, part, reason)


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "complaint"),
    [
        (TransferTable, "_release_source", ignore_writes_under_way, "poison reached"),
        (TransferTable, "_release", end_with_the_first_part, "not all is in place"),
        (TransferTable, "_stop_job", keep_the_token, "after its end|poison reached"),
        (TransferTable, "_on_stopped", ignore_stop, "hangs|left behind|no fault"),
    ],
    ids=["waiting for the card", "waiting for each part", "ending a share", "STOP"],
)
def test_it_has_teeth(monkeypatch, owner, name, sabotage, complaint):
    keep_memory_in_reach(monkeypatch)
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=complaint):
        explore("windows", 100, phases=[Phase.generate], report_multiple_bugs=False)


# The stories below must be covered, so they are not left to chance.


@pytest.fixture(params=TRANSPORTS)
def machine(request):
    machine = Memory(request.param)
    yield machine
    machine.teardown()


@pytest.mark.parametrize("call", ["read", "write"])
def test_cancellation_at_every_checkpoint(machine, call):
    for checkpoints in range(12):
        machine.start("a", 0, call, "pages", checkpoints, then=0.001)
    machine.start("a", 0, "write", "pages", then=0.1)
    assert machine.outcomes == {"cancelled": 12, "done": 1}


def overtake_a_cancelled_write(machine):
    machine.start("a", 0, "write", "one block", then=0.002)
    machine.fault(("b", 1), "stall")
    machine.cancel("a")
    machine.start("a", 0, "write", "one block", then=1.5)
    assert machine.outcomes == {"cancelled": 1, "done": 1}


def give_up_while_nothing_can_cross(machine, call, how):
    machine.start("a", 0, call, "one block", then=0.005)
    for card in range(3):
        machine.fault(("b", card), "stall")
    machine.cancel("a") if how == "cancel" else machine.end_share("b")
    machine.wait(1.5)
    assert machine.outcomes["cancelled"] + sum(pool.has_ended for pool in machine.pools) == 1


def test_a_cancelled_write_that_arrives_after_a_later_one(machine):
    overtake_a_cancelled_write(machine)


@pytest.mark.parametrize("how", ["cancel", "end the share"])
@pytest.mark.parametrize("call", CALLS)
def test_giving_up_while_nothing_can_cross(machine, call, how):
    give_up_while_nothing_can_cross(machine, call, how)


def ignore_reset(self, part, reason, on_stopped=TransferTable._on_stopped):
    if not part.block:
        on_stopped(self, part, reason)


def test_a_block_that_stays_open_is_noticed(monkeypatch):
    monkeypatch.setattr(TransferTable, "_on_stopped", ignore_reset)
    overtake_a_cancelled_write(machine := Memory("tcp"))
    with pytest.raises(AssertionError, match="a later write was overwritten"):
        machine.teardown()


@pytest.mark.parametrize(
    ("call", "how", "complaint"),
    [
        ("read", "cancel", "touched after"),
        ("write", "cancel", "poison reached"),
        ("read", "end the share", "poison reached"),
        ("write", "end the share", "touched after"),
    ],
)
def test_a_card_that_is_not_stopped_is_noticed(monkeypatch, call, how, complaint):
    keep_memory_in_reach(monkeypatch)
    monkeypatch.setattr(JobDriver, "_stop", lambda self, _, stop=JobDriver._stop: stop(self, False))
    give_up_while_nothing_can_cross(machine := Memory("windows"), call, how)
    with pytest.raises(AssertionError, match=complaint):
        machine.teardown()
