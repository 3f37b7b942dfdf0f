"""`doctor` with many hosts, on a simulated fabric."""

import json
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import trio

from messenger import Reason
from messenger._api.messenger import open_on
from messenger._config.settings import Settings
from messenger.cli import doctor, visits
from messenger.cli.comparison import compare
from messenger.cli.hostlist import Target
from messenger.protocols.endpoint import Endpoint
from messenger.protocols.offer import Offer
from messenger.testing import Fabric


@pytest.fixture
def cluster(monkeypatch):
    """Makes hosts from gpu01, each with a daemon on port 6800. `doctor` runs on another."""

    def cluster(size, rails=2):
        fabric = Fabric(networks=["tcp"] + ["rdma"] * rails)
        here = fabric.host("here")
        hosts = {n: fabric.host(f"gpu{n:02}") for n in range(1, size + 1)}
        made = SimpleNamespace(hosts=hosts, options={}, began={}, most=0)

        def open_here(name, settings):
            return open_on(here._platform, name, replace(settings, insecure=True, spin=0.0))

        async def main(command, *args):
            async with AsyncExitStack() as stack:
                for n, host in hosts.items():
                    options = {"listen": "0.0.0.0:6800"} | made.options.get(n, {})
                    await stack.enter_async_context(host.open_messenger(f"osd.{n}", **options))
                return await command(*args)

        def connected(messenger, address, real=visits.connected):
            made.began[address] = trio.current_time()
            made.most = max(made.most, len(messenger.statistics().connections) + 1)
            return real(messenger, address)

        monkeypatch.setattr(visits, "time", SimpleNamespace(process_time=lambda: 0))
        monkeypatch.setattr(visits, "connected", connected)
        monkeypatch.setattr(visits, "memlock_limit", lambda inventory: None)
        monkeypatch.setattr(doctor, "open_here", open_here)
        monkeypatch.setattr(doctor, "run", lambda *args: fabric.run(main, *args))
        monkeypatch.setattr(doctor, "_examine_host", lambda settings: [])
        return made

    return cluster


def report_of(run, hosts, status=1):
    return json.loads(run(f"doctor {hosts} --port 6800 --json", status=status).stdout)


def test_hosts_that_are_well(run, cluster):
    cluster(3)
    report = report_of(run, "gpu[01-03]", status=0)
    assert [(host["address"], host["peer"]) for host in report.pop("hosts")] == [
        (f"gpu0{n}:6800", f"osd.{n}") for n in (1, 2, 3)
    ]
    assert report == {"findings": [], "causes": [], "odd": [], "recovered": [], "unchecked": []}


def test_one_address_keeps_its_keys_and_a_list_of_one_has_those_of_a_list(run, cluster):
    cluster(1)
    assert list(report_of(run, "gpu01", status=0)) == ["findings", "peer", "error", "rails"]
    assert "hosts" in report_of(run, "gpu[01]", status=0)


ODDITIES = {
    "no working RDMA rail on sim2:1": lambda host: host.cards[2].block_rdma(),
    "MTU 1024 on sim1:1, where most have MTU 4096": lambda host: host.cards[1].limit_mtu(1024),
    "no connection (": lambda host: host.cards[0].blackhole(),
    "no working RDMA rail on sim1:1, sim2:1": lambda host: {"rdma": "off"},
    "MTU 2048 on sim1:1, sim2:1": lambda host: {"rails": "transport=rdma,mtu=2048"},
    "the fault dscp_differs": lambda host: {"rails": ["eth1,dscp=26", "eth2", "eth0"]},
}


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("difference", ODDITIES)
def test_the_odd_host_is_named_with_its_difference(run, cluster, difference, size):
    made = cluster(size)
    made.options[2] = ODDITIES[difference](made.hosts[2]) or {}
    report = report_of(run, f"gpu[01-0{size}]")
    assert report["odd"] == ["gpu02:6800"]
    assert report["hosts"][1]["differences"][0].startswith(difference)


def test_a_host_that_is_odd_only_once_is_mentioned_but_not_blamed(run, cluster, monkeypatch):
    card = cluster(3).hosts[2].cards[1]
    card.block_rdma()

    async def visit_all(*args):
        await visits.visit_all(*args)
        card.heal()

    monkeypatch.setattr(doctor, "visit_all", visit_all)
    report = report_of(run, "gpu[01-03]", status=0)
    assert (report["odd"], report["recovered"]) == ([], ["gpu02:6800"])


def test_equal_causes_are_given_once_and_a_fault_of_all_makes_none_odd(run, cluster):
    made = cluster(4)
    for host in made.hosts.values():
        for card in host.cards[1:]:
            card.block_rdma()
    report = report_of(run, "gpu[01-04] gpu[01-02]:6801 nowhere elsewhere")
    assert [(c["code"], len(c["hosts"]), c["cards"]) for c in report["causes"]] == [
        ("roce_filtered", 4, ["sim1:1", "sim2:1"]),
        ("refused", 2, []),
        ("unknown_host", 2, []),
    ]
    assert not set(report["odd"]) & set(report["causes"][0]["hosts"])


def test_hosts_with_rdma_turned_off_are_named_but_have_no_fault(run, cluster):
    cluster(2).options = {1: {"rdma": "off"}, 2: {"rdma": "off"}}
    assert "(rdma_off): gpu[01-02]:6800" in run("doctor gpu[01-02]:6800").stdout


def test_sixteen_rails_fit_a_line(run, cluster):
    made = cluster(3, rails=16)
    made.hosts[2].cards[6].block_rdma()
    lines = run("doctor gpu[01-03]:6800", status=1).stdout.splitlines()
    assert lines[2].split()[:5] == ["gpu01:6800", "++++", "++++", "++++", "++++"]
    assert lines[3].split()[:5] == ["gpu02:6800", "++++", "+x++", "++++", "++++"]
    assert lines[3].split()[5:-1] == [*["++++"] * 4, "+"]
    assert lines[3].split()[-1] == "roce_filtered"
    assert "RDMA, from the left: sim1:1 sim2:1 sim3:1 sim4:1, sim5:1 sim6:1" in "\n".join(lines)


def test_many_hosts_that_are_alike_share_a_row(run, cluster):
    cluster(45, rails=1).hosts[7].cards[1].block_rdma()
    rows = [line.split() for line in run("doctor gpu[01-45]:6800", status=1).stdout.splitlines()]
    assert [row[:2] for row in (rows[0], *rows[2:4])] == [
        ["Host", "sim1:1"],
        ["gpu[01-06,08-45]:6800", "ok"],
        ["gpu07:6800", "down"],
    ]


def test_dead_hosts_hold_no_place_and_places_are_bounded(run, cluster, monkeypatch):
    made = cluster(10)
    monkeypatch.setattr(visits, "limits", lambda *_: (8, 2, 2))
    for n in 1, 2:
        made.hosts[n].cards[0].blackhole()
    for n in 3, 4:
        made.hosts[n].cards[0].stall()
    report = report_of(run, "gpu[01-10]")
    assert [bool(host["error"]) for host in report["hosts"]] == [True] * 4 + [False] * 6
    assert len(made.began) == 6 and max(made.began.values()) < 1
    assert made.most == 2


def test_few_start_at_once_but_one_that_waits_for_a_bad_rail_makes_way(run, cluster, monkeypatch):
    made = cluster(4)
    monkeypatch.setattr(visits, "limits", lambda *_: (8, 8, 1))
    monkeypatch.setattr(visits, "_START_TIME", 0.2)
    for host in made.hosts.values():
        host.cards[1].block_rdma()
    report_of(run, "gpu[01-04]")
    assert all(0.2 <= b - a < 0.5 for a, b in pairwise(sorted(made.began.values())))
    assert made.most > 1


@pytest.mark.parametrize(
    ("ports", "descriptors", "memlock", "expected"),
    [
        (2, 1 << 20, None, (256, 170)),
        (16, 1 << 20, None, (256, 30)),
        (2, 1024, 8 << 20, (244, 6)),
        (16, 1024, 8 << 20, (244, 1)),
        (0, 128, 0, (20, 20)),
        (2, 20, 0, (1, 1)),
    ],
)
def test_limits_follow_descriptors_and_memlock(ports, descriptors, memlock, expected):
    offer = Offer(tuple(Endpoint("roce2", "192.0.2.1", group=f"{n}") for n in range(ports)))
    assert visits.limits(offer, Settings(), descriptors, memlock)[:2] == expected


def visit(peer, detail=None, **fields):
    rail = {"transport": "rdma", "state": "active", "device": "mlx5_0", "port": 1, "roce": 2}
    reason = detail and {"code": "fault", "detail": detail, "remedy": ""}
    return visits.Visit(peer, None, [rail | {"mtu": 4096, "vlan": 7, "reason": reason} | fields])


def compared(*found):
    by_target = {Target(f"h{n}", f"h{n}:1"): each for n, each in enumerate(found)}
    return compare(list(by_target), by_target)


def test_causes_differ_by_their_numbers_but_not_by_names_addresses_or_times():
    text = "{} uses VLAN {} at {} ({} on {}, RoCE v{}): no answer came in {} s"
    causes = compared(
        visit("a", text.format("a", 100, "mlx5_0:1#3", "192.0.2.1", "eth1", 2, 1.2)),
        visit("uses", text.format("uses", 100, "rxe0:1#12", "2001:db8::2", "fabric", 2, 10.4)),
        visit("my osd", text.format("my osd", 100, "mlx5_1:2#3", "192.0.2.3", "eth1.100", 2, 1.3)),
        visit("d", text.format("d", 200, "mlx5_0:1#3", "192.0.2.4", "eth1", 2, 1.2)),
        visit("e", text.format("e", 100, "mlx5_0:1#3", "192.0.2.5", "eth1", 1, 1.2)),
    ).causes
    assert [cause.hosts for cause in causes] == [["h0", "h1", "h2"], ["h3"], ["h4"]]


def test_another_roce_version_or_vlan_is_odd_but_only_beside_a_majority():
    odd = compared(visit("a"), visit("b", roce=1), visit("c", vlan=None), visit("d")).odd
    assert [host.differences for host in odd] == [
        ["RoCEv1 on mlx5_0:1, where most have RoCEv2"],
        ["VLAN none on mlx5_0:1, where most have VLAN 7"],
    ]
    assert not compared(*(visit("a", mtu=mtu) for mtu in (1024, 2048, 4096))).odd


def test_a_peer_s_text_stays_text(run, monkeypatch):
    text = "\x1b[2J[red]\x07"
    found = visit(text, text), visits.Visit(None, Reason(text, text, f"$ {text}")), visit("c")
    monkeypatch.setattr(doctor, "_examine_host", lambda settings: [])
    monkeypatch.setattr(doctor, "run", lambda *_: compared(*found))
    output = run("doctor a:1 b:1 c:1", status=1).stdout
    assert "[red]" in output and output.replace("\n", "").isprintable()
