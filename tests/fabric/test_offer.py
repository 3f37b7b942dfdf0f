from dataclasses import replace

import pytest

from messenger._errors import ConfigError
from messenger.fabric.inventory import GidRow, Port
from messenger.fabric.offer import (
    addressed_ports,
    check_selectors,
    loopback_reason,
)
from messenger.fabric.plan import make_plan
from messenger.fabric.selectors import parse_rails
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.offer import MAX_ENDPOINTS, Offer

from .hosts import cards, host, infiniband, ipoib, nic, offer, roce

NO_LIBRARY = Reason("no_library", "libibverbs is not installed")
SERVER = host(
    nic("lo", "127.0.0.1/8"),
    nic("eno1", "192.0.2.1/24", "fe80::1/64"),
    nic("docker0", "172.17.0.1/16", kind="bridge"),
    roce("rdma0", nic("eth0"), nic("eth0.100", "10.0.0.1/24")),
    roce("rdma1", nic("eth1"), nic("eth1.200", "10.0.1.1/24")),
)
LAPTOP = replace(SERVER, ports=(), problems=(NO_LIBRARY,))


def netdevs(made, transport):
    return [end.netdev for end in made.endpoints if end.transport == transport and not end.reserve]


def warnings(inventory, *rails, rdma="prefer"):
    return [reason.code for reason in check_selectors(inventory, parse_rails(rails), rdma=rdma)]


@pytest.mark.parametrize(
    ("rails", "options", "rdma", "tcp", "code"),
    [
        ([], {}, "eth0.100 eth1.200", "eth0.100 eth1.200 eno1", None),
        ([], {"bound": "10.0.1.1"}, "eth1.200", "eth1.200", None),
        ([], {"bound": "192.0.2.1"}, "", "eno1", "listen_address"),
        ([], {"bound": "127.0.0.1"}, "", "", "loopback"),
        ([], {"rdma": False}, "", "eth0.100 eth1.200 eno1", "rdma_off"),
        (["vlan=100"], {"bound": "192.0.2.1"}, "eth0.100", "eth0.100", None),
        (["rdma1"], {"rdma": False}, "", "eth1.200", "rdma_off"),
        (["rdma1,transport=tcp"], {}, "", "eth1.200", "rdma_off"),
        (["rdma1,transport=rdma"], {}, "eth1.200", "", None),
        (["eno1"], {}, "", "eno1", "no_rdma_behind"),
        (["docker0"], {}, "", "docker0", "no_rdma_behind"),
        (["eth0"], {}, "", "", "no_address"),
        ([], {"narrow": parse_rails(["vlan=200"])}, "eth1.200", "eth1.200", None),
        (["rdma0", "rdma1"], {"narrow": parse_rails(["vlan=200"])}, "eth1.200", "eth1.200", None),
        (["rdma0"], {"narrow": parse_rails(["vlan=200"])}, "", "", "no_match"),
    ],
)
def test_which_cards_are_offered(rails, options, rdma, tcp, code):
    made = offer(SERVER, *rails, **options)
    assert (netdevs(made, "rdma"), netdevs(made, "tcp")) == (rdma.split(), tcp.split())
    assert (made.reason and made.reason.code) == code


def test_settings_reach_both_transports_and_never_raise_the_mtu():
    inventory = host(roce("rdma0", nic("eth0", "10.0.0.1/24", mtu=9000), mtu=2048))
    rdma, tcp = offer(inventory, "family=4,dscp=26,sl=3,mtu=1024").endpoints
    assert (rdma.mtu, rdma.traffic_class, rdma.sl) == (1024, 104, 3)
    assert (tcp.mtu, tcp.traffic_class) == (9000, 104)
    assert offer(inventory, "family=4,mtu=4096").endpoints[0].mtu == 2048


@pytest.mark.parametrize(
    ("netdev", "offered"), [(9000, 4096), (4192, 4096), (4191, 2048), (1500, 1024), (68, 256)]
)
def test_roce_offers_no_more_than_its_vlan_carries(netdev, offered):
    vlan = nic("eth0.100", "10.0.0.1/24", mtu=netdev)
    inventory = host(roce("rdma0", nic("eth0", mtu=9000), vlan))
    assert offer(inventory, "vlan=100,family=4").endpoints[0].mtu == offered


def test_a_port_that_lost_its_address_waits_for_it():
    bare = cards("")
    assert netdevs(offer(bare), "rdma") == ["eth0"]
    waiting = offer(bare, addressed=addressed_ports(cards("10.0.0.1/24")))
    assert (netdevs(waiting, "rdma"), waiting.reason.code) == ([], "no_address")


def test_an_address_whose_row_is_late_is_waited_for():
    port, _ = roce("rdma0", nic("eth0"))
    assert offer(host(port, nic("eth0", "10.0.0.1/24"))).reason.code == "no_address"


def test_a_vlan_is_known_by_its_id_not_its_name():
    inventory = host(
        roce(
            "rdma0",
            nic("eth0"),
            nic("eth0.100", "10.0.7.1/24", vlan=7),
            nic("storage", kind="vlan", vlan=100, parent="eth0"),
            nic("pod", "10.0.0.1/24", kind="macvlan", parent="storage"),
        )
    )
    assert netdevs(offer(inventory, "vlan=100"), "rdma") == ["pod"]


@pytest.mark.parametrize(
    ("port", "code"),
    [
        (Port("rdma0", active=False), "port_down"),
        (
            Port("rdma0", gids=(GidRow(300, "::ffff:10.0.0.1", "roce2", "eth0"),)),
            "gid_index_too_high",
        ),
        (Port("rdma0", gids=(GidRow(3, "::ffff:10.0.0.9", "roce2", "eth0"),)), "foreign_gid"),
        (Port("rdma0", gids=(GidRow(0, "::", "roce2", "eth0"),)), "no_address"),
        (infiniband("rdma0", 1, lid=0), "port_down"),
    ],
)
def test_rows_that_cannot_work_are_not_offered(port, code):
    made = offer(host(port, nic("eth0", "10.0.0.1/24")))
    assert (netdevs(made, "rdma"), made.reason.code) == ([], code)


@pytest.mark.parametrize("rail", ["ib0.8001", "10.1.0.0/24", "pkey=1"])
def test_ipoib_names_its_port_and_partition(rail):
    inventory = host(
        infiniband("rdma0", 1, 0xFFFF, 0x8001),
        infiniband("rdma1", 2, 0xFFFF),
        ipoib("ib0", 1, "10.0.0.1/24", pkey=0xFFFF),
        ipoib("ib0.8001", 1, "10.1.0.1/24", pkey=0x8001, parent="ib0"),
    )
    rdma, tcp = offer(inventory, rail).endpoints
    assert (rdma.device, rdma.pkey, tcp.netdev) == ("rdma0", 0x8001, "ib0.8001")


def test_a_soft_device_on_loopback_offers_nothing_that_a_peer_would_refuse():
    made = offer(host(roce("rxe0", nic("lo", "127.0.0.1/8", "239.0.0.1/32"))))
    assert netdevs(made, "rdma") == netdevs(made, "tcp") == []


def test_a_huge_table_is_cut_fairly():
    crowded = nic("eth0", *(f"10.0.{n}.1/24" for n in range(200)))
    made = offer(host(roce("rdma0", crowded), roce("rdma1", nic("eth1", "10.1.0.1/24"))))
    assert len(made.endpoints) == MAX_ENDPOINTS
    assert "eth1" in netdevs(made, "rdma")


def trunks(h, subnet_of):
    """Sixteen cards with twenty VLANs each, which make 992 endpoints."""

    def card(n):
        vlans = (nic(f"eth{n}.{v}", f"{subnet_of(v)}.{n}.{h}/24") for v in range(1, 21))
        return roce(f"mlx5_{n}", nic(f"eth{n}"), *vlans, types=("roce1", "roce2"))

    return host(*map(card, range(16)))


def test_hosts_with_too_many_rows_offer_those_that_they_have_in_common():
    a, b = trunks(1, lambda v: f"10.{v}"), trunks(2, lambda v: f"{10 if v == 20 else 11}.{v}")
    assert [note.code for note in offer(a).notes] == ["too_many_rows"]
    assert not [end for end in offer(a).endpoints if end.vlan == 20]
    assert "10.20.15.1" in offer(a).more
    chosen = make_plan(a, (), b).paths
    assert [(ours.vlan, theirs.vlan, ours.roce) for ours, theirs in chosen] == [(20, 20, 2)] * 16


@pytest.mark.parametrize(
    ("rail", "advice"),
    [
        ("vlan=300", "vlan=100"),
        ("rdma0,vlan=200", "10.0.1.1"),
        ("rmda0", "Did you mean 'rdma0'"),
        ("device=eno1", "netdev=eno1"),
        ("gid=192.0.2.1", "10.0.0.1"),
    ],
)
def test_a_selector_that_matches_nothing_shows_what_exists(rail, advice):
    with pytest.raises(ConfigError, match=advice):
        warnings(SERVER, rail)


def test_a_selector_with_no_rdma_behind_it_warns():
    assert warnings(SERVER, "vlan=100", "eno1") == ["no_rdma_behind"]
    assert [note.code for note in offer(SERVER, "vlan=100", "eno1").notes] == ["no_rdma_behind"]
    assert warnings(SERVER, "eno1,transport=tcp") == warnings(SERVER, "eno1", rdma="off") == []


def test_a_link_that_is_down_at_open_only_warns():
    inventory = host(Port("rdma0", active=False), nic("eth0.100", "10.0.0.1/24", up=False))
    assert warnings(inventory, "vlan=100,roce=2", "rdma0") == ["link_down", "port_down"]


def test_one_configuration_serves_a_mixed_fleet():
    rails = "vlan=100,roce=2", "mlx5_0:1", "vlan=999"
    assert warnings(LAPTOP, *rails) == ["no_library"] * 3
    assert netdevs(offer(LAPTOP, *rails), "tcp") == ["eth0.100"]
    with pytest.raises(ConfigError, match="libibverbs"):
        warnings(LAPTOP, rdma="require")
    with pytest.raises(ConfigError, match="vlan=999"):
        warnings(LAPTOP, "vlan=999", rdma="off")


def test_loopback_reason():
    assert loopback_reason(LAPTOP.problems) == NO_LIBRARY
    assert loopback_reason(()).code == "loopback"


@pytest.mark.parametrize(
    "damage",
    [
        {"address": "127.0.0.1"},
        {"address": "ff02::1"},
        {"address": "example.org"},
        {"prefix": 33},
        {"mtu": 1500},
        {"port": True},
        {"sl": 16},
        {"lid": -1},
        {"device": None},
        {"routes": ["nowhere"]},
        {"rivals": ["eth"] * 100},
    ],
)
def test_a_peer_s_bad_endpoint_is_refused(damage):
    wire = offer(SERVER, "family=4").to_wire()
    wire["endpoints"][0] |= damage
    with pytest.raises(ProtocolError):
        Offer.from_wire(wire)


def test_a_newer_peer_is_understood_and_its_text_made_safe():
    wire = offer(SERVER).to_wire() | {"novel": 1, "name": "osd\x1b[2J", "notes": 5}
    wire["endpoints"] = [wire["endpoints"][1] | {"novel": 1}, {"kind": "novel"}]
    read = Offer.from_wire(wire)
    assert read.endpoints == offer(SERVER).endpoints[1:2]
    assert read.name == "osd\\x1b[2J"
