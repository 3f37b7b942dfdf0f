"""Whole messengers on real verbs."""

import json

import pytest

from ..puppet import PORT, Raised, carry, pair
from ..support import KIB, MIB, SECRET

MANAGEMENT = "192.0.2.2"
VLANS = ["vlan=100", "vlan=200"]
AWAIT_MEMBERS = "while grep -q 'MII Status: down' /proc/net/bonding/bond0; do sleep 0.1; done"
MIXED = [0, 100, 4 * MIB, 5000, 70 * KIB]


def command(host, *arguments):
    job = host.cli(*arguments)
    return job.result(), job.stdout


def serve(host, *arguments):
    host.cli("serve", "--listen", f"0.0.0.0:{PORT}", "--insecure", *arguments).wait_for_output(
        "6800"
    )


def test_one_channel_spans_two_vlans(lab):
    lab.fabric("vlans", reuse=True)
    a, b = pair(lab.a, lab.b, MANAGEMENT, rails=VLANS)
    ours, theirs = (end.until("rdma", "active", 2) for end in (a, b))
    assert {(r.device, r.vlan, r.roce, r.mtu) for r in ours} == {
        ("rxe1", 100, 2, 4096),
        ("rxe2", 200, 2, 4096),
    }
    for host, rails in (lab.a, ours), (lab.b, theirs):
        for rail in rails:
            assert rail.gid_index == int(host.sh(f"gid_index {rail.device} {rail.local}")) > 0

    def counters():
        packets = [lab.b.rdma_counters(device)["rcvd_pkts"] for device in ("rxe1", "rxe2")]
        return *packets, lab.b.netdev_counters("eth0")["rx_bytes"]

    before = counters()
    assert carry(a, b, MIXED, 30).keys() == {("rdma", "eth1.100"), ("rdma", "eth2.200")}
    first, second, management = (now - then for now, then in zip(counters(), before, strict=True))
    assert min(first, second) * 4096 > 4 * MIB and management < 20 * KIB
    a.close()
    b.close()


def test_a_bond_carries_rdma_and_survives_the_loss_of_either_member(lab):
    lab.fabric("bond")
    a, b = pair(lab.a, lab.b, MANAGEMENT, rails=["bond0"], window=4 * MIB)
    for end in a, b:
        end.until("rdma", "active", 1)
    a.pour([100, MIB, 70 * KIB])
    for member in "eth1", "eth2":
        lab.sh(f"ip link set {member} down")  # at both ends, since these cables carry no signal
        b.received(more=12)
        lab.sh(f"ip link set {member} up; {AWAIT_MEMBERS}")
    total = a.stop()
    assert b.received(total=total) == total
    assert carry(a, b, MIXED, 5).keys() == {("rdma", "bond0")}
    assert [host.sh("rdma resource show qp").count("type RC") for host in lab.hosts] == [2, 2]
    assert [len(end.rails("rdma", "active")) for end in (a, b)] == [1, 1]
    assert not any("is down" in end.log() for end in (a, b))


def test_rdma_on_one_host_only(lab):
    lab.fabric("vlans")
    lab.b.sh("rdma link delete rxe1; rdma link delete rxe2")
    a, b = pair(lab.a, lab.b, MANAGEMENT, rails=VLANS)
    for end in a, b:
        rails = end.until("tcp", "active", 2)
        assert {(rail.vlan, rail.reason.code) for rail in rails} == {
            (100, "no_device"),
            (200, "no_device"),
        }
        assert all("b has no RDMA" in rail.reason.detail for rail in rails)
    assert carry(a, b, MIXED, 10).keys() == {("tcp", "eth1.100"), ("tcp", "eth2.200")}


@pytest.mark.parametrize("options", [{}, {"secret": SECRET}], ids=["plain", "encrypted"])
def test_rdma_then_tcp_then_rdma_in_one_transfer(lab, options):
    lab.fabric("vlans")
    a, b = pair(lab.a, lab.b, MANAGEMENT, rails=VLANS, window=4 * MIB, **options)

    def moving():
        """Which transports carry the next few messages."""
        b.received(more=12)  # past whatever was in flight
        before = a.rails()
        b.received(more=12)
        return {
            new.transport
            for old, new in zip(before, a.rails(), strict=False)
            if new.bytes_sent > old.bytes_sent
        }

    (index,) = [rail.gid_index for rail in a.until("rdma", "active", 2) if rail.vlan == 100]
    a.pour([100, MIB, 70 * KIB])
    assert moving() == {"rdma"}
    lab.a.sh("ip link set eth1 down")
    assert a.until_reason("rdma", "link_down").vlan == 100
    assert moving() == {"rdma"}
    lab.sh("block_roce")
    a.until("rdma", "active", 0)
    assert moving() == {"tcp"}
    lab.a.sh("""ip addr del 198.51.100.1/24 dev eth1.100; ip link set eth1 up
        for n in 1 2 3 4; do ip addr add 198.19.$n.1/24 dev eth1; done; await_gid rxe1 198.19.4.1
        ip addr add 198.51.100.1/24 dev eth1.100""")
    lab.sh("heal")
    (back,) = [rail for rail in a.until("rdma", "active", 2) if rail.vlan == 100]
    assert back.gid_index == int(lab.a.sh("gid_index rxe1 198.51.100.1")) != index
    assert moving() == {"rdma"}
    total = a.stop()
    assert b.received(total=total) == total


def test_routed_vlans(lab):
    lab.fabric("routed", reuse=True)
    a, b = pair(lab.a, lab.b, "203.0.113.2")
    (rail,) = a.until("rdma", "active", 1)
    assert (rail.vlan, b.until("rdma", "active", 1)[0].vlan) == (100, 200)
    assert carry(a, b, MIXED, 5).keys() == {("rdma", "eth1.100")}


def test_the_commands_find_nothing_wrong_with_a_healthy_fabric(lab):
    lab.fabric("routed", reuse=True)
    serve(lab.b)
    assert command(lab.a, "doctor", f"203.0.113.2:{PORT}", "--insecure")[0] == 0
    status, output = command(lab.a, "ping", f"203.0.113.2:{PORT}", "--insecure", "--json")
    active = [rail for rail in json.loads(output)["rails"] if rail["state"] == "active"]
    assert (status, [(rail["transport"], rail["vlan"]) for rail in active]) == (0, [("rdma", 100)])
    assert "eth1.100" in command(lab.a, "gids")[1]
    status, output = command(
        lab.a, "doctor", f"203.0.113.2:{PORT}", "--insecure", "--rail", "gid_index=0"
    )
    assert status == 1 and "link-local" in output


@pytest.mark.parametrize("forced", ["a", "ab"])
def test_a_forced_link_local_gid_is_explained(lab, forced):
    lab.fabric("routed", reuse=True)
    a, b = pair(lab.a, lab.b, "203.0.113.2", **{end: {"rails": ["gid_index=0"]} for end in forced})
    index = int(lab.a.sh("gid_index rxe1 198.51.100.1"))
    for end in a, b:
        reason = end.until_reason("tcp", "link_local").reason
        assert "link-local" in reason.detail and f"rxe1:1#{index}" in reason.remedy
    assert {transport for transport, _ in carry(a, b, [100], 1)} == {"tcp"}


def test_the_mtu_steps_down_behind_a_small_router(lab):
    lab.fabric("routed")
    lab.b.sh("ip -n switch link set port1.200 mtu 1500; ip -n switch link set eth1.100 mtu 1500")
    a, b = pair(lab.a, lab.b, MANAGEMENT)
    for end in a, b:
        (rail,) = end.until("rdma", "active", 1)
        assert (rail.mtu, rail.reason.code) == (1024, "mtu_reduced")
    assert carry(a, b, [MIB], 2).keys() == {("rdma", "eth1.100")}


def test_dscp_is_on_the_wire_and_unequal_mtus_agree(lab):
    lab.fabric("vlans")
    lab.sh("""nft 'add table ip marks; add chain ip marks in { type filter hook input priority 0; }
        add rule ip marks in iifname "eth1.100" meta l4proto udp ip dscp != 26 drop'""")
    a, b = pair(
        lab.a,
        lab.b,
        MANAGEMENT,
        a={"rails": ["vlan=100,dscp=26,mtu=2048"]},
        b={"rails": ["vlan=100,dscp=26"]},
    )
    assert [end.until("rdma", "active", 1)[0].mtu for end in (a, b)] == [2048, 2048]
    assert carry(a, b, [MIB], 2).keys() == {("rdma", "eth1.100")}


def test_only_an_ipv6_gid_passes(lab):
    lab.fabric("ipv6-only", reuse=True)
    a, b = pair(lab.a, lab.b, "198.51.100.2")
    assert a.until("rdma", "active", 1)[0].local == "2001:db8:1::1"
    assert b.until_reason("rdma", "roce_filtered").local == "198.51.100.2"
    assert carry(a, b, MIXED, 5).keys() == {("rdma", "eth1")}


def test_bench_obeys_a_gid_index(lab):
    lab.fabric("ipv6-only", reuse=True)
    serve(lab.b)
    for address, transport in ("2001:db8:1::1", "rdma"), ("198.51.100.1", "tcp"):
        index = int(lab.a.sh(f"gid_index rxe1 {address}"))
        status, output = command(
            lab.a,
            "bench",
            f"198.51.100.2:{PORT}",
            "--rail",
            f"gid_index={index}",
            "--insecure",
            "--seconds",
            1,
            "--json",
        )
        report = json.loads(output)
        assert status == 0 and report["mb_per_s"] > 0
        assert {r["gid_index"] for r in report["rails"] if r["transport"] == "rdma"} == {index}
        assert {r["transport"] for r in report["rails"] if r["state"] == "active"} == {transport}


def test_two_cards_in_one_subnet_are_explained_and_cured(lab):
    lab.fabric("one-subnet")
    a, b = pair(lab.a, lab.b, "198.51.100.21")
    (working,) = a.until("rdma", "active", 1)
    for end in a, b:
        assert "shares its subnet" in end.until_reason("rdma", "shared_subnet").reason.detail
    assert carry(a, b, MIXED, 5).keys() == {("rdma", working.netdev)}

    for host in lab.hosts:
        status, output = command(host, "doctor")
        lines = [line.strip()[2:] for line in output.splitlines() if line.strip().startswith("$ ")]
        assert status == 1
        assert all(
            any(line.startswith(word) for line in lines)
            for word in ("ip rule", "ip route", "sysctl")
        )
        host.sh("\n".join(lines))
    assert [command(host, "doctor")[0] for host in lab.hosts] == [0, 0]
    a.until("rdma", "active", 2)
    before = [lab.a.netdev_counters(card)["tx_bytes"] for card in ("eth1", "eth2")]
    carried = carry(a, b, [4 * MIB], 6)
    for card, then in zip(("eth1", "eth2"), before, strict=True):
        assert lab.a.netdev_counters(card)["tx_bytes"] - then >= carried["rdma", card] > MIB


def test_iwarp_and_roce_share_a_channel_and_devices_come_and_go(lab):
    lab.fabric("iwarp")
    a, b = pair(lab.a, lab.b, MANAGEMENT, window=4 * MIB)
    assert {(r.device, r.roce) for r in a.until("rdma", "active", 2)} == {
        ("siw1", None),
        ("rxe2", 2),
    }
    both = {("rdma", "eth1"), ("rdma", "eth2.200")}
    assert carry(a, b, [100, MIB], 24).keys() == both
    a.pour([100, MIB, 70 * KIB])
    for host, device, card in (lab.a, "siw1", "eth1"), (lab.b, "rxe2", "eth2"):
        b.received(more=6)
        host.sh(f"timeout 10 rdma link delete {device}")
        assert (a if host is lab.a else b).until_reason("rdma", "device_lost").device == device
        a.until("rdma", "active", 1)
        b.received(more=6)
        host.sh(f"{device[:3]} {device} {card}")
        a.until("rdma", "active", 2)
    total = a.stop()
    assert b.received(total=total) == total
    assert carry(a, b, [100, MIB], 24).keys() == both


def test_require_fails_with_the_cause(lab):
    lab.fabric("ipv6-only", reuse=True)
    with pytest.raises(Raised, match=r"RDMA is required.*4791"):
        pair(
            lab.a,
            lab.b,
            MANAGEMENT,
            a={"rdma": "require", "rails": ["family=4"], "connect_timeout": 8},
        )
