"""What a transport may ask of a connection, when it shares out memory."""

from __future__ import annotations

from collections.abc import Callable

from ..protocols.connection import ConnectionCore
from ..protocols.paths import PathMachine


class Usage:
    """The `LinkUser` of one connection's negotiated links."""

    def __init__(
        self, core: ConnectionCore, machine: PathMachine, now: Callable[[], float]
    ) -> None:
        self._core, self._machine, self._now = core, machine, now

    def traffic(self) -> float:
        return self._core.traffic(self._now())

    def needs_links(self) -> bool:
        rails = self._core.rail_statuses()
        others = (rails.get(number) for number in self._machine.fallbacks())
        return not any(rail and not (rail.stalled or rail.drained) for rail in others)
