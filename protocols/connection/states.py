"""The life of a connection, and of each half of a channel, as tables.

`advance` is the only way in which any of them changes. A trigger that a row does not list leaves
the state as it is, so to close twice, or to hear of an end after closing, does nothing.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Final, TypeVar


class Trigger(Enum):
    CLOSE = auto()
    """This end's user has closed it."""
    ABORT = auto()
    """This end's user has given up on it, with messages perhaps undelivered."""
    EOF = auto()
    """Its sender has said that nothing more will come."""
    STOP = auto()
    """Nothing more can cross: the other end reads or sends no more, or the connection has ended."""
    TRUNCATE = auto()
    """As STOP, and it cuts off a message that was still crossing, or that a failure has lost."""


class ConnectionState(Enum):
    OPEN = auto()
    CLOSING = auto()
    """The user has closed it, and its channels are delivering what they hold."""
    CLOSE_SENT = auto()
    """All is delivered, and the peer has been asked to end it."""
    ENDED = auto()
    """The peer or a failure has ended it. What arrived can still be received."""
    CLOSED = auto()
    """It has ended, and the user has closed it."""

    @property
    def is_closed(self) -> bool:
        """Whether the user has closed it."""
        return self not in (ConnectionState.OPEN, ConnectionState.ENDED)


class SendState(Enum):
    OPEN = auto()
    ENDED = auto()
    """EOF follows the last message."""
    RESET = auto()
    """RESET follows it, so the peer will not take what it has for everything."""
    STOPPED = auto()
    """The peer reads no more, and this end had not finished."""
    DONE = auto()
    """The peer reads no more, and this end had sent its end."""

    @property
    def has_sent_end(self) -> bool:
        return self in _SENT_END


class ReceiveState(Enum):
    OPEN = auto()
    ENDED = auto()
    """EOF has come. Large messages before it may still be crossing."""
    DONE = auto()
    """Everything has come, and the peer has been told that no more is read."""
    FAILED = auto()
    """What has come is not everything, and no more will."""
    CLOSED = auto()
    """The user has closed the channel, and its input is discarded."""


_T, _C, _S, _R = Trigger, ConnectionState, SendState, ReceiveState
_SENT_END = (_S.ENDED, _S.RESET, _S.DONE)

CONNECTION: Final = {
    _C.OPEN: {_T.CLOSE: _C.CLOSING, _T.STOP: _C.ENDED, _T.ABORT: _C.CLOSED},
    _C.CLOSING: {_T.EOF: _C.CLOSE_SENT, _T.STOP: _C.CLOSED, _T.ABORT: _C.CLOSED},
    _C.CLOSE_SENT: {_T.STOP: _C.CLOSED, _T.ABORT: _C.CLOSED},
    _C.ENDED: {_T.CLOSE: _C.CLOSED, _T.ABORT: _C.CLOSED},
    _C.CLOSED: {},
}
SENDING: Final = {
    _S.OPEN: {_T.EOF: _S.ENDED, _T.ABORT: _S.RESET, _T.STOP: _S.STOPPED},
    _S.ENDED: {_T.ABORT: _S.RESET, _T.STOP: _S.DONE},
    _S.RESET: {_T.STOP: _S.DONE},
    _S.STOPPED: {},
    _S.DONE: {},
}
RECEIVING: Final = {
    _R.OPEN: {_T.EOF: _R.ENDED, _T.STOP: _R.FAILED, _T.TRUNCATE: _R.FAILED, _T.CLOSE: _R.CLOSED},
    _R.ENDED: {_T.STOP: _R.DONE, _T.TRUNCATE: _R.FAILED, _T.CLOSE: _R.CLOSED},
    _R.DONE: {_T.TRUNCATE: _R.FAILED, _T.CLOSE: _R.CLOSED},
    _R.FAILED: {_T.CLOSE: _R.CLOSED},
    _R.CLOSED: {},
}

State = TypeVar("State", ConnectionState, SendState, ReceiveState)


def advance(table: dict[State, dict[Trigger, State]], state: State, trigger: Trigger) -> State:
    return table[state].get(trigger, state)
