"""What two dispatchers tell each other, and what each remembers. docs/dispatch.md has the exchange.

A session outlives connections. Each end names its half with a cookie, and takes a new one whenever
it has forgotten the other, so a changed cookie always means a reset. A message keeps its number
and is held until the peer has taken it; the peer skips numbers that it has already taken.
"""

from __future__ import annotations

import struct
from typing import Any, Final, NamedTuple

from .errors import ProtocolError
from .frames import OVERHEAD

CHANNELS: Final = (
    ("messenger.dispatch.control", 2),
    ("messenger.dispatch.normal", 0),
    ("messenger.dispatch.urgent", 1),
)
"""With their priorities, in the order in which the dialler opens them."""
NORMAL: Final = 0
URGENT: Final = 1

HELLO: Final = 1
WELCOME: Final = 2
WAIT: Final = 3
_GREETING = struct.Struct("<BQQ?")
TAKEN = struct.Struct("<QQ")  # for each lane, the number of the next message that is wanted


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


def parse_taken(message: object) -> tuple[int, ...]:
    if type(message) is not bytes or len(message) < TAKEN.size:
        raise ProtocolError("the peer sent a malformed acknowledgement")
    return TAKEN.unpack_from(message)


def parse_message(message: object) -> tuple[int, int, int, dict[Any, Any]]:
    match message:
        case [int(type_id), int(version), int(compatible), dict(fields), *_]:
            return type_id, version, compatible, fields
    raise ProtocolError("a message is a list of its type, two versions and its fields")


def cost_of(parts: list[memoryview]) -> int:
    return sum(map(len, parts)) + 4 * OVERHEAD  # a list and a view take more than `bytes` does


class Backlog:
    """The encoded messages of one lane that the peer has not yet taken."""

    def __init__(self) -> None:
        self.messages: dict[int, list[memoryview]] = {}
        self.first = self.end = 0
        self.transmitted = 0
        """Those before this have been given to some connection."""
        self.cost = 0

    def append(self, parts: list[memoryview]) -> None:
        self.messages[self.end] = parts
        self.end += 1
        self.cost += cost_of(parts)

    def on_taken(self, number: int) -> None:
        if number > self.transmitted:
            raise ProtocolError("the peer acknowledged a message that was never sent")
        self.forget_before(number)

    def forget_before(self, number: int) -> None:
        while self.first < number:
            self.cost -= cost_of(self.messages.pop(self.first))
            self.first += 1
