"""The deadlines of the `connect` calls that are under way."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from .._runtime.timer import Timer
from ..fabric.address import Address

_TOGETHER = 1.0  # dials that begin so close may reach the listener in any order


class DialDeadlines:
    """Gives each dial its timeout afresh when an earlier one to the same address succeeds.

    Thousands made at once are served in turn, and one that waits its turn has not timed out.
    """

    def __init__(self, timer: Timer, timeout: float) -> None:
        self._timer, self._timeout = timer, timeout
        self._successes: deque[tuple[float, float, Address]] = deque(maxlen=1024)

    @contextmanager
    def watch(self, address: Address) -> Iterator[None]:
        """Move on from the block at this dial's deadline."""
        began = trio.current_time()

        def give_up(_: object = None) -> None:
            scope.cancel()

        def expire() -> None:
            latest, successes = began + _TOGETHER, reversed(self._successes)
            ahead = (at for at, start, to in successes if start < latest and to == address)
            if (deadline := next(ahead, -math.inf) + self._timeout) > trio.current_time():
                self._timer.set(expire, deadline, give_up)
            else:
                give_up()

        with trio.CancelScope() as scope:
            try:
                self._timer.set(expire, began + self._timeout, give_up)
                yield
                self._successes.append((trio.current_time(), began, address))
            finally:
                self._timer.set(expire, math.inf, give_up)
