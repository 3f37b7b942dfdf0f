"""Which links get how much memory.

Pools follow traffic. All of a connection's links have pools of one size, or those that grew first
would look faster and get all the load. Busy links share half of the limit evenly. Idle ones keep a
small pool while they are few, and otherwise the least that holds a heartbeat.

When even that does not fit, a connection takes the links of those that are far less busy, which go
on over TCP. A busy link that cannot get a useful pool is closed too, since TCP would be faster.
"""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Protocol

import trio

from ...protocols.errors import Reason
from ...protocols.traffic import TrafficMeter
from ..link import LinkError, LinkUser
from ._memory import KIB, Budget, Pool

_SLOTS = 48
IDLE = Pool(_SLOTS, slot_size=160, ring_size=4 * KIB)
FIRST = Pool(_SLOTS, slot_size=4 * KIB, ring_size=64 * KIB)
"""A probe needs slots of a whole MTU."""
_BUSY_POOLS = (
    Pool(_SLOTS, slot_size=2 * KIB, ring_size=32 * KIB),
    FIRST,
    Pool(_SLOTS, slot_size=16 * KIB, ring_size=256 * KIB),
    Pool(_SLOTS, slot_size=40 * KIB, ring_size=1024 * KIB),
)
_LIGHT_RATE, _HEAVY_RATE = 32 * KIB, 1024 * KIB  # bytes a second through one link's pool
_QUIET_TIME, _CROWDED_QUIET_TIME = 5.0, 1.5
_STARVED_TIME = 1.0
_SOON, _LATER = 0.005, 0.5
_FAR_BUSIER = 2


class _Load(IntEnum):
    IDLE = 0
    LIGHT = 1
    HEAVY = 2


class PooledLink(Protocol):
    """What the table needs of a link."""

    pool: Pool
    pinned: int
    is_rail: bool

    def resize(self, pool: Pool) -> bool: ...

    def finish_resize(self) -> bool: ...

    def fail(self, reason: Reason) -> None: ...


class _Holder:
    """One connection's links."""

    def __init__(self, user: LinkUser) -> None:
        self.user = user
        self.meters: dict[PooledLink, TrafficMeter] = {}
        self.light_at = self.heavy_at = -math.inf
        self.starved_at = math.inf
        self.pool: Pool | None = None
        """That of all its links, or None while any has yet to change."""

    def load(self, since: float) -> _Load:
        return _Load((self.light_at > since) + (self.heavy_at > since))


class PoolTable:
    """The links of one messenger whose pools can change. `Rdma` adds them, and they report here."""

    def __init__(self, budget: Budget, nursery: trio.Nursery) -> None:
        self._budget, self._nursery = budget, nursery
        self._holders: dict[LinkUser, _Holder] = {}
        self._count = 0
        self._sleep: trio.CancelScope | None = None  # while the task runs

    def is_refusing(self, user: LinkUser) -> bool:
        """Whether `admit` is sure to raise."""
        is_full = self._holders and not self._make_room(FIRST.size, user, 0.0)
        return bool(is_full) and not (user.traffic() or user.needs_links())

    def admit(self, user: LinkUser) -> None:
        """Make room for a new link, or raise LinkError."""
        is_vital = user.needs_links() and user not in self._holders
        claim = math.inf if is_vital else user.traffic() / _FAR_BUSIER
        if not self._make_room(FIRST.size, user, claim):
            raise LinkError(self._budget.shortage(is_shared=bool(self._holders)))

    def on_refused(self, user: LinkUser) -> None:
        """The kernel had less room than we reckoned, so make some for the next try."""
        room = max(self._budget.room(), 0)
        self._make_room(int(room) + FIRST.size, user, user.traffic() / _FAR_BUSIER)

    def add(self, link: PooledLink, user: LinkUser) -> None:
        self._holders.setdefault(user, _Holder(user)).meters[link] = TrafficMeter()
        self._count += 1

    def remove(self, link: PooledLink, user: LinkUser) -> None:
        del self._holders[user].meters[link]
        self._count -= 1
        if not self._holders[user].meters:
            del self._holders[user]
        if not self._holders and self._sleep:
            self._sleep.cancel()

    def on_joined(self, user: LinkUser) -> None:
        self._holders[user].pool = None
        self._wake(_SOON)

    def on_traffic(self, link: PooledLink, user: LinkUser, moved: int) -> int:
        """So many bytes have been through its pool in all. Return the count to report next."""
        holder, now = self._holders[user], trio.current_time()
        rate, former = holder.meters[link].rate(moved, now), holder.load(now - _CROWDED_QUIET_TIME)
        if rate >= _LIGHT_RATE:
            holder.light_at = now
        if rate >= _HEAVY_RATE:
            holder.heavy_at = now
        if holder.load(now - _CROWDED_QUIET_TIME) > former:
            self._wake(0.0)
        return moved + max(_LIGHT_RATE // 2, int(rate) // 8)

    def _wake(self, delay: float) -> None:
        if self._sleep is None:
            self._sleep = trio.CancelScope()
            self._nursery.start_soon(self._run, name="RDMA pools")
        self._sleep.deadline = min(self._sleep.deadline, trio.current_time() + delay)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        pause = _SOON
        while self._sleep is not None:
            with self._sleep:
                await trio.sleep_forever()
            self._sleep = sleep = trio.CancelScope()
            try:
                has_changed, has_more = self._balance(trio.current_time())
            except MemoryError:
                has_changed, has_more = False, True
            pause = _SOON if has_changed else min(2 * pause, _LATER)
            sleep.deadline = trio.current_time() + pause
            if not (has_more and self._holders):
                self._sleep = None

    def _balance(self, now: float) -> tuple[bool, bool]:
        """Return whether any pool has changed, and whether any may yet do so with no report."""
        is_crowded = self._budget.is_crowded or self._count * FIRST.size > self._budget.limit / 4
        since = now - (_CROWDED_QUIET_TIME if is_crowded else _QUIET_TIME)
        busy = {each: each.load(since) for each in self._holders.values() if each.light_at > since}
        resting, pools = IDLE if is_crowded else FIRST, self._share(busy)
        wrong = [
            (holder, pool)
            for holder in self._holders.values()
            if holder.pool is not (pool := pools[busy[holder]] if holder in busy else resting)
        ]
        wrong.sort(key=lambda each: each[1].size)  # so that memory is given back first
        changes = [self._resize(holder, pool, holder in busy, now) for holder, pool in wrong]
        return any(changes), bool(wrong or busy)

    def _share(self, busy: dict[_Holder, _Load]) -> dict[_Load, Pool]:
        def largest(room: float, links: int) -> Pool:
            fitting = [pool for pool in _BUSY_POOLS if pool.size * links <= room]
            return fitting[-1] if fitting else _BUSY_POOLS[0]

        light, heavy = (
            sum(len(holder.meters) for holder, each in busy.items() if each is load)
            for load in (_Load.LIGHT, _Load.HEAVY)
        )
        room = self._budget.limit / 2
        even = min(largest(room, light + heavy), FIRST, key=lambda pool: pool.size)
        return {_Load.LIGHT: even, _Load.HEAVY: largest(room - light * even.size, heavy)}

    def _resize(self, holder: _Holder, pool: Pool, is_busy: bool, now: float) -> bool:
        """Take each of its links a step towards that pool, and return whether any began one."""
        has_changed, holder.pool = False, pool
        for link in [each for each in holder.meters if each.is_rail]:
            if not link.finish_resize():
                holder.pool = None
            elif link.pool is not pool:
                holder.pool = None
                has_changed |= self._step(link, holder.user, pool, is_busy)
        starved = [link for link in holder.meters if is_busy and link.pool is IDLE]
        holder.starved_at = min(holder.starved_at, now) if starved else math.inf
        if now - holder.starved_at > _STARVED_TIME and not holder.user.needs_links():
            holder.starved_at = math.inf
            starved[0].fail(self._budget.shortage(is_shared=True))
        return has_changed

    def _step(self, link: PooledLink, user: LinkUser, pool: Pool, is_busy: bool) -> bool:
        """Both pools exist for a while, so one that is smaller may not fit either."""
        if pool.size < link.pool.size:
            if pool is not IDLE and self._make_room(pool.size, user, 0.0) and link.resize(pool):
                return True
            return link.resize(IDLE)
        for each in reversed([each for each in _BUSY_POOLS if link.pool.size < each.size]):
            # Only for a useful pool, and not for a larger one, may it close links that are in use.
            claim = user.traffic() / _FAR_BUSIER if each is _BUSY_POOLS[0] else float(is_busy)
            if each.size <= pool.size and self._make_room(each.size, user, claim):
                if link.resize(each):
                    return True
                self.on_refused(user)
                break
        return False

    def _make_room(self, size: int, user: LinkUser, claim: float) -> bool:
        """Close the links of connections with less traffic than `claim`, if that is enough."""
        lacking = size + IDLE.size - self._budget.room()  # so that some pool can always shrink
        if lacking <= 0 or not claim:
            return lacking <= 0
        others = [each for each in self._holders if each is not user and not each.needs_links()]
        rates = {each: each.traffic() for each in others}
        victims: list[PooledLink] = []
        for other in sorted(others, key=rates.__getitem__):
            if lacking <= 0 or rates[other] >= claim:
                break
            victims += self._holders[other].meters
            lacking -= sum(self._budget.cost(link.pinned) for link in self._holders[other].meters)
        for link in victims if lacking <= 0 else ():
            link.fail(self._budget.shortage(is_shared=True))
        return lacking <= 0
