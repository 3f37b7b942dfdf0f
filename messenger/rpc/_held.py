"""Large results, from their handler's return until the client has them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._api.layer import size_of
from ._memory import MemoryAccount


class HeldResults:
    """Those of one connection. All of them count against its account."""

    def __init__(self, account: MemoryAccount) -> None:
        self._account = account
        self._results: dict[int, list[memoryview]] = {}
        self._numbered = 0

    def add(self, parts: list[memoryview]) -> int:
        """Keep it until `sending` or `discard` is given the id that this returns."""
        self._numbered += 1
        self._results[self._numbered] = parts
        self._account.charge(size_of(parts))
        return self._numbered

    def discard(self, result_id: int) -> None:
        if parts := self._results.pop(result_id, None):
            self._account.refund(size_of(parts))

    @contextmanager
    def sending(self, result_id: int) -> Iterator[list[memoryview] | None]:
        """Give it, if it is still held. It counts until the block ends."""
        parts = self._results.pop(result_id, None)
        size = size_of(parts or [])
        try:
            yield parts
        finally:
            self._account.refund(size)
