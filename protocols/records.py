"""Records: what a rail carries after its handshake. Each is a fixed header and a body.

A header is verified before anything in it is used, since it may steer a body straight into a
message's final buffer. Damage is the rail's fault, never the peer's: the rail is dropped, and the
connection sends the data again.
"""

from __future__ import annotations

import struct
from typing import Final, TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .._bytes import crc32c, decode_bare, decode_checked, encode_checked
from .buffers import allocate

# Kinds. These are plain integers because an enum costs too much on the data path.
SEGMENT: Final = 0  # frames; `number` is its place among the connection's segments
CHUNK: Final = 1  # part of a large message; `number` is the grant, `unit` the place in it
PLACED: Final = 2  # stands for a chunk that RDMA WRITE has put in place; the body is its size
CONTROL: Final = 3  # about rails and the connection; `number` is its place among its kind
PING: Final = 4  # `number` is the heartbeat that the sender would like, in milliseconds
ACK: Final = 5  # as PING, but it is not counted and needs no answer
END: Final = 6  # the sender has ended the connection

MAX_BODY: Final = 4 << 20

Header: TypeAlias = tuple[int, ...]
"""kind, unit, size, number, confirmed (records on this rail), acknowledged (segments)"""
Body: TypeAlias = bytes | memoryview
Record: TypeAlias = tuple[Header, Body]

_HEADER = struct.Struct("<HHIQQQ")
_CHECKED_HEADER = struct.Struct(_HEADER.format + "I")
_CRC_SIZE = 4
_CRC_RESIDUE = 0x48674BC7  # of any bytes followed by their own CRC32C
_TAG_SIZE = 16
_LARGE = 64 << 10
_FORGED = "a record failed its authentication"


class Damaged(Exception):
    """A record failed its checksum or its authentication."""


class Seal:
    """Encodes and decodes one rail's records. This one trusts the link not to damage them."""

    head_size = _HEADER.size
    tag_size = 0

    def encode(self, header: Header, body: Body, /) -> tuple[bytes, Body]:
        return _HEADER.pack(*header), body

    def decode_small(self, data: memoryview, count: int, /) -> tuple[list[Record], int]:
        """A short cut: any number of the whole records that `data[:count]` starts with."""
        return decode_bare(data, count)

    def decode_head(self, head: memoryview) -> Header:
        return _HEADER.unpack(head)

    def decode_body(self, body: memoryview) -> Body:
        return body

    def decode_into(self, body: memoryview, target: memoryview) -> None:
        """Only for a seal with a tag, whose bodies cannot be read straight into place."""
        raise NotImplementedError


class ChecksumSeal(Seal):
    """Adds a CRC32C of the body to the header, and then one of the header."""

    head_size = _CHECKED_HEADER.size + _CRC_SIZE
    encode = staticmethod(encode_checked)
    decode_small = staticmethod(decode_checked)

    def __init__(self) -> None:
        self._expected = 0

    def decode_head(self, head: memoryview) -> Header:
        if crc32c(head) != _CRC_RESIDUE:
            raise Damaged("a header failed its checksum")
        fields = _CHECKED_HEADER.unpack_from(head)
        self._expected = fields[6]
        return fields[:6]

    def decode_body(self, body: memoryview) -> Body:
        if crc32c(body) != self._expected:
            raise Damaged("a record failed its checksum")
        return body


class Cipher:
    """One direction of one rail: Noise's CipherState, over AES-256-GCM.

    Every rail has keys of its own, and data that is sent again is encrypted again, so a counter
    is all that nonces need.
    """

    REKEY_AFTER = 1 << 36  # bytes; well inside GCM's bounds for one key

    def __init__(self, key: bytes) -> None:
        self._aead = AESGCM(key)
        self._count = 0
        self._used = 0

    def encrypt(self, plain: Body, associated: bytes | None = None) -> bytes:
        sealed = self._aead.encrypt(self._count.to_bytes(12), plain, associated)
        self._advance(len(sealed))
        return sealed

    def decrypt(self, sealed: Body, associated: bytes | None = None) -> bytes:
        try:
            plain = self._aead.decrypt(self._count.to_bytes(12), sealed, associated)
        except InvalidTag:
            raise Damaged(_FORGED) from None
        self._advance(len(sealed))
        return plain

    def encrypt_into(self, plain: Body, sealed: memoryview) -> None:
        self._aead.encrypt_into(self._count.to_bytes(12), plain, None, sealed)
        self._advance(len(sealed))

    def decrypt_into(self, sealed: Body, plain: memoryview) -> None:
        try:
            self._aead.decrypt_into(self._count.to_bytes(12), sealed, None, plain)
        except InvalidTag:
            raise Damaged(_FORGED) from None
        self._advance(len(sealed))

    def _advance(self, size: int) -> None:
        self._count += 1
        self._used += size
        if self._used >= self.REKEY_AFTER:  # Noise, section 4.2
            self._aead = AESGCM(self._aead.encrypt(bytes(4) + b"\xff" * 8, bytes(32), None)[:32])
            self._used = 0


class CipherSeal(Seal):
    """Encrypts the header and the body apart, so that even the size is authenticated first."""

    head_size = _HEADER.size + _TAG_SIZE
    tag_size = _TAG_SIZE

    def __init__(self, sending: Cipher, receiving: Cipher) -> None:
        self._encrypt, self._decrypt = sending.encrypt, receiving.decrypt
        self._encrypt_into, self._decrypt_into = sending.encrypt_into, receiving.decrypt_into

    def encode(self, header: Header, body: Body, /) -> tuple[bytes, Body]:
        head = self._encrypt(_HEADER.pack(*header))
        if len(body) < _LARGE:
            return head, self._encrypt(body)
        self._encrypt_into(body, sealed := allocate(len(body) + _TAG_SIZE)[1])
        return head, sealed

    def decode_small(self, data: memoryview, count: int, /) -> tuple[list[Record], int]:
        return [], 0

    def decode_head(self, head: memoryview) -> Header:
        return _HEADER.unpack(self._decrypt(head))

    def decode_body(self, body: memoryview) -> Body:
        return self._decrypt(body)

    def decode_into(self, body: memoryview, target: memoryview) -> None:
        self._decrypt_into(body, target)
