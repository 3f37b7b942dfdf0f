"""Memory that messages leave and enter with no copy."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import final

from .._driver.regions import RegionCache
from .._runtime.interrupts import protected


@final
@protected
class Buffer(mmap.mmap):
    """Memory from `Messenger.allocate`, for `Channel.send_from` and `Channel.receive_into`.

    It is an `mmap`: slice it, or wrap it in a `memoryview`. Each rail registers it on first use,
    and that lasts until it is closed.
    """

    _regions: RegionCache

    @classmethod
    def _create(cls, size: int) -> Buffer:
        buffer = cls(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # huge pages are far quicker to pin, where the kernel has them
            buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer._regions = RegionCache()
        return buffer

    def close(self) -> None:
        """Unregister and free it. Like any `mmap`, it refuses while a view or a send uses it."""
        if self._regions.sends:
            raise BufferError("cannot close a buffer until the event from send_from is set")
        self._regions.clear()
        super().close()

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self.close()
        except BufferError:
            if kind is None:  # otherwise its last user frees it, and the first error stands
                raise
