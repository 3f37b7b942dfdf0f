"""What two dispatchers tell each other, and what each remembers. docs/wire-protocol.md has more.

A session outlives connections. Each end names its half with a cookie, and takes a new one whenever
it has forgotten the other, so a changed cookie always means a reset. A message keeps its number
and is held until the peer has taken it; the peer skips numbers that it has already taken.
"""

from __future__ import annotations

import heapq
import math
import struct
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from . import features
from .errors import ProtocolError, printable
from .frames import OVERHEAD

_CHANNELS = (
    ("messenger.dispatch.control", 2),
    ("messenger.dispatch.normal", 0),
    ("messenger.dispatch.urgent", 1),
    ("messenger.dispatch.reply", 0),
    ("messenger.dispatch.urgent-reply", 1),
)
NORMAL: Final = 0
URGENT: Final = 1
REPLY: Final = 2
"""Added to either lane, for its replies."""
LANE_COUNT: Final = 4

HELLO: Final = 1
WELCOME: Final = 2
WAIT: Final = 3
MAX_HOPS: Final = 256
_GREETING = struct.Struct("<BQQ?")


def channels_for(agreed: int) -> tuple[tuple[str, int], ...]:
    """Their names and priorities under these features, in the order that the dialler opens them."""
    return _CHANNELS if agreed & features.REPLIES else _CHANNELS[: 1 + REPLY]


class Greeting(NamedTuple):
    kind: int
    cookie: int
    serial: int
    """Rises with each greeting, so that one which was overtaken can be told."""
    can_dial: bool
    """Whether its sender knows its receiver's address."""

    def to_wire(self) -> bytes:
        return _GREETING.pack(*self)

    @classmethod
    def from_wire(cls, message: object, *kinds: int) -> Greeting:
        if type(message) is not bytes or len(message) < _GREETING.size or message[0] not in kinds:
            raise ProtocolError("the peer sent a malformed greeting")
        return cls(*_GREETING.unpack_from(message))


class Taken(NamedTuple):
    """An acknowledgement."""

    numbers: Sequence[int]
    """For each lane, that of the next message that is wanted."""

    def to_wire(self) -> bytes:
        return struct.pack(f"<{len(self.numbers)}Q", *self.numbers)


class Profile(NamedTuple):
    """What a dispatcher says of itself."""

    versions: dict[int, int]
    """Of each message type that it handles."""
    address: str | None

    def to_wire(self) -> tuple[object, ...]:
        return "profile", self.versions, self.address


class Hop(NamedTuple):
    """A queue that a `WaitProbe` has passed."""

    queue: tuple[int, int, int]
    """Its owner's incarnation, its number there, and how much of it had been taken."""
    text: str
    """Who waits for it."""


class WaitProbe(NamedTuple):
    """Says that a handler waits for the receiver to take from a lane, and who waits for that."""

    lane: int
    hops: list[Hop]
    """The last is that lane's queue."""

    def to_wire(self) -> tuple[object, ...]:
        return "waiting", self.lane, [(*hop.queue, hop.text) for hop in self.hops]


def parse_control(message: object, lanes: int) -> Taken | Profile | WaitProbe | None:
    """Anything on the control channel but a greeting. None if it is from a later release."""
    match message:
        case bytes() if len(message) >= 8 * lanes:
            return Taken(struct.unpack_from(f"<{lanes}Q", message))
        case ["profile", dict(versions), str() | None as address, *_] if all(
            type(each) is int for item in versions.items() for each in item
        ):
            return Profile(versions, address and printable(address))
        case ["waiting", int(lane), list(hops), *_] if 0 <= lane < lanes and hops:
            return WaitProbe(lane, [_parse_hop(hop) for hop in hops[-MAX_HOPS:]])
        case [str(verb), *_] if verb not in ("profile", "waiting"):
            return None
    raise ProtocolError("the peer sent a malformed control message")


def _parse_hop(hop: object) -> Hop:
    match hop:
        case [int(incarnation), int(queue), int(taken), str(text), *_]:
            return Hop((incarnation, queue, taken), printable(text))
    raise ProtocolError("the peer sent a malformed control message")


def parse_message(message: object) -> tuple[int, int, int, dict[Any, Any]]:
    match message:
        case [int(type_id), int(version), int(compatible), dict(fields), *_]:
            return type_id, version, compatible, fields
    raise ProtocolError("a message is a list of its type, two versions and its fields")


@dataclass(slots=True)
class Envelope:
    """An encoded message, until the peer has taken it."""

    parts: list[memoryview]
    size: int
    deadline: float = math.inf
    """It is dropped unless it has left by then."""
    epoch: int | None = None
    """For a reply, the `Backlog.epoch` in which its request came."""
    position: int | None = None
    """Its place among the messages of the channel that has it now."""
    has_left: bool = False
    """Whether a former connection may have brought it to the peer."""
    cost: int = field(init=False)

    def __post_init__(self) -> None:
        self.cost = self.size + 4 * OVERHEAD  # a list and a view take more than `bytes` does


class Backlog:
    """The messages of one lane that the peer has not yet taken, by number."""

    def __init__(self) -> None:
        self.messages: OrderedDict[int, Envelope] = OrderedDict()
        self.end = self.cost = 0
        self.taken = 0
        """What the peer last acknowledged."""
        self.epoch = 0
        """How often the peer has forgotten us."""
        self._written = 0  # the highest number that the peer may have heard of
        self._deadlines: list[tuple[float, int]] = []  # a heap, with some that have gone

    @property
    def first(self) -> int:
        return next(iter(self.messages), self.end)

    def append(self, envelope: Envelope) -> None:
        self.messages[self.end] = envelope
        self._note_deadline(self.end, envelope)
        self.end += 1
        self.cost += envelope.cost

    def _note_deadline(self, number: int, envelope: Envelope) -> None:
        if envelope.deadline < math.inf:
            if len(self._deadlines) > 2 * len(self.messages) + 16:
                self._deadlines = sorted({e for e in self._deadlines if e[1] in self.messages})
            heapq.heappush(self._deadlines, (envelope.deadline, number))

    def next_from(self, number: int) -> int | None:
        """The first that is here, of this number and the later ones."""
        if number not in self.messages:
            number = max(number, self.first)
        while number < self.end and number not in self.messages:
            number += 1
        return number if number < self.end else None

    def on_writing(self, number: int, position: int) -> None:
        self._written = max(self._written, number + 1)
        if envelope := self.messages.get(number):
            envelope.position = position

    def on_taken(self, number: int) -> None:
        if number > self._written:
            raise ProtocolError("the peer acknowledged a message that was never sent")
        self.taken = max(self.taken, number)
        while self.messages and next(iter(self.messages)) < number:
            self.cost -= self.messages.popitem(last=False)[1].cost

    def on_disconnected(self, transmitted: int) -> None:
        """The channel has stopped, and so many of its messages had left this host."""
        for number, envelope in self.messages.items():
            if number >= self._written:
                break
            if envelope.position is not None:
                envelope.has_left |= envelope.position < transmitted
                envelope.position = None
                self._note_deadline(number, envelope)  # `expire` may have passed it over

    def remove(self, number: int) -> None:
        if envelope := self.messages.pop(number, None):
            self.cost -= envelope.cost

    def expire(self, now: float) -> bool:
        """Drop those that are late and that no channel has. Say whether there were any."""
        cost = self.cost
        while self._deadlines and self._deadlines[0][0] <= now:
            envelope = self.messages.get(number := heapq.heappop(self._deadlines)[1])
            if envelope and envelope.position is None:
                self.remove(number)
        return self.cost < cost

    def reset(self, *, everything: bool) -> int | None:
        """Drop replies and what the peer may have handled. Give the first number that goes."""
        self.epoch, self.taken = self.epoch + 1, 0
        dropped = [
            number
            for number, envelope in self.messages.items()
            if everything or envelope.has_left or envelope.epoch is not None
        ]
        for number in dropped:
            self.remove(number)
        return next(iter(dropped), None)
