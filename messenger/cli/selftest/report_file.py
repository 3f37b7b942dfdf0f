"""The report's file, which is opened before any test so that none is run in vain."""

from __future__ import annotations

import os
import stat

from ..._errors import ConfigError
from .report import Report

_BEGINNING = b'{\n  "format": '


class ReportFile:
    def __init__(self, path: str) -> None:
        self._path = path
        if path == "-":
            raise ConfigError("--output takes a file. To have the report on stdout, add --json.")
        try:
            _check_replaceable(path)
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            raise ConfigError(self._problem(error)) from None
        self._is_regular = stat.S_ISREG(os.fstat(self._fd).st_mode)

    def draft(self, report: Report) -> None:
        """So that even a crash leaves the results so far, and the name of the check it was in."""
        if self._is_regular:
            self.write(report)

    def write(self, report: Report) -> str | None:
        """Returns what went wrong, since the results are still worth printing."""
        try:
            with open(self._fd, "w", closefd=False) as file:
                if self._is_regular:
                    file.seek(0)
                file.write(report.to_json())
                if self._is_regular:
                    file.truncate()
        except OSError as error:
            return self._problem(error)
        return None

    def close(self) -> None:
        os.close(self._fd)

    def _problem(self, error: OSError) -> str:
        return f"cannot write {self._path!r}: {error.strerror}. Choose another with --output."


def _check_replaceable(path: str) -> None:
    """A slip of the finger must not cost the cluster its secret."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if not _BEGINNING.startswith(file.read(len(_BEGINNING))):
                cure = "Choose another with --output, or remove it."
                raise ConfigError(f"{path!r} exists and is not a report. {cure}")
