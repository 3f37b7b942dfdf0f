"""Typed messages between named daemons, in the manner of Ceph. See docs/dispatch.md."""

from ._dispatcher import Dispatcher, UnknownPeer
from ._handlers import Sender
from ._messages import message
from ._outbox import Policy

__all__ = ["Dispatcher", "Policy", "Sender", "UnknownPeer", "message"]
