"""The commands on a simulated fabric, where there is RDMA to report."""

import json
from dataclasses import replace

import pytest
import trio

from messenger._api.messenger import open_on
from messenger.cli import bench, doctor, options, ping, rails
from messenger.cli.serve import answer
from messenger.testing import Fabric


@pytest.fixture
def fabric(monkeypatch):
    """Commands run on host a, and `serve` on b:1."""
    fabric = Fabric()
    a, b = fabric.host("a"), fabric.host("b")
    fabric.answering = True

    def open_here(name, settings):
        return open_on(a._platform, name, replace(settings, insecure=True, spin=0.0))

    def run(command, *args):
        async def main():
            async with b.open_messenger("[red]b", listen="0.0.0.0:1") as server:
                async with trio.open_nursery() as nursery:
                    if fabric.answering:
                        nursery.start_soon(answer, server)
                    try:
                        result = await command(*args)
                    except Exception as error:
                        result = error
                    nursery.cancel_scope.cancel()
            return result

        if isinstance(result := fabric.run(main), Exception):
            raise result
        return result

    for module in options, doctor:
        monkeypatch.setattr(module, "open_here", open_here)
    for module in bench, doctor, ping:
        monkeypatch.setattr(module, "run", run)
    monkeypatch.setattr(doctor, "_examine_host", lambda settings: [])
    return fabric


def rdma_rails(result):
    found = json.loads(result.stdout)["rails"]
    return {rail["device"]: rail for rail in found if rail["transport"] == "rdma"}


def test_ping_waits_for_probing_even_through_a_smaller_mtu(run, fabric):
    fabric.host("b").cards[2].limit_mtu(1024)
    found = rdma_rails(run("ping b:1 -c1 --json"))
    assert [(rail["state"], rail["mtu"]) for rail in found.values()] == [
        ("active", 4096),
        ("active", 1024),
    ]
    output = run("ping b:1 -c1").stdout
    assert all(word in output for word in ("[red]b", "sim2:1#", "mtu_reduced"))


@pytest.mark.parametrize(("fault", "code"), [("cut", "peer_lost"), ("stall", "peer_silent")])
def test_ping_keeps_its_results_when_answers_stop(run, fabric, monkeypatch, fault, code):
    real, due = ping.send_ping, iter([False, False, True])

    async def send_ping(connection):
        if next(due):
            for card in fabric.host("b").cards:
                getattr(card, fault)()
        await real(connection)

    monkeypatch.setattr(ping, "send_ping", send_ping)
    report = json.loads(run("ping b:1 --json", status=1).stdout)
    assert (report["error"]["code"], report["latency"]["round_trips"]) == (code, 2)


def test_only_bench_needs_the_peer_to_be_serve(run, fabric):
    fabric.answering = False
    assert "Reply 5" in run("ping b:1").stdout
    assert "messenger serve" in run("bench b:1", status=1).stderr


def test_bench_splits_the_bandwidth_by_rail(run, fabric):
    found = rdma_rails(run("bench b:1 --size 4MiB --seconds 50ms --zero-copy --json"))
    assert [rail["mb_per_s"] > 0 for rail in found.values()] == [True, True]


def test_doctor_names_the_pair_the_step_and_the_cause(run, fabric):
    run("doctor b:1")
    fabric.host("b").cards[2].block_rdma()
    found = rdma_rails(run("doctor b:1 --json", status=1))
    assert (found["sim1"]["state"], found["sim2"]["step"]) == ("active", "probe")
    assert "UDP port 4791" in " ".join(run("doctor b:1", status=1).stdout.split())


def test_doctor_shows_the_pairs_of_a_connection_that_failed(run, fabric):
    for card in fabric.host("b").cards:
        card.block_rdma()
    found = rdma_rails(run("doctor b:1 --rdma require --json", status=1))
    assert [rail["reason"]["code"] for rail in found.values()] == ["roce_filtered"] * 2


def test_a_row_never_passes_on_control_characters():
    rail = dict.fromkeys(["device", "netdev", "local", "remote", "state"], "\x1b[2J")
    cells = rails.describe(rail | {"roce": 2, "port": 1, "gid_index": 3, "vlan": None})
    assert "\x1b" not in "".join(map(str, cells))
