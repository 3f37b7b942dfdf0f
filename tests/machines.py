"""What the state machines over two real messengers share."""

import math
from contextlib import AsyncExitStack
from functools import partial

import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine

from messenger.testing._stepping import SteppedRun

KINDS = ["cut", "stall", "reset", "corrupt", "in", "out", "heal"]
FAULTS = st.sampled_from(KINDS)
CHECKPOINTS = st.none() | st.integers(0, 12)


class SteppedMachine(RuleBasedStateMachine):
    """As `FabricMachine`, but with no rules, and with a block that stays open."""

    def begin(self, fabric, setting):
        """`setting` is an async context manager, which stays open until `finish`."""
        self.fabric, self._run = fabric, SteppedRun(fabric._supervisor)
        self._stack, self._scope = AsyncExitStack(), trio.CancelScope()
        self.run(self._enter, setting)

    async def _enter(self, setting):
        self._stack.enter_context(self._scope)
        await self._stack.enter_async_context(setting)
        await trio.sleep(0.1)

    async def _leave(self):
        async with self._stack:
            self._scope.cancel()

    def run(self, *job):
        return self._run.call(partial(*job), math.inf)

    def finish(self, *last_job):
        try:
            self.run(*last_job)
        finally:
            if not self._run.is_over:
                self.run(self._leave)
            self._run.close()

    def inflict(self, card, kind):
        async def inflict():
            target = self.fabric.host(card[0]).cards[card[1]]
            target.blackhole(kind) if kind in ("in", "out") else getattr(target, kind)()

        self.run(inflict)


def cancel_after(checkpoints, cancel, nursery):
    """Call `cancel` after that many turns of the scheduler, or with None never."""

    async def count():
        for _ in range(checkpoints):
            await trio.lowlevel.checkpoint()
        cancel()

    if checkpoints == 0:
        cancel()
    elif checkpoints:
        nursery.start_soon(count)
