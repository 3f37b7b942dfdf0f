"""Scanning, watching and curing real interfaces, in network namespaces of our own."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager

import pytest
import trio
import trio.testing
from click.testing import CliRunner

from messenger.cli import main
from messenger.fabric.inventory import Interface, Neighbour, Route, Rule
from messenger.fabric.scan import own_port, scan, watch

CLONE_NEWNET = 0x40000000


def sh(script):
    return subprocess.check_output(["sh", "-ec", script], text=True)


@contextmanager
def inside(name):
    """Move this thread, and so the sockets and processes that it makes, into a namespace."""

    def enter(file):
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")

    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


@pytest.fixture
def namespace():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    made = []

    def make():
        name = f"fabric-{uuid.uuid4().hex[:8]}"
        sh(f"ip netns add {name}")
        made.append(name)
        sh(f"ip -n {name} link set lo up")
        return name

    yield make
    for name in made:
        sh(f"ip netns delete {name}")


CABLE = "ip link add near type veth peer name far; ip link set near up; ip link set far up\n"


@pytest.mark.netns
def test_scan(namespace):
    with inside(namespace()):
        sh(
            CABLE
            + """
            ip link set near mtu 1400 address 02:00:00:00:00:01
            ip addr add 10.0.0.1/24 dev near
            ip addr add fd00::1/64 dev near nodad
            ip link add near.7 link near up type macvlan
            ip link add unplugged type veth peer name loose; ip link set unplugged up
            ip route add 10.9.0.0/16 table 1000 nexthop via 10.0.0.8 nexthop via 10.0.0.9
            ip rule add from 10.0.0.1 table 1000 priority 5
            ip rule add fwmark 1 table 1000 priority 6
            ip rule add uidrange 0-0 table 1000 priority 7
            ip neigh add 10.0.0.8 lladdr 02:00:00:00:00:08 dev near
            echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore
            """
        )
        found, index = scan(rdma=False), socket.if_nametoindex("near")
        assert scan(rdma=False).host_id == found.host_id
    near = found.interface("near")
    assert (near.up, near.index, near.mtu, near.mac) == (True, index, 1400, "02:00:00:00:00:01")
    assert {"10.0.0.1/24", "fd00::1/64"} <= set(near.addresses)
    assert (near.parent, near.sysctls.arp_ignore) == (None, 1)
    assert (found.card("near.7"), found.vlan("near.7")) == ("near", None)
    assert not found.interface("unplugged").up
    assert Route("10.9.0.0/16", "near", "10.0.0.9", 1000) in found.routes
    assert [rule for rule in found.rules if rule.table == 1000] == [Rule(5, 1000, 4, "10.0.0.1/32")]
    assert found.neighbours == (Neighbour("10.0.0.8", "near", "02:00:00:00:00:08"),)
    assert scan(rdma=False).host_id != found.host_id


def test_a_row_is_ours_only_if_address_and_ifindex_match():
    ours = Interface("eth0", addresses=("10.0.0.1/24",), index=2, mac="52:54:00:12:34:56")
    rows = [
        ("::ffff:10.0.0.1", 2, "eth0"),
        ("fe80::5054:ff:fe12:3456", 2, "eth0"),
        ("::ffff:10.0.0.9", 2, None),
        ("fe80::9", 2, None),
        ("::ffff:10.0.0.1", 7, None),
    ]
    port = {"device": "d", "port": 1, "link_layer": "ethernet", "transport": "ib"}
    port |= {"active": True, "mtu": 1024, "pkeys": [0xFFFF]}
    port["gids"] = [
        {"index": index, "gid": gid, "type": "roce2", "ifindex": ifindex}
        for index, (gid, ifindex, _) in enumerate(rows)
    ]
    assert [row.netdev for row in own_port(port, {2: ours}).gids] == [row[2] for row in rows]


@pytest.mark.netns
@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ("ip link set near down", True),
        ("ip link set far down", True),
        ("ip link delete near", True),
        ("ip addr add 10.0.0.1/24 dev near", False),
        ("ip route add 10.9.0.0/16 dev near", False),
        ("ip rule add from 10.0.0.1 table 7", False),
        ("ip -6 rule add from fd00::1 table 7", False),
        ("ip link set near mtu 1400", False),
    ],
)
def test_watch(namespace, change, lost):
    async def observe():
        send, receive = trio.open_memory_channel(1000)
        index = socket.if_nametoindex("near")
        with trio.fail_after(10):
            async with trio.open_nursery() as nursery:
                await nursery.start(watch, send.send_nowait)
                sh(change)
                while (event := await receive.receive()) != (index if lost else None):
                    assert event != index
                nursery.cancel_scope.cancel()

    with inside(namespace()):
        # With IPv6 off, the links make no news of their own.
        sh("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6\n" + CABLE)
        trio.run(observe)


@pytest.mark.netns
def test_watch_survives_more_news_than_its_socket_holds(namespace):
    async def observe():
        send, receive = trio.open_memory_channel(10_000)
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                await nursery.start(watch, send.send_nowait)
                sh("seq 20000 | sed 's|.*|route add 10.0.0.0/8 dev near metric &|' | ip -batch -")
                await trio.testing.wait_all_tasks_blocked(0.01)
                sh("ip link set near down")
                while await receive.receive() != socket.if_nametoindex("near"):
                    pass
                nursery.cancel_scope.cancel()

    with inside(namespace()):
        sh(CABLE)
        trio.run(observe)


def doctor():
    result = CliRunner().invoke(main, ["doctor", "--rdma", "off"], catch_exceptions=False)
    lines = map(str.strip, result.stdout.splitlines())
    return result.exit_code, [line[2:] for line in lines if line.startswith("$ ")]


def bytes_moved(netdev):
    (link,) = json.loads(sh(f"ip -json -stats link show dev {netdev}"))
    return link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"]


@pytest.mark.netns
@pytest.mark.parametrize(("net", "prefix"), [("10.0.0.", "/24"), ("fd00::", "/64 nodad")])
def test_the_printed_cure_ties_each_address_to_its_card(namespace, net, prefix):
    switch, a, b = namespace(), namespace(), namespace()
    sh(f"ip -n {switch} link add br0 up type bridge mcast_snooping 0")
    for h, name in enumerate((a, b), 1):
        with inside(name):
            sh("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter")
            for n in 1, 2:  # the dot in the name needs care in sysctl's syntax
                sh(f"""
                    ip link add nic.{n} type veth peer name port{h}{n} netns {switch}
                    ip -n {switch} link set port{h}{n} master br0 up
                    ip link set nic.{n} up
                    ip addr add {net}{h}{n}{prefix} dev nic.{n}
                """)
    size = 32768

    def second_cards_carry_it_all(patience):
        family = socket.AF_INET6 if ":" in net else socket.AF_INET
        with inside(b):
            server = socket.create_server((f"{net}22", 0), family=family)
        with server, inside(a):
            before = bytes_moved("nic.2")
            try:
                client = socket.create_connection(
                    server.getsockname()[:2], patience, (f"{net}12", 0)
                )
            except TimeoutError:
                return False
            with client, server.accept()[0] as accepted:
                for sender, receiver in (client, accepted), (accepted, client):
                    sender.sendall(bytes(size))
                    with receiver.makefile("rb") as file:
                        assert len(file.read(size)) == size
            after = bytes_moved("nic.2")
        with inside(b):
            far = bytes_moved("nic.2")
        return min(after[0] - before[0], after[1] - before[1], *far) >= size

    assert not second_cards_carry_it_all(patience=0.5)
    for name in a, b:
        with inside(name):
            status, commands = doctor()
            assert status == 1
            sh("\n".join(commands))
            assert doctor() == (0, [])
    assert second_cards_carry_it_all(patience=10)
