"""The seals of protocols/records.py, with what every small message needs done in C."""

from __future__ import annotations

from ._bytes import close_checked, crc32c, open_bare, open_checked
from .protocols.records import ChecksumSeal, Seal


class QuickSeal(Seal):
    open_small = staticmethod(open_bare)


class QuickChecksumSeal(ChecksumSeal):
    close = staticmethod(close_checked)
    open_small = staticmethod(open_checked)

    def __init__(self) -> None:
        super().__init__(crc32c)
