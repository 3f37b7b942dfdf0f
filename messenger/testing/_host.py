"""A simulated host."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, final

import trio

from .._api.messenger import Messenger, open_on
from .._config.settings import resolve
from .._errors import ConfigError
from .._runtime.interrupts import protected_context
from .._runtime.runtime import Admit
from ._card import Card
from ._platform import SimulatedPlatform


@final
class Host:
    """A machine with one card on each of the fabric's networks. See `Fabric.host`."""

    def __init__(self, platform: SimulatedPlatform) -> None:
        self.name = platform.name
        self.cards = tuple(map(Card, platform.nics))
        self._platform = platform
        self._programs: list[trio.CancelScope] = []

    @property
    def address(self) -> str:
        """The IP address of its first card."""
        return self.cards[0].address

    def __repr__(self) -> str:
        return f"<Host {self.name} {self.address}>"

    @protected_context
    async def open_messenger(
        self, name: str, *, admit: Admit | None = None, **options: Any
    ) -> AsyncIterator[Messenger]:
        """As `messenger.open_messenger`, but it needs no secret and reads no environment.

        If the host restarts, the body is cancelled and the block ends quietly.
        """
        if not (options.get("secret") or options.get("certificate_file")):
            options.setdefault("insecure", True)
        settings = replace(resolve(options), spin=0.0)
        with trio.CancelScope() as program:
            async with open_on(self._platform, name, settings, admit) as messenger:
                self._programs.append(program)
                try:
                    yield messenger
                finally:
                    self._programs.remove(program)

    def slow(self, seconds: float) -> None:
        """Make each pass of its event loop take that long, as other work would. 0 undoes it."""
        if not 0 <= seconds < math.inf:
            raise ConfigError(f"a pass takes a number of seconds, from 0, not {seconds!r}")
        self._platform.loop.pass_time = seconds

    def restart(self) -> None:
        """Lose power and come straight back. Its messengers vanish without a word."""
        self._platform.lose_power()
        for program in self._programs:
            program.cancel()
