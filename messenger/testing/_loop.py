"""A simulated host's event loop, which may be slow."""

from __future__ import annotations

import types
from collections.abc import Awaitable, Generator
from typing import Any

import trio


class Loop:
    """Holds each of its messengers' background tasks, whenever that wakes, until the next pass."""

    def __init__(self) -> None:
        self.pass_time = 0.0

    @types.coroutine
    def run(self, task: Awaitable[None]) -> Generator[Any, Any, None]:
        # A task yields requests to trio, and is sent outcomes. Both are passed on as they are.
        steps, outcome = task.__await__(), None
        while True:
            if self.pass_time:
                yield from self._next_pass().__await__()
            try:
                request = steps.send(outcome)
            except StopIteration:
                return
            outcome = None  # an exception in it would keep the frames of whoever woke the task
            outcome = yield request

    async def _next_pass(self) -> None:
        passes = trio.current_time() / self.pass_time + 1e-6  # past this one, despite rounding
        with trio.CancelScope(shield=True):
            await trio.sleep_until((int(passes) + 1) * self.pass_time)
