"""The secrets and certificates that are in force."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import trio
from cryptography.hazmat.primitives.hashes import SHA256

from .._config.certificates import Certificates
from .._config.reloading import InForce, Reloader
from .._config.settings import Settings
from .._log import log
from ..protocols.errors import Reason
from ..protocols.handshake import key_of
from ..protocols.tls import Identity
from ..protocols.trust import Chain, Validity, describe
from .platform import Platform

_POLL = 1.0
_HUNG = 10  # polls
_TURN = 0.005  # of work on connections, before other tasks run


class Credentials:
    """What a messenger proves itself with and checks its peers by, kept as its files have it.

    The `Runtime` owns it. To make it reads the files, and may raise ConfigError.
    """

    def __init__(self, name: str, settings: Settings, platform: Platform) -> None:
        self._name, self._platform = name, platform
        self._reloader = Reloader(name, settings, platform.wall_clock())
        self.in_force = InForce((), None)
        self.keys: list[bytes] = []
        self.reviews: dict[Callable[[], None], None] = {}
        """One for each verified connection, called at each poll. It must not raise."""
        self._cut_off: deque[bytes] = deque(maxlen=settings.max_connections)
        self._polls_missed: int | None = None  # while the files are being read
        self._apply(self._reloader.in_force())

    @property
    def certificates(self) -> Certificates:
        assert self.in_force.certificates
        return self.in_force.certificates

    @property
    def has_certificates(self) -> bool:
        return self.in_force.certificates is not None

    def verify(self, chain: Chain, name: str | None) -> Validity | Reason:
        return self.certificates.trust.verify(chain, name, self._platform.wall_clock(), self._name)

    # As a handshake's `Verifier`

    @property
    def identity(self) -> Identity:
        return self.certificates.identity

    def check(self, chain: Chain, name: str | None) -> Reason | None:
        outcome = self.verify(chain, name)
        return outcome if isinstance(outcome, Reason) else None

    def was_cut_off(self, chain: Chain) -> bool:
        return chain[0].fingerprint(SHA256()) in self._cut_off

    def on_cut_off(self, chain: Chain) -> None:
        if not self.was_cut_off(chain):
            self._cut_off.append(chain[0].fingerprint(SHA256()))

    # Polling

    async def run(self, start_soon: Callable[..., None]) -> None:
        """The files are read by another task, so that certificates expire even if that hangs."""
        while True:
            await trio.sleep(_POLL)
            if self._polls_missed is None:
                self._polls_missed = 0
                start_soon(self._read)
            else:
                self._polls_missed += 1
                if self._polls_missed == _HUNG:
                    self._report_hang()
                await self._review()

    async def _read(self) -> None:
        try:
            now = self._platform.wall_clock()
            self._apply(await self._platform.run_blocking(lambda: self._reloader.poll(now)))
        except Exception:
            log.exception("%s: reading its secrets and certificates failed", self._name)
        self._polls_missed = None
        await self._review()

    async def _review(self) -> None:
        clock = self._platform.clock
        began = clock()
        for review in list(self.reviews):
            review()
            if clock() - began > _TURN:
                await trio.lowlevel.checkpoint()
                began = clock()

    def _report_hang(self) -> None:
        detail = f"reading the files has taken {_HUNG * _POLL:g} s"
        reason = Reason("bad_file", detail, "Check their file system.")
        refused = tuple((setting, reason) for setting in self.in_force.watched)
        self._apply(replace(self.in_force, refused=refused))

    def _apply(self, new: InForce) -> None:
        old, self.in_force = self.in_force, new
        if new.secrets != old.secrets:
            self.keys = [key_of(secret) for secret in new.secrets]
        for setting, reason in new.refused:
            if (setting, reason) not in old.refused:
                log.warning("%s: keeps what %s held before: %s", self._name, setting, reason)
        for reason in new.problems:
            if reason not in old.problems:
                log.warning("%s: %s", self._name, reason)
        if old.secrets and new.secrets != old.secrets:
            log.info("%s: has read a new secret", self._name)
        if old.certificates and new.certificates:
            if new.certificates.trust is not old.certificates.trust:
                log.info("%s: has read new authorities or revocation lists", self._name)
            if new.certificates.identity is not old.certificates.identity:
                log.info("%s: now shows %s", self._name, describe(self.identity.chain[0]))
