"""Makes X.509 certificates and revocation lists, to the profile of RFC 5280. No I/O."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PrivateKey = ec.EllipticCurvePrivateKey

MAX_COMMON_NAME = 64
_CLOCK_SKEW = timedelta(hours=1)
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def is_dns_name(name: str) -> bool:
    return len(name) <= 253 and bool(re.fullmatch(rf"{_LABEL}(?:\.{_LABEL})*", name))


def fits_common_name(name: str) -> bool:
    return len(name.encode()) <= MAX_COMMON_NAME


@dataclass(frozen=True, slots=True)
class Signer:
    """An authority's certificate and key."""

    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def generate(cls, lifetime: timedelta) -> Signer:
        key = _new_key()
        # OpenSSL finds issuers and their lists by subject, so two in one file must differ.
        title = f"messenger authority {secrets.token_hex(8)}"
        subject = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, "messenger"),
                x509.NameAttribute(NameOID.COMMON_NAME, title),
            ]
        )
        builder = _draft(subject, key, now() + lifetime, is_authority=True).issuer_name(subject)
        return cls(builder.sign(key, hashes.SHA256()), key)

    @property
    def expiry(self) -> datetime:
        return self.certificate.not_valid_after_utc

    def issue(self, name: str, expiry: datetime) -> tuple[x509.Certificate, PrivateKey]:
        """A new key, and a certificate with which it can both dial and listen as `name`."""
        key = _new_key()
        common = [x509.NameAttribute(NameOID.COMMON_NAME, name)] if fits_common_name(name) else []
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = (
            _draft(x509.Name(common), key, expiry, is_authority=False)
            .issuer_name(self.certificate.subject)
            .add_extension(self._key_identifier(), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        if is_dns_name(name):
            names = x509.SubjectAlternativeName([x509.DNSName(name)])
            builder = builder.add_extension(names, critical=not common)  # RFC 5280, 4.2.1.6
        return builder.sign(self.key, hashes.SHA256()), key

    def has_issued(self, certificate: x509.Certificate) -> bool:
        try:
            certificate.verify_directly_issued_by(self.certificate)
        except (ValueError, InvalidSignature):
            return False
        return True

    def revocation_list(
        self, earlier: x509.CertificateRevocationList | None, serials: Iterable[int]
    ) -> x509.CertificateRevocationList:
        """The list that follows `earlier`: its entries, and these serial numbers."""
        entries = {entry.serial_number: entry for entry in earlier or ()}
        for serial in serials:
            entry = x509.RevokedCertificateBuilder(serial, now())
            entries.setdefault(serial, entry.build())
        # The clock keeps the numbers rising even if the earlier list was lost.
        number = int(now().timestamp())
        for extension in earlier.extensions if earlier is not None else ():
            if isinstance(extension.value, x509.CRLNumber):
                number = max(number, extension.value.crl_number + 1)
        return (
            x509.CertificateRevocationListBuilder(revoked_certificates=list(entries.values()))
            .issuer_name(self.certificate.subject)
            .last_update(min(now() - _CLOCK_SKEW, self.expiry))
            .next_update(self.expiry)  # a list that lapsed sooner would lock every peer out
            .add_extension(self._key_identifier(), critical=False)
            .add_extension(x509.CRLNumber(number), critical=False)
            .sign(self.key, hashes.SHA256())
        )

    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())


def _new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _draft(
    subject: x509.Name, key: PrivateKey, expiry: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now() - _CLOCK_SKEW)
        .not_valid_after(expiry)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
