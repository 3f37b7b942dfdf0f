"""Waits for a connection's shares and transfers, and stops them.

To stop one takes the peer's word that its card has finished. If that does not come, the rails in
question are dropped, which needs nobody's word.
"""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._pieces import Pieces
from ..protocols.errors import Reason
from .connection import CARD_GRACE, ConnectionDriver
from .pins import PinTable


class JobDriver:
    """One share, transfer or ping, from its start until nothing touches its memory."""

    def __init__(self, driver: ConnectionDriver) -> None:
        self._driver, self._core = driver, driver.core
        self._number = 0
        self._ended = trio.Event()
        self.failure: Reason | None = None

    async def pin(self, pins: PinTable) -> None:
        """Wait for the region to be pinned, so that even its first transfer is not copied."""
        self._driver.contain(self._driver.regions.pin_everywhere, pins)
        await pins.wait()

    def share(self, token: bytes, memory: memoryview, access: str) -> None:
        self._start(lambda: self._core.share(token, memory, access))

    async def transfer(self, token: bytes, local: Pieces, remote: Pieces, *, read: bool) -> None:
        """Carry it out, and then `failure` says how it went."""
        try:
            self._start(lambda: self._core.transfer(token, local, remote, read=read))
            await self._wait()
        except Exception as error:
            self._driver.fail(error)
            self._on_ended(self._core.reason)
        finally:
            if not self._ended.is_set():
                await self.stop()

    async def ping(self) -> None:
        """Wait for the peer to confirm a ping, one at a time. That holds no memory to take back."""
        self._start(lambda: self._core.start_ping(trio.current_time()))
        await self._wait()

    def _start(self, start: Callable[[], int]) -> None:
        try:
            if not self._core.reason:
                self._number = start()
                self._driver.jobs[self._number] = self._on_ended
                self._driver.on_queued()
        except Exception as error:
            self._driver.fail(error)
        if self._core.reason:
            self._on_ended(self._core.reason)

    def _on_ended(self, failure: Reason | None) -> None:
        if not self._ended.is_set():
            self.failure = failure
            self._ended.set()

    async def _wait(self) -> None:
        """Read the rails meanwhile, as a receiver does."""
        driver, time_slice = self._driver, self._driver.runtime.time_slice
        while not self._ended.is_set():
            if not driver.poll():
                await self._ended.wait()
                time_slice.renew()
            elif not self._ended.is_set() and driver.must_yield():
                await time_slice.checkpoint()

    async def stop(self) -> None:
        """Return only once it has ended, though the caller is cancelled or interrupted."""
        try:
            self._stop(False)
            if not self._ended.is_set():
                with trio.move_on_after(CARD_GRACE, shield=True):
                    await self._ended.wait()
        finally:
            self._stop(True)

    def _stop(self, force: bool) -> None:
        if not self._ended.is_set():
            try:
                self._core.stop_job(self._number, trio.current_time(), force=force)
                self._driver.flush()
            except Exception as error:
                self._driver.fail(error)
