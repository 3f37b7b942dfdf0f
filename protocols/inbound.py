"""The receiving half of a channel.

The inbox holds, in order: `bytes` for a raw message, a 1-tuple for a packed one, and an `Incoming`
for a large one, which may still be crossing. A large message that fits the window is fetched at
once. One that does not is fetched only when a receiver asks for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from . import frames
from .errors import ProtocolError, Reason
from .frames import BLOCK, OVERHEAD, frame
from .landing import Block, Landing

_GRANT_AHEAD = 4 * BLOCK


class Incoming:
    def __init__(self, number: int, kind: int, sizes: list[int], window: int) -> None:
        self.number, self.kind, self.sizes = number, kind, sizes
        self.size = self.missing = sum(sizes)
        self.cost = frames.cost_of(self.size, window)
        self.parts: list[Any] = []
        self.views: list[memoryview] = []
        self.ungranted: list[tuple[int, int, int]] = []
        self.blocks: dict[Block, int] = {}  # each with where it starts
        self.started = False
        self.borrowed = False
        """Whether it lands in a receiver's own buffer."""

    @property
    def granted(self) -> int:
        """How far the grants reach, in a message of one part."""
        return self.ungranted[-1][1] if self.ungranted else self.size

    @property
    def settled(self) -> int:
        """How much of its start has landed for good."""
        return min(self.blocks.values(), default=self.granted)


Item: TypeAlias = bytes | tuple[bytes] | Incoming


class Inbound:
    def __init__(
        self,
        channel: int,
        window: int,
        landing: Landing,
        urgent: deque[bytes],
        changed: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._window = window
        self._landing = landing
        self._urgent = urgent
        self._changed = changed
        self.inbox: deque[Item] = deque()

        self.consumed = 0
        """The cost of all that was taken from the inbox."""
        self.credit_due = window // 4
        """Call `give_credit` once `consumed` reaches this."""
        self._allowance = window
        self._credited = self._wanted = 0

        self._unfinished: dict[Incoming, None] = {}
        self._fetching: deque[Incoming] = deque()
        self._granted = 0
        self.linger_until = 0.0
        """While set, large messages wait for a receiver's buffer instead of getting their own."""

        self.ended = False
        self.failure: Reason | None = None
        """Why what is in the inbox is not the whole story."""
        self.stopped = False

    @property
    def finished(self) -> bool:
        return (self.ended or self.stopped) and not self._unfinished and not self._granted

    def _charge(self, cost: int) -> None:
        self._allowance -= cost
        if self._allowance < 0 or self.ended:
            raise ProtocolError("the peer sent past the window or the end of a channel")

    def on_message(self, data: bytes, kind: int) -> None:
        if not self.stopped:
            self._charge(len(data) + OVERHEAD)
            self.inbox.append((data,) if kind else data)

    def on_batch(self, batch: object, kind: int) -> None:
        if type(batch) is not list or set(map(type, batch)) != {bytes}:
            raise ProtocolError("the peer sent a malformed batch")
        if not self.stopped:
            self._charge(sum(map(len, batch)) + OVERHEAD * len(batch))
            self.inbox.extend(zip(batch) if kind else batch)

    def on_offer(self, number: int, kind: int, sizes: list[int]) -> None:
        if self.stopped:
            return
        incoming = Incoming(number, kind, sizes, self._window)
        self._charge(incoming.cost)
        if incoming.cost == OVERHEAD and any(held.cost == OVERHEAD for held in self._unfinished):
            raise ProtocolError("the peer offered a second message larger than the window")
        self.inbox.append(incoming)
        self._unfinished[incoming] = None
        if incoming.cost > OVERHEAD and not self.linger_until:
            self.fetch(incoming)

    def on_want(self, consumed: int) -> None:
        self._wanted = consumed
        self.credit_due = min(self.credit_due, consumed)
        if self.consumed >= self.credit_due:
            self.give_credit()

    def give_credit(self) -> None:
        self.credit_due = self.consumed + self._window // 4
        if self.consumed < self._wanted < self.credit_due:
            self.credit_due = self._wanted
        if self.consumed > self._credited and not self.ended and not self.stopped:
            self._allowance += self.consumed - self._credited
            self._credited = self.consumed
            self._urgent.append(frame(frames.CREDIT, self._channel, self.consumed))

    def fetch(self, incoming: Incoming, into: memoryview | None = None) -> None:
        """Let a large message cross, into a buffer of its own unless one is given."""
        if into is None:
            for part, view in map(self._landing.allocate, incoming.sizes):
                incoming.parts.append(part)
                incoming.views.append(view)
        else:
            incoming.views, incoming.borrowed = [into], True
        incoming.started = True
        incoming.ungranted = frames.blocks_of(incoming.sizes)
        self._fetching.append(incoming)
        self._grant()

    def pause(self, incoming: Incoming) -> None:
        """Grant no more of a borrowed message until it is moved."""
        if incoming in self._fetching:
            self._fetching.remove(incoming)

    def move(self, incoming: Incoming, part: object, view: memoryview, copied: int) -> None:
        """Give back the receiver's buffer for new memory, which already has its first bytes."""
        for block in incoming.blocks:
            block.withdraw()
        incoming.borrowed = False
        if incoming.missing and incoming not in self._unfinished:  # it was dropped
            for block in incoming.blocks:
                block.view = memoryview(bytearray(len(block.view)))
            return
        view[copied : incoming.granted] = incoming.views[0][copied : incoming.granted]
        incoming.parts, incoming.views = [part], [view]
        for block, start in incoming.blocks.items():
            block.view = view[start : start + len(block.view)]
        if incoming.ungranted:
            self.pause(incoming)
            self._fetching.appendleft(incoming)
            self._grant()

    def stop_lingering(self) -> None:
        self.linger_until = 0.0
        for incoming in self._unfinished:
            if not incoming.started and incoming.cost > OVERHEAD:
                self.fetch(incoming)

    def _grant(self) -> None:
        while self._fetching and self._granted < _GRANT_AHEAD:
            incoming = self._fetching[0]
            part, start, end = incoming.ungranted.pop()
            if not incoming.ungranted:
                self._fetching.popleft()
            view, done = incoming.views[part][start:end], partial(self._on_block, incoming)
            block = self._landing.open(view, done, fresh=not incoming.borrowed)
            incoming.blocks[block] = start
            self._granted += end - start
            loans = [(rail, loan.address, loan.key) for rail, loan in block.loans.items()]
            self._urgent.append(
                frame(frames.GRANT, self._channel, block.number, incoming.number, loans)
            )

    def _on_block(self, incoming: Incoming, block: Block) -> None:
        del incoming.blocks[block]
        self._granted -= len(block.view)
        self._urgent.append(frame(frames.DONE, self._channel, block.number))
        if incoming in self._unfinished:
            incoming.missing -= len(block.view)
            if not incoming.missing:
                del self._unfinished[incoming]
        self._grant()
        self._changed()

    def cut_short(self, reason: Reason) -> None:
        """Keep only the messages before the first that is not whole. No more will come."""
        if self._unfinished:
            first = next(iter(self._unfinished))
            while self.inbox and self.inbox.pop() is not first:
                pass
        elif self.ended or self.stopped:
            return
        self._unfinished.clear()
        self._fetching.clear()
        self.failure = reason

    def stop(self, reason: Reason) -> None:
        """Tell the peer that nothing more will be read."""
        if not self.stopped:
            self.cut_short(reason)
            self.stopped = True
            self._urgent.append(frame(frames.STOP, self._channel, reason.to_wire()))
