"""What the state machines over two real messengers share."""

import queue
import threading

import outcome
import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine

KINDS = ["cut", "stall", "reset", "corrupt", "in", "out", "heal"]
FAULTS = st.sampled_from(KINDS)
CHECKPOINTS = st.none() | st.integers(0, 12)


class SteppedMachine(RuleBasedStateMachine):
    """trio runs in a thread, in step with the rules. Between them its clock stands still."""

    def begin(self, fabric, setting):
        """`setting` is an async context manager, which stays open until `finish`."""
        self.fabric = fabric
        self._jobs, self._results = queue.Queue(), queue.Queue()
        self._thread = threading.Thread(target=self._run_trio, args=[setting], daemon=True)
        self._thread.start()
        self.run(trio.sleep, 0.1)

    def _run_trio(self, setting):
        self._results.put(outcome.capture(self.fabric.run, self._serve, setting))
        self._results.put(outcome.Error(RuntimeError("trio has stopped")))  # for `finish`

    async def _serve(self, setting):
        with trio.CancelScope() as scope:
            async with setting:
                while job := self._jobs.get():
                    self._results.put(await outcome.acapture(*job))
                scope.cancel()

    def run(self, *job):
        self._jobs.put(job)
        return self._results.get().unwrap()

    def finish(self, *last_job):
        try:
            self.run(*last_job)
        finally:
            self._jobs.put(None)
            self._thread.join()
        self._results.get().unwrap()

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
