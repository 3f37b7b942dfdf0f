import re
import threading
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import trio
import yaml
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from messenger import ConfigError, EncodeError, metrics, open_messenger, rpc
from messenger._runtime.tasks import open_background
from messenger.testing import Fabric

RULES = yaml.safe_load((Path(__file__).parents[1] / "examples" / "alerts.yml").read_text())


def watch(*messengers):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(metrics.Collector(*messengers))
    return registry


def scrape(registry, name, **labels):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)
    return [s for s in samples if s.name == name and labels.items() <= s.labels.items()]


def total(registry, name, **labels):
    return sum(sample.value for sample in scrape(registry, f"messenger_{name}", **labels))


async def test_counters_include_connections_that_came_and_went_between_scrapes():
    name = 'a "quoted\\ name'
    async with open_messenger(name, listen="127.0.0.1:0") as a, open_messenger("b") as b:
        registry, sent = watch(a, b), 0
        for _ in range(3):
            async with await b.connect(a.address) as connection:
                await (await connection.open_channel("data")).send(bytes(10_000))
            now = await trio.to_thread.run_sync(total, registry, "sent_bytes_total")
            assert now >= sent + 10_000
            sent = now
        assert total(registry, "received_bytes_total", messenger=name) >= 30_000
        assert total(registry, "connections", messenger="b") == 0
        assert total(registry, "up") == 2
        with pytest.raises(ConfigError, match="name"):
            watch(a, a)
    assert total(registry, "up") == 0
    assert total(registry, "sent_bytes_total") >= sent


def test_a_scrape_outlasts_a_stuck_or_finished_event_loop(monkeypatch):
    monkeypatch.setattr(metrics, "_SCRAPE_TIMEOUT", 0.01)
    seen = []

    def scrape_from_a_thread(registry):
        thread = threading.Thread(target=lambda: seen.append(scrape(registry, "messenger_up")))
        thread.start()
        thread.join()

    async def main():
        async with open_messenger("a") as a:
            scrape_from_a_thread(registry := watch(a))
        return registry

    scrape_from_a_thread(trio.run(main))
    assert [up.value for (up,) in seen] == [0, 0]


async def test_the_sample_alert_fires_on_fallback_and_clears(autojump_clock):
    expression = RULES["groups"][0]["rules"][0]["expr"]
    metric, excused = re.search(r'(\w+)\{reason!~"(.*)"\}', expression).groups()

    def firing():
        samples = scrape(registry, metric)
        return [s.labels["peer"] for s in samples if not re.fullmatch(excused, s.labels["reason"])]

    fabric = Fabric()
    async with (
        fabric.host("a").open_messenger("a") as a,
        fabric.host("b").open_messenger("b", listen="0.0.0.0:1"),
    ):
        registry = watch(a)
        channel = await (await a.connect("b:1")).open_channel("data")
        await trio.sleep(1)
        await channel.send(bytes(1000))
        await channel.flush()
        assert not firing()
        assert total(registry, "rails", transport="rdma", state="active") == 2
        assert 0 < total(registry, "rtt_seconds", peer="b") < 1
        on_rdma = total(registry, "sent_bytes_total", transport="rdma")
        for card in fabric.host("b").cards:
            card.block_rdma()
        await trio.sleep(20)
        assert firing() == ["b"]
        assert total(registry, "sent_bytes_total", transport="rdma") >= on_rdma >= 1000
        fabric.heal()
        await trio.sleep(20)
        assert not firing()


SERVICE = rpc.Service()
SERVICE.method(trio.sleep)


@SERVICE.method
def fail(code=None):
    raise ValueError if code is None else rpc.Error(code)


@asynccontextmanager
async def calling(**options):
    fabric = Fabric()
    async with (
        fabric.host("a").open_messenger("a") as a,
        fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as b,
        open_background() as nursery,
    ):
        registry = watch(a, b)
        await nursery.start(partial(rpc.serve, b, SERVICE, **options))
        async with rpc.open_client(await a.connect("b:1")) as client:
            yield registry, client


def by(label, registry, name, **labels):
    samples = scrape(registry, f"messenger_rpc_{name}", **labels)
    return {sample.labels[label]: sample.value for sample in samples}


def call_series(registry):
    return [s for family in registry.collect() for s in family.samples if "_rpc_" in s.name]


async def test_calls_are_counted_and_timed_at_both_ends(autojump_clock):
    async with calling() as (registry, client):
        for seconds in 0.2, 0.2, 100:
            await client.call("sleep", seconds)
        with trio.move_on_after(2):
            await client.call("sleep", 3)
        for code in "not_found", "not_found", None:
            with pytest.raises(rpc.RemoteError):
                await client.call("fail", code)
        for side, name in ("client", "a"), ("server", "b"):
            calls = await trio.to_thread.run_sync(by, "method", registry, f"{side}_calls_total")
            assert calls == {"sleep": 4, "fail": 3}
            errors = partial(by, "code", registry, f"{side}_errors_total", messenger=name)
            assert errors(method="fail") == {"not_found": 2, "unknown": 1}
            assert errors(method="sleep") == {"deadline_exceeded": 1}
            buckets = by("le", registry, f"{side}_duration_seconds_bucket", method="sleep")
            assert [buckets[le] for le in ("0.1", "0.25", "2.5", "60.0", "+Inf")] == [0, 2, 3, 3, 4]
            seconds = total(registry, f"rpc_{side}_duration_seconds_sum")
            assert seconds == pytest.approx(102.4, abs=0.1)
    assert total(registry, "rpc_server_calls_total") == 7


async def test_there_are_no_series_for_what_is_not_used(autojump_clock):
    async with Fabric().host("h").open_messenger("idle") as idle:
        assert call_series(watch(idle)) == []
    async with calling() as (registry, _):
        assert [(s.name, s.labels, s.value) for s in call_series(registry)] == [
            ("messenger_rpc_server_running_calls", {"messenger": "b"}, 0),
            ("messenger_rpc_server_waiting_calls", {"messenger": "b"}, 0),
        ]


async def test_gauges_follow_the_calls_that_run_and_wait(autojump_clock):
    async with calling(max_concurrency=2) as (registry, client), trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(client.call, "sleep", 10)
        await trio.sleep(1)
        for expected in [2, 3], [2, 1], [1, 0], [0, 0]:
            names = "rpc_server_running_calls", "rpc_server_waiting_calls"
            assert [total(registry, name) for name in names] == expected
            await trio.sleep(10)


async def test_a_reading_is_a_copy(autojump_clock):
    async with calling() as (registry, client):
        await client.call("sleep", 0)
        families = iter(registry.collect())
        next(families)
        await client.call("sleep", 0)
        assert [s.value for f in families for s in f.samples if "calls_total" in s.name] == [1, 1]


async def test_unknown_methods_cannot_grow_the_labels(autojump_clock):
    async with calling() as (registry, client):
        for number in range(1000):
            with pytest.raises(rpc.RemoteError):
                await client.call(f"method{number}")
        assert by("method", registry, "client_calls_total") == {"(other)": 1000}
        for number in range(1000):  # whose client never learns that they are unknown
            await client.notify(f"method{number}")
        await trio.sleep(1)
        series = call_series(registry)
    served, made = (
        {s.labels["method"]: s.value for s in series if s.name.endswith(f"{side}_calls_total")}
        for side in ("server", "client")
    )
    assert served == {"(other)": 2000}
    assert (len(made), made["(other)"]) == (256, 2000 - 255)


async def test_codes_cannot_grow_the_labels(autojump_clock):
    async with calling() as (registry, client):
        for number in range(1000):
            with pytest.raises(rpc.RemoteError):
                await client.call("fail", f"code{number}")
        for side in "server", "client":
            errors = by("code", registry, f"{side}_errors_total")
            assert (len(errors), errors["(other)"]) == (33, 1000 - 32)


async def test_any_code_or_method_is_only_text(autojump_clock):
    code = 'x"} 1 # \\ {a="\N{SNOWMAN}'
    async with calling() as (registry, client):
        with pytest.raises(rpc.RemoteError):
            await client.call("fail", code)
        for method in "\nup 0", "\\nup 0", "\ud800", "x" * 1000:
            with suppress(EncodeError):  # which is no call
                await client.notify(method)
        await trio.sleep(1)
        assert by("code", registry, "client_errors_total", method="fail") == {code: 1}
        assert by("code", registry, "server_errors_total", method="fail") == {code: 1}
        assert by("method", registry, "server_calls_total").keys() == {"fail", "(other)"}
        made = by("method", registry, "client_calls_total")
        assert made == {"fail": 1, "\\nup 0": 2, "x" * 200: 1}


async def test_the_sample_alert_counts_faults_and_not_answers(autojump_clock):
    expression = RULES["groups"][0]["rules"][1]["expr"]
    errors, faults, calls = re.search(r'(\w+)\{code=~"(.*)"\}.*rate\((\w+)', expression).groups()
    async with calling() as (registry, client):
        for code in "not_found", None:
            with pytest.raises(rpc.RemoteError):
                await client.call("fail", code)
        counted = [s for s in scrape(registry, errors) if re.fullmatch(faults, s.labels["code"])]
        assert [s.value for s in counted + scrape(registry, calls)] == [1, 2]
