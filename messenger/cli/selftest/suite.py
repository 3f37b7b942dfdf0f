"""Which checks run, on which connection and rail, and in what order.

The first connection is as the two ends are configured. If that is not encrypted and there is a
secret or a certificate, a second asks for encryption, which either end may. Nothing is weakened.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import trio

from ..._api.connection import Connection
from ..._api.inspection import drain_only
from ..._api.layer import abort, open_background
from ..._api.messenger import Messenger, open_here
from ..._config.settings import Settings
from ..._errors import Explained
from ...protocols.errors import Reason
from ..rails import connect, peer_loss
from . import checks
from .crosscheck import crosscheck
from .drain import drain
from .host import HostFacts, describe_host, read_host
from .isolation import RailCheck, find_obstacles, run_alone
from .rail import ChosenRail, RailKey
from .report import Check, RailReport, Report
from .requests import Describe, Greet
from .trial import Effort, Steps, open_trial, record

_GREETING_TIMEOUT = 10.0
_NO_SELFTEST = Reason(
    "no_selftest",
    "the peer took the connection, but is not `messenger serve`, or is one too old for this",
    "Run this release's `messenger serve` there. For any other messenger, use `messenger doctor`.",
)
_NO_SECRET = Reason(
    "not_tested",
    "encryption needs a secret or certificates",
    "Make a secret with `messenger keygen`, and give both ends --secret-file FILE --no-encrypt.",
)
_NO_GIDS = Reason("not_tested", "pyverbs sends between GIDs, and iWARP has none")
_MEANT_FOR_TCP = {"rdma_off", "loopback", "no_device", "no_library", "unsupported_device"}
_WORKED = {"outranked", "replaced"}

Progress = Callable[[Check, RailReport | None], None]


class _Suite:
    def __init__(self, name: str, report: Report, effort: Effort, progress: Progress) -> None:
        self._name, self._report, self._effort, self._progress = name, report, effort, progress
        self._rails: dict[RailKey, RailReport] = {}
        self._scope = trio.CancelScope()

    async def run(self, settings: Settings) -> None:
        with self._scope:
            await self._run(settings)

    async def _run(self, settings: Settings) -> None:
        with self._check("host") as steps:
            steps.begin("reading this host's cards")
            self._report.hosts["local"] = await read_host(self._name, settings, set())
        async with self._connect("connect", settings) as ends:
            if not ends:
                return
            await self._test_as_configured(*ends)
        if not settings.authenticates:
            self._add(Check("encryption").end("skipped", _NO_SECRET))
        elif self._rails and not self._report.encrypted:
            async with self._connect("connect_encrypted", replace(settings, encrypt=True)) as ends:
                if ends:
                    await self._test_rails(*ends, {"encryption": checks.messages})

    async def _test_as_configured(self, messenger: Messenger, connection: Connection) -> None:
        report = self._report
        report.encrypted = connection.statistics().encrypted
        if not (hosts := await self._describe("versions", messenger, connection)):
            return
        report.hosts = hosts
        self._add(_check_rdma(connection))
        plan: dict[str, RailCheck] = {
            "encryption" if report.encrypted else "messages": checks.messages,
            "zero_copy": checks.zero_copy,
            "write": checks.writes,
            "read": checks.reads,
            "drain": drain,
        }
        rails = await self._test_rails(messenger, connection, plan)
        pairs = {r: self._failure(r) for r in rails if r.is_rdma and r.path.local.kind != "iwarp"}
        if pairs:
            with self._check("pyverbs") as steps:
                async with open_trial(messenger, connection, steps, self._effort) as trial:
                    await crosscheck(trial, pairs, report)
        elif any(rail.is_rdma for rail in rails):
            self._add(Check("pyverbs").end("skipped", _NO_GIDS))
        for end, facts in (await self._describe("counters", messenger, connection)).items():
            report.counters[end] = facts.counted_since(hosts[end])

    @contextmanager
    def _check(self, name: str, rail: RailReport | None = None) -> Iterator[Steps]:
        self._add(check := Check(name), rail)
        with record(check, self._effort.timeout) as steps:
            yield steps
        self._progress(check, rail)

    def _add(self, check: Check, rail: RailReport | None = None) -> None:
        (rail or self._report).checks.append(check)
        self._progress(check, rail)

    @asynccontextmanager
    async def _connect(
        self, name: str, settings: Settings
    ) -> AsyncIterator[tuple[Messenger, Connection] | None]:
        timeout, ends = self._effort.timeout, None
        async with open_here(self._name, replace(settings, close_timeout=timeout)) as messenger:
            with self._check(name) as steps:
                steps.scope.deadline = math.inf  # connecting and probing have deadlines already
                steps.check.step = "connecting"
                connection = await connect(messenger, self._report.address)
                try:
                    with trio.fail_after(min(timeout, _GREETING_TIMEOUT)):
                        async with open_trial(messenger, connection, steps, self._effort) as trial:
                            await trial.ask(Greet())
                except trio.TooSlowError:
                    abort(connection, "its peer does not answer selftest")
                    raise Explained(_NO_SELFTEST) from None
                ends = messenger, connection
            async with open_background() as nursery:
                if ends:
                    nursery.start_soon(self._stop_if_lost, connection)
                yield ends

    async def _stop_if_lost(self, connection: Connection) -> None:
        """Each check that is left would wait out its timeout, and then blame its rail."""
        events = connection.rail_events()
        while not (loss := peer_loss(connection)):
            if await anext(events, None) is None:
                loss = await connection.wait_closed()
                break
        self._add(Check("peer").end("failed", loss))
        self._scope.cancel()

    async def _describe(
        self, name: str, messenger: Messenger, connection: Connection
    ) -> dict[str, HostFacts]:
        with self._check(name) as steps:
            steps.begin("reading both hosts' cards")
            async with open_trial(messenger, connection, steps, self._effort) as trial:
                local = await describe_host(messenger, connection)
                return {"local": local, "peer": await trial.ask_for(HostFacts, Describe())}
        return {}

    async def _test_rails(
        self, messenger: Messenger, connection: Connection, plan: dict[str, RailCheck]
    ) -> list[ChosenRail]:
        rails = ChosenRail.all_of(messenger, connection)
        entries = {rail: self._entry(rail) for rail in rails}
        obstacles = find_obstacles(rails)
        for rail, entry in entries.items():
            if obstacle := obstacles.get(rail):
                if not any(each.reason == obstacle.reason for each in entry.checks):
                    self._add(obstacle, entry)
                continue
            rail.others = [each for each in rails if each is not rail and each not in obstacles]
            for name, function in plan.items():
                with self._check(name, entry) as steps:
                    async with open_trial(messenger, connection, steps, self._effort) as trial:
                        await run_alone(trial, rail, function)
        drain_only(messenger, ())
        return rails

    def _entry(self, rail: ChosenRail) -> RailReport:
        if rail.key not in self._rails:
            local, remote, hosts = rail.path.local, rail.path.remote, self._report.hosts
            speeds = hosts["local"].speed_of(local), hosts["peer"].speed_of(remote)
            card = f"{remote.device}:{remote.port}" if remote.on_port else remote.netdev
            entry = RailReport(rail.statistics(), card, min(filter(None, speeds), default=None))
            self._report.rails.append(self._rails.setdefault(rail.key, entry))
        return self._rails[rail.key]

    def _failure(self, rail: ChosenRail) -> Reason | None:
        failed = (each.reason for each in self._rails[rail.key].checks if each.status == "failed")
        fault = rail.fault()
        return next(failed, None if fault and fault.code in _WORKED else fault)


async def run_suite(
    name: str, settings: Settings, effort: Effort, report: Report, progress: Progress
) -> None:
    """Fill in the report. `progress` is called as each check begins and ends."""
    await _Suite(name, report, effort, progress).run(settings)


def _check_rdma(connection: Connection) -> Check:
    """Whether RDMA is in use wherever it could be."""
    active = [rail for rail in connection.statistics().rails if rail.state == "active"]
    if not active or any(rail.transport == "rdma" for rail in active):
        return Check("rdma").end("passed" if active else "skipped")
    reason = active[0].reason
    return Check("rdma").end(
        "skipped" if reason and reason.code in _MEANT_FOR_TCP else "failed", reason
    )
