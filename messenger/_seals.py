"""The seals of protocols/records.py, made quick with C."""

from __future__ import annotations

from ._bytes import close_checked, crc32c, open_bare, open_checked
from ._memory import allocate
from .protocols.records import ChecksumSeal, CipherSeal, Seal


def _unzeroed(size: int) -> memoryview:
    return allocate(size)[1]


class QuickSeal(Seal):
    open_small = staticmethod(open_bare)
    workspace = staticmethod(_unzeroed)


class QuickChecksumSeal(ChecksumSeal):
    close = staticmethod(close_checked)
    open_small = staticmethod(open_checked)
    workspace = staticmethod(_unzeroed)

    def __init__(self) -> None:
        super().__init__(crc32c)


class QuickCipherSeal(CipherSeal):
    workspace = staticmethod(_unzeroed)
