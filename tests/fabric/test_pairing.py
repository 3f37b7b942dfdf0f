from dataclasses import replace

import pytest

from messenger.fabric.inventory import Route
from messenger.fabric.pairing import rank
from messenger.protocols.errors import Reason
from messenger.protocols.paths import first_choices

from .hosts import cards, host, infiniband, ipoib, iwarp, nic, offer, rails, roce, routed


def trunk(n):
    """One port with two VLANs."""
    vlans = nic("eth0.100", f"10.0.0.{n}/24"), nic("eth0.200", f"10.0.1.{n}/24")
    return host(roce("rdma0", nic("eth0"), *vlans))


def bond(n):
    slaves = nic("eth0", master="bond0"), nic("eth1", master="bond0")
    upper = nic("bond0", kind="bond"), nic("bond0.5", f"10.0.0.{n}/24")
    return host(roce("mlx5_bond_0", *slaves, *upper, types=("roce1", "roce2")))


def v1(address):
    return host(roce("mlx4_0", nic("eth0", address), types=("roce1",)))


FIRST, SECOND = ("10.0.0.1", "10.0.0.2"), ("10.0.1.1", "10.0.1.2")
TABLES = {
    "bonds": (bond(1), bond(2), [FIRST]),
    "one rail for a port": (trunk(1), trunk(2), [FIRST]),
    "routed": (cards("10.0.0.1/24"), cards("10.9.0.2/24"), [("10.0.0.1", "10.9.0.2")]),
    "two ports to one": (cards("10.0.0.1/24", "10.0.1.1/24"), cards("10.0.1.2/24"), [SECOND]),
    "a subnet beats a family": (
        cards("10.0.0.1/24 fd00::1/64"),
        cards("10.9.0.2/24 fd00::2/64"),
        [("fd00::1", "fd00::2")],
    ),
    "a choice that leaves room for a second rail": (
        cards("10.0.0.1/24 10.0.1.1/24", "10.0.0.3/24"),
        cards("10.0.0.2/24", "10.0.1.2/24"),
        [("10.0.0.3", "10.0.0.2"), SECOND],
    ),
    "like to like in one subnet": (
        cards("10.0.0.11/24", "10.0.0.12/24"),
        cards("10.0.0.21/24", "10.0.0.22/24"),
        [("10.0.0.11", "10.0.0.21"), ("10.0.0.12", "10.0.0.22")],
    ),
    "down to the version in common": (v1("10.0.0.1/24"), bond(2), [FIRST]),
    "iwarp beside roce": (
        host(iwarp("siw0", nic("eth0", "10.0.0.1/24")), roce("rxe1", nic("eth1", "10.0.1.1/24"))),
        host(iwarp("siw0", nic("eth0", "10.0.0.2/24")), roce("rxe1", nic("eth1", "10.0.1.2/24"))),
        [FIRST, SECOND],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_first_choices_from_either_end(name):
    a, b, expected = TABLES[name]
    assert rails(offer(a), offer(b)) == expected
    assert rails(offer(b), offer(a)) == sorted(pair[::-1] for pair in expected)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (v1("10.0.0.1/24"), v1("10.9.0.2/24"), "cannot be routed"),
        (v1("10.0.0.1/24"), cards("10.0.0.2/24"), "version of RoCE"),
        (cards("10.0.0.1/24"), host(iwarp("siw0", nic("eth0", "10.0.0.2/24"))), "no kind"),
        (cards("10.0.0.1/24"), cards("fd00::2/64"), "family"),
        (cards("10.0.0.1/24"), cards("10.0.0.1/24"), "both have 10.0.0.1"),
        (cards("10.0.0.1/24"), cards(""), "osd.1 has only"),
        (host(infiniband("ib", 1, 0x8001)), host(infiniband("ib", 2, 0x8002)), "partition"),
        (host(infiniband("ib", 1, 0x0001)), host(infiniband("ib", 2, 0x0001)), "full member"),
        (cards("10.0.0.1/24"), host(problems=(Reason("no_library", "gone"),)), "osd.1 has no"),
    ],
)
def test_why_there_is_no_pair(a, b, words):
    ranking = rank(offer(a, name="osd.0"), offer(b, name="osd.1"))
    assert not [path for path in ranking.paths if path.transport == "rdma"]
    assert words in ranking.reason.detail


@pytest.mark.parametrize("theirs", [[], ["rdma0"], ["vlan=200", "vlan=100"]])
def test_each_selector_gets_a_rail_on_a_shared_port(theirs):
    a, b = offer(trunk(1), "vlan=100", "vlan=200"), offer(trunk(2), *theirs)
    assert rails(a, b) == rails(a, b, "tcp") == [FIRST, SECOND]
    assert rails(b, a) == [FIRST[::-1], SECOND[::-1]]


def test_selectors_spread_over_the_peer_s_ports():
    a = host(roce("x", nic("eth0", "10.0.0.1/24")), roce("y", nic("eth1", "10.0.0.3/24")))
    b = cards("10.0.0.2/24", "10.0.0.4/24")
    assert rails(offer(a, "x", "y"), offer(b)) == [FIRST, ("10.0.0.3", "10.0.0.4")]


def test_a_partition_is_matched_by_value():
    a, b = host(infiniband("ib", 1, 0x7FFF, 0x8001)), host(infiniband("ib", 2, 0x0001, 0x7FFF))
    (path,) = rank(offer(a), offer(b)).paths
    assert (path.local.pkey, path.remote.pkey) == (0x8001, 0x0001)


def test_skipping_a_failed_pair_gives_the_next():
    paths = rank(
        offer(cards("10.0.0.1/24 fd00::1/64")), offer(cards("10.0.0.2/24 fd00::2/64"))
    ).paths
    rdma, tcp = first_choices(paths[1:])
    assert (rdma.local.address, tcp.local.address) == ("fd00::1", "10.0.0.1")


def test_a_missing_route_demotes_rdma_and_drops_tcp():
    a = routed(cards("10.0.0.1/24", "10.1.0.1/24"), Route("10.9.0.0/24", "eth1", "10.1.0.254"))
    b = routed(cards("10.9.0.2/24"), Route("0.0.0.0/0", "eth0", "10.9.0.254"))
    paths = [(path.transport, path.local.netdev) for path in rank(offer(a), offer(b)).paths]
    assert paths == [("rdma", "eth1"), ("rdma", "eth0"), ("tcp", "eth1")]


def test_an_address_that_both_hosts_have_is_dropped():
    a = host(nic("eth0", "172.17.0.9/16"), nic("docker0", "172.17.0.1/16", kind="bridge"))
    b = host(nic("docker0", "172.17.0.1/16", kind="bridge"))
    assert rank(offer(a), offer(b, "docker0")).paths == ()


def test_two_processes_on_a_host_pair_each_card_with_itself():
    made = offer(cards("10.0.0.1/24", "10.0.0.2/24", host_id="same"))
    paths = rank(made, made).paths
    assert len(paths) == 4
    assert all(path.local == path.remote for path in paths)


def test_link_local_is_used_when_asked_for_or_when_there_is_nothing_else():
    for a, b in [
        (offer(cards("")), offer(cards(""))),
        (offer(cards("10.0.0.1/24"), "gid_index=0"), offer(cards("10.0.0.2/24"))),
    ]:
        (path,) = [path for path in rank(a, b).paths if path.transport == "rdma"]
        assert (path.local.gid_index, path.remote.gid_index) == (0, 0)


def test_selectors_that_disagree_name_the_row_that_would_work():
    a, b = offer(trunk(1), "gid_index=0", name="osd.0"), offer(trunk(2), "gid_index=2")
    reason = rank(a, b).reason
    assert reason.code == "link_local"
    assert "osd.0 should use rdma0:1#2" in reason.remedy


def test_a_path_keeps_its_key_when_its_row_moves():
    before = cards("10.0.0.1/24")
    (port,) = before.ports
    rows = tuple(replace(row, index=row.index + 4) for row in port.gids)
    after = replace(before, ports=(replace(port, gids=rows),))
    old, new = (rank(offer(each), offer(cards("10.0.0.2/24"))).paths[0] for each in (before, after))
    assert old.key == new.key
    assert old != new


def test_mtu_is_agreed_and_one_way_marking_is_noticed():
    a, b = cards("10.0.0.1/24"), cards("10.0.0.2/24")
    path = rank(offer(a, "dscp=26"), offer(b, "mtu=1024")).paths[0]
    assert (path.mtu, path.warning.code) == (1024, "dscp_differs")
    assert rank(offer(a, "dscp=26"), offer(b, "traffic_class=106")).paths[0].warning is None


def test_no_pair_is_left_out_among_many_ports():
    a, b = (cards(*(f"10.0.{h}.{n}/16 fd00::{h}:{n}/64" for n in range(1, 17))) for h in (1, 2))
    paths = [path for path in rank(offer(a), offer(b)).paths if path.transport == "rdma"]
    assert len({path.key for path in paths}) == 2 * 16 * 16
    assert len(first_choices(paths)) == 16


def default(card):
    return Route("0.0.0.0/0", card, table=100)


def named(*cards):
    return host(*(roce(device, nic(netdev, address)) for device, netdev, address in cards))


def fabrics(h, *subnets):
    ports = [infiniband(f"mlx5_{n}", 10 * h + n) for n in range(len(subnets))]
    addressed = [(n, f"{subnet}.{h}/24") for n, subnet in enumerate(subnets) if subnet]
    return host(*ports, *(ipoib(f"ib{n}", 10 * h + n, address) for n, address in addressed))


def twin(h, real, tunnel):
    overlay = nic("ov0", f"10.0.{h}.1/{tunnel}", kind="vxlan")
    return host(roce("rdma0", overlay, nic("eth0", f"10.0.{h}.1/{real}")))


TWO_CARDS = cards("10.8.0.1/24", "172.16.0.1/24")
SERVER = routed(cards("10.9.0.2/24"), default("eth0"))
EVIDENCE = {  # the hosts, and the device and interface at each end of each first choice
    "a specific route at one end beats the prefix and the names": (
        routed(TWO_CARDS, default("eth0"), Route("10.9.0.0/16", "eth1")),
        SERVER,
        ["rdma1/eth1 rdma0/eth0"],
    ),
    "the longer of two routes": (
        routed(TWO_CARDS, Route("10.0.0.0/8", "eth0"), Route("10.9.0.0/16", "eth1")),
        SERVER,
        ["rdma1/eth1 rdma0/eth0"],
    ),
    "a specific route beats a family": (
        routed(cards("10.8.0.1/24", "fd01::1/64"), default("eth0"), Route("fd02::/64", "eth1")),
        routed(cards("10.9.0.2/24 fd02::2/64"), default("eth0"), Route("::/0", "eth0")),
        ["rdma1/eth1 rdma0/eth0"],
    ),
    "one wide route does not cross the rails": (
        *(
            routed(
                cards(f"10.1.{h}.1/24", f"10.2.{h}.1/24"),
                Route("10.0.0.0/8", "eth0"),
                default("eth1"),
            )
            for h in (1, 2)
        ),
        ["rdma0/eth0 rdma0/eth0", "rdma1/eth1 rdma1/eth1"],
    ),
    "the prefix beats both names": (
        cards("10.16.1.1/24", "10.32.1.1/24"),
        cards("10.32.2.1/24", "10.16.2.1/24"),
        ["rdma0/eth0 rdma1/eth1", "rdma1/eth1 rdma0/eth0"],
    ),
    "the interface's name beats the device's": (
        named(("x", "net1", "10.1.1.1/24"), ("y", "net2", "10.1.2.1/24")),
        named(("x", "net2", "10.2.1.1/24"), ("y", "net1", "10.2.2.1/24")),
        ["x/net1 y/net1", "y/net2 x/net2"],
    ),
    "close host numbers in one subnet mean nothing": (
        cards("10.0.0.1/24", "10.0.0.2/24"),
        cards("10.0.0.3/24", "10.0.0.4/24"),
        ["rdma0/eth0 rdma0/eth0", "rdma1/eth1 rdma1/eth1"],
    ),
    "ipoib subnets": (
        fabrics(1, "10.1.0", "10.2.0", "10.3.0"),
        fabrics(2, "10.3.0", "10.1.0"),
        ["mlx5_0/None mlx5_1/None", "mlx5_2/None mlx5_0/None"],
    ),
    "no ipoib is likelier than another subnet": (
        fabrics(1, "10.1.0"),
        fabrics(2, "10.2.0", None),
        ["mlx5_0/None mlx5_1/None"],
    ),
    "a tunnel in the same subnet": (twin(1, 16, 16), twin(2, 16, 16), ["rdma0/eth0 rdma0/eth0"]),
    "a tunnel that looks nearer": (twin(1, 24, 16), twin(2, 24, 16), ["rdma0/eth0 rdma0/eth0"]),
}


@pytest.mark.parametrize("name", EVIDENCE)
def test_the_first_choice_uses_the_evidence(name):
    *hosts, expected = EVIDENCE[name]
    a, b = map(offer, hosts)
    paths = rank(a, b).paths
    chosen = [(p.local, p.remote) for p in first_choices(paths) if p.transport == "rdma"]
    assert sorted(" ".join(f"{e.device}/{e.netdev}" for e in ends) for ends in chosen) == expected
    assert tuple(path.reversed() for path in rank(b, a).paths) == paths
