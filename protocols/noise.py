"""Noise_NNpsk0_25519_AESGCM_SHA256, from revision 34 of the Noise Protocol Framework.

-> psk, e
<- e, ee
"""

from __future__ import annotations

import hashlib

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .records import Cipher, Damaged

_NAME = b"Noise_NNpsk0_25519_AESGCM_SHA256"  # exactly as long as a hash, so it is used as it is
KEY_SIZE = 32


def derive(salt: bytes, material: bytes, count: int, info: bytes = b"") -> list[bytes]:
    output = HKDF(SHA256(), KEY_SIZE * count, salt, info).derive(material)
    return [output[start : start + KEY_SIZE] for start in range(0, len(output), KEY_SIZE)]


class Noise:
    """Each end calls `write` and `read` once, the initiator writing first. Then `split`."""

    def __init__(self, psk: bytes, prologue: bytes, ephemeral: bytes) -> None:
        self.hash = self._chain = _NAME
        self._ephemeral = ephemeral
        self._ours: X25519PrivateKey | None = None
        self._theirs: X25519PublicKey | None = None
        self._mix_hash(prologue)
        self._chain, mixed, self._key = derive(self._chain, psk, 3)
        self._mix_hash(mixed)

    def write(self, payload: bytes) -> bytes:
        self._ours = X25519PrivateKey.from_private_bytes(self._ephemeral)
        public = self._ours.public_key().public_bytes_raw()
        self._mix_public(public)
        sealed = Cipher(self._key).encrypt(payload, self.hash)
        self._mix_hash(sealed)
        return public + sealed

    def read(self, message: bytes) -> bytes:
        public, sealed = message[:KEY_SIZE], message[KEY_SIZE:]
        try:
            self._theirs = X25519PublicKey.from_public_bytes(public)
            self._mix_public(public)
        except ValueError:
            raise Damaged("the public key is not valid") from None
        payload = Cipher(self._key).decrypt(sealed, self.hash)
        self._mix_hash(sealed)
        return payload

    def split(self) -> list[bytes]:
        """The initiator's sending key, then the responder's."""
        return derive(self._chain, b"", 2)

    def _mix_hash(self, data: bytes) -> None:
        self.hash = hashlib.sha256(self.hash + data).digest()

    def _mix_public(self, public: bytes) -> None:
        self._mix_hash(public)
        self._chain, self._key = derive(self._chain, public, 2)
        if self._ours and self._theirs:
            self._chain, self._key = derive(self._chain, self._ours.exchange(self._theirs), 2)
