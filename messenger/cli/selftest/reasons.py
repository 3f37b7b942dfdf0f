"""The reasons that both ends give."""

from __future__ import annotations

from dataclasses import replace

from ..._errors import ConfigError, Explained
from ...protocols.errors import NO_MEMORY, Reason, printable

REPORT_IT = "Please report it, and attach the report's file."


def refusal(detail: str, remedy: str = "Run the same release at both ends.") -> Explained:
    return Explained(Reason("selftest_refused", detail, remedy))


def placed(reason: Reason, host: str) -> Reason:
    return replace(reason, detail=f"on {host}, {reason.detail}")


def reason_of(error: Exception) -> Reason:
    if isinstance(error, Explained):
        return error.reason
    if isinstance(error, MemoryError):
        return replace(NO_MEMORY, remedy="Give it more, or lower --max-size.")
    remedy = "" if isinstance(error, ConfigError) else REPORT_IT
    return Reason("check_failed", printable(f"{type(error).__name__}: {error}"), remedy)
