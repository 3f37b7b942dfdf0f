"""What a messenger tells the simulator. On a real host nothing listens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol


class Observer(Protocol):
    """Follows one messenger. It keeps none of the values that it is shown."""

    def on_connection(self, text: str) -> None:
        """A connection has been made or has ended, or its payload takes another transport."""

    def on_message(self, text: str, parts: Sequence[bytes | memoryview], is_packed: bool) -> None:
        """A message has been committed to one of the user's channels, or taken from it."""

    def on_call(
        self, text: str, name: str, args: Sequence[object], named: Mapping[str, object]
    ) -> None:
        """The same for an RPC call or a dispatch message, shown as `name(*args, **named)`."""

    def on_deadline(self, deadline: float) -> None:
        """A task may wake then, though none sleeps until then."""

    def on_handler_error(self, text: str, error: BaseException) -> bool:
        """The user's code has raised. True means that this ends the run, and needs no report."""
