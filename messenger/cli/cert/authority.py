"""An authority's directory.

    ca.crt, ca.key, ca.crl
    NAME.crt, NAME.key             the latest for each name
    issued/NAME/SERIAL.crt         every certificate, so that one that was renewed can be revoked
    issued/NAME/SERIAL.revoked     the same once it is revoked, so that a lost ca.crl loses nothing

Running daemons read these files, so each is replaced whole. Commands take turns by a lock.
"""

from __future__ import annotations

import fcntl
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding

from ..._api.connection import check_name
from ..._errors import ConfigError
from ...fabric.selectors import suggest
from .signing import MAX_COMMON_NAME, PrivateKey, Signer, fits_common_name, is_dns_name, now

T = TypeVar("T")

_MAX_NAME = 255 - len(".crt")  # what a file's name may be
_RESTORE = "Restore it from a backup."


def check_issuable(name: str) -> None:
    """Refuse a name that a certificate cannot hold, or whose files would land on others."""
    check_name(name, "a messenger")
    if not name.strip():
        raise ConfigError("a name is empty. Give the messenger's name, such as osd.0.")
    if name.casefold() == "ca":
        fault = "its files would replace the authority's"
    elif "/" in name or name.startswith("."):
        fault = "it is also the name of its files, so it has no slash and no leading dot"
    elif len(name) > _MAX_NAME or not (is_dns_name(name) or fits_common_name(name)):
        fault = f"the most is {MAX_COMMON_NAME} bytes, or {_MAX_NAME} for a DNS name"
    else:
        return
    raise ConfigError(f"cannot issue for {name!r}: {fault}. Choose another name.")


def create_authority(directory: Path, lifetime: timedelta) -> Signer:
    with _explaining(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with _locked(directory):
            for path in (directory / name for name in ("ca.key", "ca.crt", "ca.crl")):
                if os.path.lexists(path):
                    cure = "Choose another directory: an authority in use must not be lost."
                    raise ConfigError(f"{path} already exists. {cure}")
            signer = Signer.generate(lifetime)
            empty = signer.revocation_list(None, ())
            files = _pair(directory, "ca", signer.certificate, signer.key)
            _replace(files | {directory / "ca.crl": empty.public_bytes(Encoding.PEM)})
    return signer


@contextmanager
def open_authority(directory: Path) -> Iterator[Authority]:
    """The authority, which no other command can change until the block ends."""
    with _explaining(directory):
        if not (directory / "ca.crt").exists():
            raise ConfigError(
                f"there is no authority in {directory}: it has no ca.crt. Check the path, or make"
                f" one:\n$ messenger cert init {shlex.quote(str(directory))}"
            )
        with _locked(directory):
            yield Authority(directory, _read_signer(directory))


class Authority:
    """Issues and revokes, and keeps the record of both."""

    def __init__(self, directory: Path, signer: Signer) -> None:
        self._directory, self._signer = directory, signer
        self._records = directory / "issued"
        self.expiry = signer.expiry

    def issue(self, name: str, expiry: datetime) -> None:
        if self.expiry <= now():
            raise ConfigError(
                f"the authority in {self._directory} expired on {self.expiry:%Y-%m-%d}. Make"
                " another in a new directory, with `messenger cert init`."
            )
        self._record_latest(name)
        certificate, key = self._signer.issue(name, expiry)
        self._record(name, certificate)  # first, so that none is out that cannot be revoked
        _replace(_pair(self._directory, name, certificate, key))

    def revoke(self, names: Sequence[str]) -> dict[str, int]:
        """Revoke all that each name was issued, and count those not revoked before."""
        known = self._names()
        for name in names:
            if name in known:
                self._record_latest(name)
            if name not in known or not any((self._records / name).glob("[!.]*")):
                raise ConfigError(
                    f"the authority in {self._directory} has issued nothing for {name!r}."
                    f"{suggest(name, known - {name})} Its names are listed in {self._records}."
                    " Nothing was revoked."
                )
        earlier = self._read_list()
        records = {name: list((self._records / name).glob("*.crt")) for name in names}
        fresh = [path for paths in records.values() for path in paths]
        serials = list(map(_serial, [*fresh, *self._records.glob("*/*.revoked")]))
        revised = self._signer.revocation_list(earlier, serials)
        _replace({self._directory / "ca.crl": revised.public_bytes(Encoding.PEM)})
        for path in fresh:
            path.rename(path.with_suffix(".revoked"))
        return {name: len(paths) for name, paths in records.items()}

    def _names(self) -> set[str]:
        recorded = {path.name for path in self._records.glob("[!.]*")}
        return recorded | {path.stem for path in self._directory.glob("[!.]*.crt")} - {"ca"}

    def _record(self, name: str, certificate: x509.Certificate) -> None:
        path = self._records / name / f"{certificate.serial_number:x}.crt"
        if not (path.exists() or path.with_suffix(".revoked").exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace({path: certificate.public_bytes(Encoding.PEM)})

    def _record_latest(self, name: str) -> None:
        """The record lacks it if the directory was copied without issued/."""
        with suppress(FileNotFoundError, ValueError):
            latest = x509.load_pem_x509_certificate((self._directory / f"{name}.crt").read_bytes())
            if self._signer.has_issued(latest):
                self._record(name, latest)

    def _read_list(self) -> x509.CertificateRevocationList | None:
        path = self._directory / "ca.crl"
        if not path.exists():
            return None
        cure = f"Move it away and revoke again: the list is then rebuilt from {self._records}."
        found = _read(path, "a revocation list", x509.load_pem_x509_crl, cure)
        is_alone = path.read_bytes().count(b"-----BEGIN") == 1
        if not (is_alone and found.is_signature_valid(self._signer.key.public_key())):
            raise ConfigError(f"{path} holds another authority's list. {cure}")
        return found


def _serial(record: Path) -> int:
    return _read(record, "a certificate", x509.load_pem_x509_certificate, _RESTORE).serial_number


def _read_signer(directory: Path) -> Signer:
    key_file, certificate_file = directory / "ca.key", directory / "ca.crt"
    if not key_file.exists():
        cure = "Run this on the host where the authority was made."
        raise ConfigError(f"{key_file} is missing, and only that key can sign. {cure}")
    load_key = partial(serialization.load_pem_private_key, password=None)
    key = _read(key_file, "an unencrypted key", load_key, _RESTORE)
    if not isinstance(key, PrivateKey):
        cure = "Use the tool that made this authority."
        raise ConfigError(f"{key_file} is not from `messenger cert init`. {cure}")
    # During a rotation someone may have added another authority to the file.
    for each in _read(certificate_file, "a certificate", x509.load_pem_x509_certificates, _RESTORE):
        if each.public_key() == key.public_key():
            return Signer(each, key)
    raise ConfigError(f"{key_file} is not the key of {certificate_file}. {_RESTORE}")


def _read(path: Path, what: str, parse: Callable[[bytes], T], cure: str) -> T:
    try:
        return parse(path.read_bytes())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ConfigError(f"{path} is not {what} in PEM. {cure}") from None


def _pair(
    directory: Path, name: str, certificate: x509.Certificate, key: PrivateKey
) -> dict[Path, bytes]:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return {
        directory / f"{name}.key": key.private_bytes(Encoding.PEM, *plain),
        directory / f"{name}.crt": certificate.public_bytes(Encoding.PEM),
    }


def _replace(files: dict[Path, bytes]) -> None:
    """Write all before renaming any, so that a full disk cannot part a key from its certificate."""
    with ExitStack() as cleanup:
        drafts = {}
        for path, data in files.items():
            descriptor, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
            cleanup.callback(Path(draft).unlink, missing_ok=True)
            with open(descriptor, "wb") as stream:
                os.fchmod(descriptor, 0o600 if path.suffix == ".key" else 0o644)
                # A daemon that owns its key must still be able to read it once root renews it.
                with suppress(FileNotFoundError, PermissionError):
                    former = path.lstat()
                    os.fchown(descriptor, former.st_uid, former.st_gid)
                stream.write(data)
                stream.flush()
                os.fsync(descriptor)
            drafts[path] = draft
        for path, draft in drafts.items():
            os.replace(draft, path)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    with (directory / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _explaining(directory: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # of our output, and no fault of the directory
    except OSError as error:
        path = error.filename2 or error.filename or directory
        cure = "Check the path, its permissions and the free space."
        raise ConfigError(f"cannot use {path}: {error.strerror}. {cure}") from None
