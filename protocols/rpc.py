"""The envelopes of remote calls. docs/wire-protocol.md has the whole exchange.

An envelope is a raw message: a fixed header, and then a body. The header is not msgpack, so that a
body that cannot be decoded still has a number under which to be answered.
"""

from __future__ import annotations

import struct
from typing import Any, Final

from .errors import ProtocolError

SHARED: Final = "messenger.rpc.calls"
"""The channel that all the small calls of one client share."""
SINGLE: Final = "messenger.rpc.call"
"""A channel for one stream, one large request or one large result."""
LIST_METHODS: Final = "messenger.methods"

MAX_UNANSWERED: Final = 2048
"""On a shared channel. So the server can always read on, and no cancellation waits behind calls."""

TINY: Final = 4 << 10
"""A body that costs no more than the task that waits with it. It may always share a channel."""

REQUEST = struct.Struct("<BQd")  # kind, number, seconds left
CALL: Final = 1
NOTIFY: Final = 2
STREAM: Final = 3
CANCEL: Final = 4
FETCH: Final = 5  # the number is a result's id
# With the feature CALLS:
LEAVING: Final = 6  # answers GO_AWAY: no new request follows

ANSWER = struct.Struct("<BQ")  # kind, number
RESULT: Final = 1  # msgpack: [value]
ERROR: Final = 2  # UTF-8: the type, a NUL and the message
END: Final = 3
STOPPED: Final = 4  # it was cancelled, or its deadline passed
HELD: Final = 5  # an id with which to fetch a large result, and with CALLS its size
# With the feature CALLS:
FAILED: Final = 6  # msgpack: [type, message, code, details]
REFUSED: Final = 7  # it has not started, and never will
STARTED: Final = 8  # first on a channel of its own: it can run, so its arguments may come
SERVING: Final = 9  # first on a shared channel. msgpack: [the names of the idempotent methods]
GO_AWAY: Final = 10  # make no new request
LAST: Final = 11  # no request after this number will be read

_MAX_ERROR_SIZE = 16 << 10
_SHORT_ARRAY, _SHORT_TEXT, _TEXT = 0b1001, 0b101, 0xD9  # how msgpack's types begin
_REQUEST_SIZE, _unpack_request = REQUEST.size, REQUEST.unpack_from
_ANSWER_SIZE, _unpack_answer = ANSWER.size, ANSWER.unpack_from


def parse_request(message: object) -> tuple[int, int, float, bytes]:
    if type(message) is not bytes or len(message) < _REQUEST_SIZE:
        raise ProtocolError("the peer sent a malformed request")
    kind, number, seconds = _unpack_request(message)
    return kind, number, seconds if seconds > 0 else 0.0, message[_REQUEST_SIZE:]  # NaN too


def parse_answer(message: object) -> tuple[int, int, bytes]:
    if type(message) is not bytes or len(message) < _ANSWER_SIZE:
        raise ProtocolError("the peer sent a malformed answer")
    kind, number = _unpack_answer(message)
    body = message[_ANSWER_SIZE:]
    if not RESULT <= kind <= LAST or (kind == HELD and len(body) not in (8, 16)):
        raise ProtocolError(f"the peer sent a malformed answer of kind {kind}")
    return kind, number, body


def parse_invocation(body: object) -> tuple[str, list[Any], dict[str, Any], dict[str, Any]]:
    """A call's method, arguments, keywords and metadata."""
    if type(body) is list and len(body) >= 3:
        method, args, kwargs = body[0], body[1], body[2]
        metadata = body[3] if len(body) > 3 else {}
        if type(method) is str and type(args) is list and type(kwargs) is type(metadata) is dict:
            return method, args, kwargs, metadata
    raise ProtocolError("a call is a list of a method's name, its arguments and its keywords")


def peek_method(body: bytes) -> str | None:
    """The name with which a call begins, if that is in a form that msgpack gives short names."""
    if len(body) < 3 or body[0] >> 4 != _SHORT_ARRAY:
        return None
    if body[1] >> 5 == _SHORT_TEXT:
        return body[2 : 2 + (body[1] & 31)].decode("utf-8", "replace")
    return body[3 : 3 + body[2]].decode("utf-8", "replace") if body[1] == _TEXT else None


def parse_value(body: object) -> Any:
    if type(body) is not list or not body:
        raise ProtocolError("the peer sent a malformed result")
    return body[0]


def held_body(result_id: int, size: int | None) -> bytes:
    return struct.pack("<Q", result_id) if size is None else struct.pack("<QQ", result_id, size)


def parse_held(body: bytes) -> tuple[int, int]:
    """A result's id, and its size or 0."""
    return int.from_bytes(body[:8], "little"), int.from_bytes(body[8:], "little")


def error_body(kind: str, message: str, room: int) -> bytes:
    text = f"{kind}\0{message[:_MAX_ERROR_SIZE]}".encode(errors="backslashreplace")
    return text[: min(room, _MAX_ERROR_SIZE)]


def failure_fields(kind: str, message: str, code: str, room: int) -> tuple[str, ...]:
    """The texts of a FAILED, cut so as to leave room for its details."""
    return *parse_error(error_body(kind, message, room // 2)), code


def parse_failure(body: object) -> tuple[str, str, str, Any]:
    match body:
        case [str(kind), str(message), str(code), details, *_]:
            return kind, message, code, details
    raise ProtocolError("the peer sent a malformed error")


def parse_names(body: object) -> frozenset[str]:
    names = parse_value(body)
    if type(names) is not list or any(type(name) is not str for name in names):
        raise ProtocolError("the peer sent a malformed list of methods")
    return frozenset(names)


def parse_error(body: bytes) -> tuple[str, str]:
    kind, _, message = body.decode(errors="replace").partition("\0")
    return kind, message
