"""Records: what a rail carries after its handshake. Each is a fixed header and a body.

A header is verified before anything in it is used, since it may steer a body straight into a
message's final buffer. Damage is the rail's fault, never the peer's: the rail is dropped, and the
connection sends the data again.
"""

from __future__ import annotations

from typing import Any, Final, TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import ciphers
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .._bytes import Header, allocate, cut, nonce_of

# Kinds. These are plain integers because an enum costs too much on the data path.
SEGMENT: Final = 0  # frames, or one message whose channel and kind are in `unit`
CHUNK: Final = 1  # part of a large message; `number` is the grant, `unit` the place in it
PLACED: Final = 2  # stands for a chunk that RDMA WRITE has put in place; the body is its size
CONTROL: Final = 3  # about rails and the connection; `number` is its place among its kind
PING: Final = 4  # `number` is the heartbeat that the sender would like, in milliseconds
ACK: Final = 5  # as PING, but it is not counted and needs no answer
END: Final = 6  # the sender has ended the connection

MAX_BODY: Final = 4 << 20

Body: TypeAlias = bytes | memoryview

_HEAD_SIZE = 32
_CRC_SIZE = 4
_TAG_SIZE = 16
_LARGE = 64 << 10
_FORGED = "a record failed its authentication"


class Damaged(Exception):
    """A record failed its checksum or its authentication."""


class Encryption:
    """A large body that has its nonce, and is encrypted as memory is found for the result."""

    def __init__(self, key: bytes, aead: AESGCM, nonce: bytes, plain: Body) -> None:
        self._key, self._aead, self._nonce, self._plain = key, aead, nonce, memoryview(plain)
        self._stream: Any = None
        self._tag = b""
        self.left = len(plain) + _TAG_SIZE
        """How many bytes of the result have yet to be taken."""

    def fill(self, target: memoryview) -> int:
        """Write as much of the result as fits, and return how much that was."""
        if self._stream is None:
            if len(target) >= self.left:  # a stream takes several microseconds to set up
                count, self.left = self.left, 0
                self._aead.encrypt_into(self._nonce, self._plain, None, target[:count])
                return count
            algorithm, mode = ciphers.algorithms.AES(self._key), ciphers.modes.GCM(self._nonce)
            self._stream = ciphers.Cipher(algorithm, mode).encryptor()
        count = min(len(target), len(self._plain))
        if count:
            self._stream.update_into(self._plain[:count], target)
            self._plain = self._plain[count:]
        if not self._plain and not self._tag:
            self._stream.finalize()
            self._tag = self._stream.tag
        piece = self._tag[: len(target) - count]
        target[count : count + len(piece)], self._tag = piece, self._tag[len(piece) :]
        self.left -= count + len(piece)
        return count + len(piece)

    def rest(self) -> bytes:
        """Take all that is left of the result."""
        data, view = allocate(self.left)
        self.fill(view)
        return data


class Cipher:
    """One direction of one rail: Noise's CipherState, over AES-256-GCM.

    Every rail has keys of its own, and data that is sent again is encrypted again, so a counter
    is all that nonces need.
    """

    def __init__(self, key: bytes, rekey_after: int = 1 << 36) -> None:
        """The default is well inside GCM's bounds on the bytes under one key."""
        self._key, self._aead, self._rekey_after = key, AESGCM(key), rekey_after
        self._count = self._used = 0

    def encrypt(self, plain: Body, associated: bytes | None = None) -> bytes:
        sealed = self._aead.encrypt(nonce_of(self._count), plain, associated)
        self._advance(len(sealed))
        return sealed

    def encrypt_later(self, plain: Body) -> Encryption:
        encryption = Encryption(self._key, self._aead, nonce_of(self._count), plain)
        self._advance(encryption.left)
        return encryption

    def decrypt(self, sealed: Body, associated: bytes | None = None) -> bytes:
        try:
            plain = self._aead.decrypt(nonce_of(self._count), sealed, associated)
        except InvalidTag:
            raise Damaged(_FORGED) from None
        self._advance(len(sealed))
        return plain

    def decrypt_into(self, sealed: Body, plain: memoryview) -> None:
        try:
            self._aead.decrypt_into(nonce_of(self._count), sealed, None, plain)
        except InvalidTag:
            raise Damaged(_FORGED) from None
        self._advance(len(sealed))

    def _advance(self, size: int) -> None:
        self._count += 1
        self._used += size
        if self._used >= self._rekey_after:  # Noise, section 4.2
            self._key = self._aead.encrypt(bytes(4) + b"\xff" * 8, bytes(32), None)[:32]
            self._aead, self._used = AESGCM(self._key), 0


class Seal:
    """Encodes and decodes one rail's records. This one trusts the link not to damage them."""

    def __init__(self) -> None:
        self.head_size, self.tag_size = _HEAD_SIZE, 0

    def encode(self, header: Header, body: list[Body]) -> list[Any]:
        """Return the parts to send, of which the last may be an `Encryption`."""
        return [header.pack(), *body]

    def decode_head(self, header: Header, data: memoryview, start: int) -> None:
        header.unpack(data, start)

    def decode_body(self, header: Header, body: Body) -> Body:
        return body

    def decode_into(self, body: Body, target: memoryview) -> None:
        """Only for a seal with a tag, whose bodies cannot be read straight into place."""
        raise NotImplementedError


class ChecksumSeal(Seal):
    """Adds a CRC32C of the body to the header, and then one of the header."""

    def __init__(self) -> None:
        self.head_size, self.tag_size = _HEAD_SIZE + 2 * _CRC_SIZE, 0

    def encode(self, header: Header, body: list[Body]) -> list[Any]:
        return [header.pack_checked(body), *body]

    def decode_head(self, header: Header, data: memoryview, start: int) -> None:
        if not header.unpack_checked(data, start):
            raise Damaged("a header failed its checksum")

    def decode_body(self, header: Header, body: Body) -> Body:
        if not header.matches(body):
            raise Damaged("a record failed its checksum")
        return body


class CipherSeal(Seal):
    """Encrypts the header and the body apart, so that even the size is authenticated first."""

    def __init__(self, sending: Cipher, receiving: Cipher) -> None:
        self.head_size, self.tag_size = _HEAD_SIZE + _TAG_SIZE, _TAG_SIZE
        self._sending, self._receiving = sending, receiving

    def encode(self, header: Header, body: list[Body]) -> list[Any]:
        head = self._sending.encrypt(header.pack())
        plain = body[0] if len(body) == 1 else b"".join(body)
        if header.size < _LARGE:
            return [head, self._sending.encrypt(plain)]
        return [head, self._sending.encrypt_later(plain)]

    def decode_head(self, header: Header, data: memoryview, start: int) -> None:
        header.unpack(self._receiving.decrypt(cut(data, start, start + self.head_size)), 0)

    def decode_body(self, header: Header, body: Body) -> Body:
        return self._receiving.decrypt(body)

    def decode_into(self, body: Body, target: memoryview) -> None:
        self._receiving.decrypt_into(body, target)
