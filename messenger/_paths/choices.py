"""What a dialler authenticates with, and what it tries next when that is refused."""

from __future__ import annotations

from typing import Self

from .._runtime.credentials import Credentials
from ..protocols.handshake import Refused


class Choices:
    """The certificate and the secrets, in the order in which one dial tries them.

    These refusals come in the clear. To forge one gains nothing, since two ends that both have
    certificates make no connection by a secret.
    """

    def __init__(self, choices: list[list[bytes] | None]) -> None:
        self._choices = choices  # None is the certificate, and an empty list no secret

    @classmethod
    def for_connection(cls, credentials: Credentials) -> Self:
        """Each secret in turn, since the peer may not have the newest yet."""
        certificate = [None] * credentials.has_certificates
        return cls([*certificate, *([key] for key in credentials.keys)] or [[]])

    @classmethod
    def for_rail(cls, credentials: Credentials, known: list[bytes]) -> Self:
        """For a connection that is not verified. First the secret that last worked, if we still
        have it. The certificate serves only to learn that the peer has restarted with no secret.
        """
        keys = sorted(credentials.keys, key=lambda key: key not in known)
        return cls([*([key] for key in keys), *[None] * credentials.has_certificates] or [[]])

    @property
    def is_certificate(self) -> bool:
        return self._choices[0] is None

    @property
    def keys(self) -> list[bytes]:
        return self._choices[0] or []

    def move_on(self, error: BaseException) -> bool:
        """Take the next that might get past this error, if there is one."""
        code = error.reason.code if isinstance(error, Refused) and not error.authentic else None
        rest = self._choices[1:]
        if code == "certificate_missing":
            self._choices = [each for each in rest if (each is None) != self.is_certificate]
        elif code == "wrong_secret" and not self.is_certificate and rest and rest[0]:
            self._choices = rest
        else:
            return False
        return bool(self._choices)
