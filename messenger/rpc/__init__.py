"""Remote calls, notifications and streams. See docs/rpc.md."""

from ._client import Client, open_client
from ._connect import connect
from ._errors import CallLost, Error, RemoteError
from ._hooks import Request
from ._interface import idempotent
from ._metadata import metadata
from ._server import Server, serve
from ._service import Call, Service, current_call
from ._stream import Stream

__all__ = [
    "Call",
    "CallLost",
    "Client",
    "Error",
    "RemoteError",
    "Request",
    "Server",
    "Service",
    "Stream",
    "connect",
    "current_call",
    "idempotent",
    "metadata",
    "open_client",
    "serve",
]
