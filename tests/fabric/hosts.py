"""Inventories in a line or two, laid out as real drivers lay them out."""

import itertools
from dataclasses import replace

from messenger.fabric.inventory import GidRow, Interface, Inventory, Port, Route
from messenger.fabric.offer import make_offer
from messenger.fabric.pairing import rank
from messenger.fabric.selectors import parse_rails
from messenger.protocols.ip import parse_ip, parse_subnet
from messenger.protocols.offer import Offer
from messenger.protocols.paths import first_choices

_serial = itertools.count(1)


def nic(name, *addresses, **fields):
    """An interface. A name such as eth0.100 makes a VLAN."""
    parent, _, vlan = name.partition(".")
    if vlan:
        fields = {"kind": "vlan", "parent": parent, "vlan": int(vlan)} | fields
    return Interface(name, addresses=addresses, **fields)


def roce(device, *interfaces, types=("roce2",), **fields):
    """A port whose first rows are link-local, followed by rows for each address."""
    gids = [(f"fe80::{next(_serial) % 0xFFFF + 1:x}", interfaces[0].name)]
    for interface in interfaces:
        for ip in map(parse_ip, interface.addresses):
            gids.append((f"::ffff:{ip}" if ip.version == 4 else str(ip), interface.name))
    rows = enumerate(itertools.product(gids, types))
    table = tuple(GidRow(index, gid, kind, netdev) for index, ((gid, netdev), kind) in rows)
    return Port(device, gids=table, **fields), *interfaces


def infiniband(device, guid, *pkeys, lid=7, **fields):
    row = GidRow(0, f"fe80::2:c903:0:{guid}", "ib")
    return Port(device, link_layer="infiniband", gids=(row,), lid=lid, pkeys=pkeys, **fields)


def ipoib(name, guid, *addresses, **fields):
    mac = f"80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:{guid:02}"
    return Interface(name, "ipoib", addresses=addresses, mac=mac, **fields)


def iwarp(device, interface):
    row = GidRow(0, "5254:0:1::", "ib")
    return Port(device, transport="iwarp", gids=(row,), netdev=interface.name), interface


def host(*parts, **fields):
    parts = [item for part in parts for item in (part if isinstance(part, tuple) else [part])]
    return Inventory(
        tuple(part for part in parts if isinstance(part, Interface)),
        tuple(part for part in parts if isinstance(part, Port)),
        **fields,
    )


def cards(*addresses, **fields):
    """A host with one RoCE card for each address: rdma0 on eth0, and so on."""
    ports = (roce(f"rdma{n}", nic(f"eth{n}", *each.split())) for n, each in enumerate(addresses))
    return host(*ports, **fields)


def routed(inventory, *routes):
    """The host with its connected routes recorded, and these besides."""
    connected = (
        Route(str(parse_subnet(address)), interface.name)
        for interface in inventory.interfaces
        for address in interface.addresses
    )
    return replace(inventory, routes=(*connected, *routes))


def offer(inventory, *rails, **options):
    """The offer as the peer reads it."""
    made = make_offer(inventory, parse_rails(rails), **{"rdma": True} | options)
    return replace(Offer.from_wire(made.to_wire()), notes=made.notes)


def rails(local, remote, transport="rdma"):
    """The first choices, as pairs of addresses."""
    paths = first_choices(rank(local, remote).paths)
    return sorted((p.local.address, p.remote.address) for p in paths if p.transport == transport)
