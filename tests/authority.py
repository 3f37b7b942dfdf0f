"""A certificate authority for tests. Times are seconds from now, and keys Ed25519 by default."""

import os
import time
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.x509.oid import NameOID

HOUR, DAY = 3600, 86400
PEM = serialization.Encoding.PEM


def date(seconds):
    return datetime.fromtimestamp(time.time() + seconds, UTC)


def pem(*items):
    """Of certificates, lists and keys."""
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return b"".join(
        each.private_bytes(PEM, *plain) if hasattr(each, "sign") else each.public_bytes(PEM)
        for each in items
    )


def write(path, data):
    """All at once."""
    Path(f"{path}.new").write_bytes(data)
    os.replace(f"{path}.new", path)


def _digest(key):
    return None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()


class Authority:
    """A root, or with `parent` an intermediate."""

    def __init__(self, name="authority", parent=None, *, key=None, lasts=3650 * DAY, more=()):
        self.key = key or ed25519.Ed25519PrivateKey.generate()
        self.subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        self.root = parent.root if parent else self
        extensions = [x509.BasicConstraints(ca=True, path_length=None), *more]
        self.certificate = (parent or self).sign(self.subject, self.key, extensions, -HOUR, lasts)
        self.intermediates = (self.certificate, *parent.intermediates) if parent else ()
        self.issued, self._revoked = {}, []

    def sign(self, subject, key, extensions, starts, lasts):
        serial = x509.random_serial_number() | 1 << 158  # so that sizes never vary
        builder = x509.CertificateBuilder().issuer_name(self.subject).subject_name(subject)
        builder = builder.public_key(key.public_key()).serial_number(serial)
        builder = builder.not_valid_before(date(starts)).not_valid_after(date(lasts))
        for each in extensions:
            is_only_name = isinstance(each, x509.SubjectAlternativeName) and not subject
            is_critical = is_only_name or isinstance(each, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(each, is_critical)
        return builder.sign(self.key, _digest(self.key))

    def issue(self, name, *, key=None, starts=-60, lasts=90 * DAY, extensions=None):
        """A chain and its key. The name is the common name, and by default the DNS name too."""
        key = key or ed25519.Ed25519PrivateKey.generate()
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        if extensions is None:
            extensions = [x509.SubjectAlternativeName([x509.DNSName(name)])]
        self.issued[name] = self.sign(subject, key, extensions, starts, lasts)
        return (self.issued[name], *self.intermediates), key

    def revoke(self, which):
        """A certificate, or the latest for a name. Returns the new list."""
        self._revoked.append(self.issued.get(which, which).serial_number)
        return self.crl()

    def crl(self, lasts=7 * DAY, *, starts=-DAY, number=None):
        builder = x509.CertificateRevocationListBuilder().issuer_name(self.subject)
        builder = builder.last_update(date(starts)).next_update(date(lasts))
        if number is not None:
            builder = builder.add_extension(x509.CRLNumber(number), critical=False)
        for serial in self._revoked:
            entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(date(0))
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(self.key, _digest(self.key))

    def files(self, folder, name, *, holder=None, trusts=None, **terms):
        """Write or replace one messenger's four files, and return them as its options.

        They go in a folder named for the `holder`, which is by default the certificate's name.
        """
        chain, key = self.issue(name, **terms)
        trusted = trusts or [self.root]
        contents = {
            "certificate_file": pem(*chain),
            "key_file": pem(key),
            "ca_file": pem(*(each.certificate for each in trusted)),
            "crl_file": pem(*(each.crl() for each in trusted)),
        }
        (folder := Path(folder, holder or name)).mkdir(exist_ok=True)
        for setting, data in contents.items():
            write(folder / f"{setting}.pem", data)
        return {setting: folder / f"{setting}.pem" for setting in contents}
