"""What `ConnectionCore.next_event` gives. The driver handles each in order.

Those that come with each large message are not frozen, which would treble what they cost to make.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ..._pieces import Pieces
from ..control import Flight, PathMessage, Renew
from ..errors import Reason
from .outputs import LastRecord, RailStatus


@dataclass(frozen=True, slots=True)
class ChannelOpened:
    """The peer has opened a channel."""

    channel: int
    name: str
    priority: int


@dataclass(frozen=True, slots=True)
class ChannelReady:
    """A call on this channel that could not proceed may now."""

    channel: int


@dataclass(frozen=True, slots=True)
class ChannelFinished:
    """Nothing more will cross in either direction. This is the channel's last event."""

    channel: int


@dataclass(slots=True)
class MessageReleased:
    """The core no longer reads the memory of the message that was sent with this tag."""

    tag: int


@dataclass(slots=True)
class LoanWanted:
    """Let the peer write to these pieces on that rail. Once it can, or cannot, call `lend`."""

    block: int
    pieces: Pieces
    rail: int
    with_gaps: bool
    """Whether what lies between them may be lent too."""


@dataclass(slots=True)
class LoanEnded:
    """Take back what was lent of this block, or is being lent. Then call `on_loan_returned`."""

    block: int


@dataclass(slots=True)
class SourceReleased:
    """No more `Write` comes from this source. Once all have finished, call `on_source_returned`."""

    source: int
    is_whole: bool
    """Whether the peer has it all, so that a write which has yet to start is to be dropped."""


@dataclass(slots=True)
class JobEnded:
    """Nothing touches the memory of this share or transfer any more."""

    job: int
    failure: Reason | None
    """Why a transfer is not complete."""


@dataclass(frozen=True, slots=True)
class RailsChanged:
    """Which rails are stalled or carry payload may have changed, and so may `was_usable`."""


@dataclass(frozen=True, slots=True)
class RailDropped:
    """Close this rail's link."""

    rail: RailStatus
    reason: Reason


@dataclass(frozen=True, slots=True)
class Busy:
    """Payload is flowing. This comes about once a second, for as long as it does."""


@dataclass(frozen=True, slots=True)
class ControlReceived:
    message: PathMessage | Renew | Flight


@dataclass(frozen=True, slots=True)
class Ended:
    """The connection has ended. Send each rail's last record, and close its link.

    Every loan, source, job and message is released too. It comes again after `ConnectionCore.fail`.
    """

    reason: Reason
    last: tuple[LastRecord, ...]


Event: TypeAlias = (
    ChannelOpened
    | ChannelReady
    | ChannelFinished
    | MessageReleased
    | LoanWanted
    | LoanEnded
    | SourceReleased
    | JobEnded
    | RailsChanged
    | RailDropped
    | Busy
    | ControlReceived
    | Ended
)
