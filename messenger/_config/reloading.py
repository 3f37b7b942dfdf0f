"""Reads the secrets and certificates again, and decides what of them takes effect.

A file counts only once two polls have found it the same, and only if it is sound. Until then what
it held before stays in force. Each file stands alone, but for the certificate and its key.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from cryptography import x509

from .._errors import ConfigError
from ..protocols.errors import Reason, printable
from ..protocols.tls import Identity
from ..protocols.trust import Chain, Trust, check_dates, extension_of
from .certificates import (
    BadFile,
    Certificates,
    Crls,
    PemFile,
    parse_certificates,
    parse_crls,
    parse_files,
    parse_identity,
    read_files,
)
from .secrets import read_secret
from .settings import Settings

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class InForce:
    """What a messenger authenticates with, and what is amiss."""

    secrets: tuple[bytes, ...] = field(repr=False)
    certificates: Certificates | None
    watched: tuple[str, ...] = ()
    """The settings whose files are read again. The key's counts as the certificate's."""
    problems: tuple[Reason, ...] = ()
    """With the certificates that are in force."""
    refused: tuple[tuple[str, Reason], ...] = ()
    """Each setting whose file now holds something else, which cannot be used."""


class _Watch(Generic[T]):
    """The PEM files that make one thing."""

    def __init__(self, parse: Callable[..., T], *files: PemFile) -> None:
        self._parse, self._latest, self._settled = parse, files, files
        # A pipe, such as a shell's <(...), can be read only once.
        self._is_watched = all(each.path.is_file() or each.content is None for each in files)
        self._waiting: T | None = None
        self.file = files[0]
        self.refusal: Reason | None = None

    def poll(self, judge: Callable[[T], Reason | None]) -> T | None:
        """What should now take effect. What `judge` refuses is offered again at each poll."""
        if not self._is_watched:
            return None
        files = tuple(PemFile.read(each.setting, each.path) for each in self._latest)
        is_steady, self._latest = files == self._latest, files
        if is_steady and files != self._settled:
            self._settled = files
            try:
                self._waiting = self._parse(*files)
            except BadFile as error:
                self._waiting, self.refusal = None, error.reason
        if self._waiting is None:
            return None
        self.refusal = judge(self._waiting)
        if self.refusal:
            return None
        sound, self._waiting = self._waiting, None
        return sound


class _SecretWatch:
    def __init__(self, path: Path, secret: bytes) -> None:
        self._path, self.secret = path.absolute(), secret
        self._is_watched = path.is_file()  # as above
        self._latest: bytes | str = secret
        self.refusal: Reason | None = None

    def poll(self) -> None:
        if not self._is_watched:
            return
        try:
            found: bytes | str = read_secret(self._path, replacing=self.secret)
        except ConfigError as error:
            found = str(error).removesuffix(".")
        is_steady, self._latest = found == self._latest, found
        if is_steady and isinstance(found, bytes):
            self.secret, self.refusal = found, None
        elif is_steady:
            self.refusal = Reason("bad_file", str(found))


class Reloader:
    """One messenger's secret and certificate files. To make it reads them, and may raise.

    `poll` blocks, and shares nothing that changes, so it may run in a thread.
    """

    def __init__(self, name: str, settings: Settings, now: float) -> None:
        self._name, self._now, self._secrets = name, now, settings.secret
        self._secret_watches = list(map(_SecretWatch, settings.secret_file, settings.secret))
        files = read_files(settings)
        self._certificates = parse_files(files) if files else None
        if files:
            self._identity = _Watch(parse_identity, files["certificate_file"], files["key_file"])
            self._authorities = _Watch(parse_certificates, files["ca_file"])
        self._crls = _Watch(parse_crls, files["crl_file"]) if "crl_file" in files else None

    def poll(self, now: float) -> InForce:
        self._now = now
        for watch in self._secret_watches:
            watch.poll()
        if held := self._certificates:
            if authorities := self._authorities.poll(partial(self._judge_authorities, held)):
                held = replace(held, trust=Trust(authorities, held.trust.crls))
            if self._crls and (crls := self._crls.poll(partial(self._judge_crls, held))):
                held = replace(held, trust=Trust(held.trust.authorities, crls))
            if identity := self._identity.poll(partial(self._judge_identity, held)):
                held = replace(held, identity=identity)
            self._certificates = held
        return self.in_force()

    def in_force(self) -> InForce:
        secrets = tuple(watch.secret for watch in self._secret_watches) or self._secrets
        refusals = [("secret_file", watch.refusal) for watch in self._secret_watches]
        problems = []
        if self._certificates:
            problems = self._certificates.problems(self._name, self._now)
            watches = self._identity, self._authorities, self._crls
            refusals += [(watch.file.setting, watch.refusal) for watch in watches if watch]
        refused = tuple((setting, reason) for setting, reason in refusals if reason)
        watched = tuple(dict(refusals))
        return InForce(secrets, self._certificates, watched, tuple(problems), refused)

    def _judge_authorities(self, held: Certificates, new: Chain) -> Reason | None:
        if any(map(_can_issue, held.trust.authorities)) and not any(map(_can_issue, new)):
            file = self._authorities.file
            return file.error("holds no authority", "Check which file is which.").reason
        faults = [check_dates(each, self._now) for each in new]
        return faults[0] if all(faults) else None

    def _judge_crls(self, held: Certificates, new: Crls) -> Reason | None:
        """A damaged, stray or older file must not undo a revocation."""
        assert self._crls
        file = self._crls.file
        if any(map(held.signer_of, held.trust.crls)) and not any(map(held.signer_of, new)):
            fault = "holds no list that a known authority has signed"
            return file.error(fault, "Use the list of an authority in ca_file.").reason
        offered = [(_source(held, crl), crl) for crl in new]
        for old in held.trust.crls:
            source, name = _source(held, old), printable(old.issuer.rfc4514_string(), 255)
            successors = [crl for each, crl in offered if each == source]
            if successors and all(_is_older(crl, old) for crl in successors):
                fault = f"holds an older list of {name!r} than the one in force"
                return file.error(fault, "Copy the latest. Only a restart goes back.").reason
            if not successors and len(old) and held.signer_of(old):
                fault = f"has lost the list of {name!r}, which is still an authority"
                return file.error(fault, "Put it back, or take that authority out of use.").reason
        return None

    def _judge_identity(self, held: Certificates, new: Identity) -> Reason | None:
        fault = replace(held, identity=new).fault(self._name, self._now)
        # Our peers may have one authority and we another, so that ours is always foreign to us.
        before = held.trust.verify(held.identity.chain, None, self._now)
        codes = {each.code if isinstance(each, Reason) else None for each in (fault, before)}
        return None if codes == {"certificate_foreign"} else fault


def _source(held: Certificates, crl: x509.CertificateRevocationList) -> object:
    """Two issuers may have one name. A peer's intermediate is known only by what its list says."""
    return held.signer_of(crl) or (crl.issuer, extension_of(crl, x509.AuthorityKeyIdentifier))


def _is_older(crl: x509.CertificateRevocationList, other: x509.CertificateRevocationList) -> bool:
    numbers = [extension_of(each, x509.CRLNumber) for each in (crl, other)]
    if numbers[0] and numbers[1] and numbers[0] != numbers[1]:
        return numbers[0].crl_number < numbers[1].crl_number
    # Dates are in whole seconds, and within one a list only grows.
    return (crl.last_update_utc, len(crl)) < (other.last_update_utc, len(other))


def _can_issue(certificate: x509.Certificate) -> bool:
    constraints = extension_of(certificate, x509.BasicConstraints)
    return certificate.subject == certificate.issuer or bool(constraints and constraints.ca)
