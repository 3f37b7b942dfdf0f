"""What `messenger selftest` needs to see and do beyond the public API."""

from __future__ import annotations

from collections.abc import Iterable

from .._config.settings import Settings
from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from ..protocols.paths import Path
from .connection import Connection
from .messenger import Messenger


def settings_of(messenger: Messenger) -> Settings:
    return messenger._runtime.settings


def agreed_window(connection: Connection) -> int:
    return connection._driver.terms.window


def tried_paths(connection: Connection) -> list[Path]:
    """Those behind its rails, whether they are up or down."""
    return connection._paths.tried_paths()


def offered_path(connection: Connection, dialler: Endpoint, listener: Endpoint) -> Path | Reason:
    """At a listener, the path that the dialler names, or why it may not be probed."""
    return connection._paths.offered_path(dialler, listener)


def drain_only(messenger: Messenger, paths: Iterable[Path]) -> None:
    """Drain exactly these, and restore all else. A card's name would take in all of its rails."""
    messenger._set_drained(frozenset(map(str, paths)))


def bytes_written(connection: Connection) -> int:
    """How much this end's cards have written straight into the peer's memory."""
    return connection._driver.regions.bytes_written


def take_pin_refusal(connection: Connection) -> Reason | None:
    """Why a block was copied and not pinned, if one was since the last call."""
    regions = connection._driver.regions
    refusal, regions.refusal = regions.refusal, None
    return refusal
