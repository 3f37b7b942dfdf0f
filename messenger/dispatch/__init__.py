"""Typed messages between named daemons, in the manner of Ceph. See docs/dispatch.md."""

from ._dispatcher import Dispatcher, UnknownPeer
from ._handlers import Sender
from ._messages import message
from ._policy import Policy
from ._table import PeerStatus
from ._waits import Deadlock

__all__ = ["Deadlock", "Dispatcher", "PeerStatus", "Policy", "Sender", "UnknownPeer", "message"]
