"""All that a messenger asks of the machine. `messenger.testing` supplies another."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from .._config.settings import Settings
from ..fabric import devices, scan
from ..fabric.inventory import Inventory
from ..fabric.routing import RouteChanges
from ..protocols.errors import Reason
from ..transports.link import DialledTransport, NegotiatedTransport
from ..transports.rdma import Rdma
from ..transports.tcp import Tcp
from .observer import Observer
from .poller import Poller
from .timer import Alarm, TrioAlarm

T = TypeVar("T")


class Platform(Protocol):
    """The machine under a `Runtime`: real, or simulated."""

    @property
    def dialled(self) -> DialledTransport: ...

    def negotiated(
        self, nursery: trio.Nursery, settings: Settings, changed: Callable[[], None]
    ) -> list[NegotiatedTransport]:
        """Make one messenger's other transports. They call `changed` when a device has news."""

    def poller(self) -> Poller | None:
        """Make one for a messenger, unless no link has a descriptor."""

    def alarm(self) -> Alarm:
        """Make one for a messenger's `Timer`."""

    def observer(self, name: str) -> Observer | None:
        """Make one for the messenger of that name, if anything follows it."""

    def clock(self) -> float:
        """Measures work done, for time slices. Deadlines use trio's clock."""

    def wall_clock(self) -> float:
        """As `time.time`, for the dates in certificates."""

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """Do work that may hang, such as reading files, and let other tasks run meanwhile."""

    def random(self, size: int) -> bytes: ...

    def identify(self) -> tuple[str, str]:
        """Its host name and its host id."""

    def schedule(self, task: Awaitable[None]) -> Awaitable[None]:
        """A background task as this machine runs it. A simulated one may run it late."""

    async def resolve(self, name: str) -> list[str]:
        """Its IP addresses, or none."""

    async def scan(self, *, rdma: bool) -> Inventory: ...

    async def rdma_problems(self) -> list[Reason]:
        """Why it has no RDMA port, if it has none. Cheaper than a scan."""

    async def watch(
        self,
        changed: Callable[[int | None], None],
        rerouted: Callable[[RouteChanges], None],
        *,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Report a lost interface by its index, and any other change but of routes as None."""


class Linux:
    """The real machine."""

    clock = staticmethod(time.perf_counter)
    wall_clock = staticmethod(time.time)
    random = staticmethod(os.urandom)
    dialled = Tcp()

    async def run_blocking(self, work: Callable[[], T]) -> T:
        own = trio.CapacityLimiter(1)  # the program may be using all of trio's threads
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=own)

    def poller(self) -> Poller:
        return Poller()

    def alarm(self) -> Alarm:
        return TrioAlarm()

    def observer(self, name: str) -> None:
        return None

    def identify(self) -> tuple[str, str]:
        return socket.gethostname(), scan.host_id()

    def schedule(self, task: Awaitable[None]) -> Awaitable[None]:
        return task

    def negotiated(
        self, nursery: trio.Nursery, settings: Settings, changed: Callable[[], None]
    ) -> list[NegotiatedTransport]:
        most, relaxed = settings.max_registered, settings.relaxed_ordering
        return [Rdma(nursery, max_registered=most, relaxed_ordering=relaxed, on_change=changed)]

    async def resolve(self, name: str) -> list[str]:
        try:
            found = await trio.socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        return [str(entry[4][0]) for entry in found]

    async def scan(self, *, rdma: bool) -> Inventory:
        return await trio.to_thread.run_sync(partial(scan.scan, rdma=rdma), abandon_on_cancel=True)

    async def rdma_problems(self) -> list[Reason]:
        ports, problems = await trio.to_thread.run_sync(devices.read_ports, abandon_on_cancel=True)
        return [] if ports else problems

    @enable_ki_protection
    async def watch(
        self,
        changed: Callable[[int | None], None],
        rerouted: Callable[[RouteChanges], None],
        *,
        task_status: trio.TaskStatus[None],
    ) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(scan.watch, changed, rerouted)
            known = _device_names()
            task_status.started()
            while True:  # before Linux 6.12, nothing announces a new RDMA device
                await trio.sleep(1)
                if known != (known := _device_names()):
                    changed(None)


def _device_names() -> set[str]:
    try:
        return set(os.listdir("/sys/class/infiniband"))
    except OSError:
        return set()
