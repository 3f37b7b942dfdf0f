"""Each use of trio's private names agrees with the public API, and can do without them."""

import signal
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from messenger._api import channel
from messenger._runtime import trio_internals
from messenger._runtime.trio_internals import may_be_cancelled
from messenger.testing import Fabric

from .support import connected, transfer


@pytest.fixture
def later_trio(monkeypatch):
    """A trio with the same public API, and none of the private names."""
    lowlevel = SimpleNamespace(
        current_task=object, current_statistics=trio.lowlevel.current_statistics
    )
    monkeypatch.setattr(trio_internals, "trio", SimpleNamespace(lowlevel=lowlevel, __version__="9"))


@pytest.mark.parametrize("private", [True, False])
async def test_the_run_queue_counts_the_tasks_that_are_ready(request, private):
    if not private:
        request.getfixturevalue("later_trio")
    queue = trio_internals.run_queue()
    assert isinstance(queue, trio_internals._PublicRunQueue) != private
    await trio.testing.wait_all_tasks_blocked()
    assert not queue
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(trio.sleep, 0)
        assert len(queue) == 3


async def test_the_cancellation_test_follows_scopes_and_shields():
    assert not may_be_cancelled()
    with trio.CancelScope() as scope:
        scope.cancel()
        assert may_be_cancelled()
        with trio.CancelScope(shield=True):
            assert not may_be_cancelled()
            await trio.lowlevel.checkpoint()
    with trio.testing.assert_checkpoints():
        may_be_cancelled()
        await trio.lowlevel.cancel_shielded_checkpoint()


def test_the_cancellation_test_sees_a_ctrl_c_that_trio_has_put_off():
    seen = []

    async def main():
        trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()
        seen.append(may_be_cancelled())
        await trio.lowlevel.checkpoint_if_cancelled()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert seen == [True]


async def test_channels_work_and_cancel_on_the_public_api_alone(later_trio, monkeypatch):
    monkeypatch.setattr(channel, "may_be_cancelled", trio_internals._cancellation_test())
    async with connected() as link:
        await transfer(link.x, link.y, [b"one", b"two"])
        with trio.CancelScope() as scope:
            scope.cancel()
            await link.x.send(b"never")
        assert scope.cancelled_caught and link.x.statistics().sent == 2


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
