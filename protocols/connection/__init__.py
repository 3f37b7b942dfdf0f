"""The core of a connection: delivery, flow control and failover, with no I/O and no clock.

These names are its whole interface. Nothing outside this folder imports the modules in it.
"""

from .channels import CHANNEL_CLOSED, Limits
from .core import CLOSED, REVOKED, ConnectionCore
from .events import (
    Busy,
    ChannelFinished,
    ChannelOpened,
    ChannelReady,
    ControlReceived,
    Ended,
    Event,
    JobEnded,
    LoanEnded,
    LoanWanted,
    MessageReleased,
    RailDropped,
    RailsChanged,
    SourceReleased,
)
from .health import Timeouts
from .outputs import (
    TARGET,
    ChannelStatus,
    Head,
    LastRecord,
    Message,
    RailStatus,
    Record,
    Release,
    Write,
)
from .states import ConnectionState, ReceiveState, SendState

__all__ = [
    "CHANNEL_CLOSED",
    "CLOSED",
    "REVOKED",
    "TARGET",
    "Busy",
    "ChannelFinished",
    "ChannelOpened",
    "ChannelReady",
    "ChannelStatus",
    "ConnectionCore",
    "ConnectionState",
    "ControlReceived",
    "Ended",
    "Event",
    "Head",
    "JobEnded",
    "LastRecord",
    "Limits",
    "LoanEnded",
    "LoanWanted",
    "Message",
    "MessageReleased",
    "RailDropped",
    "RailStatus",
    "RailsChanged",
    "ReceiveState",
    "Record",
    "Release",
    "SendState",
    "SourceReleased",
    "Timeouts",
    "Write",
]
