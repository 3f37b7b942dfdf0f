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
_MAX_PATIENCE = 8
_STARVED_TIME = 1.0
_COMMANDS_PER_TURN = 32  # each may be the firmware's, on trio's thread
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
        self.starved_at = math.inf
        self.pool: Pool | None = None
        """That of all its links, or None while any has yet to change."""
        self._light_at = self._heavy_at = -math.inf
        self._patience = 1

    def on_rate(self, rate: float, now: float) -> bool:
        """Return whether its load has risen."""
        former = self.load(now, _CROWDED_QUIET_TIME)
        if rate >= _LIGHT_RATE:
            if not former:  # traffic that comes in bursts is not to resize it for each
                is_soon = now - self._light_at < _MAX_PATIENCE * _CROWDED_QUIET_TIME
                self._patience = min(2 * self._patience, _MAX_PATIENCE) if is_soon else 1
            self._light_at = now
        if rate >= _HEAVY_RATE:
            self._heavy_at = now
        return self.load(now, _CROWDED_QUIET_TIME) > former

    def load(self, now: float, quiet_time: float) -> _Load:
        since = now - max(quiet_time, self._patience * _CROWDED_QUIET_TIME)
        return _Load.HEAVY if self._heavy_at > since else _Load(self._light_at > since)


class PoolTable:
    """The links of one messenger whose pools can change. `Rdma` adds them, and they report here."""

    def __init__(self, budget: Budget, nursery: trio.Nursery) -> None:
        self._budget, self._nursery = budget, nursery
        self._holders: dict[LinkUser, _Holder] = {}
        self._count = 0
        self._sleep: trio.CancelScope | None = None  # while the task runs

    def is_refusing(self, user: LinkUser) -> bool:
        """Whether `admit` is sure to raise."""
        is_full = self._holders and not self._fits(FIRST)
        return bool(is_full) and not (user.traffic() or user.needs_links())

    def admit(self, user: LinkUser) -> None:
        """Make room for a new link, or raise LinkError."""
        links = self._holders[user].meters if user in self._holders else {}
        claim = math.inf if user.needs_links() and not links else user.traffic() / _FAR_BUSIER
        if not all(link.is_rail for link in links):
            claim = 0.0  # its paths may not work, so it risks others' links for one at a time
        if not (self._fits(FIRST) or self._evict_for(FIRST, user, claim)):
            raise LinkError(self._budget.shortage(is_shared=bool(self._holders)))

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
        rate = holder.meters[link].rate(moved, now)
        if holder.on_rate(rate, now):
            self._wake(0.0)
        return moved + min(max(int(rate) // 8, _LIGHT_RATE // 2), _HEAVY_RATE // 4)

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
        quiet_time = _CROWDED_QUIET_TIME if is_crowded else _QUIET_TIME
        busy = {h: load for h in self._holders.values() if (load := h.load(now, quiet_time))}
        pools = {_Load.IDLE: IDLE if is_crowded else FIRST} | self._share(busy)
        wrong: dict[_Load, list[_Holder]] = {load: [] for load in _Load}
        for holder in self._holders.values():
            if holder.pool is not pools[load := busy.get(holder, _Load.IDLE)]:
                wrong[load].append(holder)
        has_changed = False
        for load, holders in wrong.items():  # idle ones first, which give memory back
            commands = 0
            for holder in holders:
                if commands < _COMMANDS_PER_TURN:
                    commands += self._resize(holder, pools[load], bool(load), now)
            has_changed |= commands > 0
        return has_changed, bool(busy) or any(wrong.values())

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

    def _resize(self, holder: _Holder, pool: Pool, is_busy: bool, now: float) -> int:
        """Take each of its links a step towards that pool, and return how many steps that was."""
        steps, starved, holder.pool = 0, None, pool
        for link in [each for each in holder.meters if each.is_rail]:
            pinned = link.pinned
            if not link.finish_resize():
                holder.pool = None
            elif link.pool is not pool:
                holder.pool = None
                if self._step(link, holder.user, pool):
                    steps += 1
                elif is_busy and link.pool is IDLE:
                    starved = link
            steps += link.pinned < pinned
        holder.starved_at = min(holder.starved_at, now) if starved else math.inf
        if starved and now - holder.starved_at > _STARVED_TIME and not holder.user.needs_links():
            holder.starved_at = math.inf
            starved.fail(self._budget.shortage(is_shared=True))
        return steps

    def _step(self, link: PooledLink, user: LinkUser, wanted: Pool) -> bool:
        """Both pools exist for a while, so even one that is smaller may not fit."""
        if wanted.size < link.pool.size:
            return (self._fits(wanted) and link.resize(wanted)) or link.resize(IDLE)
        for pool in reversed(_BUSY_POOLS):
            if not link.pool.size < pool.size <= wanted.size:
                continue
            if self._fits(pool) and link.resize(pool):
                return True
            # Only for a useful pool, and not for a larger one, may it close links that are in use.
            claim = user.traffic() / _FAR_BUSIER
            if self._evict_for(pool, user, claim if pool is _BUSY_POOLS[0] else min(claim, 1.0)):
                return True  # a thread frees them, so it grows on the next turn
        return False

    def _lack(self, pool: Pool) -> float:
        return pool.size + IDLE.size - self._budget.room()  # so that some pool can always shrink

    def _fits(self, pool: Pool) -> bool:
        return self._lack(pool) <= 0

    def _evict_for(self, pool: Pool, user: LinkUser, claim: float) -> bool:
        """Close the links of connections with less traffic than `claim`, if that makes room."""
        if (lack := self._lack(pool)) <= 0 or not claim:
            return False
        rates = {each: each.traffic() for each in self._holders if each is not user}
        victims: list[PooledLink] = []
        for other in sorted(rates, key=rates.__getitem__):
            if lack > 0 and rates[other] < claim and not other.needs_links():
                victims += self._holders[other].meters
                lack -= sum(self._budget.cost(link.pinned) for link in self._holders[other].meters)
        for link in victims if lack <= 0 else ():
            link.fail(self._budget.shortage(is_shared=True))
        return lack <= 0
