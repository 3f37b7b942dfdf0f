import re
import threading
from pathlib import Path

import pytest
import trio
import yaml
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from messenger import ConfigError, metrics, open_messenger
from messenger.testing import Fabric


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
    rules = yaml.safe_load((Path(__file__).parents[1] / "examples" / "alerts.yml").read_text())
    expression = rules["groups"][0]["rules"][0]["expr"]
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
