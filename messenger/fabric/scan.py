"""Read the live host into an `Inventory`, and notice when it changes."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

import trio

from ..protocols.errors import Reason
from ..protocols.ip import canonical, parse_ip
from .inventory import GidRow, Interface, Inventory, Neighbour, Port, Route, Rule, Sysctls

_FAMILIES: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 6}
_IFF_READY = 0x1 | 0x10000  # IFF_UP, IFF_LOWER_UP
_IFA_F_OPTIMISTIC, _IFA_F_DADFAILED, _IFA_F_TENTATIVE = 0x04, 0x08, 0x40
_NUD_VALID = 0x9E  # reachable, stale, delay, probe or permanent
_RTN_UNICAST, _RTN_REFUSING = 1, (6, 7, 8)  # blackhole, unreachable, prohibit
_LOCAL_TABLE = 255
_STACKED = {"vlan", "macvlan", "macvtap", "ipvlan", "ipvtap", "ipoib"}
_PLAIN_RULE = {"FRA_TABLE", "FRA_PRIORITY", "FRA_SRC", "FRA_DST", "FRA_PROTOCOL"}


def scan(*, rdma: bool = True) -> Inventory:
    """Blocks, so call it in a worker thread. With `rdma=False`, no device is opened."""
    from pyroute2 import IPRoute  # it takes as long to import as trio does

    ports, problems = _read_ports() if rdma else ([], [])
    with IPRoute(groups=0) as netlink:
        interfaces = _interfaces(list(netlink.get_links()), list(netlink.get_addr()))
        names = {index: interface.name for index, interface in interfaces.items()}
        routes = [route for message in netlink.route("dump") for route in _routes(message, names)]
        rules = [
            rule
            for family in _FAMILIES
            for message in netlink.get_rules(family=family)
            if (rule := _rule(message))
        ]
        neighbours = [
            Neighbour(message.get_attr("NDA_DST"), names[message["ifindex"]], mac)
            for message in netlink.get_neighbours()
            if message["family"] in _FAMILIES and message["state"] & _NUD_VALID
            if message["ifindex"] in names and (mac := message.get_attr("NDA_LLADDR"))
        ]
    return Inventory(
        tuple(interfaces.values()),
        tuple(own_port(port, interfaces) for port in ports),
        tuple(problems),
        host_id(),
        tuple(routes),
        tuple(rules),
        tuple(neighbours),
    )


def _read_ports() -> tuple[list[dict[str, Any]], list[Reason]]:
    from .devices import read_ports  # replaying a snapshot needs no native code

    return read_ports()


def _interfaces(links: list[Any], addresses: list[Any]) -> dict[int, Interface]:
    held = defaultdict(list)
    for message in addresses:
        flags = message["flags"]
        # An address cannot be bound until duplicate address detection has passed it.
        pending = flags & _IFA_F_TENTATIVE and not flags & _IFA_F_OPTIMISTIC
        if message["family"] in _FAMILIES and not (pending or flags & _IFA_F_DADFAILED):
            ip = message.get_attr("IFA_LOCAL") or message.get_attr("IFA_ADDRESS")
            if parse_ip(ip).version == _FAMILIES[message["family"]]:
                held[message["index"]].append(f"{ip}/{message['prefixlen']}")

    names = {link["index"]: link.get_attr("IFLA_IFNAME") for link in links}
    everywhere = _sysctls("all", Sysctls())
    found = {}
    for link in links:
        index = link["index"]
        info = link.get_attr("IFLA_LINKINFO")
        kind = (info and info.get_attr("IFLA_INFO_KIND")) or "ether"
        data = info.get_attr("IFLA_INFO_DATA") if kind in ("vlan", "ipoib") else None
        # A parent in another namespace has an index that means something else in ours.
        stacked = kind in _STACKED and link.get_attr("IFLA_LINK_NETNSID") is None
        parent = link.get_attr("IFLA_LINK") if stacked else None
        found[index] = Interface(
            names[index],
            kind,
            up=link["flags"] & _IFF_READY == _IFF_READY,
            addresses=tuple(held[index]),
            vlan=data.get_attr("IFLA_VLAN_ID") if data and kind == "vlan" else None,
            parent=names.get(parent) if parent != index else None,
            index=index,
            mac=link.get_attr("IFLA_ADDRESS"),
            mtu=link.get_attr("IFLA_MTU"),
            master=names.get(link.get_attr("IFLA_MASTER")),
            pkey=data.get_attr("IFLA_IPOIB_PKEY") if data and kind == "ipoib" else None,
            sysctls=_sysctls(names[index], everywhere) if everywhere and held[index] else None,
        )
    return found


def _sysctls(name: str, floor: Sysctls) -> Sysctls | None:
    """For each of these settings the kernel obeys the greater of `all` and the interface's own."""
    values = {}
    try:
        for field in fields(Sysctls):
            with open(f"/proc/sys/net/ipv4/conf/{name}/{field.name}", "rb", buffering=0) as file:
                values[field.name] = max(int(file.read(16)), getattr(floor, field.name))
    except (OSError, ValueError):
        return None
    return Sysctls(**values)


def _routes(message: Any, names: dict[int, str]) -> Iterator[Route]:
    if message["family"] not in _FAMILIES or message["type"] not in (_RTN_UNICAST, *_RTN_REFUSING):
        return
    anywhere = "0.0.0.0" if message["family"] == socket.AF_INET else "::"
    route = Route(
        f"{message.get_attr('RTA_DST') or anywhere}/{message['dst_len']}",
        table=message.get_attr("RTA_TABLE") or message["table"],
        metric=message.get_attr("RTA_PRIORITY") or 0,
    )
    if message["type"] != _RTN_UNICAST:
        yield route
    elif route.table != _LOCAL_TABLE:
        for hop in message.get_attr("RTA_MULTIPATH") or [message]:
            index = message.get_attr("RTA_OIF") if hop is message else hop["oif"]
            yield replace(route, netdev=names.get(index), gateway=hop.get_attr("RTA_GATEWAY"))


def _rule(message: Any) -> Rule | None:
    attributes = {name: value for name, value, *_ in message["attrs"]}
    # Every rule carries these two, as -1 or 0 where they are not set.
    suppress = attributes.pop("FRA_SUPPRESS_PREFIXLEN", 0xFFFFFFFF)
    conditions = any(value for name, value in attributes.items() if name not in _PLAIN_RULE)
    inverted = message["flags"] & 0x2
    if message["action"] != 1 or conditions or inverted or suppress != 0xFFFFFFFF:
        return None
    source, destination = attributes.get("FRA_SRC"), attributes.get("FRA_DST")
    return Rule(
        attributes.get("FRA_PRIORITY", 0),
        attributes.get("FRA_TABLE", message["table"]),
        _FAMILIES.get(message["family"], 0),
        source and f"{source}/{message['src_len']}",
        destination and f"{destination}/{message['dst_len']}",
    )


def own_port(port: dict[str, Any], interfaces: dict[int, Interface]) -> Port:
    """Name the netdevs of a port's rows, where they are ours.

    The kernel shows the rows of every namespace, and an ifindex is unique only within one. So a
    row is ours only if its address matches too.
    """

    def owner(row: dict[str, Any]) -> str | None:
        interface = interfaces.get(row["ifindex"])
        if interface is None:
            return None
        ours = (
            port["transport"] == "iwarp"
            or interface.prefix_of(row["gid"]) is not None
            or canonical(row["gid"]) == _default_gid(interface.mac)
        )
        return interface.name if ours else None

    beneath = interfaces.get(port.get("ifindex", 0))
    return Port(
        port["device"],
        port["port"],
        port["link_layer"],
        port["transport"],
        port["active"],
        port["mtu"],
        tuple(GidRow(row["index"], row["gid"], row["type"], owner(row)) for row in port["gids"]),
        port.get("lid"),
        tuple(port.get("pkeys", ())),
        beneath.name if beneath else None,
        port.get("siw", False),
    )


def _default_gid(mac: str | None) -> str | None:
    """The link-local GID that a port derives from its MAC, whether or not IPv6 is on."""
    if mac is None or len(mac) != 17:
        return None
    a, b, c, d, e, f = mac.split(":")
    return canonical(f"fe80::{int(a, 16) ^ 2:02x}{b}:{c}ff:fe{d}:{e}{f}")


def host_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            identity = file.read() + os.readlink("/proc/thread-self/ns/net")
    except OSError:
        return ""
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


# Links; IPv4 addresses, routes and rules; IPv6 addresses, routes and rules.
_ROUTE_GROUPS = sum(1 << (group - 1) for group in (1, 5, 7, 8, 9, 11, 19))
_NETLINK_RDMA = 20
_RDMA_GROUPS = 1 << (4 - 1)  # RDMA_NL_GROUP_NOTIFY: devices come and go, from Linux 6.12
_RTM_NEWLINK, _RTM_DELLINK = 16, 17
_HEADER = struct.Struct("=IH10x")  # struct nlmsghdr: length, type
_LINK = struct.Struct("=B3xiI4x")  # struct ifinfomsg: family, index, flags


@trio.lowlevel.enable_ki_protection
async def watch(
    changed: Callable[[int | None], None],
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Until cancelled, call `changed(ifindex)` for a link that is lost, else `changed(None)`."""
    with contextlib.ExitStack() as sockets:
        async with trio.open_nursery() as nursery:
            for protocol, groups in (
                (socket.NETLINK_ROUTE, _ROUTE_GROUPS),
                (_NETLINK_RDMA, _RDMA_GROUPS),
            ):
                # Few kernels have the second, and a sandbox may forbid both. Heartbeats still
                # find a dead rail, only later.
                with contextlib.suppress(OSError):
                    kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
                    sock = sockets.enter_context(socket.socket(socket.AF_NETLINK, kind, protocol))
                    sock.bind((0, groups))
                    nursery.start_soon(_listen, sock, changed)
            task_status.started()
            await trio.sleep_forever()


@trio.lowlevel.enable_ki_protection
async def _listen(sock: socket.socket, changed: Callable[[int | None], None]) -> None:
    while True:
        await trio.lowlevel.wait_readable(sock)
        events: dict[int | None, None] = {}
        for _ in range(64):  # one call for a burst, without starving other tasks
            try:
                data = sock.recv(65536)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                events[None] = None  # some were dropped, and a new scan will find what they said
            else:
                routing = sock.proto == socket.NETLINK_ROUTE
                events |= dict.fromkeys(_events(data) if routing else [None])
        for event in events:
            changed(event)


def _events(data: bytes) -> Iterator[int | None]:
    offset = 0
    while offset + _HEADER.size <= len(data):
        length, kind = _HEADER.unpack_from(data, offset)
        body = offset + _HEADER.size
        lost = None
        if kind in (_RTM_NEWLINK, _RTM_DELLINK) and body + _LINK.size <= len(data):
            family, index, flags = _LINK.unpack_from(data, body)
            # A bridge reports a port that leaves it as deleted, under its own family.
            gone = kind == _RTM_DELLINK and family == socket.AF_UNSPEC
            if gone or flags & _IFF_READY != _IFF_READY:
                lost = index
        yield lost
        offset += max((length + 3) & ~3, _HEADER.size)
