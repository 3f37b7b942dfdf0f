"""Hosts with more routes, links and neighbours than a scan reads or an offer holds."""

import json
import socket
from dataclasses import replace

import pytest
import trio
from click.testing import CliRunner
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from messenger._config.settings import Settings
from messenger._runtime.monitor import HostMonitor
from messenger._runtime.platform import Linux
from messenger.cli import main
from messenger.fabric import netlink, routing, snapshot
from messenger.fabric.forwarding import KernelLookup
from messenger.fabric.inventory import Neighbour, Route
from messenger.fabric.plan import make_plan
from messenger.fabric.scan import scan, watch
from messenger.protocols.endpoint import MAX_ROUTES, Endpoint
from messenger.protocols.ip import parse_ip
from messenger.protocols.offer import Offer
from messenger.protocols.paths import Path

from .. import namespaces
from ..puppet import pair
from ..support import rails, until
from .hosts import cards, offer, routed
from .test_live import CABLE, inside, namespace, sh  # noqa: F401

TWO_CARDS = (
    CABLE
    + """
    ip addr add 10.0.0.1/24 dev near; ip addr add fd00::1/64 dev near nodad
    ip addr add 10.0.1.1/24 dev far; ip addr add fd01::1/64 dev far nodad
    """
)


def batch(line, count):
    """A command that gives `ip` so many lines, with a number below 10000 for each &."""
    return f"seq {count} | sed 's|.*|{line}|' | ip -batch -\n"


def others(count, netdev="near"):
    return batch(f"route add 2001:db8:&::/64 dev {netdev}", count)


@pytest.fixture
def here(namespace):  # noqa: F811
    with inside(namespace()):
        sh(TWO_CARDS)
        yield


@pytest.fixture
def before_each_read(monkeypatch):
    """Callbacks, which are given the number of reads of that netlink socket so far."""
    callbacks = []

    class Observed(socket.socket):
        reads = 0

        def recv(self, *args):
            for callback in callbacks:
                callback(self.reads)
            self.reads += 1
            return super().recv(*args)

    def open_socket(protocol=socket.NETLINK_ROUTE):
        return Observed(socket.AF_NETLINK, socket.SOCK_RAW, protocol)

    monkeypatch.setattr(netlink, "open_socket", open_socket)
    return callbacks


# Offers


def crowd(netdev):
    return [Route(f"172.16.{n}.0/24", netdev) for n in range(100)]


def test_a_crowded_card_offers_its_best_route_to_each_of_the_peer_s_addresses():
    routes = Route("10.9.0.0/16", "eth0"), Route("10.9.1.0/24", "eth0"), Route("0.0.0.0/0", "eth1")
    ours = cards("10.0.0.1/24", "10.0.1.1/24", "10.0.2.1/24", "10.0.3.1/24")
    ours = routed(ours, *routes, *crowd("eth0"), *crowd("eth1"), *crowd("eth2"))
    fitted = routing.fit_routes(ours, offer(ours), offer(cards("10.9.1.2/24")))
    assert {end.netdev: end.routes for end in fitted.endpoints if end.family == 4} == {
        "eth0": ("10.9.1.0/24",),
        "eth1": ("0.0.0.0/0",),
        "eth2": (),
        "eth3": ("10.0.3.0/24",),
    }


def test_routes_to_more_addresses_than_an_offer_holds_still_lead_to_all():
    ours = routed(cards("10.0.0.1/24"), *crowd("eth0"))
    theirs = offer(cards(*(f"172.16.{n}.1/24" for n in range(20))))
    fitted = Offer.from_wire(routing.fit_routes(ours, offer(ours), theirs).to_wire())
    (routes,) = {end.routes for end in fitted.endpoints if end.family == 4}
    assert (len(routes), routes[0], routes[-1]) == (MAX_ROUTES, "172.16.0.0/24", "0.0.0.0/0")


def test_a_plan_finds_the_one_route_among_many():
    ours = cards("10.0.0.1/24", "10.0.1.1/24")
    ours = routed(ours, *crowd("eth0"), *crowd("eth1"), Route("10.9.1.2/32", "eth1"))
    theirs = routed(cards("10.9.1.2/24"), Route("0.0.0.0/0", "eth0"))
    assert [end.netdev for end, _ in make_plan(ours, (), theirs).paths] == ["eth1"]
    assert [end.netdev for _, end in make_plan(theirs, (), ours).paths] == ["eth1"]


# Scans


@pytest.mark.netns
@pytest.mark.parametrize("interruptions", [1, 1000])
def test_a_scan_survives_links_that_come_and_go(here, before_each_read, interruptions):
    sh(batch("link add v& type veth peer name w&", 40))
    sh("ip link add brief type veth peer name other; ip addr add 10.0.2.1/24 dev brief")
    expected, left = {each.name for each in scan(rdma=False).interfaces}, [None] * interruptions

    def interrupt(reads):
        if reads == 1 and left:
            left.pop()
            sh("ip link delete brief; ip link add brief type veth peer name other")
            sh("ip link set near mtu 1400")  # which has been read, so only a new dump shows it

    before_each_read.append(interrupt)
    found = scan(rdma=False)
    assert sorted(each.name for each in found.interfaces) == sorted(expected)
    assert "10.0.0.1/24" in found.interface("near").addresses
    assert snapshot.from_json(snapshot.to_json(found)) == found
    assert found.interface("near").mtu == 1400
    if interruptions == 1:
        assert found.interface("brief").index == socket.if_nametoindex("brief")


def test_links_that_another_implementation_encodes(monkeypatch):
    def link(index, name, kind, data=(), **more):
        info = [("IFLA_INFO_KIND", kind), *([("IFLA_INFO_DATA", {"attrs": data})] if data else ())]
        message = ifinfmsg()
        message["index"], message["flags"] = index, 0x10001 if index != 2 else 0x1
        message["attrs"] = [("IFLA_IFNAME", name), ("IFLA_LINKINFO", {"attrs": info})]
        message["attrs"] += [(f"IFLA_{key}", value) for key, value in more.items()]
        message.encode()
        return bytes(message.data[16:])

    links = [
        link(1, "bond0", "bond", MTU=9000),
        link(2, "eth0", "veth", MASTER=1, LINK=3),
        link(3, "bond0.300", "vlan", [("IFLA_VLAN_ID", 300)], LINK=1),
        link(4, "moved", "vlan", [("IFLA_VLAN_ID", 7)], LINK=1, LINK_NETNSID=0),
        link(5, "ib0", "ipoib", [("IFLA_IPOIB_PKEY", 0x8001)], LINK=5),
    ]
    monkeypatch.setattr(netlink, "dump", lambda kind, *_: links if kind == 18 else [])
    found = scan(rdma=False).interfaces
    assert [(i.name, i.kind, i.up, i.master, i.parent, i.vlan, i.pkey) for i in found] == [
        ("bond0", "bond", True, None, None, None, None),
        ("eth0", "veth", False, "bond0", None, None, None),
        ("bond0.300", "vlan", True, None, "bond0", 300, None),
        ("moved", "vlan", True, None, None, 7, None),
        ("ib0", "ipoib", True, None, None, None, 0x8001),
    ]
    assert found[0].mtu == 9000


@pytest.mark.netns
def test_a_scan_reads_a_bounded_part_and_a_snapshot_all(here, before_each_read):
    sh(others(9000) + batch("route add 10.8.0.0/16 dev near metric &", 1500))
    reads = []
    before_each_read.append(reads.append)
    found = scan(rdma=False)
    assert found.truncated == ("routes",) and len(found.routes) <= 2000 and max(reads) < 10
    saved = json.loads(CliRunner().invoke(main, ["snapshot"]).stdout)
    assert (saved["version"], saved.pop("truncated")) == (1, [])
    opened = snapshot.from_dict(saved)
    assert len(opened.routes) > 10500 and not opened.truncated
    assert Route("2001:db8:9000::/64", "near", metric=1024) in opened.routes


@pytest.mark.netns
@pytest.mark.parametrize(
    ("tool", "near", "far", "router", "wide", "narrow", "peer"),
    [
        ("ip", "10.0.0.1", "10.0.1.1", "10.0.0.9", "0.0.0.0/0", "10.9.0.0/16", "10.9.0.2"),
        ("ip -6", "fd00::1", "fd01::1", "fd00::9", "::/0", "fd09::/64", "fd09::2"),
    ],
)
def test_the_kernel_names_the_route_by_each_card(here, tool, near, far, router, wide, narrow, peer):
    def routes():
        host = scan(rdma=False)
        with KernelLookup() as kernel:
            found = [
                kernel.route_by(host.interface(name), parse_ip(source), parse_ip(peer))
                for name, source in (("near", near), ("far", far))
            ]
        assert all(route in host.routes for route in found if route)
        return [route and (route.destination, route.table) for route in found]

    assert routes() == [None, None]
    sh(f"{tool} route add {narrow} via {router}")
    assert routes() == [(narrow, 254), None]
    sh(f"{tool} route add {wide} dev far")
    assert routes() == [(narrow, 254), (wide, 254)]
    sh(f"{tool} route add {narrow} dev far table 1000; {tool} rule add from {far} table 1000")
    assert routes() == [(narrow, 254), (narrow, 1000)]
    sh(f"{tool} rule delete from {far} table 1000")
    sh(f"{tool} route replace {narrow} nexthop via {router} nexthop via {far[:-1]}9")
    assert routes() == [(narrow, 254), (narrow, 254)]


@pytest.mark.netns
def test_a_shared_subnet_is_judged_alike_with_few_routes_read(here):
    sh("ip addr add 10.0.0.2/24 dev far; ip addr add fd00::2/64 dev far nodad")
    sh(batch("route add 1.0.0.0/8 dev near metric &", 20) + others(20))
    faults = routing.shared_subnets(scan(rdma=False))
    assert len(faults) == 2 and routing.shared_subnets(scan(rdma=False, most=5)) == faults
    for fault in faults:
        sh("\n".join(line[2:] for line in fault.reason.remedy.splitlines() if line[0] == "$"))
    assert routing.shared_subnets(scan(rdma=False, most=5)) == []


@pytest.mark.netns
def test_a_path_s_neighbour_is_found_among_many(here):
    sh(batch("neigh add fd00::1:& lladdr 02:00:00:00:00:08 dev near", 2000))
    monitor = HostMonitor("a", Settings(), Linux(), None)
    monitor.inventory = scan(rdma=False)
    read = {each.address for each in monitor.inventory.neighbours}
    unread = min({f"fd00::1:{n}" for n in range(1, 2001)} - read)
    path = Path(Endpoint("tcp", "fd00::1", netdev="near"), Endpoint("tcp", unread))
    assert Neighbour(unread, "near", "02:00:00:00:00:08") in monitor.inventory_for(path).neighbours
    absent = replace(path, remote=Endpoint("tcp", "fd00::2:1"))
    assert monitor.inventory_for(absent) is monitor.inventory


# Announcements


@pytest.mark.netns
@pytest.mark.parametrize(
    ("change", "covered", "unknown"),
    [
        ("ip route add 10.9.0.0/16 dev near", ["10.9.0.2"], False),
        ("ip route add default dev near table 1000", ["10.9.0.2", "10.8.0.2"], False),
        ("ip route add fd09::2 dev near", ["fd09::2"], False),
        ("ip rule add oif near table 7", [], True),
        (others(2000), [], True),
    ],
)
def test_a_change_of_routes_says_whom_it_concerns(namespace, change, covered, unknown):  # noqa: F811
    async def observe():
        send, receive = trio.open_memory_channel(10)
        async with trio.open_nursery() as nursery:
            await nursery.start(watch, lambda _: None, send.send_nowait)
            sh(change)
            with trio.fail_after(10):
                changes = await receive.receive()
            nursery.cancel_scope.cancel()
        return changes

    with inside(namespace()):
        sh(CABLE)
        changes = trio.run(observe)
    peers = ["10.9.0.2", "10.8.0.2", "fd09::2", "fd09::3"]
    assert ([ip for ip in peers if changes.cover([ip])], changes.unknown) == (covered, unknown)


async def carried_by(puppet, *netdevs):
    def active():
        return sorted(rail.netdev for rail in rails(puppet.connection, "tcp", "active"))

    await until(puppet.connection, lambda: active() == list(netdevs))


@pytest.mark.netns
@pytest.mark.parametrize(("side", "count"), [(0, 1500), (1, 1500), (0, 100)])
def test_rails_follow_the_one_route_among_many(side, count):
    if not namespaces.available():
        pytest.skip("network namespaces need root, iproute2 and nftables")
    with namespaces.two_hosts() as hosts:
        for host, ours, theirs in zip(hosts, (1, 2), (2, 1), strict=True):
            for card in 1, 2:
                host.sh(f"ip addr flush dev eth{card}")
                host.sh(f"ip addr add 10.{card}.{ours}.1/24 dev eth{card}")
            host.sh(f"ip route add 10.1.{theirs}.1 dev eth1")
        large, other = hosts[side], hosts[1 - side]
        for card in "eth2", "eth1":  # replies leave by the first
            route = f"route append 172.$((n / 250 + 16)).$((n % 250)).0/24 dev {card}"
            large.sh(f"for n in $(seq {count}); do echo {route}; done | ip -batch -")
        other.sh(f"ip route add 10.2.{side + 1}.1 dev eth2")
        a, b = pair(*hosts, namespaces.MANAGEMENT, rails=["eth1", "eth2"])
        for end in a, b:
            end.apply(carried_by, "eth1")
            assert "eth2" not in {rail.netdev for rail in end.rails()}
        large.sh(f"ip route add 10.2.{2 - side}.1 dev eth2")
        a.apply(carried_by, "eth1", "eth2")
        # The peer moves to an address that the large host has long had a route to.
        other.sh("ip addr flush dev eth2")
        a.apply(carried_by, "eth1")
        other.sh(f"ip addr add 172.16.7.1/24 dev eth2; ip route add 10.2.{side + 1}.1 dev eth2")
        a.apply(carried_by, "eth1", "eth2")
