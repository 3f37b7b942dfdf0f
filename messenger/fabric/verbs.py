"""Reading RDMA devices, for both the fabric's inventory and the transport. All of it blocks."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any

from .._errors import Explained
from .._native import ffi, lib
from ..protocols.errors import Reason

_GID_TYPES = {lib.MSGR_GID_IB: "ib", lib.MSGR_GID_ROCE1: "roce1", lib.MSGR_GID_ROCE2: "roce2"}
_NODES = Path("/dev/infiniband")


class VerbsError(Explained):
    """The library or a device cannot be used."""


@dataclass(frozen=True, slots=True)
class GidEntry:
    index: int
    address: IPv6Address
    type: str
    ifindex: int


@dataclass(frozen=True, slots=True)
class PortAttributes:
    number: int
    iwarp: bool
    siw: bool
    ethernet: bool
    active: bool
    grh_required: bool
    lid: int
    mtu: int
    max_message: int
    pkeys: tuple[int, ...]
    """By index, with the empty entries."""
    gids: tuple[GidEntry, ...]


def text(string: Any) -> str:
    return os.fsdecode(ffi.string(string))


def describe(error: int) -> str:
    """A negative errno, as a name and words."""
    return f"{errno.errorcode.get(-error, -error)} ({os.strerror(-error)})"


def device_names() -> list[str]:
    """The devices that libibverbs can drive."""
    if problem := lib.msgr_verbs_load():
        raise VerbsError(
            Reason(
                "no_library",
                f"libibverbs cannot be loaded: {text(problem)}",
                "Install rdma-core. On Debian and Ubuntu:\n"
                "$ apt install libibverbs1 ibverbs-providers librdmacm1",
            )
        )
    names = ffi.new("struct msgr_name[]", 0)
    while (count := lib.msgr_device_names(names, len(names))) > len(names):
        names = ffi.new("struct msgr_name[]", count)
    # ENOSYS is a kernel with no RDMA.
    if count < 0 and count != -errno.ENOSYS:
        detail = f"RDMA devices cannot be listed: {describe(count)}"
        if -count in (errno.EPERM, errno.EACCES):
            raise VerbsError(no_permission(detail))
        raise VerbsError(Reason("rdma_error", detail))
    return [text(names[index].text) for index in range(count)]


def sysfs() -> Path:
    """Where libibverbs finds sysfs, once `device_names` has loaded it."""
    return Path(text(lib.msgr_verbs_sysfs()))


def unlisted_devices(listed: list[str]) -> dict[str, Reason]:
    """The devices that the kernel has and libibverbs passes over in silence, and why."""
    classes = sysfs() / "class"
    nodes = {}
    for path in classes.glob("infiniband_verbs/uverbs*/ibdev"):
        try:
            nodes[path.read_text().strip()] = _NODES / path.parent.name
        except OSError:
            continue  # it is being removed
    names = sorted(path.name for path in classes.glob("infiniband/*"))
    return {name: _why_unlisted(name, nodes.get(name)) for name in names if name not in listed}


def _why_unlisted(name: str, node: Path | None) -> Reason:
    if node is None:
        return Reason(
            "no_device",
            f"the kernel does not offer {name} to programs",
            "Load the module for verbs:\n$ modprobe ib_uverbs",
        )
    if not node.exists():
        return no_permission(f"{node}, the device node of {name}, is missing")
    return Reason(
        "no_provider",
        f"libibverbs has no provider for {name}",
        "Install the providers. On Debian and Ubuntu:\n$ apt install ibverbs-providers",
    )


def no_permission(detail: str) -> Reason:
    return Reason(
        "no_permission",
        detail,
        f"Give a container the nodes with --device={_NODES}. On a host:\n"
        f"$ chmod a+rw {_NODES}/uverbs* {_NODES}/rdma_cm",
    )


def open_device(name: str) -> Any:
    """A handle, which the caller gives back with `msgr_device_put`."""
    listed = device_names()
    handle = ffi.new("struct msgr_device **")
    error = lib.msgr_device_open(os.fsencode(name), handle)
    if not error:
        return handle[0]
    if error == -errno.ENODEV:
        missing = Reason("no_device", f"there is no RDMA device {name}")
        raise VerbsError(unlisted_devices(listed).get(name, missing))
    detail = f"{name} cannot be opened: {describe(error)}"
    if -error in (errno.EACCES, errno.EPERM, errno.ENOENT):
        raise VerbsError(no_permission(detail))
    raise VerbsError(Reason("rdma_error", detail))


def read_device(
    name: str, device: Any, pkeys: dict[int, tuple[int, ...]] | None = None
) -> list[PortAttributes]:
    """The ports that can carry reliable connections.

    `pkeys` is a cache of P_Key tables by port, since each entry costs a firmware command.
    """
    known = {} if pkeys is None else pkeys

    def read_pkeys(number: int, count: int) -> tuple[int, ...]:
        if number in known:
            return known[number]
        table = tuple(lib.msgr_device_pkey(device, number, index) for index in range(count))
        if all(pkey >= 0 for pkey in table):
            known[number] = table
        return tuple(max(0, pkey) for pkey in table)

    def check(result: int) -> int:
        if result >= 0:
            return result
        detail = f"{name} cannot be queried: {describe(result)}"
        if -result in (errno.EIO, errno.ENODEV):
            raise VerbsError(Reason("device_lost", detail))
        raise VerbsError(Reason("rdma_error", detail))

    ports = {}
    for number in range(1, lib.msgr_device_ports(device) + 1):
        port = ffi.new("struct msgr_port *")
        result = lib.msgr_device_port(device, number, port)
        if result != -errno.EOPNOTSUPP:
            check(result)
            ports[number] = port
    room = sum(port.gid_rows for port in ports.values())
    table = ffi.new("struct msgr_gid[]", room)
    rows = table[0 : check(lib.msgr_device_gids(device, table, room)) if room else 0]
    return [
        PortAttributes(
            number=number,
            iwarp=port.iwarp,
            siw=port.siw,
            ethernet=port.ethernet,
            active=port.active,
            grh_required=port.grh_required,
            lid=port.lid,
            mtu=port.mtu,
            max_message=port.max_message,
            pkeys=read_pkeys(number, port.pkeys),
            gids=tuple(
                GidEntry(row.index, IPv6Address(bytes(row.raw)), _GID_TYPES[row.type], row.ifindex)
                for row in rows
                if row.port == number
            ),
        )
        for number, port in ports.items()
    ]
