"""Regions: the memory that messages and transfers leave and enter in place."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any, Self, final

from .._driver.pins import PinTable
from .._driver.views import region_view
from .._errors import ClosedError, EncodeError
from .._pieces import address_of
from .._runtime.interrupts import protected
from ..transports.link import Span

_IN_USE = (
    "cannot close a region that is in use. End its shares and transfers first, and wait for each "
    "event from send_from."
)
_DISCARDING = 4, 8, 9, 24  # MADV_DONTNEED, _FREE, _REMOVE and _DONTNEED_LOCKED


@final
@protected
class Region:
    """The caller's own memory, from `Messenger.register`. It holds the buffer until it is closed.

    Each RDMA device pins it on first use, once for all peers.
    """

    def __init__(self, buffer: Any) -> None:
        self._pins = pins = PinTable()
        self._view: memoryview | None = region_view(buffer, pins)
        self._size = len(self._view)
        pins.reset(Span(address_of(self._view), self._size, not self._view.readonly, False))

    def __del__(self) -> None:
        if hasattr(self, "_pins"):
            self._pins.close_when_unused()

    def __repr__(self) -> str:
        return f"<messenger.Region of {self._size} bytes>"

    @property
    def size(self) -> int:
        return self._size

    def close(self) -> None:
        """Unpin it, and let go of the buffer. It refuses while a call or a share uses it."""
        if self._pins.users:
            raise BufferError(_IN_USE)
        self._pins.reset(None)
        self._view = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # its last user closes it, and the first error stands
            self._pins.close_when_unused()
            self._view = None


@final
@protected
class Buffer(mmap.mmap):
    """Memory from `Messenger.allocate`. It serves wherever a `Region` does.

    It is an `mmap`: slice it, or wrap it in a `memoryview`.
    """

    __pins__: PinTable

    @classmethod
    def _create(cls, size: int) -> Buffer:
        buffer = cls(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # huge pages are far quicker to pin, where the kernel has them
            buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.__pins__ = PinTable()
        buffer._on_mapped()
        return buffer

    def _on_mapped(self) -> None:
        with memoryview(self) as view:
            self.__pins__.renew(Span(address_of(view), len(view), True, True))

    def __del__(self) -> None:
        if hasattr(self, "__pins__"):
            self.__pins__.close_when_unused()

    def resize(self, newsize: int) -> None:
        super().resize(newsize)
        self._on_mapped()

    def madvise(self, option: int, *where: int) -> None:
        """After advice that discards pages it is pinned anew, or a card would use the old ones."""
        super().madvise(option, *where)
        if option in _DISCARDING:
            self._on_mapped()

    def close(self) -> None:
        """Unpin and free it. Like any `mmap`, it refuses while a view or a call uses it."""
        if self.__pins__.users:
            raise BufferError(_IN_USE)
        super().close()
        self.__pins__.reset(None)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self.close()
        except BufferError:
            if kind is None:  # otherwise its last user frees it, and the first error stands
                raise


def open_region(region: object, call: str) -> tuple[memoryview, PinTable]:
    """A new view of all of it, which the caller releases, and its pins."""
    if isinstance(region, Buffer) and not region.closed:
        return memoryview(region), region.__pins__
    if isinstance(region, Region) and region._view is not None:
        return memoryview(region._view), region._pins
    if isinstance(region, Buffer | Region):
        raise ClosedError(f"{call} was given a region that is closed")
    raise EncodeError(
        f"{call} needs a region, not {type(region).__name__}. "
        "Make one with Messenger.register or Messenger.allocate."
    )
