"""Where an endpoint stands in its port's tables just now. Indices move, so none is stored."""

from __future__ import annotations

import errno
import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from ...fabric.verbs import PortAttributes
from ...protocols.endpoint import Endpoint
from ...protocols.errors import Reason
from ..link import LinkError
from . import _reasons

FULL_MEMBER = 0x8000
PARTITION = 0x7FFF
_LAST_GID_INDEX = 255  # sgid_index has 8 bits, while Soft-RoCE's table has 1024 rows


@dataclass(frozen=True, slots=True)
class Source:
    """A queue pair works only while all of this stays as it was when it was connected."""

    ifindex: int
    gid_index: int = 0
    lid: int = 0
    pkey_index: int = 0
    pkey: int = 0


def gid_of(endpoint: Endpoint) -> IPv6Address:
    try:
        address = ip_address(endpoint.address.partition("%")[0])
    except ValueError as error:
        raise LinkError(Reason("rdma_error", f"{endpoint.address!r:.80} is not a GID")) from error
    return IPv6Address(f"::ffff:{address}") if isinstance(address, IPv4Address) else address


def find_port(ports: list[PortAttributes], local: Endpoint) -> PortAttributes:
    for port in ports:
        if port.number == local.port and port.iwarp == (local.kind == "iwarp"):
            return port
    raise LinkError(Reason("no_device", f"{local.device} has no {local.kind} port {local.port}"))


def locate(port: PortAttributes, local: Endpoint, remote: Endpoint) -> Source:
    if not port.active or not (port.ethernet or port.lid):
        raise LinkError(_reasons.port_down(local))
    try:
        ifindex = socket.if_nametoindex(local.netdev) if port.ethernet and local.netdev else 0
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # it needs a socket to ask
            raise LinkError(Reason("no_descriptors", str(error), "Raise ulimit -n.")) from None
        raise LinkError(_reasons.gid_gone(local)) from None
    if port.iwarp:
        return Source(ifindex)
    gid_index = _gid_index(port, local, ifindex)
    if port.ethernet:
        return Source(ifindex, gid_index)
    pkey_index = _pkey_index(port, local, remote)
    return Source(ifindex, gid_index, port.lid, pkey_index, port.pkeys[pkey_index])


def _gid_index(port: PortAttributes, local: Endpoint, ifindex: int) -> int:
    wanted = gid_of(local), local.kind
    for row in port.gids:
        if (row.address, row.type) == wanted and ifindex in (0, row.ifindex):
            if row.index > _LAST_GID_INDEX:
                detail = f"{local.address} is row {row.index} of {local.device}, too far for verbs"
                raise LinkError(Reason("rdma_error", detail, "Give the card fewer addresses."))
            return row.index
    raise LinkError(_reasons.gid_gone(local))


def _pkey_index(port: PortAttributes, local: Endpoint, remote: Endpoint) -> int:
    """A table may hold a partition twice, and then full membership is the better."""
    partitions = [pkey & PARTITION for pkey in port.pkeys if pkey & PARTITION]
    default = PARTITION if PARTITION in partitions or not partitions else partitions[0]
    wanted = (local.pkey or remote.pkey or default) & PARTITION
    for pkey in (wanted | FULL_MEMBER, wanted):
        if wanted and pkey in port.pkeys:
            return port.pkeys.index(pkey)
    detail = f"{local.device}:{local.port} has no P_Key {wanted | FULL_MEMBER:#06x}"
    raise LinkError(_reasons.no_partition(detail))
