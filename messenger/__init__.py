"""Messages over RDMA and TCP, for trio."""

from ._channel import Channel
from ._connection import Connection
from ._errors import (
    BufferMismatch,
    ChannelBroken,
    ClosedError,
    CloseTimeout,
    ConfigError,
    ConnectError,
    ConnectionLost,
    DecodeError,
    EncodeError,
    PeerRestarted,
)
from ._memory import Buffer
from ._messenger import Messenger, open_messenger
from ._statistics import (
    ChannelStatistics,
    ConnectionStatistics,
    MessengerStatistics,
    Peer,
    RailEvent,
    RailStatistics,
)
from .protocols.errors import MessengerError, ProtocolError, Reason

__all__ = [
    "Buffer",
    "BufferMismatch",
    "Channel",
    "ChannelBroken",
    "ChannelStatistics",
    "CloseTimeout",
    "ClosedError",
    "ConfigError",
    "ConnectError",
    "Connection",
    "ConnectionLost",
    "ConnectionStatistics",
    "DecodeError",
    "EncodeError",
    "Messenger",
    "MessengerError",
    "MessengerStatistics",
    "Peer",
    "PeerRestarted",
    "ProtocolError",
    "RailEvent",
    "RailStatistics",
    "Reason",
    "open_messenger",
]
