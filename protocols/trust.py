"""Whether a chain of certificates proves a name.

TLS shows only that the peer holds the key of its first certificate. All else is decided here, by
one function, for a handshake as for a connection that has been up for a month.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Final, TypeAlias, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from OpenSSL import crypto

from .errors import Reason, printable

E = TypeVar("E", bound=x509.ExtensionType)
Chain: TypeAlias = tuple[x509.Certificate, ...]
"""An end's own certificate, and then any intermediates."""

MALFORMED: Final = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
    crypto.Error,
)
"""What the libraries raise for bad X.509. They parse lazily, so any attribute may."""

_SIGNING_KEYS = (
    rsa.RSAPublicKey,
    ec.EllipticCurvePublicKey,
    ed25519.Ed25519PublicKey,
    ed448.Ed448PublicKey,
)
_NAME_KINDS = {x509.DNSName, x509.UniformResourceIdentifier}
_USES = {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH}
# OpenSSL's X509_V_ERR_*
_BAD_DATES = {9, 10}
_OTHER_ISSUER = {2, 7, 18, 19, 20, 21}
_MAX_REMEMBERED = 8192
_REISSUE = "Issue a new one. Its holder reads the files again with no restart."


@dataclass(frozen=True, slots=True)
class Validity:
    """When every certificate of a verified chain is valid, in seconds of the wall clock."""

    start: float
    end: float

    def covers(self, now: float) -> bool:
        return self.start <= now < self.end


def extension_of(
    holder: x509.Certificate | x509.CertificateRevocationList, kind: type[E]
) -> E | None:
    return next((e.value for e in holder.extensions if isinstance(e.value, kind)), None)


def names_in(certificate: x509.Certificate) -> tuple[str, ...]:
    """Its DNS and URI names, and its common name if it has no DNS name."""
    names = extension_of(certificate, x509.SubjectAlternativeName) or ()
    dns = [each.value for each in names if isinstance(each, x509.DNSName)]
    uris = [each.value for each in names if isinstance(each, x509.UniformResourceIdentifier)]
    common = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return (*(dns or (str(each.value) for each in common)), *uris)


def describe(certificate: x509.Certificate) -> str:
    name = next(iter(names_in(certificate)), None) or certificate.subject.rfc4514_string()
    return printable(f"the certificate of {name[:255]!r} (serial {certificate.serial_number:X})")


def show_date(date: datetime) -> str:
    return f"{date:%Y-%m-%d %H:%M:%S} UTC"


def check_name(certificate: x509.Certificate, name: str) -> Reason | None:
    if name in (names := names_in(certificate)):
        return None
    held = printable(", ".join(map(repr, names)), 300) or "no name"
    return Reason(
        "certificate_wrong_name",
        f"{name!r} has a certificate for {held}",
        "Give it one that has its exact name as a DNS or URI name. Wildcards match nothing.",
    )


def check_dates(certificate: x509.Certificate, now: float) -> Reason | None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start.timestamp():
        detail = f"{describe(certificate)} is not valid until {show_date(start)}"
        return Reason("certificate_not_yet_valid", detail, "Check the clocks of both hosts.")
    if now >= end.timestamp():
        detail = f"{describe(certificate)} expired at {show_date(end)}"
        return Reason("certificate_expired", detail, _REISSUE)
    return None


def has_signed(issuer: x509.Certificate, crl: x509.CertificateRevocationList) -> bool:
    if crl.issuer != issuer.subject:
        return False
    key = issuer.public_key()
    return isinstance(key, _SIGNING_KEYS) and crl.is_signature_valid(key)


class Trust:
    """Authorities, and their revocation lists. The system's own store is never used."""

    def __init__(
        self,
        authorities: Sequence[x509.Certificate],
        crls: Sequence[x509.CertificateRevocationList] = (),
    ) -> None:
        self.authorities, self.crls = tuple(authorities), tuple(crls)
        self._anchors = [crypto.X509.from_cryptography(each) for each in authorities]
        self._revoked: dict[x509.Certificate, set[int]] = {}  # by issuer
        # Each rail brings the same chain, with the same name.
        self._verified: dict[tuple[bytes | str | None, ...], Validity] = {}

    def verify(
        self, chain: Chain, name: str | None, now: float, owner: str | None = None
    ) -> Validity | Reason:
        """For how long the chain proves the name, or why it does not. None is any name.

        `owner` says whose authorities these are, in a reason that the peer will read too.
        """
        try:
            key = (name, *(each.fingerprint(hashes.SHA256()) for each in chain))
            if (validity := self._verified.get(key)) and validity.covers(now):
                return validity
            path = self._find_path(chain, now) or _foreign(chain, owner)
            if isinstance(path, Reason):
                return path
            if fault := self._check_revoked(path) or _check_strength(path) or _check_use(path):
                return fault
            if name is not None and (
                fault := check_name(path[0], name) or _check_constrained(path, name)
            ):
                return fault
            if len(self._verified) >= _MAX_REMEMBERED:
                self._verified.clear()
            validity = self._verified[key] = Validity(
                max(each.not_valid_before_utc for each in path).timestamp(),
                min(each.not_valid_after_utc for each in path).timestamp(),
            )
            return validity
        except MALFORMED as error:
            return _invalid(f"a certificate is malformed: {printable(str(error), 200)}")

    def _find_path(self, chain: Chain, now: float) -> Chain | Reason | None:
        """Each authority is tried alone, since OpenSSL tries only one of those with one name."""
        leaf, *intermediates = map(crypto.X509.from_cryptography, chain)
        fault = None
        for anchor in self._anchors:
            store = crypto.X509Store()
            store.add_cert(anchor)
            store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
            store.set_time(datetime.fromtimestamp(now, UTC))
            try:
                found = crypto.X509StoreContext(store, leaf, intermediates).get_verified_chain()
            except crypto.X509StoreContextError as error:
                fault = fault or _explain(error, now)
                continue
            path = tuple(each.to_cryptography() for each in found)
            # Releases of OpenSSL differ over the last second.
            if not (late := next(filter(None, (check_dates(each, now) for each in path)), None)):
                return path
            fault = late
        return fault

    def _check_revoked(self, path: Chain) -> Reason | None:
        # An intermediate in ca_file ends the path, but those above it there may still revoke.
        links, tops = list(pairwise(path)), [path[-1]]
        for top in tops:  # it grows
            above = [each for each in self.authorities if _has_issued(each, top)]
            links += [(top, each) for each in above]
            tops += [each for each in above if each not in tops]
        for certificate, issuer in links:
            if issuer not in self._revoked:
                crls = (crl for crl in self.crls if has_signed(issuer, crl))
                self._revoked[issuer] = {entry.serial_number for crl in crls for entry in crl}
            if certificate.serial_number in self._revoked[issuer]:
                detail = f"{describe(certificate)} is revoked"
                return Reason("certificate_revoked", detail, "Issue a new one, with a new key.")
        return None


def _has_issued(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, *MALFORMED):
        return False
    return True


def _foreign(chain: Chain, owner: str | None) -> Reason:
    issuer = printable(chain[-1].issuer.rfc4514_string(), 255)
    file = "ca_file" if owner is None else f"the ca_file of {owner}"
    return Reason(
        "certificate_foreign",
        f"{describe(chain[0])} comes from {issuer!r}, which is no authority in {file}",
        f"Add that authority to {file}, or put the intermediates after the certificate in "
        "certificate_file. Two authorities may have one name and different keys.",
    )


def _invalid(detail: str) -> Reason:
    return Reason("certificate_invalid", detail, _REISSUE)


def _explain(error: crypto.X509StoreContextError, now: float) -> Reason | None:
    """None if the chain merely does not lead to the authority that was tried."""
    code, certificate = error.errors[0], error.certificate.to_cryptography()
    if code in _OTHER_ISSUER:
        return None
    late = check_dates(certificate, now) if code in _BAD_DATES else None
    return late or _invalid(f"{describe(certificate)} cannot be used: {error}")


def _check_strength(path: Chain) -> Reason | None:
    for certificate in path:
        key, weakness = certificate.public_key(), None
        if isinstance(key, rsa.RSAPublicKey) and key.key_size < 2048:
            weakness = f"a key of {key.key_size} bits"
        elif isinstance(key, ec.EllipticCurvePublicKey) and key.key_size < 256:
            weakness = f"a key on {key.curve.name}"
        elif not isinstance(key, _SIGNING_KEYS):
            weakness = "a key that is none of RSA, ECDSA and EdDSA"
        elif certificate is not path[-1]:  # nothing rests on the authority's own signature
            digest = certificate.signature_hash_algorithm
            if isinstance(digest, hashes.MD5 | hashes.SHA1):
                weakness = f"a signature by {digest.name}"
        if weakness:
            remedy = "Use Ed25519, P-256, or RSA of 2048 bits or more, and SHA-256 or better."
            return Reason("certificate_weak", f"{describe(certificate)} has {weakness}", remedy)
    return None


def _check_constrained(path: Chain, name: str) -> Reason | None:
    """X.509 constrains each kind of name apart, but to us any kind stands for any other."""
    names = extension_of(path[0], x509.SubjectAlternativeName) or ()
    kinds = {type(each) for each in names if each.value == name}
    for issuer in path[1:]:
        if limits := extension_of(issuer, x509.NameConstraints):
            permitted = _NAME_KINDS.intersection(map(type, limits.permitted_subtrees or ()))
            excluded = _NAME_KINDS.intersection(map(type, limits.excluded_subtrees or ()))
            if (checked := permitted or excluded) and checked.isdisjoint(kinds):
                return Reason(
                    "certificate_wrong_name",
                    f"{name!r} is not of a kind that is constrained by {describe(issuer)}",
                    "Issue it as a DNS or URI name, whichever that authority's constraints list.",
                )
    return None


def _check_use(path: Chain) -> Reason | None:
    uses = extension_of(path[0], x509.ExtendedKeyUsage)
    if uses is not None and _USES.isdisjoint(uses):
        return _invalid(f"{describe(path[0])} is for neither serverAuth nor clientAuth")
    return None
