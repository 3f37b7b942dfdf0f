"""TCP rails on real cards, routes and netlink."""

import pytest

from . import namespaces
from .namespaces import MANAGEMENT
from .puppet import carry, pair
from .support import KIB, MIB

pytestmark = pytest.mark.netns
RAILS = ["eth1", "eth2"]
BOTH = {("tcp", "eth1"), ("tcp", "eth2")}


@pytest.fixture
def hosts():
    if not namespaces.available():
        pytest.skip("network namespaces need root, iproute2 and nftables")
    with namespaces.two_hosts() as hosts:
        for card in RAILS:  # or the processor would be the limit, and one rail enough
            hosts[0].limit(card, "500mbit")
        yield hosts


def striped(hosts, **options):
    a, b = pair(*hosts, MANAGEMENT, **{"rails": RAILS} | options)
    for end in a, b:
        end.until("tcp", "active", 2)
    return a, b


def test_rails_stripe_and_each_leaves_by_its_own_card(hosts):
    a, b = striped(hosts, b={"listen": f"{MANAGEMENT}:6800"})
    # The routing table now prefers the wrong card for both.
    hosts[0].sh("ip route add 198.51.100.2/32 dev eth0; ip route add 203.0.113.2/32 dev eth0")
    before = hosts[0].sent("eth0")
    carried = carry(a, b, [100, 4 * MIB], 16)
    assert carried.keys() == BOTH and hosts[0].sent("eth0") - before < 20 * KIB
    assert all(hosts[0].sent(card) > carried["tcp", card] > 4 * MIB for card in RAILS)


@pytest.mark.parametrize(
    ("side", "fault", "cure", "code"),
    [
        (0, "ip link set eth1 down", "ip link set eth1 up", "link_down"),
        (1, "ip link set eth1 down", "ip link set eth1 up", "link_down"),
        (1, "ip addr flush dev eth1", "ip addr add 198.51.100.2/24 dev eth1", "address_gone"),
        (0, None, None, "path_stopped"),
    ],
)
def test_a_rail_fails_under_load_and_returns(hosts, side, fault, cure, code):
    a, b = striped(hosts)
    a.pour([100, MIB, 20 * KIB])
    b.received(more=30)
    hosts[side].sh(fault) if fault else hosts[side].drop("iifname eth1")
    (down,) = a.until("tcp", "down", 1)
    assert (down.netdev, down.reason.code in (code, "silent")) == ("eth1", True)
    b.received(more=30)
    hosts[side].sh(cure) if cure else hosts[side].heal()
    a.until("tcp", "active", 2)
    total = a.stop()
    assert b.received(total=total) == total
    assert carry(a, b, [4 * MIB], 8).keys() == BOTH


def test_a_new_card_joins_and_a_shared_bridge_address_does_not(hosts):
    for host in hosts:
        host.sh("ip link add twin up type bridge; ip addr add 172.17.0.1/16 dev twin")
    hosts[1].sh("ip addr flush dev eth2")
    a, b = pair(*hosts, MANAGEMENT)
    a.until("tcp", "active", 2)
    hosts[1].sh("ip addr add 203.0.113.2/24 dev eth2")
    assert {rail.netdev for rail in b.until("tcp", "active", 3)} == {"eth0", "eth1", "eth2"}
    assert all(rail.remote != "172.17.0.1" for rail in a.rails())


def test_ipv6_rails_join_an_ipv4_listener(hosts):
    for number, host in enumerate(hosts, 1):
        host.sh(f"ip addr flush dev eth1; ip addr add 2001:db8::{number}/64 dev eth1 nodad")
    a, b = striped(hosts)
    assert {rail.remote for rail in a.rails(state="active")} == {"2001:db8::2", "203.0.113.2"}
    assert carry(a, b, [4 * MIB], 8).keys() == BOTH


def test_dscp_is_set_both_ways_and_a_difference_is_reported(hosts):
    rails = ["eth1,dscp=26", "eth2,dscp=10"]
    a, b = striped(hosts, rails=rails, b={"rails": [rails[0], "eth2"]})
    for host in hosts:
        host.drop("iifname eth1 meta l4proto tcp ip dscp != 26")
    assert carry(a, b, [4 * MIB], 8)["tcp", "eth1"] > 4 * MIB
    assert "dscp_differs" in a.log()
