"""What `PathMachine.next_action` gives. The driver carries out each in order.

An *attempt* is one try at making a rail: a probe at the dialler, or its other end at the listener.
It has the number that its rail would have.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from ..control import PathMessage
from ..errors import Reason
from .path import Path


class Redial(Enum):
    """A probe by a connection that has no rail, after one that has not succeeded."""

    AGAIN = auto()
    SPARE = auto()
    """The one before still waits for an answer."""


@dataclass(frozen=True, slots=True)
class StartProbe:
    """Make a link and shake hands on it. End with `on_joined` or `on_probe_failed`.

    The handshake's last message is sent only on `AddRail`.
    """

    number: int
    path: Path | None
    """None dials the user's address afresh."""
    mtu: int | None
    """For a negotiated link, and None for one that is dialled."""
    port: int | None
    """Where to dial, if the listener has said."""
    failures: int
    """Of this path's probes, in a row."""
    has_worked: bool
    redial: Redial | None
    """If set, it may wait its turn among other connections', and then calls `on_probe_begun`."""


@dataclass(frozen=True, slots=True)
class AnswerProbe:
    """Give a probe the listener's token, or its reason for refusing."""

    number: int
    answer: object


@dataclass(frozen=True, slots=True)
class AcceptLink:
    """Make the listener's end of a negotiated link, and answer the handshake on it.

    Call `on_token` once it has one, and end with `on_attempt_ended`.
    """

    number: int
    path: Path
    mtu: int
    token: object


@dataclass(frozen=True, slots=True)
class AbortAttempt:
    """Stop it. It must still report its end, and a probe reports this as its failure."""

    number: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class AddRail:
    """The link that has just joined becomes a rail. A dialler tells the listener so."""

    number: int
    path: Path
    rank: int | None


@dataclass(frozen=True, slots=True)
class DropRail:
    number: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class DrainRail:
    number: int
    drained: bool


@dataclass(frozen=True, slots=True)
class PingRails:
    """Give the peer something to confirm on every rail."""


@dataclass(frozen=True, slots=True)
class SendControl:
    message: PathMessage


@dataclass(frozen=True, slots=True)
class EndConnection:
    reason: Reason


Action: TypeAlias = (
    StartProbe
    | AnswerProbe
    | AcceptLink
    | AbortAttempt
    | AddRail
    | DropRail
    | DrainRail
    | PingRails
    | SendControl
    | EndConnection
)
