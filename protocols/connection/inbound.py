"""The receiving half of a channel.

The inbox holds, in order: `bytes` for a raw message, a 1-tuple for a packed one, and an `Incoming`
for a large one, which may still be crossing. A large message that fits the window is pushed, or
else fetched at once. One that does not fit is fetched only when a receiver asks for it.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Final

from ..._bytes import allocate
from .. import frames
from ..errors import OutOfMemory, ProtocolError, Reason
from ..frames import BLOCK, OVERHEAD, PUSHED, Frame, blocks_of, cost_of, frame
from .block import Block
from .outputs import Head, Message, Release
from .reassembly import Reassembly
from .states import RECEIVING, ReceiveState, Trigger, advance

_LINGER = 0.25  # how long a large message waits for a receiver's next buffer
_OPEN: Final = ReceiveState.OPEN


class Incoming:
    """A large message, from its announcement until it is received."""

    def __init__(self, number: int, kind: int, sizes: list[int], window: int) -> None:
        self.number, self.kind, self.sizes = number, kind, sizes
        self.size = self.missing = sum(sizes)
        self.cost = cost_of(self.size, window)
        self.parts: tuple[bytes, ...] = ()
        """Empty while it has no memory of its own."""
        self.views: list[memoryview] = []
        """Where it lands. Empty until it is fetched."""
        self.ungranted: list[tuple[int, int, int]] = []
        self.blocks: dict[Block, int] = {}  # each with where it starts

    def find_memory(self) -> None:
        """Give it memory of its own: all or none."""
        try:
            memory = [allocate(size) for size in self.sizes]
            self.parts, self.views = tuple([part for part, _ in memory]), [v for _, v in memory]
        except MemoryError:
            raise OutOfMemory(f"a message of {self.size} bytes does not fit") from None

    @property
    def granted(self) -> int:
        """How far the grants reach, in a message of one part."""
        return self.ungranted[-1][1] if self.ungranted else self.size

    @property
    def settled(self) -> int:
        """How much of its start has landed for good."""
        return min(self.blocks.values(), default=self.granted)


class Inbound:
    """A channel's arrived messages and their credit. Frames fill it, and the core empties it."""

    def __init__(
        self,
        channel: int,
        window: int,
        reassembly: Reassembly,
        urgent: deque[Frame],
        *,
        peer_pushes: bool,
    ) -> None:
        self._channel = channel
        self._window, self._peer_pushes = window, peer_pushes
        self._reassembly = reassembly
        self._urgent = urgent
        self.state = _OPEN
        self.failure: Reason | None = None
        self.inbox: deque[Message | Incoming] = deque()

        self.until_credit = self._credit_due = window // 4
        """Each message that leaves the inbox takes its cost from this. At 0, credit is returned."""
        self._allowance = window
        self._credited = self._wanted = 0

        self.sizes: list[int] = []
        """Of the first parts of the message that is announced next."""
        self._unfinished: dict[Incoming, None] = {}
        self._fetching: deque[Incoming] = deque()
        self._blocks: dict[Block, Incoming] = {}
        self._granted = 0
        self.linger_until = 0.0
        """While set, large messages wait for a receiver's buffer instead of getting their own."""
        self._pulls = False  # whether the peer has been asked to let them
        self._borrower: Incoming | None = None  # which lands in a receiver's buffer
        self._moving: tuple[bytes, memoryview] | None = None  # its new memory, once that has left
        self._moved = 0

    def _consumed(self) -> int:
        """The cost of all that has left the inbox."""
        return self._credit_due - self.until_credit

    def uncredited(self) -> int:
        """The cost of what has come, and has not been returned as credit."""
        return self._window - self._allowance

    @property
    def finished(self) -> bool:
        return self.state is not _OPEN and not self._unfinished and not self._granted

    def has_more(self) -> bool:
        return self.state is _OPEN or bool(self.inbox)

    # From the peer

    def _admit(self, cost: int) -> bool:
        """Charge the window for a message. False means that it is to be discarded."""
        if self.state is _OPEN:
            self._allowance -= cost
            if self._allowance >= 0:
                return True
        elif self.state is not ReceiveState.ENDED:
            return False
        raise ProtocolError("the peer sent past the window or the end of a channel")

    def on_message(self, data: bytes, kind: int) -> None:
        if self._admit(len(data) + OVERHEAD):
            self.inbox.append((data,) if kind else data)

    def on_batch(self, batch: object, kind: int) -> None:
        if type(batch) is not list or not batch:
            raise ProtocolError("the peer sent a malformed batch")
        cost = 0
        for message in batch:
            if type(message) is not bytes:
                raise ProtocolError("the peer sent a malformed batch")
            cost += len(message) + OVERHEAD
        if self._admit(cost):
            self.inbox.extend(zip(batch) if kind else batch)

    def on_announce(self, number: int, kind: int, sizes: list[int], last_pushed: int) -> None:
        """`last_pushed` is 0 for a message that waits for grants."""
        incoming = Incoming(number, kind, sizes, self._window)
        if not self._admit(incoming.cost):
            return
        if incoming.cost == OVERHEAD:
            if last_pushed:
                raise ProtocolError("the peer pushed a message larger than the window")
            if OVERHEAD in [held.cost for held in self._unfinished]:
                raise ProtocolError("the peer announced a second message larger than the window")
        self._unfinished[incoming] = None
        self.inbox.append(incoming)
        if last_pushed:
            incoming.find_memory()
            for back, (part, start, end) in enumerate(blocks_of(sizes)):
                view, pushed = incoming.views[part][start:end], last_pushed - back
                block = self._reassembly.open_pushed(pushed, self._channel, number, view)
                incoming.blocks[block], self._blocks[block] = start, incoming
        elif incoming.cost > OVERHEAD and not self.linger_until:
            self._fetch(incoming, None)

    def on_want(self, consumed: int) -> None:
        self._wanted = consumed
        self._set_credit_due(min(self._credit_due, consumed))
        if self.until_credit <= 0:
            self.give_credit()

    def on_block(self, block: Block) -> None:
        """One of this channel's blocks is whole."""
        incoming = self._blocks.pop(block)
        del incoming.blocks[block]
        if block.number < PUSHED:
            self._granted -= block.size
        self._urgent.append(frame(frames.DONE, self._channel, block.number))
        if incoming in self._unfinished:
            incoming.missing -= block.size
            if not incoming.missing:
                del self._unfinished[incoming]
        self._grant()

    def on_eof(self) -> None:
        self.state = advance(RECEIVING, self.state, Trigger.EOF)

    def stop(self, reason: Reason) -> None:
        """Keep the messages before the first that is not whole, and ask the peer for no more."""
        trigger = Trigger.TRUNCATE if self._unfinished else Trigger.STOP
        if (state := advance(RECEIVING, self.state, trigger)) is self.state:
            return
        if state is ReceiveState.FAILED:
            self.failure = reason
        if (first := next(iter(self._unfinished), None)) and first in self.inbox:
            while self.inbox[-1] is not first:
                self.inbox.pop()
            self.inbox.pop()
        self.state = state
        for block in [each for each in self._blocks if each.number > PUSHED]:
            self._reassembly.close(block)
            del self._blocks[block]
        self._unfinished.clear()
        self._fetching.clear()
        self._reassembly.send_grants_now(self._channel)
        self._urgent.append(frame(frames.STOP, self._channel, reason.to_wire()))

    def abandon(self, reason: Reason) -> None:
        """The connection has ended, so not even the blocks that were granted will come."""
        self.stop(reason)
        if self._borrower:
            self._borrower.blocks.clear()
        for held in self._blocks, self._unfinished, self._fetching:
            held.clear()

    def fail(self, reason: Reason) -> None:
        """A call failed and may have lost a message, so none after it may be received."""
        self.state, self.failure = advance(RECEIVING, self.state, Trigger.TRUNCATE), reason
        self._borrower = self._moving = None
        self.inbox.clear()

    # From the user

    def discard(self) -> None:
        """Close it to the user, once it has stopped or finished."""
        self.state = advance(RECEIVING, self.state, Trigger.CLOSE)
        self.inbox.clear()

    def peek(self) -> Head | None:
        if not self.inbox:
            return None
        head = self.inbox[0]
        if isinstance(head, Incoming):
            is_here = head.parts and not head.missing and not head.kind
            return Head(head.size, bool(head.kind), head.parts[0] if is_here else None)
        if isinstance(head, tuple):
            return Head(len(head[0]), True, None)
        return Head(len(head), False, head)

    def take(self, into: memoryview | None) -> Message | None:
        """Take the next message if it is whole, and otherwise let it cross."""
        if into is not None:
            self._linger(math.inf)
        inbox = self.inbox
        if not inbox:
            return None
        message = inbox.popleft()
        if isinstance(message, bytes):
            self.until_credit -= len(message) + OVERHEAD
        elif isinstance(message, tuple):
            self.until_credit -= len(message[0]) + OVERHEAD
        elif message.missing:
            inbox.appendleft(message)
            self._ask_for(message, into)
            return None
        else:
            message = self._unwrap(message)
        if self.until_credit <= 0:
            self.give_credit()
        return message

    def put_back(self, message: tuple[bytes, ...]) -> None:
        """Undo `take` of a packed message. Any credit that it returned stays returned."""
        self.inbox.appendleft(message)
        self.until_credit += len(message[0]) + OVERHEAD

    def _unwrap(self, incoming: Incoming) -> Message:
        self.until_credit -= incoming.cost
        if incoming is self._borrower:
            self._borrower = None
            return b""
        return incoming.parts if incoming.kind else incoming.parts[0]

    def _set_credit_due(self, consumed: int) -> None:
        self.until_credit, self._credit_due = consumed - self._consumed(), consumed

    def give_credit(self) -> None:
        consumed = self._consumed()
        due = consumed + self._window // 4
        self._set_credit_due(self._wanted if consumed < self._wanted < due else due)
        if consumed > self._credited and self.state is _OPEN:
            self._allowance += consumed - self._credited
            self._credited = consumed
            self._urgent.append(frame(frames.CREDIT, self._channel, consumed))

    # Large messages

    def _ask_for(self, incoming: Incoming, into: memoryview | None) -> None:
        if incoming.views:
            return
        if into is None or incoming.kind or len(into) < incoming.size:
            self._fetch(incoming, None)
            self.stop_lingering()
        else:
            self._fetch(incoming, into[: incoming.size])

    def _linger(self, until: float) -> None:
        self.linger_until = until
        if self._peer_pushes and self._pulls != (until > 0) and self.state is _OPEN:
            self._pulls = until > 0
            self._urgent.append(frame(frames.PULL, self._channel, self._pulls))

    def stop_lingering(self) -> None:
        self._linger(0.0)
        for incoming in self._unfinished:
            if not incoming.views and incoming.cost > OVERHEAD:
                self._fetch(incoming, None)

    def _fetch(self, incoming: Incoming, into: memoryview | None) -> None:
        """Let a large message cross, into memory of its own unless a buffer is given."""
        if into is None:
            incoming.find_memory()
        else:
            incoming.views, self._borrower = [into], incoming
        incoming.ungranted = blocks_of(incoming.sizes)
        self._fetching.append(incoming)
        self._grant()

    def _grant(self) -> None:
        while self._fetching and self._granted < self._reassembly.grant_ahead():
            incoming = self._fetching[0]
            part, start, end = incoming.ungranted.pop()
            if not incoming.ungranted:
                self._fetching.popleft()
            view, fresh = incoming.views[part][start:end], incoming is not self._borrower
            block = self._reassembly.open(self._channel, incoming.number, view, fresh=fresh)
            incoming.blocks[block], self._blocks[block] = start, incoming
            self._granted += end - start

    def rails_in_use(self) -> set[int]:
        """Those whose cards may write to the receiver's buffer."""
        if self._borrower is None:
            return set()
        return {block.rail for block in self._borrower.blocks if block.is_lent()}

    def release_buffer(self, now: float) -> Release:
        """Take one step towards leaving the receiver's buffer for memory of our own."""
        if incoming := self._borrower:
            if incoming in self._fetching:
                self._fetching.remove(incoming)
            if self.rails_in_use():
                return Release.LENT
            if not self.inbox or self.inbox[0] is not incoming:
                self._drop(incoming)
            elif not self._move(incoming):
                return Release.AGAIN
            self._borrower, self._moving, self._moved = None, None, 0
            self._grant()
        self._linger(now + _LINGER)
        return Release.DONE

    def _drop(self, incoming: Incoming) -> None:
        incoming.views = []
        for block in incoming.blocks:
            block.divert_readers()
            block.view = allocate(len(block.view))[1]

    def _move(self, incoming: Incoming) -> bool:
        """Copy one more settled block. After the last, move the open ones and return True."""
        part, view = self._moving = self._moving or allocate(incoming.size)
        start, former = self._moved, incoming.views[0]
        if incoming.settled - start > BLOCK:
            self._moved = end = start + BLOCK
            view[start:end] = former[start:end]
            return False
        view[start : incoming.granted] = former[start : incoming.granted]
        incoming.parts, incoming.views = (part,), [view]
        for block, offset in incoming.blocks.items():
            block.divert_readers()
            block.view = view[offset : offset + len(block.view)]
        if incoming.ungranted:
            self._fetching.appendleft(incoming)
        return True
