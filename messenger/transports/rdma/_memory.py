"""How much memory is pinned, and how much more may be.

Two limits apply: `max_registered` to one messenger, and RLIMIT_MEMLOCK to the whole process. Under
each, regions take at most half of what pools leave, so that they cannot keep a new link out. What
the user registers is bounded by the second alone.
"""

from __future__ import annotations

import errno
import math
import mmap
import os
import resource
import socket
import threading
from dataclasses import dataclass, field
from pathlib import Path

import trio

from ...fabric.verbs import describe
from ...protocols.errors import Reason
from ..link import LinkError, Span

KIB = 1024
NO_MEMORY = (-errno.ENOMEM, -errno.EPERM)  # a limit of 0 gives the second
_CAP_IPC_LOCK = 1 << 14
_FEW_LINKS = 64
_CEILING_TIME = 30.0
_CROWDED_INCIDENTAL = 4096 * KIB
_QUEUES = 64 * KIB  # about what a card pins for one link's queues, which counts against memlock
_RAISE_MEMLOCK = (
    "Raise it with LimitMEMLOCK=infinity (systemd), --ulimit memlock=-1 (Docker), "
    "/etc/security/limits.conf, or in the shell:\n$ ulimit -l unlimited"
)


@dataclass(frozen=True, slots=True)
class Pool:
    slots: int
    slot_size: int
    ring_size: int

    @property
    def size(self) -> int:
        """In whole pages."""
        return -(-(self.slots * self.slot_size + self.ring_size) // mmap.PAGESIZE) * mmap.PAGESIZE


# For peers that cannot resize theirs. _pools.py has the rest.
SMALL = Pool(slots=24, slot_size=8 * KIB, ring_size=64 * KIB)
LARGE = Pool(slots=64, slot_size=32 * KIB, ring_size=1024 * KIB)


@dataclass(slots=True)
class _Account:
    pools: int = 0
    regions: int = 0
    links: int = 0
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def total(self) -> int:
        return self.pools + self.regions

    @property
    def locked(self) -> int:
        """An estimate, with the queues of one more link. The kernel alone judges the first."""
        return self.total + (self.links + bool(self.links)) * _QUEUES

    def fits_large_pool(self, limit: float) -> bool:
        return self.pools + LARGE.size <= limit / 4 and self.total + LARGE.size <= limit * 3 / 4

    def fits_region(self, size: int, limit: float) -> bool:
        return self.regions + size <= (limit - self.pools) / 2

    def clear(self) -> None:
        self.pools = self.regions = self.links = 0
        self.lock = threading.RLock()


_process = _Account()
os.register_at_fork(after_in_child=_process.clear)


def _rlimit() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return math.inf if limit == resource.RLIM_INFINITY else limit


def memlock_limit(*, siw: bool) -> float:
    """CAP_IPC_LOCK lifts the limit, though not for siw, nor inside a user namespace."""
    try:
        status = Path("/proc/self/status").read_text()
        capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
        uid_map = Path("/proc/self/uid_map")
        confined = uid_map.exists() and uid_map.read_text().split() != ["0", "0", "4294967295"]
    except (OSError, IndexError):
        return _rlimit()
    return math.inf if capabilities & _CAP_IPC_LOCK and not (siw or confined) else _rlimit()


@dataclass(slots=True)
class Budget:
    """What one messenger has pinned, and may pin. Its links and domains charge it."""

    max_registered: int
    memlock: float = math.inf
    """As it was when the last link was made."""
    _own: _Account = field(default_factory=_Account)
    _incidental: int = 0
    _ceiling: float = math.inf
    _refused_at: float = -math.inf

    @property
    def is_crowded(self) -> bool:
        """Whether it has so many links that each must be frugal, whatever the limits."""
        return self._own.links > _FEW_LINKS

    @property
    def limit(self) -> float:
        """The most that this messenger could pin, beside the process's others."""
        return min(self.max_registered, self._lockable() - (_process.pools - self._own.pools))

    def allows(self, size: int) -> bool:
        """By `max_registered`. The kernel has the last word on memlock."""
        return self._own.total + size <= self.max_registered

    def room(self) -> float:
        """What is left for pools."""
        return min(self.max_registered - self._own.total, self._memlock_room())

    def _memlock_room(self) -> float:
        return self._lockable() - _process.locked

    def _lockable(self) -> float:
        is_recent = trio.current_time() < self._refused_at + _CEILING_TIME
        return min(self.memlock, self._ceiling if is_recent else math.inf)

    def on_refused(self, size: int) -> None:
        """The kernel has less room than we reckoned, as when another library has pinned memory."""
        if self.memlock < math.inf and self._own.links:
            self._ceiling, self._refused_at = _process.locked + size // 2, trio.current_time()

    def _is_memlock_tighter(self) -> bool:
        return self._memlock_room() < self.max_registered - self._own.total

    def cost(self, pinned: int) -> int:
        """How much of `room` a link takes."""
        return pinned + _QUEUES * self._is_memlock_tighter()

    def shortage(self, *, is_shared: bool) -> Reason:
        """Why there is no room for a link. No figure in it changes, so it is logged once."""
        needs = f"each RDMA link needs {SMALL.size // KIB} KiB"
        if is_shared:
            needs += f", and {socket.gethostname()} keeps its memory for the busiest peers"
        if self._is_memlock_tighter():
            detail = f"the limit on locked memory is {int(self.memlock) // KIB} KiB, {needs}"
            return Reason("memlock", detail, _RAISE_MEMLOCK)
        detail = f"max_registered is {self.max_registered // KIB} KiB, {needs}"
        return Reason("registered_limit", detail, "Raise max_registered.")

    def choose_fixed_pools(self) -> list[Pool]:
        """For a link whose peer cannot resize, best first."""
        if not self.allows(SMALL.size):
            raise LinkError(self.shortage(is_shared=False))
        own, process = self._own, _process
        if own.fits_large_pool(self.max_registered) and process.fits_large_pool(self.memlock):
            return [LARGE, SMALL]
        return [SMALL]

    def charge(self, *, pools: int, links: int = 0) -> None:
        for account in (self._own, _process):
            account.pools += pools
            account.links += links

    def take_region(self, span: Span, memlock: float) -> None:
        """Any thread may call this and `return_region`."""
        with _process.lock:
            if span.incidental and self.is_crowded and self._incidental >= _CROWDED_INCIDENTAL:
                detail = f"with over {_FEW_LINKS} links, few blocks of other memory are pinned"
                raise LinkError(Reason("registered_limit", detail, "Use a region."))
            if span.limited and not self._own.fits_region(span.size, self.max_registered):
                detail = "it would take over half of what links leave of max_registered"
                raise LinkError(Reason("registered_limit", detail, "Raise max_registered."))
            if not _process.fits_region(span.size, memlock):
                detail = f"it would take over half of the {int(memlock) // KIB} KiB of memlock"
                raise LinkError(Reason("memlock", detail, _RAISE_MEMLOCK))
            self._add_regions(span, span.size)

    def return_region(self, span: Span) -> None:
        with _process.lock:
            self._add_regions(span, -span.size)

    def _add_regions(self, span: Span, size: int) -> None:
        _process.regions += size
        self._own.regions += size * span.limited
        self._incidental += size * span.incidental


def pin_refused(error: int, device: str) -> Reason:
    detail = f"ibv_reg_mr on {device}: {describe(error)}"
    if error in NO_MEMORY and _rlimit() != math.inf:
        return Reason("memlock", detail, _RAISE_MEMLOCK)
    if error == -errno.EOPNOTSUPP:
        remedy = "Align it to whole pages, or upgrade to Linux 5.13 and rdma-core 35."
        return Reason("rdma_error", "pinning part of a page would harm a forked child", remedy)
    return Reason("rdma_error", detail, "Use memory that no file backs.")


def memlock_reason(error: int, step: str) -> Reason | None:
    """The reason for a lack of memory, if the limit on locked memory can be to blame."""
    if (limit := _rlimit()) == math.inf:
        return None
    return Reason(
        "memlock",
        f"the limit on locked memory is {int(limit) // KIB} KiB, with {_process.total // KIB} KiB "
        f"in use, and each RDMA link needs {SMALL.size // KIB} KiB: {step}: {describe(error)}",
        _RAISE_MEMLOCK,
    )
