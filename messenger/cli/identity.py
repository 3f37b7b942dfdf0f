"""A command's own certificate: the name that it gives the command, and what is wrong with it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from .._config.certificates import BadFile, PemFile, load_certificates, parse_certificates
from .._config.settings import Settings
from ..protocols.errors import Reason
from ..protocols.trust import names_in


def certified_name(default: str, settings: Settings) -> str:
    """`default`, unless there is a certificate that does not hold it. Then its first name."""
    if settings.certificate_file is None:
        return default
    try:
        chain = parse_certificates(PemFile.read("certificate_file", settings.certificate_file))
    except BadFile:
        return default  # it is reported with the other files
    names = names_in(chain[0])
    return default if default in names or not names else names[0]


@dataclass(frozen=True, slots=True)
class FileReport:
    """What stands against the certificate files, now and soon."""

    faults: list[Reason] = field(default_factory=list)
    warnings: list[Reason] = field(default_factory=list)
    can_open: bool = True
    """Whether a messenger would start with them, if only to be refused."""


def examine_files(name: str, settings: Settings) -> FileReport:
    try:
        certificates = load_certificates(settings)
    except BadFile as error:
        return FileReport([error.reason], can_open=False)
    if certificates is None:
        return FileReport()
    now = time.time()
    fault = certificates.fault(name, now)
    return FileReport([fault] if fault else [], list(certificates.warnings(now)))
