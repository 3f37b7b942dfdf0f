"""What `selftest` may ask of `serve`, with the bounds of each field.

Each check has a channel. A request is a map, and its answer `{"result": ...}` or
`{"refused": reason}`. Payload goes between them as raw messages.
"""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..._api.channel import Channel
from ..._config.units import MIB
from ..._errors import Explained
from ...protocols.errors import ProtocolError, Reason
from ...protocols.frames import RESERVED
from .reasons import refusal

LAYER = "selftest"
CHANNEL = f"{RESERVED}{LAYER}.check"  # reserved, so that no other daemon's own code is handed it
MAX_SIZE = 128 * MIB
MAX_PAIRS = 8
MAX_WAIT = 600.0
"""How long `serve` waits for the next request."""

_Size = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
_Start = Annotated[int, Meta(ge=0, lt=1 << 32)]
_24Bits = Annotated[int, Meta(ge=0, lt=1 << 24)]


class Greet(Struct, tag="greet"):
    """Answered at once, to show that `serve` is there."""


class Describe(Struct, tag="describe"):
    """Answered with `HostFacts`."""


class Observe(Struct, tag="observe"):
    """Answered with an `Observation`."""


class Observation(Struct):
    active_rails: int
    bytes_written: int
    pin_refusal: list[str] | None


class Echo(Struct, tag="echo"):
    """Verify each message from now on, and answer it with as many bytes from the next start."""

    start: _Start


class Allocate(Struct, tag="allocate"):
    """Use a new region, in place of any other, from now on. Answered with its handle."""

    size: Annotated[int, Meta(ge=1, le=MAX_SIZE)]


class Fill(Struct, tag="fill"):
    start: _Start
    size: _Size


class Verify(Struct, tag="verify"):
    runs: Annotated[list[tuple[_Start, _Size]], Meta(max_length=8192)]


class SendPayload(Struct, tag="send"):
    """Answered with what was filled, as payload."""


class ReceivePayload(Struct, tag="receive"):
    """Answered when the payload may come, and again when it has."""


class StartPyverbs(Struct, tag="start_pyverbs"):
    """Answered with where it is installed. The next two requests need it."""


class OpenPairs(Struct, tag="open_pairs"):
    """The dialler's endpoint, the listener's and the MTU of each. Answered with `PairEnd`s."""

    pairs: Annotated[list[tuple[Any, Any, int]], Meta(max_length=MAX_PAIRS)]


class PairEnd(Struct):
    """How one end of a pair of GIDs stands in pyverbs."""

    qpn: _24Bits = 0
    psn: _24Bits = 0
    lid: Annotated[int, Meta(ge=0, le=0xFFFF)] = 0
    grh: bool = False
    address: int = 0
    key: int = 0
    error: Annotated[str, Meta(max_length=1000)] | None = None
    on_wire: bool = False
    """Whether the error is one of packets that were lost or changed."""


class AdvancePairs(Struct, tag="advance_pairs"):
    """Connect them, or the second time send. Answered with `PairEnd`s."""

    ends: Annotated[list[PairEnd], Meta(max_length=MAX_PAIRS)]


AnyRequest = (
    Greet | Describe | Observe | Echo | Allocate | Fill | Verify | SendPayload | ReceivePayload
) | (StartPyverbs | OpenPairs | AdvancePairs)


async def receive_request(channel: Channel) -> AnyRequest:
    try:
        request: AnyRequest = msgspec.convert(await channel.receive(), AnyRequest)
    except msgspec.ValidationError as error:
        raise refusal(f"a request is unknown or out of bounds: {error}") from None
    return request


async def send_result(channel: Channel, result: object = None) -> None:
    await channel.send({"result": result})


async def send_refusal(channel: Channel, reason: Reason) -> None:
    await channel.send({"refused": reason.to_wire()})


def as_result(message: object) -> Any:
    match message:
        case {"result": result}:
            return result
        case {"refused": reason}:
            raise Explained(Reason.from_wire(reason))
    raise ProtocolError("the peer sent a malformed answer")


def as_payload(message: object) -> bytes:
    if not isinstance(message, bytes):
        as_result(message)  # a refusal says more
        raise ProtocolError("the peer sent no payload")
    if len(message) > MAX_SIZE:
        raise refusal(f"a message of {len(message)} bytes is over the limit of {MAX_SIZE}")
    return message
