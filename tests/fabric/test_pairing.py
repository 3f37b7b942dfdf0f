from dataclasses import replace

import pytest

from messenger.fabric.inventory import Route
from messenger.fabric.pairing import MAX_PATHS, first_choices, rank
from messenger.protocols.errors import Reason

from .hosts import cards, host, infiniband, iwarp, nic, offer, rails, roce, routed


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


def test_many_ports_give_a_bounded_list_that_keeps_each_rail_s_second_family():
    a, b = (cards(*(f"10.0.{h}.{n}/16 fd00::{h}:{n}/64" for n in range(1, 17))) for h in (1, 2))
    paths = [path for path in rank(offer(a), offer(b)).paths if path.transport == "rdma"]
    assert len(paths) <= MAX_PATHS
    assert len(first_choices(paths)) == 16
    assert len(first_choices(path for path in paths if path.local.family == 6)) == 16
