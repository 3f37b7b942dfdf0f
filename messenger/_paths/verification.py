"""Keeps a verified connection verified, as certificates are renewed, expire and are revoked."""

from __future__ import annotations

import math
from functools import partial

from .._driver.connection import ConnectionDriver
from .._log import log
from ..protocols.control import Flight, Renew
from ..protocols.errors import Reason
from ..protocols.renewal import Renewal
from ..protocols.trust import Trust, Validity
from .agreement import Agreement, Dialled

_GRACE = 5.0  # a file is read within 2 s, and a revoked peer must be gone in 10
_SPACING = 0.002  # between renewals, on average. Each costs an end about 1 ms
_MAX_SPREAD = 2.0  # which leaves most of the grace


class PeerVerifier:
    """Rechecks the peer's chain, shows it our new certificate, and cuts it off if it must.

    When the chain no longer holds, the peer has a short grace to show another, since its files may
    change a moment after ours. It need not be asked: each end shows a new certificate itself.
    A verified connection's `PathDriver` owns one.
    """

    def __init__(self, driver: ConnectionDriver, agreement: Agreement) -> None:
        assert agreement.chains
        self._driver, self._runtime = driver, driver.runtime
        self._credentials, self._name = driver.runtime.credentials, agreement.terms.name
        self._renewal = Renewal(agreement.ticket, dialler=isinstance(agreement.side, Dialled))
        self._ours, self._proved = agreement.chains
        self._latest = self._proved  # what the peer last showed, which may not hold, or not yet
        self._judged_by: Trust | None = None
        self._judge_at = math.inf  # by the wall clock
        self._fault: Reason | None = None
        self._contained_review = partial(driver.contain, self._review)

    def start(self) -> None:
        """The files may have changed since the handshake, and that earns no grace."""
        if not self._driver.core.reason:
            self._credentials.reviews[self._contained_review] = None
            self._review()
            if self._fault:
                self._cut_off()

    def stop(self) -> None:
        self._credentials.reviews.pop(self._contained_review, None)
        for callback in self._renew, self._cut_off:
            self._runtime.timer.set(callback, math.inf, self._driver.fail)

    def on_message(self, message: Flight | Renew) -> None:
        """Called within `flush`. Raises ProtocolError."""
        if self._driver.core.reason:
            return
        answers, chain = self._renewal.receive(message, self._credentials.identity)
        self._send(answers)
        if chain:
            self._latest = chain
            self._judge()
            if not self._fault and (fault := self._credentials.check(chain, self._name)):
                level = self._runtime.repeats.level(fault)
                text = "%s: goes on with the former certificate of %s while it holds: %s"
                log.log(level, text, self._runtime.name, self._name, fault)

    def _review(self) -> None:
        if self._driver.core.reason:
            return
        certificates = self._credentials.certificates
        if certificates.identity.chain is not self._ours:
            self._ours = certificates.identity.chain
            spread = min(_SPACING * len(self._credentials.reviews), _MAX_SPREAD)
            when = self._runtime.now() + spread * self._runtime.chance()
            self._runtime.timer.set(self._renew, when, self._driver.fail)
        is_due = self._runtime.platform.wall_clock() >= self._judge_at
        if is_due or certificates.trust is not self._judged_by:
            self._judge()

    def _renew(self) -> None:
        self._send(self._renewal.start(self._credentials.identity))

    def _judge(self) -> None:
        self._judged_by = self._credentials.certificates.trust
        now, timer = self._runtime.platform.wall_clock(), self._runtime.timer
        outcome, self._judge_at = self._credentials.verify(self._latest, self._name), math.inf
        if isinstance(outcome, Validity):
            self._proved = self._latest
        elif outcome.code != "certificate_revoked":
            if outcome.code == "certificate_not_yet_valid":
                self._judge_at = now
            # Our clock or our ca_file may be behind, so the former chain serves while it holds.
            if self._proved is not self._latest:
                former = self._credentials.verify(self._proved, self._name)
                outcome = former if isinstance(former, Validity) else outcome
        if isinstance(outcome, Validity):
            self._fault, self._judge_at = None, min(self._judge_at, outcome.end)
            timer.set(self._cut_off, math.inf, self._driver.fail)
        else:
            if not self._fault:
                timer.set(self._cut_off, self._runtime.now() + _GRACE, self._driver.fail)
            self._fault = outcome

    def _send(self, messages: list[Flight | Renew]) -> None:
        for message in messages:
            self._driver.core.send_control(message)
            self._driver.flush_soon()

    def _cut_off(self) -> None:
        assert self._fault
        self._credentials.on_cut_off(self._latest)
        self._driver.core.end(self._fault, self._runtime.now())
        self._driver.flush()
