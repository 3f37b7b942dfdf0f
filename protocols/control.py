"""Control messages: what the two ends tell each other about rails and the connection.

Each arrives once and in order, over any rail at all. This is the only file that knows their form on
the wire.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, assert_never, get_args

from . import frames
from .endpoint import MAX_LANES, Endpoint
from .errors import ProtocolError, Reason
from .offer import Offer, ports_from_wire
from .records import Body

Step = Literal["connect", "probe", "mtu", "join", "traffic"]
"""How far a path got before it failed."""


@dataclass(frozen=True, slots=True)
class RailStalled:
    """Stop using this rail until it confirms something."""

    rail: int


@dataclass(frozen=True, slots=True)
class RailDown:
    """The sender has dropped this rail."""

    rail: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class Close:
    """All that the sender sent is delivered. The answer is the END record."""


@dataclass(frozen=True, slots=True)
class Drain:
    """Keep payload off this rail, or stop doing so."""

    rail: int
    drained: bool


@dataclass(frozen=True, slots=True)
class NewOffer:
    """The sender's host has changed."""

    offer: Offer
    ports: dict[str, int] | None = None
    """From a listener: the TCP port at each of its addresses."""


@dataclass(frozen=True, slots=True)
class LinkRequest:
    """From a dialler: make the listener's end of a negotiated link."""

    rail: int
    dialler: Endpoint
    listener: Endpoint
    mtu: int
    token: object
    lane: int = 0


@dataclass(frozen=True, slots=True)
class LinkReady:
    """From a listener: its end of that link is made."""

    rail: int
    token: object


@dataclass(frozen=True, slots=True)
class LinkRefused:
    """From a listener: its end of that link cannot be made."""

    rail: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class ProbeFailed:
    """From a dialler: this path does not work, and why."""

    rail: int
    dialler: Endpoint
    listener: Endpoint
    reason: Reason
    step: Step | None
    lane: int = 0


@dataclass(frozen=True, slots=True)
class Renew:
    """From a listener: begin a `Renewal`."""


@dataclass(frozen=True, slots=True)
class Flight:
    """One end's turn in a `Renewal`."""

    data: bytes
    proof: bytes
    """Empty but in its last."""


PathMessage: TypeAlias = (
    RailDown | Drain | NewOffer | LinkRequest | LinkReady | LinkRefused | ProbeFailed
)
"""Those for the path machine. The core acts on `RailDown` too, if the rail is up."""
Message: TypeAlias = RailStalled | Close | PathMessage | Renew | Flight


def encode(message: Message) -> bytes:
    items: list[object]
    match message:
        case RailStalled(rail):
            items = ["stalled", rail]
        case RailDown(rail, reason):
            items = ["down", rail, reason.to_wire()]
        case Close():
            items = ["close"]
        case Drain(rail, drained):
            items = ["drain", rail, drained]
        case NewOffer(offer, ports):
            items = ["offer", offer.to_wire(), *([] if ports is None else [ports])]
        case LinkRequest(rail, dialler, listener, mtu, token, lane):
            items = ["rdma", rail, dialler.to_wire(), listener.to_wire(), mtu, token]
            items += [lane] if lane else []
        case LinkReady(rail, token):
            items = ["ready", rail, token]
        case LinkRefused(rail, reason):
            items = ["refused", rail, reason.to_wire()]
        case ProbeFailed(rail, dialler, listener, reason, step, lane):
            items = ["failed", rail, dialler.to_wire(), listener.to_wire(), reason.to_wire(), step]
            items += [lane] if lane else []
        case Renew():
            items = ["renew"]
        case Flight(data, proof):
            items = ["tls", data, proof]
        case _:
            assert_never(message)
    return frames.pack(items)


def decode(body: Body, *, from_dialler: bool) -> Message | None:
    """Read a peer's message. None is one that we do not know, which a later release may send."""
    match frames.unpack(body):
        case ["stalled", int(rail), *_]:
            return RailStalled(rail)
        case ["down", int(rail), reason, *_]:
            return RailDown(rail, Reason.from_wire(reason))
        case ["close", *_]:
            return Close()
        case ["drain", int(rail), bool(drained), *_]:
            return Drain(rail, drained)
        case ["offer", offer, *_] if from_dialler:
            return NewOffer(Offer.from_wire(offer))
        case ["offer", offer, ports, *_]:
            return NewOffer(Offer.from_wire(offer), ports_from_wire(ports))
        case ["rdma", int(rail), dialler, listener, int(mtu), token, *rest] if from_dialler:
            ends = Endpoint.from_wire(dialler), Endpoint.from_wire(listener)
            return LinkRequest(rail, *ends, mtu, token, _lane(rest))
        case ["ready", int(rail), token, *_] if not from_dialler:
            return LinkReady(rail, token)
        case ["refused", int(rail), reason, *_] if not from_dialler:
            return LinkRefused(rail, Reason.from_wire(reason))
        case ["failed", int(rail), dialler, listener, reason, step, *rest] if from_dialler:
            ends = Endpoint.from_wire(dialler), Endpoint.from_wire(listener)
            known = step if step in get_args(Step) else None
            return ProbeFailed(rail, *ends, Reason.from_wire(reason), known, _lane(rest))
        case ["renew", *_] if not from_dialler:
            return Renew()
        case ["tls", bytes(data), bytes(proof), *_]:
            return Flight(data, proof)
        case [str(), *_]:
            return None
    raise ProtocolError("the peer sent a malformed control message")


def _lane(rest: list[object]) -> int:
    match rest:
        case [int(lane), *_] if 0 <= lane < MAX_LANES:
            return lane
    return 0
