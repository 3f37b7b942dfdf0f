"""This host's RDMA ports and their GID tables, as libibverbs reports them."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import Any

from .._native import lib
from ..protocols.errors import Reason
from . import verbs

_NO_DEVICE = Reason(
    "no_device",
    "this host has no RDMA device",
    "If it has an RDMA card, load the card's driver and see that it is listed:\n$ rdma link",
)


def read_ports() -> tuple[list[dict[str, Any]], list[Reason]]:
    """The ports of every device that opens, and what is wrong with the rest. It blocks."""
    try:
        names = verbs.device_names()
    except verbs.VerbsError as error:
        return [], [error.reason]
    ports: list[dict[str, Any]] = []
    problems = list(verbs.unlisted_devices(names).values())
    for name in sorted(names):
        try:
            device = verbs.open_device(name)
            try:
                found = verbs.read_device(name, device)
            finally:
                lib.msgr_device_put(device)
            ports += [_describe(name, port) for port in found]
            if not found:
                problems.append(_unsupported(name))
        except verbs.VerbsError as error:
            problems.append(error.reason)
    return ports, problems if ports or problems else [_NO_DEVICE]


def _unsupported(device: str) -> Reason:
    return Reason(
        "unsupported_device",
        f"{device} has no reliable connections (RC queue pairs), as EFA and usNIC have none",
        'RDMA needs a RoCE, InfiniBand or iWARP card. Without one, use TCP: rdma="off".',
    )


def _describe(device: str, port: verbs.PortAttributes) -> dict[str, Any]:
    description = {
        "device": device,
        "port": port.number,
        "link_layer": "ethernet" if port.ethernet else "infiniband",
        "transport": "iwarp" if port.iwarp else "ib",
        "active": port.active,
        "mtu": port.mtu,
        "lid": port.lid,
        "pkeys": [pkey for pkey in port.pkeys if pkey & 0x7FFF],
        "gids": [
            {"index": row.index, "gid": _gid_text(row), "type": row.type, "ifindex": row.ifindex}
            for row in port.gids
        ],
    }
    if port.iwarp:
        description["ifindex"] = _iwarp_ifindex(port)
        description["siw"] = port.siw
    return description


def _gid_text(row: verbs.GidEntry) -> str:
    mapped = row.address.ipv4_mapped
    return str(row.address) if mapped is None else f"::ffff:{mapped}"


def _iwarp_ifindex(port: verbs.PortAttributes) -> int:
    """Older kernels tie no interface to an iWARP port's GID, but that GID begins with its MAC."""
    for row in port.gids:
        if row.ifindex:
            return row.ifindex
        mac = row.address.packed[:6].hex(":")
        # A VLAN shares the MAC of its parent, which has the lower index.
        for ifindex, name in sorted(socket.if_nameindex()):
            try:
                if Path("/sys/class/net", name, "address").read_text().strip() == mac:
                    return ifindex
            except OSError:
                continue
    return 0
