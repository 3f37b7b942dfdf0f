from typing import TypeAlias

_Body: TypeAlias = bytes | memoryview
_Header: TypeAlias = tuple[int, ...]
_Record: TypeAlias = tuple[_Header, _Body]

def check_msgpack(data: bytes, max_depth: int, max_elements: int, /) -> int:
    """0, or ELOOP if it is too deep, E2BIG if it has too many elements, or else EBADMSG."""

def encode_checked(header: _Header, body: _Body, /) -> tuple[bytes, _Body]:
    """A record's head, with both checksums, and its body."""

def crc32c(data: bytes | memoryview, /) -> int: ...
def crc32c_portable(data: bytes | memoryview, /) -> int: ...
def measure(value: object, limits: tuple[object, ...], /) -> int:
    """ELOOP, E2BIG or EMSGSIZE if it is over a limit, -1 if it is plain, and otherwise 0.

    `limits` are its depth, elements and size, the largest `bytes` that is plain, and `ExtType`.
    A plain value is all of msgpack's own types, and has no tuple as a key.
    """

def new_bytes(size: int, /) -> bytes:
    """Its content is undefined, and must be filled before anyone sees it."""

def decode_bare(data: memoryview, count: int, /) -> tuple[list[_Record], int]: ...
def decode_checked(data: memoryview, count: int, /) -> tuple[list[_Record], int]:
    """Both give the small, sound records that `data[:count]` starts with, and where they end."""

def socket_receive(fd: int, buffer: memoryview, /) -> int: ...
def socket_send(fd: int, head: bytes, body: bytes | memoryview, /) -> int:
    """Both give the bytes moved, 0 if they would block, or a negative errno."""
