"""Remote calls, notifications and streams over a connection. See docs/rpc.md."""

from ._client import Client, open_client
from ._errors import CallLost, RemoteError
from ._server import serve
from ._service import Call, Service, current_call
from ._stream import Stream

__all__ = [
    "Call",
    "CallLost",
    "Client",
    "RemoteError",
    "Service",
    "Stream",
    "current_call",
    "open_client",
    "serve",
]
