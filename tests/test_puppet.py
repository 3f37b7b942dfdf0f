"""The lab's verdicts rest on what a puppet counts."""

import itertools

import pytest
import trio

from messenger._runtime.tasks import open_background
from messenger.testing import Fabric
from messenger.testing._platform import SimulatedPlatform

from .puppet import Puppet
from .support import KIB, connected


class Countdown(trio.abc.Instrument):
    def __init__(self, steps):
        self.steps, self.over = steps, trio.Event()

    def after_task_step(self, task):
        self.steps -= 1
        if not self.steps:
            self.over.set()


@pytest.mark.parametrize("seed", range(4))
def test_a_sender_that_is_stopped_at_any_step_counts_what_arrives(seed, monkeypatch):
    # As on an emulated processor, where every call uses up its time slice.
    monkeypatch.setattr(SimulatedPlatform, "clock", itertools.count().__next__)

    async def stop_after(fabric, steps):
        async with connected(fabric, window=256 * KIB) as pair, open_background() as nursery:
            a, b = Puppet(pair.a, nursery, None), Puppet(pair.b, nursery, None)
            a.channel, b.channel = pair.x, pair.y
            await a.pour([100, 70 * KIB])
            await trio.sleep(1)  # the window fills, and all in it is acknowledged
            await b.drink()
            trio.lowlevel.add_instrument(countdown := Countdown(steps))
            await countdown.over.wait()
            sent = await a.stop()
            await trio.sleep(1)
            assert await b.received() == sent > 0

    for steps in range(1, 20):
        fabric = Fabric(seed)
        fabric.run(stop_after, fabric, steps)
