"""The check of a drain and a restore, while messages flow both ways."""

from __future__ import annotations

import itertools

import trio

from ..._api.layer import open_background
from ..._config.units import KIB
from ...protocols.errors import MessengerError, Reason
from ...protocols.frames import BLOCK, MIN_PIN
from . import pattern
from .checks import largest_message
from .moves import Echoes
from .rail import ChosenRail
from .reasons import reason_of
from .requests import Echo
from .trial import Trial

_SIZES = 100, 5000, 70 * KIB, 300 * KIB, MIN_PIN, BLOCK + 1
_UNDER_WAY = 3
_ONLY_RAIL = Reason("not_tested", "a drain needs another rail that may carry payload")


async def drain(trial: Trial, rail: ChosenRail) -> None:
    if rail.is_alone():
        trial.steps.check.end("skipped", _ONLY_RAIL)
        return
    sizes = [min(size, largest_message(trial)) for size in _SIZES]
    echoes, enough = Echoes(trial), trio.Event()
    expect, expected = trio.open_memory_channel[pattern.Run](_UNDER_WAY)

    async def keep_sending() -> None:
        cycle = itertools.cycle(sizes)
        try:
            while not enough.is_set():
                await expect.send(await echoes.send(next(cycle)))
            expect.close()
        except MessengerError as error:
            trial.steps.fail(reason_of(error))

    async def wait_until(step: str, *, on_others: bool) -> None:
        """Until a whole round of messages has kept to this rail, or off it, both ways."""
        trial.steps.begin(step)
        while True:
            before = rail.traffic(of_others=not on_others)
            for _ in sizes:
                await echoes.receive(await expected.receive())
            if rail.traffic(of_others=not on_others) == before:
                return
            if on_others and rail.is_alone():  # so payload rightly stays
                trial.steps.check.end("skipped", _ONLY_RAIL)
                return

    await trial.ask(Echo(echoes.start))
    async with open_background() as nursery:
        nursery.start_soon(keep_sending)
        await wait_until("loading the rail", on_others=False)
        rail.drain()
        await wait_until("waiting for payload to leave the drained rail", on_others=True)
        rail.drain(others=True)
        await wait_until("waiting for payload to return to the restored rail", on_others=False)
        trial.steps.begin("receiving the last answers")
        enough.set()
        async for answer in expected:
            await echoes.receive(answer)
