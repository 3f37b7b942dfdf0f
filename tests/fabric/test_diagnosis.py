"""What `explain` makes of a failed probe, and `examine` of a host."""

import re
from dataclasses import replace

import pytest

from messenger.fabric.diagnosis import explain
from messenger.fabric.doctor import examine
from messenger.fabric.inventory import Neighbour, Port, Route, Rule, Sysctls
from messenger.fabric.pairing import first_choices, rank
from messenger.protocols.errors import Reason

from .hosts import cards, host, infiniband, iwarp, nic, offer, roce, routed

A, B = routed(cards("10.0.0.1/24")), routed(cards("10.0.0.2/24"))
CURED = Sysctls(arp_ignore=1, arp_announce=2, rp_filter=1)


def explained(a, b, code, step, ours=(), theirs=()):
    """The reason for the failure of the last RDMA rail."""
    local, remote = offer(a, *ours, name="osd.0"), offer(b, *theirs, name="osd.1")
    path = first_choices(p for p in rank(local, remote).paths if p.transport == "rdma")[-1]
    return explain(path, Reason(code, "it failed"), step, local, remote, a)


def one_subnet(h, sysctls, rules):
    inventory = host(
        *(
            roce(f"rdma{n}", nic(f"eth{n}", f"10.0.0.{h}{n}/24", mac=f"m{h}{n}", sysctls=sysctls))
            for n in (1, 2)
        )
    )
    if not rules:
        return routed(inventory)
    inventory = routed(inventory, *(Route("10.0.0.0/24", f"eth{n}", table=n) for n in (1, 2)))
    by_source = (Rule(n, n, source=f"10.0.0.{h}{n}/32") for n in (1, 2))
    return replace(inventory, rules=(*by_source, Rule(32766, 254)))


def commands(reason):
    return [line[2:] for line in reason.remedy.splitlines() if line.startswith("$ ")]


@pytest.mark.parametrize(
    ("code", "step", "cause", "words"),
    [
        ("no_neighbour", "connect", "no_neighbour", "does not answer ARP"),
        ("retry_exceeded", "probe", "roce_filtered", "never worked"),
        ("probe_timeout", "probe", "roce_filtered", "4791"),
        ("retry_exceeded", "mtu", "mtu_blackhole", "small packets pass"),
        ("retry_exceeded", "traffic", "path_stopped", "worked, then stopped"),
        ("memlock", "connect", "memlock", "it failed"),
        ("gid_gone", "traffic", "gid_gone", "it failed"),
    ],
)
def test_the_step_tells_the_cause(code, step, cause, words):
    reason = explained(A, B, code, step)
    assert reason.code == cause
    assert words in str(reason)


@pytest.mark.parametrize(
    ("ours", "theirs", "advice"),
    [
        (["gid_index=0"], [], ["vlan=100"]),
        ([], ["gid_index=0"], ["vlan=200"]),
        (["gid_index=0"], ["gid_index=0"], ["vlan=100", "vlan=200"]),
    ],
)
def test_index_0_across_a_router(ours, theirs, advice):
    a = host(roce("rxe1", nic("eth1"), nic("eth1.100", "10.0.0.1/24")))
    b = host(roce("rxe1", nic("eth1"), nic("eth1.200", "10.9.0.2/24")))
    reason = explained(a, b, "no_neighbour", "connect", ours, theirs)
    assert reason.code == "link_local"
    assert "link-local" in reason.detail
    assert re.findall(r"select (\S+) \(now gid_index=1\)", reason.remedy) == advice
    assert "rxe1:1#1" in reason.detail


def test_no_route_by_that_card_names_the_host():
    far = routed(cards("10.9.0.2/24"))
    near = routed(cards("10.0.0.1/24"), Route("0.0.0.0/0", "eth0", "10.0.0.254"))
    assert "osd.1 has no route" in explained(near, far, "retry_exceeded", "probe").detail
    assert "osd.0 has no route" in explained(far, near, "no_neighbour", "connect").detail


def test_a_shared_subnet_on_either_host():
    sick, well = one_subnet(1, Sysctls(), rules=False), one_subnet(2, CURED, rules=True)
    ours = explained(sick, well, "no_neighbour", "connect")
    assert ours.code == "shared_subnet"
    assert commands(ours) == commands(*examine(sick))

    well = replace(well, neighbours=(Neighbour("10.0.0.12", "eth2", "m11"),))
    theirs = explained(well, sick, "retry_exceeded", "probe")
    assert "on osd.1, eth2 shares its subnet with eth1" in theirs.detail
    assert "m11 (eth1's)" in theirs.detail
    assert commands(theirs) == ["ip neigh flush to 10.0.0.12 dev eth2"]


def test_a_stale_neighbour_outlives_the_cure():
    a, b = (one_subnet(h, CURED, rules=True) for h in (1, 2))
    for mac, code in ("m21", "wrong_mac"), ("m22", "roce_filtered"):
        seen = replace(a, neighbours=(Neighbour("10.0.0.22", "eth2", mac),))
        assert explained(seen, b, "retry_exceeded", "probe").code == code


@pytest.mark.parametrize(
    "inventory",
    [
        routed(host(roce("rxe1", nic("eth1", "fe80::1/64"), nic("eth1.100", "10.0.0.1/24")))),
        routed(host(iwarp("siw1", nic("eth1", "10.0.0.1/24")))),
        routed(cards("10.0.0.1/24 10.0.0.2/24")),
        host(infiniband("mlx5_0", 1)),
        one_subnet(1, CURED, rules=True),
        one_subnet(1, Sysctls(arp_filter=1), rules=True),
    ],
)
def test_a_healthy_host_has_no_findings(inventory):
    assert examine(inventory, memlock=1 << 30) == []


@pytest.mark.parametrize(
    ("inventory", "code"),
    [
        (host(), "no_device"),
        (replace(A, problems=(Reason("no_permission", "uverbs1"),)), "no_permission"),
        (replace(A, ports=(*A.ports, Port("rdma9", active=False))), "port_down"),
        (replace(A, interfaces=(nic("eth0", "10.0.0.1/24", "10.5.0.1/24"),)), "no_gid_row"),
        (cards(""), "no_address"),
    ],
)
def test_findings(inventory, code):
    assert [finding.code for finding in examine(inventory)] == [code]
    assert examine(inventory, rdma=False) == []


def test_low_memlock():
    (finding,) = examine(A, memlock=65536)
    assert "64 KiB" in finding.detail


def test_only_the_missing_half_of_a_cure_is_printed():
    (no_arp,) = examine(one_subnet(1, Sysctls(), rules=True))
    (no_rules,) = examine(one_subnet(1, CURED, rules=False))
    assert {command.split()[1] for command in commands(no_arp)} == {"-w", "neigh"}
    assert {command.split()[1] for command in commands(no_rules)} == {"route", "rule", "neigh"}
    assert "rp_filter" in no_rules.detail
