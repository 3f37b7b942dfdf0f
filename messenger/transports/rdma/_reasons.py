"""From errno values and completion statuses to reasons that a user can act on."""

from __future__ import annotations

import errno
from typing import Any

from ...fabric.verbs import describe, no_permission, text
from ...protocols.endpoint import Endpoint
from ...protocols.errors import Reason

CLOSED = Reason("link_closed", "this end closed the link")


def bad_token(problem: str) -> Reason:
    return Reason("rdma_error", f"the peer's description of its queue pair is unusable: {problem}")


def device_lost(device: str, how: str) -> Reason:
    return Reason(
        "device_lost",
        f"{device} {how}",
        "It is used again when it returns. The kernel's log may say more:\n$ dmesg",
    )


def port_down(local: Endpoint) -> Reason:
    return Reason(
        "port_down",
        f"port {local.port} of {local.device} is down",
        "Check the cable, the switch and, on InfiniBand, the subnet manager:\n$ rdma link",
    )


def gid_gone(local: Endpoint, how: str = "has no") -> Reason:
    where = f" on {local.netdev}" if local.netdev else ""
    return Reason(
        "gid_gone",
        f"{local.device}:{local.port} {how} {local.kind} GID {local.address}{where}",
        "It is used again when it returns. To see the rows that exist:\n$ messenger gids",
    )


def no_partition(detail: str) -> Reason:
    return Reason(
        "no_partition",
        detail,
        "Both ports must be in one partition, one as a full member. Choose it with pkey=.",
    )


def setup_failed(error: int, step: str, local: Endpoint, remote: Endpoint) -> Reason:
    detail = (
        f"{step} on {local.device}, from {local.address} to {remote.address}: {describe(error)}"
    )
    match -error:
        case errno.ETIMEDOUT | errno.EHOSTUNREACH:
            return Reason(
                "no_neighbour",
                detail,
                f"Nothing answers for {remote.address} on {local.netdev or local.device}. "
                "Check the cable, the VLAN, and that this card has a route to it.",
            )
        case errno.ENETUNREACH | errno.ENETDOWN:
            return Reason("no_route", detail, "Check the card's state, address and routes.")
        case errno.ENODATA | errno.EADDRNOTAVAIL:
            return Reason("gid_gone", detail, gid_gone(local).remedy)
        case errno.EIO | errno.ENODEV:
            return device_lost(str(local.device), f"failed {step}: {describe(error)}")
        case errno.ECONNREFUSED | errno.ECONNRESET | errno.ESHUTDOWN:
            return Reason("link_reset", detail, "Check for a firewall between the two cards.")
        case errno.EMFILE | errno.ENFILE:
            return Reason("no_descriptors", detail, "Raise the limit (ulimit -n).")
        case errno.EACCES | errno.ENOENT if local.kind == "iwarp":
            return no_permission(f"/dev/infiniband/rdma_cm cannot be opened: {describe(error)}")
        case errno.ELIBACC:
            return Reason(
                "no_library",
                "iWARP needs librdmacm.so.1, which cannot be loaded",
                "Install it. On Debian and Ubuntu:\n$ apt install librdmacm1",
            )
        case errno.EXDEV:
            return Reason(
                "rdma_error",
                f"rdma_cm gives {local.address} to a device other than {local.device}",
                "Give each RDMA device an interface of its own.",
            )
    return Reason("rdma_error", detail)


def stream_failed(error: int, completion: Any, local: Endpoint, remote: Endpoint) -> Reason:
    cause = describe(error)
    if completion.status:
        cause = f"completion status {completion.status} ({text(completion.name)})"
        if completion.vendor_error:
            cause += f", vendor error {completion.vendor_error:#x}"
    path = f"{local.device} to {remote.address}"
    match -error:
        case errno.ESHUTDOWN:
            return Reason("link_reset", "the other end closed the link")
        case errno.ECONNRESET | errno.ENOTCONN:  # siw refuses a post while its connection ends
            return Reason("link_reset", f"the queue pair from {path} was stopped: {cause}")
        case errno.ETIMEDOUT:
            return Reason(
                "retry_exceeded",
                f"nothing sent from {path} is acknowledged: {cause}",
                "Unless the peer has gone, check that the network passes RDMA at this MTU.",
            )
        case errno.EIO | errno.ENODEV:
            return device_lost(str(local.device), f"has stopped working: {cause}")
        case errno.EADDRNOTAVAIL:
            return gid_gone(local, "has lost its")
        case errno.EACCES:
            return Reason(
                "writes_refused",
                f"a card on the path from {path} refuses remote writes: {cause}",
                "This path will copy large messages instead. Virtual cards often need that.",
            )
        case errno.EPROTO:
            return Reason("rdma_error", f"{remote.address} broke the rules of slots and credits")
        case errno.ECHILD:
            return Reason("link_closed", "the link belongs to the process that forked this one")
    return Reason("rdma_error", f"the link from {path} failed: {cause}")
