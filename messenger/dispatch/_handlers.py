"""Runs the user's handlers and callbacks, and keeps their failures from going further."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, final

import trio

from .._errors import ConfigError, DecodeError
from .._log import Repeats, log
from .._statistics import Peer
from ..protocols.dispatch import parse_message
from ..protocols.errors import ProtocolError, printable
from ._messages import MessageType, type_of


@final
@dataclass(frozen=True, slots=True)
class Sender:
    """Where a message came from."""

    name: str
    incarnation: int
    version: int
    """Of the message's type, as the sender has it."""


class Handlers:
    """One dispatcher's handlers, by the type id of their messages."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._by_id: dict[int, tuple[MessageType, Callable[..., object]]] = {}
        self._repeats = Repeats()
        self._last: dict[tuple[str, int], trio.Event] = {}

    def add(self, cls: type[Any], function: Callable[..., object]) -> None:
        kind = type_of(cls, ConfigError)
        if taken := self._by_id.get(kind.id):
            raise ConfigError(
                f"type {kind.id} already has a handler, as {taken[0].cls.__name__}. "
                "Give each message its own id and one handler."
            )
        self._by_id[kind.id] = kind, function

    def in_turn(
        self, nursery: trio.Nursery, name: str, lane: int, job: Callable[[], Awaitable[None]]
    ) -> None:
        """Start a job once the peer's earlier ones on that lane have ended."""
        former = self._last.get((name, lane))
        done = self._last[name, lane] = trio.Event()

        @trio.lowlevel.enable_ki_protection
        async def run() -> None:
            if former is not None:
                await former.wait()
            await job()
            done.set()
            if self._last[name, lane] is done:
                del self._last[name, lane]

        nursery.start_soon(run)

    async def deliver(self, peer: Peer, message: object) -> None:
        try:
            type_id, version, compatible, fields = parse_message(message)
            if type_id not in self._by_id:
                raise DecodeError(f"type {type_id} has no handler here")
            kind, function = self._by_id[type_id]
            value = kind.from_wire(compatible, fields)
        except (DecodeError, ProtocolError) as error:
            return self.dropped(f"from {peer.name}", error)
        return await self.call(function, Sender(peer.name, peer.incarnation, version), value)

    @trio.lowlevel.disable_ki_protection
    async def call(self, function: Callable[..., object], *args: object) -> None:
        try:
            if inspect.isawaitable(result := function(*args)):
                await result
        except* Exception as group:
            for error in group.exceptions:
                # Not exc_info, which would print whatever of the peer's text is in the message.
                log.error(
                    "%s: %s raised %s\n%s",
                    self._name,
                    getattr(function, "__qualname__", "a handler"),
                    printable(traceback.format_exception_only(error)[-1].strip()),
                    "".join(traceback.format_tb(error.__traceback__)).rstrip(),
                )

    def dropped(self, whose: str, error: Exception) -> None:
        self.warn(f"dropped a message {whose}: {error}")

    def warn(self, text: str) -> None:
        text = printable(text)
        log.log(self._repeats.level(text), "%s: %s", self._name, text)
