"""Runs TLS again inside a connection, so that each end sees the certificate that the other now has.

    dialler                                listener
                                      <--  Renew, if it is the listener that wants it
    Flight                            -->
                                      <--  Flight
    Flight, with its proof            -->
                                      <--  an empty Flight, with its proof

One round runs at a time. A proof ties it to the connection, so that a peer cannot pass on the
handshake of a third messenger as its own. The rails and their keys stay as they are.
"""

from __future__ import annotations

import hmac

from .control import Flight, Renew
from .errors import ProtocolError
from .tls import Identity, Tls
from .trust import Chain


class Renewal:
    """One end of a verified connection's rounds. Its methods return the messages to send."""

    def __init__(self, ticket: bytes, *, dialler: bool) -> None:
        self._ticket, self._dialler = ticket, dialler
        self._tls: Tls | None = None
        self._again = False

    def start(self, identity: Identity) -> list[Flight | Renew]:
        """Have a round begin, now or after the one that is under way."""
        if not self._dialler:
            return [Renew()]
        self._again = self._tls is not None
        if self._again:
            return []
        self._tls = Tls(identity, dialler=True)
        return [Flight(self._tls.advance(b""), b"")]

    def receive(
        self, message: Flight | Renew, identity: Identity
    ) -> tuple[list[Flight | Renew], Chain | None]:
        """Also returns the peer's chain, at the end of a round. Raises ProtocolError."""
        if isinstance(message, Renew):
            return self.start(identity), None
        if self._tls is None:
            if self._dialler:
                raise ProtocolError("the peer answered a renewal that had not begun")
            self._tls = Tls(identity, dialler=False)
        tls = self._tls
        if not tls.is_done:
            answer = tls.advance(message.data)
            if not tls.is_done:
                return [Flight(answer, b"")], None
            if self._dialler:
                return [Flight(answer, self._proof(tls, dialler=True))], None
        if not hmac.compare_digest(message.proof, self._proof(tls, dialler=not self._dialler)):
            raise ProtocolError("the peer's renewal is not of this connection")
        self._tls = None
        if not self._dialler:
            return [Flight(b"", self._proof(tls, dialler=False))], tls.peer
        return self.start(identity) if self._again else [], tls.peer

    def _proof(self, tls: Tls, *, dialler: bool) -> bytes:
        message = bytes([dialler]) + tls.export(b"renewal") + tls.transcript
        return hmac.digest(self._ticket, message, "sha256")
