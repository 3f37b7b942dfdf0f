"""Each use of trio's private names agrees with the public API, and can do without them."""

import signal
import socket
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from messenger._runtime import trio_internals
from messenger._runtime.trio_internals import CurrentTask, RunQueue, Sleep, end_sleep, trio_clock
from messenger.testing import Fabric

from .support import connected, transfer


@pytest.fixture
def later_trio(monkeypatch):
    """A trio with the same public API, and none of the private names."""
    lowlevel = SimpleNamespace(current_task=Task, current_clock=trio.lowlevel.current_clock)
    later = SimpleNamespace(
        lowlevel=lowlevel,
        current_effective_deadline=trio.current_effective_deadline,
        __version__="9",
    )
    monkeypatch.setattr(trio_internals, "trio", later)
    return lowlevel


class Task:
    pass


async def test_the_run_queue_sees_the_next_batch_and_the_rest_of_this_one():
    async def look():
        seen.append(queue.is_empty())

    queue, seen = RunQueue(), []
    await trio.testing.wait_all_tasks_blocked()
    assert queue.is_empty()
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(look)
        assert not queue.is_empty()
    assert seen == [False, False, True]


async def test_the_run_queue_sees_a_descriptor_that_a_task_waits_for():
    queue, (ours, theirs) = RunQueue(), socket.socketpair()
    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.lowlevel.wait_readable, ours)
            await trio.testing.wait_all_tasks_blocked()
            assert not queue.has_io()
            theirs.send(b"x")
            assert queue.has_io()


async def answers(disturb):
    """Whether trio is idle, and whether a task blocks once there is a descriptor to find."""
    queue, (ours, theirs) = RunQueue(), socket.socketpair()
    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.lowlevel.wait_readable, ours)
            await trio.testing.wait_all_tasks_blocked()
            await disturb(nursery)
            is_idle = queue.is_idle()
            theirs.send(b"x")
            assert not queue.is_idle()
            blocks = queue.block()
            nursery.cancel_scope.cancel()
    return is_idle, blocks


async def nothing(nursery):
    pass


async def a_ready_task(nursery):
    nursery.start_soon(trio.sleep, 0)


async def a_deadline_that_has_passed(nursery):
    nursery.cancel_scope.deadline = trio.current_time() + 1e-3
    while trio.current_time() <= nursery.cancel_scope.deadline:
        pass


async def an_instrument(nursery):
    class Watcher(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            pass

    trio.lowlevel.add_instrument(Watcher())


async def a_wait_for_all_tasks_to_block(nursery):
    nursery.start_soon(trio.testing.wait_all_tasks_blocked, 1000)
    await trio.testing.wait_all_tasks_blocked()


def test_a_task_blocks_in_trio_s_place():
    assert trio.run(answers, nothing) == (True, True)


@pytest.mark.parametrize(
    "disturb",
    [a_ready_task, a_deadline_that_has_passed, an_instrument, a_wait_for_all_tasks_to_block],
)
def test_a_task_does_not_block_while_trio_has_work(disturb):
    assert trio.run(answers, disturb) == (False, False)


async def test_a_task_does_not_block_once_it_is_cancelled():
    queue = RunQueue()
    await trio.testing.wait_all_tasks_blocked()
    with trio.CancelScope() as scope:
        assert queue.is_idle()
        scope.cancel()
        assert not queue.is_idle()
        await trio.lowlevel.checkpoint()
    assert scope.cancelled_caught


def test_a_task_does_not_block_on_a_mock_clock():
    assert trio.run(answers, nothing, clock=trio.testing.MockClock()) == (False, False)


def test_a_task_does_not_block_a_host_loop():
    calls, outcomes = SimpleQueue(), []
    trio.lowlevel.start_guest_run(
        answers, nothing, run_sync_soon_threadsafe=calls.put, done_callback=outcomes.append
    )
    while not outcomes:
        calls.get()()
    assert outcomes[0].unwrap() == (False, False)


async def test_a_run_queue_that_cannot_be_seen_is_never_empty(later_trio):
    await trio.testing.wait_all_tasks_blocked()
    queue = RunQueue()
    assert not (queue.is_empty() or queue.is_idle() or queue.block())


async def test_the_current_task_follows_scopes_and_shields():
    async def check(cancelled):
        assert task.get() is trio.lowlevel.current_task() and task.may_be_cancelled() == cancelled
        assert task.effective_deadline() == trio.current_effective_deadline()

    task = CurrentTask()
    await check(False)
    with trio.move_on_after(100) as outer, trio.move_on_after(200):
        await check(False)
        with trio.move_on_after(300, shield=True):
            await check(False)
        outer.cancel()
        await check(True)
        with trio.CancelScope(shield=True):
            await check(False)


def test_the_current_task_sees_a_ctrl_c_that_trio_has_put_off():
    seen = []

    async def main():
        trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()
        seen.append(CurrentTask().may_be_cancelled())
        await trio.lowlevel.checkpoint_if_cancelled()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert seen == [True]


@pytest.mark.parametrize("clock", [None, trio.testing.MockClock(rate=3)])
def test_our_clock_reads_as_trio_s(clock):
    async def main():
        ours = trio_clock()
        assert trio.current_time() - 1e-9 <= ours.now() <= trio.current_time() + 1e-9

    trio.run(main, clock=clock)


async def test_channels_work_and_cancel_on_the_public_api_alone(later_trio):
    async with connected() as link:
        later_trio.current_task = trio.lowlevel.current_task
        await transfer(link.x, link.y, [b"one", b"two"])
        with trio.CancelScope() as scope:
            scope.cancel()
            await link.x.send(b"never")
        assert scope.cancelled_caught and link.x.statistics().sent == 2


@pytest.mark.parametrize("private", [True, False])
async def test_a_sleep_ends_by_its_own_token_or_by_cancellation(monkeypatch, private):
    async def sleep(task_status):
        with trio.CancelScope() as scope:
            task_status.started((trio.lowlevel.current_task(), scope))
            await Sleep(trio.lowlevel.current_task(), "token")

    assert trio_internals._SLEEP_REQUEST
    if not private:
        monkeypatch.setattr(trio_internals, "_SLEEP_REQUEST", None)
    async with trio.open_nursery() as nursery:
        (woken, spared), (cancelled, scope) = [await nursery.start(sleep) for _ in range(2)]
        assert not end_sleep(woken, "another")
        assert end_sleep(woken, "token") and not end_sleep(woken, "token")
        scope.cancel()
        assert not end_sleep(cancelled, "token")
    assert scope.cancelled_caught and not spared.cancelled_caught


def order_of_tasks(seed):
    async def note(number):
        order.append(number)

    async def main():
        for turn in range(20):
            async with trio.open_nursery() as nursery:
                for number in range(4):
                    nursery.start_soon(note, (turn, number))

    order = []
    Fabric(seed).run(main)
    return order


def test_a_seed_orders_tasks_and_leaves_trio_as_it_was():
    def state():
        return trio._core._run._r.getstate(), trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING

    before = state()
    assert order_of_tasks(1) == order_of_tasks(1) != order_of_tasks(2)
    assert state() == before


def test_a_trio_that_cannot_be_seeded_still_runs_and_says_so(later_trio):
    with pytest.warns(UserWarning, match="may not repeat"):
        assert len(order_of_tasks(1)) == 80


def test_the_simulator_keeps_its_times_on_the_public_api_and_says_what_it_cannot_do(
    later_trio, monkeypatch
):
    async def main():
        async with connected(fabric) as link:
            began = trio.current_time()
            await transfer(link.x, link.y, ["on time"])
            assert trio.current_time() - began == pytest.approx(0.01, rel=0.01)

    fabric, idle = Fabric(networks=["tcp"], latency=0.01), trio_internals.IdleTime()
    assert not idle.is_known
    monkeypatch.setattr("messenger.testing._events.IdleTime", lambda: idle)
    later_trio.current_task = trio.lowlevel.current_task
    with pytest.warns(UserWarning, match="may not repeat"):
        fabric.run(main)
    monkeypatch.setattr(trio_internals, "Task", Task)
    with pytest.raises(RuntimeError, match="no host can pause"):
        fabric.host("a").pause()
