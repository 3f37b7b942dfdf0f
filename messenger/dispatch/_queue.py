"""What waits to go to one peer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import trio

from .._errors import ConnectionLost
from ..protocols.dispatch import LANE_COUNT, Envelope, WaitProbe
from ..protocols.errors import Reason
from ._outbox import Outbox
from ._turns import Turn, Turns
from ._waits import Wait, WaitGraph


class SendQueue:
    """An `Outbox` for each lane, and the ways in which senders wait on them."""

    def __init__(
        self,
        name: str,
        limit: int,
        turns: Turns,
        graph: WaitGraph,
        send_probe: Callable[[WaitProbe], None],
    ) -> None:
        self._name, self._turns, self._graph = name, turns, graph
        self.lanes = [
            Outbox(limit, partial(lambda lane, hops: send_probe(WaitProbe(lane, hops)), lane))
            for lane in range(LANE_COUNT)
        ]
        self.passes_probes = True
        """False for a peer of release 1, with which no cycle can be found."""

    @property
    def epoch(self) -> int:
        return self.lanes[0].backlog.epoch

    @property
    def size(self) -> int:
        return sum(outbox.backlog.cost for outbox in self.lanes)

    def _held_up(self) -> Turn | None:
        """The handler that cannot go on while the caller waits."""
        turn = self._turns.current()
        return turn if turn and turn.waits_for_caller() else None

    async def put(self, lane: int, envelope: Envelope, type_name: str) -> None:
        """Wait for room, but not past the envelope's deadline. Raises `Deadlock`."""
        outbox, turn = self.lanes[lane], self._held_up()
        outbox.expire(trio.current_time())
        with trio.move_on_at(envelope.deadline):
            while True:
                reserve = turn is not None and (
                    turn.source in outbox.reserved_for
                    or (turn.source.name == self._name and not self.passes_probes)
                )
                if outbox.put_nowait(envelope, reserve):
                    return None
                wait = Wait(outbox, turn, f"send {type_name} to {self._name}", envelope, reserve)
                with self._graph.waiting(wait):
                    return await outbox.put(envelope, reserve)
                if wait.is_forced:
                    return outbox.force(envelope)

    async def flush(self) -> None:
        """Wait until the peer has taken all that is here. Raises `ConnectionLost` or `Deadlock`."""
        with ExitStack() as stack:
            watches = {outbox: stack.enter_context(outbox.watch()) for outbox in self.lanes}
            for outbox, watch in watches.items():
                if outbox.holds(watch):
                    wait = Wait(outbox, self._held_up(), f"flush {self._name}")
                    with self._graph.waiting(wait):
                        await outbox.wait_taken(watch)
                if watch.has_lost:
                    detail = (
                        f"the session with {self._name} ended before it had taken every message"
                    )
                    raise ConnectionLost(
                        Reason("session_reset", detail, "Send again what matters.")
                    )

    def on_taken(self, lane: int, number: int) -> None:
        outbox = self.lanes[lane]
        if number > outbox.backlog.taken:
            outbox.on_taken(number)
            self._graph.probe(outbox)

    def expire(self, now: float) -> None:
        for outbox in self.lanes:
            outbox.expire(now)

    def reset(self, *, everything: bool) -> None:
        for outbox in self.lanes:
            outbox.reset(everything=everything)
