"""The messages that a daemon sends to itself."""

from __future__ import annotations

from functools import partial

import trio

from .._api.layer import own_identity, protected
from .._errors import DecodeError
from ..protocols.dispatch import LANE_COUNT, Envelope, WaitProbe
from ._context import DispatchContext
from ._table import PeerStatus
from ._turns import SourceLane, Turn


@protected
class OwnSession:
    """Stands in for a `Session`, with no connection between the queue and the handlers."""

    def __init__(self, context: DispatchContext) -> None:
        self._context, self.peer = context, own_identity(context.messenger)
        self.queue = context.new_queue(self.peer.name, self._on_probe)
        self._reply = context.replier(self.peer.name, self)

    def status(self) -> PeerStatus:
        peer, (versions, address) = self.peer, self._context.profile()
        return PeerStatus(
            peer.name, "up", address, peer.incarnation, peer.verified, self.queue.size, {**versions}
        )

    def start(self) -> None:
        for lane in range(LANE_COUNT):
            source, job = SourceLane(self.peer.name, 0, lane), partial(self._deliver, lane)
            self._context.turns.start(self._context.nursery, source, self, job)

    async def put(self, lane: int, envelope: Envelope, type_name: str) -> None:
        if not self.queue.lanes[lane].put_nowait(envelope):
            await self.queue.put(lane, envelope, type_name)

    def _on_probe(self, probe: WaitProbe) -> None:
        self._context.graph.on_probe(SourceLane(self.peer.name, 0, probe.lane), probe.hops)

    async def _deliver(self, lane: int, turn: Turn) -> None:
        while True:
            await self._deliver_next(lane, turn)
            await self._context.encoder.checkpoint()

    async def _deliver_next(self, lane: int, turn: Turn) -> None:
        context, outbox = self._context, self.queue.lanes[lane]
        number, envelope = await outbox.next_from(0)
        outbox.backlog.on_writing(number, number)
        self.queue.on_taken(lane, number + 1)
        if envelope.deadline > trio.current_time():
            try:
                message = context.encoder.decode(envelope.parts)
                await context.handlers.deliver(turn, self.peer, self._reply, message)
            except DecodeError as error:
                context.handlers.dropped("to itself", error)
            except MemoryError:
                context.handlers.warn("dropped a message to itself, for lack of memory")
