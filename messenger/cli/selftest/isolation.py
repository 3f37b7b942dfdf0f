"""Runs a check on one rail alone, and proves that its bytes crossed that rail."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from ..._api.layer import open_background
from ..._errors import Explained
from ...protocols.errors import Reason
from .rail import ChosenRail, key_of
from .report import Check
from .requests import Observation, Observe
from .trial import Trial

RailCheck = Callable[[Trial, ChosenRail], Awaitable[None]]
_POLL_INTERVAL = 0.01
_NO_PAYLOAD = Reason("not_tested", "rdma='require' or fallback='rails' keeps payload off a rail")


def find_obstacles(rails: list[ChosenRail]) -> dict[ChosenRail, Check]:
    """What stands in place of the checks of each rail that cannot be tested."""
    up = [rail for rail in rails if not rail.fault()]
    obstacles = {}
    for rail in rails:
        state = rail.statistics()
        if fault := rail.fault():
            # A pair whose port has found another is no fault: not all ports are cabled together.
            is_spare = any(rail.path.conflicts(other.path) for other in up)
            obstacles[rail] = Check("probe", "skipped" if is_spare else "failed", state.step, fault)
        elif state.reason and state.reason.code == "drained":  # by the peer's operator
            obstacles[rail] = Check("payload", "skipped", reason=state.reason)
    for rail in up:
        if rail not in obstacles:
            rail.drain(others=True)
            if rail.statistics().state == "standby":
                obstacles[rail] = Check("payload", "skipped", reason=_NO_PAYLOAD)
    return obstacles


async def run_alone(trial: Trial, rail: ChosenRail, function: RailCheck) -> None:
    events, check = trial.connection.rail_events(), trial.steps.check

    async def fail_if_lost() -> None:
        """Another rail, or this one's next life, would deliver the bytes and hide the fault."""
        async for event in events:
            if key_of(event.rail) == rail.key and event.rail.state == "down" and event.rail.reason:
                trial.steps.fail(event.rail.reason)

    await _isolate(trial, rail)
    before = rail.traffic()
    async with open_background() as nursery:
        nursery.start_soon(fail_if_lost)
        await function(trial, rail)
    carried = rail.traffic().since(before)
    if carried.sent < check.sent or carried.received < check.received:
        detail = (
            f"of {check.sent} bytes sent and {check.received} received, "
            f"the rail carried only {carried.sent} and {carried.received}"
        )
        remedy = "It stalled or was drained. The report's counters may show lost packets."
        raise Explained(Reason("wrong_rail", detail, remedy))


async def _isolate(trial: Trial, rail: ChosenRail) -> None:
    """Wait until the peer too has left every other rail, and answers on this one."""
    trial.steps.begin("draining the other rails")
    rail.drain(others=True)
    while True:
        if rail.statistics().state == "down" and (fault := rail.fault()):
            raise Explained(fault)
        before = rail.traffic()
        theirs = await trial.ask_for(Observation, Observe())
        active = sum(each.state == "active" for each in trial.connection.statistics().rails)
        if theirs.active_rails == active and rail.traffic().since(before).received:
            return
        await trio.sleep(_POLL_INTERVAL)
