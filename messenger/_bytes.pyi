from collections.abc import Callable, Sequence
from typing import TypeAlias

_Body: TypeAlias = bytes | memoryview

class Header:
    """A record's header. A count that the peer gives is read as at most 2**63 - 1."""

    kind: int
    unit: int
    size: int
    number: int
    confirmed: int
    """Records on this rail."""
    acknowledged: int
    """Segments, on all rails."""

    def pack(self) -> bytes: ...
    def pack_checked(self, body: Sequence[_Body]) -> bytes:
        """Pack it with the checksum of the body's parts, and then one of itself."""

    def unpack(self, data: _Body, start: int) -> None: ...
    def unpack_checked(self, data: _Body, start: int) -> bool:
        """False if it is damaged."""

    def matches(self, body: _Body) -> bool:
        """Whether the body has the checksum that `unpack_checked` found."""

class FrameCursor:
    """Steps through the frames of a segment."""

    kind: int
    channel: int
    size: int
    left: int
    """How many bytes follow this frame."""

    def __init__(self, segment: _Body, /) -> None: ...
    def advance(self) -> bool:
        """Move to the next frame. False if no whole one is left."""

    def payload(self) -> bytes: ...

_Failure: TypeAlias = Callable[[int, str], Exception]
"""Makes the exception for an errno and what was being done."""

class LinkIO:
    """Moves bytes on a link that it does not own. Each call gives 0 if it would block.

    The stream's end is ESHUTDOWN, and a link that this end has closed is EBADF.
    """

    def send(self, parts: list[_Body]) -> int: ...
    def receive_into(self, buffer: memoryview) -> int: ...

class SocketIO(LinkIO):
    fd: int

    def __init__(self, fd: int, failure: _Failure) -> None: ...

class RingIO(LinkIO):
    """Takes the addresses of `msgr_link_send`, `msgr_link_receive` and their link."""

    def __init__(self, send: int, receive: int, link: int, failure: _Failure) -> None: ...
    def close(self) -> None:
        """Before the link is freed."""

class ValueLimits:
    """`largest` is the largest `bytes` that is plain, and `extension` is msgpack's `ExtType`."""

    def __init__(
        self, depth: int, elements: int, size: int, largest: int, extension: type
    ) -> None: ...
    def measure(self, value: object) -> int:
        """ELOOP, E2BIG or EMSGSIZE if it is over a limit, -1 if it is plain, and otherwise 0.

        A plain value is all of msgpack's own types, and has no tuple as a key.
        """

    def is_plain_msgpack(self, data: bytes) -> bool:
        """Whether it is well formed, is within the depth and elements, and has no extension."""

def nonce_of(count: int) -> bytes:
    """`count.to_bytes(12)`."""

def frame_head(kind: int, channel: int, size: int) -> bytes: ...
def batch_frame(kind: int, channel: int, batch: list[bytes]) -> bytes:
    """Make a frame whose payload is a msgpack array of these."""

def cut(data: memoryview, start: int, end: int) -> _Body:
    """`data[start:end]`, as a copy or a view, whichever is cheaper."""

def allocate(size: int) -> tuple[bytes, memoryview]:
    """Make a `bytes`, and a view through which to fill it before anyone else sees it."""

def tune_malloc() -> None:
    """Have glibc reuse the memory of freed messages, for the rest of the process's life."""

def check_msgpack(data: bytes, max_depth: int, max_elements: int, /) -> int:
    """0, or ELOOP if it is too deep, E2BIG if it has too many elements, or else EBADMSG."""

def crc32c(data: _Body, /) -> int: ...
def crc32c_portable(data: bytes, /) -> int: ...
