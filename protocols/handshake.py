"""The handshake that begins every rail, on RDMA as on TCP.

    dialler                                listener
    Noise message 1                   -->
                                      <--  Noise message 2, holding its Hello
    its Hello, and a request          -->
                                      <--  a verdict

Each is an envelope: magic, version, a flag, a length. The first envelope's start is Noise's
prologue, so nothing in it can be changed. Message 1 can be replayed, so the listener acts on
nothing before the request, which only the holder of the fresh key could write. With no secret the
same steps run under a key that everyone knows.

With certificates a TLS handshake comes first, in envelopes too, and exports Noise's key. The
dialler's Noise message 1 follows its last flight at once. Each end judges the other's chain only
once Noise has keys, so that a refusal is authenticated and can say why.

The last two messages may be padded, which makes the handshake a probe of the path's MTU.
"""

from __future__ import annotations

import hmac
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple, Protocol

from . import features, frames
from .errors import ProtocolError, Reason, printable
from .noise import Noise, derive
from .records import Cipher, Damaged
from .tls import MAX_FLIGHT, Identity, Tls
from .trust import Chain

VERSION: Final = 1
MIN_WINDOW: Final = 1024

ENVELOPE = struct.Struct("<4sHHI")
_MAGIC = b"MSGR"
_OPEN, _SECRET, _REFUSAL, _CERTIFICATE = range(4)
_UNAUTHENTICATED_SIZE = 4096
_HELLO_FIELDS = {  # each key of wire version 1, the field that it holds, and its type
    "name": ("name", str),
    "incarnation": ("incarnation", int),
    "features": ("features", int),
    "encrypt": ("encrypt", bool),
    "require_rdma": ("require_rdma", bool),
    "rails_only": ("rails_only", bool),
    "window": ("window", int),
    "max_message_size": ("max_message_size", int),
    "max_depth": ("max_depth", int),
    "max_elements": ("max_elements", int),
}


class Refused(ProtocolError):
    """The handshake cannot go on. Send `reply`, if there is one, and close."""

    def __init__(
        self, reason: Reason, reply: bytes = b"", *, authentic: bool = False, final: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason, self.reply = reason, reply
        self.authentic = authentic
        """Whether the peer's key vouches for it. Anyone on the path could have sent another."""
        self.final = final
        """Whether the peer has also ended the connections that our certificate made."""


class Verifier(Protocol):
    """What a handshake needs of an end that has certificates."""

    @property
    def identity(self) -> Identity: ...

    def check(self, chain: Chain, name: str | None) -> Reason | None:
        """Why the chain does not prove the name now. None is any name."""

    def was_cut_off(self, chain: Chain) -> bool: ...


class Chains(NamedTuple):
    """What the two ends showed each other."""

    ours: Chain
    theirs: Chain


@dataclass(frozen=True, slots=True)
class Hello:
    """Who an end is, and what it will agree to."""

    name: str
    incarnation: int
    features: int
    encrypt: bool
    require_rdma: bool
    rails_only: bool
    window: int
    max_message_size: int
    max_depth: int
    max_elements: int
    visitor: bool = False
    """It dials only to test the paths, so the listener's program need not hear of it."""
    max_channels: int = 0
    """Release 1 does not say."""

    def to_wire(self) -> dict[str, Any]:
        fields = {key: getattr(self, name) for key, (name, _) in _HELLO_FIELDS.items()}
        optional = {"visitor": self.visitor, "max_channels": self.max_channels}
        return fields | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_wire(cls, value: object) -> Hello:
        if not isinstance(value, dict) or any(
            type(value.get(key)) is not kind for key, (_, kind) in _HELLO_FIELDS.items()
        ):
            raise ProtocolError("the peer sent a malformed hello")
        known = {name: value[key] for key, (name, _) in _HELLO_FIELDS.items()}
        known["name"] = printable(known["name"], 255)
        if type(channels := value.get("max_channels")) is int and channels > 0:
            known["max_channels"] = channels
        hello = cls(**known, visitor=value.get("visitor") is True)
        if (
            hello.window < MIN_WINDOW
            or min(hello.max_message_size, hello.max_depth, hello.max_elements) < 1
        ):
            raise ProtocolError("the peer's limits are too small to use")
        return hello

    def agree(self, peer: Hello) -> Hello:
        """The peer's identity, with the stricter of each term."""
        return Hello(
            peer.name,
            peer.incarnation,
            self.features & peer.features,
            self.encrypt or peer.encrypt,
            self.require_rdma or peer.require_rdma,
            self.rails_only or peer.rails_only,
            min(self.window, peer.window),
            min(self.max_message_size, peer.max_message_size),
            min(self.max_depth, peer.max_depth),
            min(self.max_elements, peer.max_elements),
            peer.visitor,
            min(self.max_channels, peer.max_channels),
        )


class Place(NamedTuple):
    """Where a listener accepted a link. No two processes that live listen at the same place."""

    host: str
    host_id: str
    """As in an offer: one boot of one network namespace."""
    address: str
    port: int


class Seen(NamedTuple):
    """A dialled link as its listener sees it. A balancer, a proxy or NAT makes that differ."""

    place: Place
    dialler: str

    def to_wire(self) -> list[object]:
        return [*self.place, self.dialler]

    @classmethod
    def from_wire(cls, value: object) -> Seen | None:
        match value:
            case None:
                return None
            case [str(host), str(host_id), str(address), int(port), str(dialler), *_]:
                return cls(Place(host, host_id, address, port), dialler)
        raise ProtocolError("the peer sent a malformed hello")


def key_of(secret: bytes) -> bytes:
    return derive(b"messenger", secret, 1, b"pre-shared key")[0]


def _envelope(flag: int, payload: bytes) -> bytes:
    return ENVELOPE.pack(_MAGIC, VERSION, flag, len(payload)) + payload


# Anyone can send a refusal in the clear, so it holds only a code, and the words are our own.
_SAME_SECRET = "Give both ends the same secret."
_REFUSALS = {
    reason.code: reason
    for reason in [
        Reason("wrong_secret", "the ends have no secret in common", _SAME_SECRET),
        Reason("secret_missing", "one end has a secret and the other has none", _SAME_SECRET),
        Reason(
            "certificate_missing",
            "one end uses certificates and the other has none",
            "Give both ends certificates, or while a cluster moves over, both the same secret.",
        ),
        Reason(
            "tls_failed",
            "the TLS handshake failed",
            "See the listener's log, and run `messenger doctor` at both ends.",
        ),
        Reason("wrong_version", "the ends speak different wire versions", "Upgrade the older."),
        Reason(
            "handshake_too_large",
            "a handshake message is over the limit",
            "Narrow rails=, or raise max_handshake_size.",
        ),
        Reason(
            "handshake_timeout",
            "the handshake took too long, or made way for newer ones",
            "If the dialler is a real peer, raise handshake_timeout or max_handshakes.",
        ),
    ]
}


def refusal(code: str, detail: str = "") -> Refused:
    reason, reply = _REFUSALS[code], _envelope(_REFUSAL, code.encode())
    if code == "certificate_missing":  # release 1 reads only the first, and knows only its cure
        reply = _envelope(_REFUSAL, b"secret_missing") + reply
    return Refused(replace(reason, detail=detail or reason.detail), reply)


def _lacking(end: str) -> Reason:
    detail = f"the {end} has no certificate, and the other end uses them"
    return replace(_REFUSALS["certificate_missing"], detail=detail)


def _foreign(start: bytes) -> Refused:
    reply = _envelope(_REFUSAL, b"")
    if start.startswith((b"GET ", b"POST", b"PUT ", b"HEAD", b"PRI ", b"OPTI", b"CONN", b"HTTP")):
        what = "HTTP"
        reply = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port speaks messenger, not HTTP.\r\n"
    elif start.startswith((b"\x16\x03", b"\x15\x03")):
        what = "TLS"
    elif start.startswith(b"SSH-"):
        what = "SSH"
    else:
        what = f"another protocol (it began {start!r})"
    detail = f"the other end speaks {what}, not messenger"
    return Refused(Reason("wrong_protocol", detail, "Check the address and port."), reply)


class Handshake:
    """One end of one link's handshake, driven by `LinkHandshake`.

    Read exactly `wanted` bytes at a time, so that none of the first record is taken.

    With a `verifier` a dialler uses TLS, and a listener takes TLS as well as any `keys`.
    """

    def __init__(
        self,
        hello: Hello,
        keys: Sequence[bytes],
        ephemeral: bytes,
        limit: int,
        verifier: Verifier | None = None,
    ) -> None:
        self._hello, self._verifier = hello, verifier
        self._flag = _SECRET if keys else _CERTIFICATE if verifier else _OPEN
        self._tls: Tls | None = None
        self._is_dialler = False
        self._keys = keys or [key_of(b"")]
        self._ephemeral = ephemeral
        self._limit = limit
        self._prologue = _envelope(self._flag, b"")[:8]
        self._noise: Noise | None = None
        self._ciphers: tuple[Cipher, Cipher] | None = None
        self._buffer = bytearray()
        self._their_flag: int | None = None
        self.wanted = ENVELOPE.size
        self.seen: Seen | None = None
        """What the listener has said of a dialled link."""
        self.chains: Chains | None = None
        """Set once a certificate has proved the name in the peer's hello."""
        self.link_keys: list[bytes] = []
        """For the negotiated links of a connection that this makes: one key, or none."""
        self.refusal: Refused | None = None
        """Of our certificate, in the listener's answer. See who that is before believing it."""

    def feed(self, data: bytes) -> bytes | None:
        """Return the next message once it is whole."""
        self._buffer += data
        self.wanted -= len(data)
        if self._their_flag is None:
            if len(self._buffer) >= len(_MAGIC) and not self._buffer.startswith(_MAGIC):
                raise _foreign(bytes(self._buffer))
            if not self.wanted:
                self._their_flag, self.wanted = self._open_envelope()
                self._buffer.clear()
        if self._their_flag is None or self.wanted:
            return None
        flag, message = self._their_flag, bytes(self._buffer)
        self._their_flag, self._buffer, self.wanted = None, bytearray(), ENVELOPE.size
        if flag == _REFUSAL:
            if (code := message.decode("latin-1")) not in _REFUSALS:
                raise ProtocolError("the other end refused the handshake")
            if self._tls and code in ("secret_missing", "certificate_missing"):
                raise Refused(_lacking("listener"))  # release 1 refuses TLS with the first
            raise Refused(_lacking("dialler") if code == "certificate_missing" else _REFUSALS[code])
        if flag == _CERTIFICATE and self._verifier and not (self._tls or self._noise):
            self._flag, self._tls = flag, Tls(self._verifier.identity, dialler=False)
        if flag != self._flag:
            if _CERTIFICATE not in (flag, self._flag):
                raise refusal("secret_missing")
            is_ours = flag == _CERTIFICATE
            reason = _lacking("dialler" if is_ours == self._is_dialler else "listener")
            raise refusal(reason.code, reason.detail)
        return message

    def _open_envelope(self) -> tuple[int, int]:
        _, version, flag, size = ENVELOPE.unpack(self._buffer)
        if version != VERSION:
            detail = f"the ends speak wire versions {VERSION} and {version}"
            raise refusal("wrong_version", detail)
        limit = MAX_FLIGHT if self.is_in_tls else _UNAUTHENTICATED_SIZE
        limit = self._limit if self._ciphers else limit
        if size > limit:
            detail = f"a handshake message of {size} bytes is over the limit of {limit}"
            raise refusal("handshake_too_large", detail)
        return flag, size

    def greet(self) -> bytes:
        """The dialler's first message."""
        self._is_dialler = True
        if not self._verifier:
            return self._begin_noise()
        self._flag, self._tls = _CERTIFICATE, Tls(self._verifier.identity, dialler=True)
        return self.answer_flight(b"")

    def answer_flight(self, flight: bytes) -> bytes:
        """What to send for each message that comes while `is_in_tls`. It may be nothing."""
        tls = self._tls
        assert tls
        try:
            answer = tls.advance(flight)
        except ProtocolError as error:
            raise refusal("tls_failed", str(error)) from None
        data = _envelope(self._flag, answer) if answer else b""
        if not tls.is_done:
            return data
        self._keys, self.link_keys = [tls.export(b"handshake")], [tls.export(b"links")]
        self._prologue = _envelope(self._flag, b"")[:8] + tls.transcript
        return data + self._begin_noise() if self._is_dialler else data

    def _begin_noise(self) -> bytes:
        self._noise = Noise(self._keys[0], self._prologue, self._ephemeral)
        if self._flag == _SECRET:
            self.link_keys = [self._keys[0]]
        return _envelope(self._flag, self._noise.write(b""))

    def answer(self, greeting: bytes, seen: Seen | None = None) -> bytes:
        """The listener's first message, under whichever of its keys the dialler used."""
        hello = self._hello.to_wire()
        if fault := self._check(None):
            assert self._tls and self._verifier
            is_final = self._verifier.was_cut_off(self._tls.peer)
            hello |= {"refused": fault.to_wire(), "final": is_final}
        elif seen:
            hello |= {"seen": seen.to_wire()}
        for key in self._keys:
            noise = Noise(key, self._prologue, self._ephemeral)
            try:
                noise.read(greeting)
                reply = noise.write(frames.pack(hello))
            except (Damaged, ValueError):  # the latter is a public key of low order
                continue
            if fault:
                raise Refused(fault, _envelope(self._flag, reply))
            if self._flag == _SECRET:
                self.link_keys = [key]
            receiving, sending = map(Cipher, noise.split())
            self._noise, self._ciphers = noise, (sending, receiving)
            return _envelope(self._flag, reply)
        raise refusal("tls_failed" if self._tls else "wrong_secret")

    def read_answer(self, answer: bytes) -> Hello:
        assert self._noise
        try:
            payload = self._noise.read(answer)
        except Damaged:
            raise Refused(_REFUSALS["tls_failed" if self._tls else "wrong_secret"]) from None
        sending, receiving = map(Cipher, self._noise.split())
        self._ciphers = sending, receiving
        hello = self.read_hello(fields := frames.unpack(payload))
        if self.chains and "refused" in fields:
            reason, is_final = Reason.from_wire(fields["refused"]), fields.get("final") is True
            self.refusal = Refused(reason, authentic=True, final=is_final)
        if hello.features & features.SEEN:
            self.seen = Seen.from_wire(fields.get("seen"))
        return hello

    def read_hello(self, value: object) -> Hello:
        """Raises `Refused` unless the peer's certificate, if it showed one, proves its name."""
        hello = Hello.from_wire(value)
        if fault := self._check(hello.name):
            raise self.refuse(fault)
        if self._tls:
            self.chains, self._tls = Chains(self._tls.identity.chain, self._tls.peer), None
        return hello

    def _check(self, name: str | None) -> Reason | None:
        return self._verifier.check(self._tls.peer, name) if self._tls and self._verifier else None

    def seal(self, fields: dict[str, Any], pad_to: int = 0) -> bytes:
        """Any later message. A request also carries our Hello."""
        plain = frames.pack(fields | {"padding": bytes(pad_to)})
        return _envelope(self._flag, self.ciphers[0].encrypt(plain))

    def unseal(self, message: bytes) -> dict[str, Any]:
        try:
            fields = frames.unpack(self.ciphers[1].decrypt(message))
        except Damaged:
            raise ProtocolError("a handshake message was damaged or replayed") from None
        if not isinstance(fields, dict):
            raise ProtocolError("the peer sent a malformed handshake message")
        if "refused" in fields:
            raise Refused(Reason.from_wire(fields["refused"]), authentic=True)
        return fields

    def refuse(self, reason: Reason) -> Refused:
        return Refused(reason, self.seal({"refused": reason.to_wire()}))

    def proof(self, ticket: bytes, *, dialler: bool) -> bytes:
        """Shows that this rail, and no recording of another, belongs to the ticket's connection."""
        assert self._noise
        return hmac.digest(ticket, bytes([dialler]) + self._noise.hash, "sha256")

    @property
    def has_begun_tls(self) -> bool:
        return self._tls is not None or self.chains is not None

    @property
    def is_in_tls(self) -> bool:
        return self._tls is not None and not self._tls.is_done

    @property
    def has_keys(self) -> bool:
        """Whether Noise's two messages have passed."""
        return self._ciphers is not None

    @property
    def ciphers(self) -> tuple[Cipher, Cipher]:
        """For sending, and for receiving."""
        assert self._ciphers
        return self._ciphers
