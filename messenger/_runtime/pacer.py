"""Spaces out the redials of a messenger's many connections to one peer."""

from __future__ import annotations

from collections.abc import Hashable

import trio

from .timer import Timer

_INTERVAL = 0.05


class Pacer:
    """Lets the tasks that wait under one key go one at a time, or all at once when it is told.

    So a peer that is down costs the same however many connections miss it, and its return is
    noticed as soon.
    """

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._lots: dict[Hashable, trio.lowlevel.ParkingLot] = {}

    async def wait_turn(self, key: Hashable) -> None:
        if key in self._lots:
            return await self._lots[key].park()
        lot = trio.lowlevel.ParkingLot()

        def forget(_: object = None) -> None:
            self._lots.pop(key, None)
            lot.unpark_all()

        def admit_one() -> None:
            if lot.unpark():
                self._timer.set(admit_one, trio.current_time() + _INTERVAL, forget)
            else:
                forget()

        self._timer.set(admit_one, trio.current_time() + _INTERVAL, forget)
        self._lots[key] = lot
        return None

    def release(self, key: Hashable) -> None:
        if key in self._lots:
            self._lots[key].unpark_all()
