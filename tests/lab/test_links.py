"""RDMA links on real verbs: Soft-RoCE and siw."""

import json
import shlex
from ipaddress import IPv6Address

import pytest

from messenger.fabric.devices import read_ports
from tests.conformance import CHECKS, KIB, MIB

from . import guest, links

RAILS = list(links.RAILS)
RESTORE = {"siw": "siw siw1 eth1", "rxe": "rxe rxe2 eth2; await_gid rxe2 203.0.113.$ME"}

PYVERBS = """
import json
from pyverbs.device import Context, get_device_list

ports = {}
for device in get_device_list():
    with Context(name=device.name.decode()) as context:
        port = context.query_port(1)
        rows = [
            [row.gid_index, context.query_gid(1, row.gid_index).gid, row.gid_type, row.ndev_ifindex]
            for row in context.query_gid_table(port.gid_tbl_len)
        ]
        ports[device.name.decode()] = [port.state == 4, 128 << port.active_mtu, rows]
print(json.dumps(ports))
"""


class Pair:
    """The same job on both hosts. Each `swap` in it takes one `relay` here."""

    def __init__(self, lab, function, *args):
        self.jobs = [host.start(function, *args) for host in lab.hosts]

    def relay(self, times=1, *, meanwhile=None):
        for _ in range(times):
            try:
                values = [job.receive() for job in self.jobs]
            except AssertionError as error:
                error.add_note(f"the other end:\n{self.jobs[1].describe()}")
                raise
            if meanwhile:
                meanwhile()
            for job, value in zip(self.jobs, reversed(values), strict=True):
                job.send(value)

    def connect(self):
        self.relay(2)

    def results(self):
        return [job.result() for job in self.jobs]


@pytest.mark.parametrize("rail", RAILS)
@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_conformance(lab, rail, check):
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.conform, rail, check)
    pair.connect()
    pair.relay()
    pair.results()


@pytest.mark.parametrize("rail", RAILS)
def test_pools_change_under_load(lab, rail):
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.resize_under_load, rail)
    pair.connect()
    pair.relay()
    assert all(len(sizes) > 1 for sizes in pair.results())


def test_no_receiver_was_ever_unready(lab):
    lab.fabric("iwarp", reuse=True)
    before = lab.b.rdma_counters("rxe2"), lab.b.netdev_counters("eth2")
    pair = Pair(lab, links.conform, "rxe", "small_sends_one_way_get_their_credits_back")
    pair.relay(3)
    pair.results()
    counters = lab.b.rdma_counters("rxe2")
    assert counters["rcvd_pkts"] - before[0]["rcvd_pkts"] >= 1000
    assert lab.b.netdev_counters("eth2")["rx_bytes"] > before[1]["rx_bytes"]
    assert counters["send_rnr_err"] == counters["rcvd_rnr_err"] == 0


@pytest.mark.parametrize("rail", RAILS)
def test_forking_harms_neither_parent_nor_child(lab, rail):
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.fork_beside, rail)
    pair.relay(3)
    pair.results()


@pytest.mark.parametrize("rail", RAILS)
def test_a_loan_can_be_withdrawn_in_mid_write(lab, rail):
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.withdraw_a_loan, rail)
    pair.relay(4)
    pair.results()


def test_an_ordinary_user_holds_eight_peers_on_two_rails(lab):
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.as_ordinary_user, 8 * MIB, 8)
    pair.relay(2 * 16 + 1)
    assert pair.results() == [None, None]


def test_too_little_memlock_is_explained(lab):
    lab.fabric("iwarp", reuse=True)
    reason = lab.a.run(links.as_ordinary_user, 64 * KIB, 1)
    assert reason.code == "memlock"
    assert "is 64 KiB" in reason.detail
    assert "needs 256 KiB" in reason.detail
    assert "$ ulimit -l unlimited" in reason.remedy


@pytest.mark.parametrize("rail", RAILS)
def test_an_address_where_nobody_answers(lab, rail):
    lab.fabric("iwarp", reuse=True)
    assert lab.a.run(links.open_to_nobody, rail).code == "no_neighbour"


def ports_for_nobody():
    guest.become_nobody(8 * MIB)
    return read_ports()


def test_devices_that_open_are_listed_beside_those_that_do_not(lab):
    lab.fabric("iwarp", reuse=True)
    node = "/dev/infiniband/$(ls /sys/class/infiniband_verbs | tail -1)"
    try:
        for damage in (f"chmod 600 {node}", f"mv {node} /dev/hidden"):
            lab.a.sh(damage)
            (port,), (problem,) = lab.a.run(ports_for_nobody)
            assert (port["device"], port["transport"]) == ("siw1", "iwarp")
            assert port["ifindex"] == int(lab.a.sh("cat /sys/class/net/eth1/ifindex"))
            assert problem.code == "no_permission"
            assert "rxe2" in problem.detail
    finally:
        lab.a.sh(f"[ ! -e /dev/hidden ] || mv /dev/hidden {node}; open_nodes")


def suffer(lab, rail, fault, cure):
    pair = Pair(lab, links.suffer, rail)
    pair.connect()
    pair.relay()
    lab.a.sh(fault)
    pair.relay(meanwhile=lambda: lab.a.sh(cure))
    pair.connect()
    pair.relay()
    return [reason.code for reason in pair.results()]


@pytest.mark.parametrize("rail", RAILS)
def test_a_removal_is_let_through_and_the_device_works_when_it_returns(lab, rail):
    lab.fabric("iwarp", reuse=True)
    device = links.RAILS[rail][1]
    ours, theirs = suffer(lab, rail, f"timeout 30 rdma link delete {device}", RESTORE[rail])
    # siw closes its socket as it goes, which may be the first news. A messenger then corrects it.
    assert ours == "device_lost" or (rail, ours) == ("siw", "link_reset")
    assert theirs in ("link_reset", "retry_exceeded")


def test_an_iwarp_connection_that_is_reset_in_mid_send_is_reported_as_reset(lab):
    """siw has several ways to say so, and a race picks one. Hence the repeats."""
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.suffer_resets, count := 8)
    for _ in range(count):
        pair.connect()
        pair.relay()
        lab.a.sh("ss --kill --tcp state established dst 198.51.100.2")
    reasons = [reason for end in pair.results() for reason in end]
    assert len(reasons) == 2 * count
    assert [reason.detail for reason in reasons if reason.code != "link_reset"] == []


def test_an_iwarp_link_does_not_hold_up_the_removal_of_another_device(lab):
    lab.fabric("iwarp", reuse=True)
    pair = Pair(lab, links.idle_through_removal)
    pair.connect()
    pair.relay(meanwhile=lambda: lab.a.sh(f"timeout 30 rdma link delete rxe2; {RESTORE['rxe']}"))
    pair.relay()
    pair.results()


def test_silent_loss_runs_out_of_retries(lab):
    lab.fabric("iwarp", reuse=True)
    ours, theirs = suffer(lab, "rxe", "blackhole eth2", "heal")
    assert ours == "retry_exceeded"
    assert theirs in ("link_reset", "retry_exceeded")


def test_a_port_goes_down_and_comes_up(lab):
    lab.fabric("iwarp", reuse=True)
    cure = "ip link set eth2 up; await_gid rxe2 203.0.113.$ME; ping -c1 -w10 203.0.113.$PEER"
    ours, _ = suffer(lab, "rxe", "ip link set eth2 down", cure)
    assert ours in ("port_down", "gid_gone", "rdma_error")  # whichever news comes first


def test_an_address_goes_and_returns_in_another_row(lab):
    lab.fabric("iwarp")
    row = lab.a.sh("gid_index rxe2 203.0.113.1")
    cure = """ip addr add 198.18.9.1/24 dev eth2; await_gid rxe2 198.18.9.1
        ip addr add 203.0.113.1/24 dev eth2.200; await_gid rxe2 203.0.113.1"""
    ours, _ = suffer(lab, "rxe", "ip addr del 203.0.113.1/24 dev eth2.200", cure)
    assert ours in ("gid_gone", "rdma_error")  # a send may fail before the row goes
    assert lab.a.sh("gid_index rxe2 203.0.113.1") != row


def test_our_gid_table_agrees_with_pyverbs(lab):
    lab.fabric("vlans", reuse=True)
    outputs = lab.sh(f"/usr/bin/python3 -c {shlex.quote(PYVERBS)}")
    for host, output in zip(lab.hosts, outputs, strict=True):
        ports, problems = host.run(read_ports)
        theirs = json.loads(output)
        assert problems == []
        assert [port["device"] for port in ports] == sorted(theirs) == ["rxe1", "rxe2"]
        for port in ports:
            active, mtu, rows = theirs[port["device"]]
            assert (port["active"], port["mtu"]) == (active, mtu)
            assert len(rows) >= 2
            assert [
                (row["index"], IPv6Address(row["gid"]), row["type"], row["ifindex"])
                for row in port["gids"]
            ] == [
                (index, IPv6Address(gid), ["ib", "roce1", "roce2"][kind], ifindex)
                for index, gid, kind, ifindex in rows
            ]
