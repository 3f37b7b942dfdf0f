"""Has pyverbs send over each pair of GIDs that we tried, and says whose fault each failure is."""

from __future__ import annotations

import msgspec

from ..._errors import Explained
from ...protocols.errors import Reason, printable
from .pyverbs_process import PyverbsProcess, open_pyverbs
from .rail import ChosenRail
from .reasons import REPORT_IT
from .report import Blame, PairReport, Report
from .requests import MAX_PAIRS, AdvancePairs, OpenPairs, PairEnd, StartPyverbs
from .trial import Trial

_LIMITS = {"memlock", "registered_limit", "no_descriptors", "too_many_rails"}


def blame(ours: Reason | None, ends: tuple[PairEnd, PairEnd]) -> Blame | None:
    """`ours` is why the pair failed for us, and `ends` how it went for pyverbs."""
    errors = [end for end in ends if end.error]
    if ours is None:
        return None
    if errors and all(end.on_wire for end in errors):
        return "fabric"
    if ours.code in _LIMITS:
        return "host"
    return "unknown" if errors else "messenger"


async def crosscheck(trial: Trial, pairs: dict[ChosenRail, Reason | None], report: Report) -> None:
    """`pairs` has why each failed for us."""
    check, rails = trial.steps.check, list(pairs)
    trial.steps.begin("starting pyverbs")
    await trial.tell(StartPyverbs())
    try:
        async with open_pyverbs() as pyverbs:
            for end, where in ("local", pyverbs.description), ("peer", await trial.result()):
                report.hosts[end].software["pyverbs"] = str(where)
            for first in range(0, len(rails), MAX_PAIRS):
                batch = {rail: pairs[rail] for rail in rails[first : first + MAX_PAIRS]}
                report.pairs += await _try_pairs(trial, pyverbs, batch)
    except Explained as error:
        if error.reason.code != "no_pyverbs":
            raise
        check.end("skipped", error.reason)
    if count := sum(pair.blame == "messenger" for pair in report.pairs):
        detail = f"pyverbs works on {count} of the pairs of GIDs that failed for us"
        check.end("failed", Reason("pyverbs_works", detail, REPORT_IT))


async def _try_pairs(
    trial: Trial, pyverbs: PyverbsProcess, batch: dict[ChosenRail, Reason | None]
) -> list[PairReport]:
    """Both ends take each step side by side."""
    pairs = [(rail.path.local, rail.path.remote, rail.statistics().mtu or 0) for rail in batch]
    trial.steps.begin("making queue pairs with pyverbs")
    await trial.tell(OpenPairs([(a.to_wire(), b.to_wire(), mtu) for a, b, mtu in pairs]))
    ours = await pyverbs.open(pairs)
    theirs = msgspec.convert(await trial.result(), list[PairEnd])
    for step in "connecting", "sending":
        trial.steps.begin(f"{step} with pyverbs")
        await trial.tell(AdvancePairs(ours))
        ours = await pyverbs.advance(theirs)
        theirs = msgspec.convert(await trial.result(), list[PairEnd])

    reports = []
    results = zip(pairs, batch.values(), ours, theirs, strict=True)
    for (local, remote, mtu), failure, here, there in results:
        ends = ("on this host", here), (f"on {trial.connection.peer.name}", there)
        errors = "; ".join(f"{where}: {printable(end.error)}" for where, end in ends if end.error)
        fault = blame(failure, (here, there))
        reports.append(PairReport(str(local), str(remote), mtu, failure, errors or None, fault))
    return reports
