"""What all the connections of one messenger share."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

import trio

from ._events import Broadcast
from ._host import Host, RdmaTransport
from ._log import Repeats
from ._pace import Pace
from ._settings import Settings
from ._survey import Survey
from ._tally import Tally
from ._timer import Timer
from .protocols.errors import Reason
from .protocols.handshake import FEATURES, Handshake, Hello, key_of
from .protocols.noise import KEY_SIZE

if TYPE_CHECKING:
    from ._paths import Paths

_PINGS_PER_SECOND = 20  # for all idle rails together


class Node:
    def __init__(self, name: str, settings: Settings, host: Host, nursery: trio.Nursery) -> None:
        self.name, self.settings, self.host, self.nursery = name, settings, host, nursery
        self.hello = Hello(
            name=name,
            incarnation=int.from_bytes(host.random(8)),
            features=FEATURES,
            encrypt=settings.encrypt and bool(settings.secret),
            require_rdma=settings.rdma == "require",
            rails_only=settings.fallback == "rails",
            window=settings.window,
            max_message_size=settings.max_message_size,
            max_depth=settings.max_depth,
            max_elements=settings.max_elements,
        )
        self.keys = [key_of(secret) for secret in settings.secret]
        self.connections: dict[bytes, Paths] = {}
        self.closing = False
        self.partings: list[trio.Event] = []
        """Links of ended connections that still have their last words to deliver."""
        self.pid = os.getpid()
        self.rail_count = 0
        self.retired = Tally()
        self.drained: set[str] = set()
        self.scratch = memoryview(bytearray(256 << 10))
        self.now = trio.lowlevel.current_clock().current_time
        self.pace = Pace(host.clock, settings.spin)
        self.timer = Timer()
        self.survey = Survey(name, settings, host, nursery)
        self.events = Broadcast()
        self.repeats = Repeats()
        nursery.start_soon(self.pace.run)
        nursery.start_soon(self.timer.run)

    @cached_property
    def rdma(self) -> RdmaTransport:
        return self.host.rdma(self.nursery, self.settings.max_registered, self.survey.suspect)

    @property
    def heartbeat(self) -> float:
        return max(self.settings.heartbeat, self.rail_count / _PINGS_PER_SECOND)

    def excess(self, under_way: int = 0) -> Reason | None:
        """Why one more connection would be too many."""
        if len(self.connections) + under_way < self.settings.max_connections:
            return None
        detail = f"{self.name} already has {self.settings.max_connections} connections"
        return Reason("too_many_connections", detail, "Close some, or raise max_connections.")

    def handshake(self, keys: list[bytes]) -> Handshake:
        ephemeral = self.host.random(KEY_SIZE)
        return Handshake(self.hello, keys, ephemeral, self.settings.max_handshake_size)

    def close(self) -> None:
        self.events.close()
        if "rdma" in vars(self):
            self.rdma.close()
