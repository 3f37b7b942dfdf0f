"""The checks of messages and memory. Each runs while one rail carries all payload."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from ..._api.inspection import agreed_window
from ..._api.layer import max_message_size
from ..._api.sharing import RemoteRegion
from ..._config.units import MIB, show_size
from ..._errors import Explained
from ...protocols.errors import Reason
from ...protocols.frames import MIN_PIN
from . import moves, sizes
from .rail import ChosenRail
from .reasons import REPORT_IT, placed
from .report import Rate
from .requests import Allocate, Echo, Observation, Observe
from .scratch import MessageScratch, RegionScratch
from .server import observe
from .trial import Trial

_MOSTLY = 0.5  # a block that is sent again, or comes while its region is being pinned, is copied

Move = Callable[[], Awaitable[float]]
_RegionRates = Callable[[RegionScratch, RemoteRegion, int], dict[str, Move]]


def largest_message(trial: Trial) -> int:
    return min(trial.effort.max_size, max_message_size(trial.connection))


async def messages(trial: Trial, rail: ChosenRail) -> None:
    largest, scratch = largest_message(trial), MessageScratch()
    for name, move in ("sent", moves.send), ("received", moves.receive):
        await _measure(trial, name, _round(largest), partial(move, trial, scratch, _round(largest)))
    encrypted, echoes = trial.connection.statistics().encrypted, moves.Echoes(trial)
    await trial.ask(Echo(echoes.start))
    for size in sizes.messages(largest, agreed_window(trial.connection), encrypted=encrypted):
        trial.steps.begin(f"a message of {size} bytes each way")
        await echoes.receive(await echoes.send(size))
        trial.count(sent=size, received=size)


async def zero_copy(trial: Trial, rail: ChosenRail) -> None:
    def both_ways(scratch: RegionScratch, _: RemoteRegion, size: int) -> dict[str, Move]:
        ways = {"sent": moves.send, "received": moves.receive}
        return {name: partial(move, trial, scratch, size) for name, move in ways.items()}

    largest = largest_message(trial)
    async with _open_regions(trial, largest) as (scratch, remote):
        for size in sizes.in_place(largest):
            trial.steps.begin(f"a message of {size} bytes between regions")
            for move in both_ways(scratch, remote, size).values():
                await move()
    if not await _measure_regions(trial, rail, largest, both_ways):
        trial.steps.check.status = "skipped"


async def writes(trial: Trial, rail: ChosenRail) -> None:
    await _transfers(trial, rail, "sent", moves.write)


async def reads(trial: Trial, rail: ChosenRail) -> None:
    await _transfers(trial, rail, "received", moves.read)


async def _transfers(
    trial: Trial, rail: ChosenRail, name: str, move: Callable[..., Awaitable[float]]
) -> None:
    def whole(scratch: RegionScratch, remote: RemoteRegion, size: int) -> dict[str, Move]:
        return {name: partial(move, trial, scratch, remote, sizes.Scatter(size, gap=0))}

    shapes = sizes.transfers(trial.effort.max_size)
    async with _open_regions(trial, max(shape.extent for shape in shapes)) as (scratch, remote):
        for shape in shapes:
            trial.steps.begin(f"a transfer of {shape.pieces} x {shape.size} bytes")
            await move(trial, scratch, remote, shape)
    await _measure_regions(trial, rail, trial.effort.max_size, whole)
    if not rail.is_rdma:
        trial.steps.check.reason = None  # nobody expects zero copy there


@asynccontextmanager
async def _open_regions(
    trial: Trial, size: int
) -> AsyncIterator[tuple[RegionScratch, RemoteRegion]]:
    trial.steps.begin(f"sharing a region of {size} bytes")
    with trial.messenger.allocate(size) as buffer:
        yield RegionScratch(buffer), await trial.ask(Allocate(size))


async def _measure_regions(
    trial: Trial, rail: ChosenRail, largest: int, rates: _RegionRates
) -> bool:
    """Take the rates, and return whether they were of zero copy. If not, the check says why."""
    check, refusal = trial.steps.check, None
    # Where memory may not be pinned a block at a time, the least that is worth pinning may be.
    for size in dict.fromkeys((_round(largest), min(largest, MIN_PIN))):
        async with _open_regions(trial, size) as (scratch, remote):
            ways = rates(scratch, remote, size).items()
            refusals = [await _measure(trial, name, size, move) for name, move in ways]
        if all(rate.zero_copy > _MOSTLY for rate in check.rates.values()):
            if refusal:
                detail = f"zero copy works at {show_size(size)}, but not at {show_size(largest)}"
                check.reason = Reason(refusal.code, f"{detail}: {refusal.detail}", refusal.remedy)
            return True
        if not (refusal := next(filter(None, refusals), None)):
            break
    check.reason = _why_copied(trial, rail, largest, refusal)
    return False


def _why_copied(trial: Trial, rail: ChosenRail, largest: int, refusal: Reason | None) -> Reason:
    if refusal:
        detail = f"bytes were copied, since no memory could be pinned: {refusal.detail}"
        return Reason(refusal.code, detail, refusal.remedy)
    if not rail.is_rdma:
        return Reason("not_zero_copy", "on TCP the kernel copies every byte")
    if trial.connection.statistics().encrypted:
        remedy = "To test both, add --no-encrypt here and to `messenger serve`."
        return Reason("not_zero_copy", "the connection is encrypted, which needs a copy", remedy)
    if largest < MIN_PIN:
        detail = f"less than {show_size(MIN_PIN)} at a time may be copied"
        remedy = "Raise --max-size, or max_message_size at both ends."
        return Reason("not_zero_copy", detail, remedy)
    detail = "bytes were copied though memory could be pinned: a card may refuse remote writes"
    raise Explained(Reason("not_zero_copy", detail, REPORT_IT))


def _round(size: int) -> int:
    """With no last block that is too small to be worth pinning."""
    return size // MIB * MIB or size


async def _measure(trial: Trial, name: str, size: int, move: Move) -> Reason | None:
    """Record a rate, and return why memory was not pinned for it, if it was not."""

    async def repeat(seconds: float) -> list[float]:
        times, end = list[float](), trio.current_time() + seconds
        while not times or trio.current_time() < end:
            trial.steps.begin(f"timing {size} bytes {name}")
            times.append(await move())
        return times

    await repeat(trial.effort.seconds / 4)  # while pools and windows grow, and regions are pinned
    before, _ = await _observe_cards(trial)
    times = await repeat(trial.effort.seconds)
    after, refusal = await _observe_cards(trial)
    moved = size * len(times)
    trial.steps.check.rates[name] = Rate(size, 8 * moved / sum(times), (after - before) / moved)
    return refusal


async def _observe_cards(trial: Trial) -> tuple[int, Reason | None]:
    """What both ends' cards have written, and why either has lately refused to pin."""
    theirs, ours = await trial.ask_for(Observation, Observe()), observe(trial.connection)
    refusal = None
    for host, seen in (trial.connection.peer.name, theirs), ("this host", ours):
        if seen.pin_refusal:
            refusal = placed(Reason.from_wire(seen.pin_refusal), host)
    return ours.bytes_written + theirs.bytes_written, refusal
