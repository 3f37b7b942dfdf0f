"""A mutual TLS 1.3 handshake in memory, which yields keys and the peer's certificates.

It proves that the peer holds the key of its first certificate, and trusts any. `Trust` judges the
chain afterwards, so that a refusal can be authenticated and can say why. No data crosses by TLS.
"""

from __future__ import annotations

import hashlib
from typing import Final, TypeAlias

from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from OpenSSL import SSL

from .errors import ProtocolError, printable
from .noise import KEY_SIZE
from .trust import MALFORMED, Chain

SigningKey: TypeAlias = (
    rsa.RSAPrivateKey
    | ec.EllipticCurvePrivateKey
    | ed25519.Ed25519PrivateKey
    | ed448.Ed448PrivateKey
)
MAX_FLIGHT: Final = 64 << 10
_MAX_FLIGHTS = 3  # from one end: two, and one more after a HelloRetryRequest


class Identity:
    """Our certificates and key. Raises ValueError if TLS cannot use them."""

    def __init__(self, chain: Chain, key: SigningKey) -> None:
        self.chain = chain
        self.context = context = SSL.Context(SSL.TLS_METHOD)
        context.set_min_proto_version(SSL.TLS1_3_VERSION)
        context.set_options(SSL.OP_NO_TICKET)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
        try:
            context.use_certificate(chain[0])
            for certificate in chain[1:]:
                context.add_extra_chain_cert(certificate)
            context.use_privatekey(key)
            # OpenSSL takes some keys that TLS 1.3 has no signature for, and fails only in use.
            dialler, listener, flight = Tls(self, dialler=True), Tls(self, dialler=False), b""
            while not listener.is_done:
                flight = listener.advance(dialler.advance(flight))
        except SSL.Error as error:
            raise ValueError(_cause(error)) from None
        except ProtocolError as error:
            raise ValueError(str(error)) from None


class Tls:
    """One end of one handshake. The ends take turns at `advance`, the dialler first with b""."""

    def __init__(self, identity: Identity, *, dialler: bool) -> None:
        self.identity, self._dialler = identity, dialler
        self._connection = SSL.Connection(identity.context)
        if dialler:
            self._connection.set_connect_state()
        else:
            self._connection.set_accept_state()
        self._flights = 0
        self._transcript = hashlib.sha256()
        self.peer: Chain = ()
        """The peer's certificates, once it has proved that it holds the key of the first."""

    @property
    def is_done(self) -> bool:
        return bool(self.peer)

    @property
    def transcript(self) -> bytes:
        """A hash of all that has crossed. TLS itself lets some bytes of its framing be changed."""
        return self._transcript.digest()

    def advance(self, flight: bytes) -> bytes:
        """Take all that the peer has to say, and return our answer. Raises ProtocolError."""
        connection = self._connection
        self._flights += 1
        if self.is_done or self._flights > _MAX_FLIGHTS or len(flight) > MAX_FLIGHT:
            raise ProtocolError("TLS failed: the peer said too much")
        self._transcript.update(flight)
        try:
            if flight:
                connection.bio_write(flight)
            try:
                connection.do_handshake()
            except SSL.WantReadError:
                pass
            else:
                self.peer = self._read_chain()
            # A listener's last words would be session tickets.
            answer = b"" if self.is_done and not self._dialler else connection.bio_read(MAX_FLIGHT)
        except SSL.WantReadError:
            raise ProtocolError("TLS failed: a flight was cut short") from None
        except SSL.Error as error:
            raise ProtocolError(f"TLS failed: {_cause(error)}") from None
        self._transcript.update(answer)
        return answer

    def _read_chain(self) -> Chain:
        try:
            leaf = self._connection.get_peer_certificate(as_cryptography=True)
            rest = self._connection.get_peer_cert_chain(as_cryptography=True) or []
        except MALFORMED:
            leaf = None
        if leaf is None:
            raise ProtocolError("TLS failed: the peer's certificate is malformed")
        return (leaf, *(each for each in rest if each != leaf))  # a dialler's list has the leaf

    def export(self, purpose: bytes) -> bytes:
        """A key that only the two ends of this handshake have."""
        assert self.is_done
        return self._connection.export_keying_material(b"EXPORTER-messenger " + purpose, KEY_SIZE)


def _cause(error: SSL.Error) -> str:
    match error.args:
        case [[(_, _, str(first)), *_]]:
            return first
    return printable(str(error), 200)
