"""One check while it runs: its steps and their deadlines, its requests, and how it ends."""

from __future__ import annotations

import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import trio

from ..._api.channel import Channel
from ..._api.connection import Connection
from ..._api.layer import LayerChannel
from ..._api.messenger import Messenger
from ..._config.units import show_seconds
from ..._errors import ConfigError
from ...protocols.errors import MessengerError, Reason
from . import requests
from .reasons import reason_of
from .report import Check

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Effort:
    """The command's own options."""

    max_size: int
    seconds: float
    timeout: float


class Steps:
    """Gives each step of a check a deadline, and a name by which to tell where it stopped."""

    def __init__(self, check: Check, timeout: float) -> None:
        self.check, self._timeout = check, timeout
        self.scope = trio.move_on_after(timeout)
        self.failure: Reason | None = None

    def begin(self, step: str) -> None:
        self.check.step, self.scope.relative_deadline = step, self._timeout

    def fail(self, reason: Reason) -> None:
        """Any task may call it. The first reason stands."""
        self.failure = self.failure or reason
        self.scope.cancel()


@contextmanager
def record(check: Check, timeout: float) -> Iterator[Steps]:
    """Whatever goes wrong in the block fails only the check, unless it is a bad setting."""
    steps, began = Steps(check, timeout), trio.current_time()
    try:
        with steps.scope:
            yield steps
            check.step = None
            if check.status == "running":
                check.status = "passed"
        if steps.scope.cancelled_caught:
            detail = f"a step did not finish within {show_seconds(timeout)}: {check.step}"
            remedy = "On a slow path, raise --timeout or lower --max-size. Otherwise, report it."
            steps.fail(Reason("step_timeout", detail, remedy))
    except ConfigError:
        raise
    except Exception as error:
        steps.fail(reason_of(error))
        if not isinstance(error, MessengerError):
            check.traceback = traceback.format_exc()
    finally:
        if steps.failure:
            check.end("failed", steps.failure)
        check.seconds = round(trio.current_time() - began, 3)


@dataclass(frozen=True, slots=True)
class Trial:
    """A check's channel to `serve`."""

    messenger: Messenger
    connection: Connection
    channel: Channel
    steps: Steps
    effort: Effort

    async def tell(self, request: requests.AnyRequest) -> None:
        await self.channel.send(msgspec.to_builtins(request))

    async def result(self) -> Any:
        return requests.as_result(await self.channel.receive())

    async def ask(self, request: requests.AnyRequest) -> Any:
        await self.tell(request)
        return await self.result()

    async def ask_for(self, kind: type[T], request: requests.AnyRequest) -> T:
        return msgspec.convert(await self.ask(request), kind)

    def count(self, *, sent: int = 0, received: int = 0) -> None:
        self.steps.check.sent += sent
        self.steps.check.received += received


@asynccontextmanager
async def open_trial(
    messenger: Messenger, connection: Connection, steps: Steps, effort: Effort
) -> AsyncIterator[Trial]:
    async with LayerChannel.open(connection, requests.CHANNEL).public as channel:
        yield Trial(messenger, connection, channel, steps, effort)
        steps.begin("closing its channel")
