"""What is wrong with this host, and the commands that cure it. Nothing here changes anything."""

from __future__ import annotations

import resource
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..protocols.errors import Reason
from ..protocols.ip import canonical, parse_ip
from .candidates import port_fault, rdma_candidates
from .choice import check_selectors, missing_rdma
from .inventory import Inventory, Port
from .routing import shared_subnets
from .selectors import Selector

ENOUGH_MEMLOCK = 64 << 20
_CAP_IPC_LOCK = 1 << 14


def examine(
    inventory: Inventory,
    selectors: Iterable[Selector] = (),
    *,
    rdma: bool = True,
    memlock: int | None = None,
) -> list[Reason]:
    """Every fault in `inventory`. `memlock` is what `memlock_limit` gives for that host."""
    findings: list[Reason] = []
    if rdma:
        findings += _rdma(inventory, memlock)
    findings += [shared.reason for shared in shared_subnets(inventory)]
    findings += check_selectors(inventory, selectors, rdma="prefer" if rdma else "off")
    return findings


def memlock_limit(inventory: Inventory) -> int | None:
    """How many bytes this process may pin, or None for no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    # Software iWARP holds even a privileged process to the limit.
    exempt = _may_lock() and not any(port.siw for port in inventory.ports)
    return None if exempt or limit == resource.RLIM_INFINITY else limit


def _may_lock() -> bool:
    try:
        with open("/proc/self/status") as status, open("/proc/self/uid_map") as users:
            held = next(line.split()[1] for line in status if line.startswith("CapEff:"))
            # A capability counts only in the first user namespace, which maps every id.
            return bool(int(held, 16) & _CAP_IPC_LOCK) and "4294967295" in users.read()
    except (OSError, StopIteration):
        return False


def _rdma(inventory: Inventory, memlock: int | None) -> Iterator[Reason]:
    # The library, providers and device nodes: opening the devices has tested those.
    yield from inventory.problems
    if not inventory.ports:
        if not inventory.problems:
            yield missing_rdma(())
        return
    if memlock is not None and memlock < ENOUGH_MEMLOCK:
        yield Reason(
            "memlock",
            f"this process may pin only {memlock >> 10} KiB, and every RDMA rail pins its buffers",
            "Raise the limit as root, and log in again:\n"
            "$ echo '* - memlock unlimited' > /etc/security/limits.d/90-rdma.conf\n"
            "A systemd unit needs LimitMEMLOCK=infinity, and a container --ulimit memlock=-1.",
        )
    for port in inventory.ports:
        if fault := port_fault(port):
            down = [each for each in inventory.interfaces_of(port) if not (each.up or each.parent)]
            commands = [f"$ ip link set {shlex.quote(each.name)} up" for each in down]
            yield replace(fault, remedy="\n".join([fault.remedy, *commands]))
        elif port.link_layer == "ethernet" and port.transport == "ib":
            yield from _missing_rows(inventory, port)
    yield from _unusable_rows(inventory)


def _missing_rows(inventory: Inventory, port: Port) -> Iterator[Reason]:
    rows = {(canonical(row.gid), row.netdev) for row in port.gids}
    for interface in inventory.interfaces_of(port):
        for address in interface.addresses if interface.up else ():
            ip = parse_ip(address)
            if not ip.is_link_local and (str(ip), interface.name) not in rows:
                where = f"{address} dev {shlex.quote(interface.name)}"
                yield Reason(
                    "no_gid_row",
                    f"{ip} on {interface.name} has no row in the GID table of {port}",
                    "A row appears a moment after its address. If it stays away, the table may be "
                    "full: remove addresses that the card does not need, then add this one again. "
                    "That drops the routes that depend on it.\n"
                    f"$ ip addr del {where} && ip addr add {where}",
                )


def _unusable_rows(inventory: Inventory) -> Iterator[Reason]:
    rows = rdma_candidates(inventory)
    for row in rows:
        if row.obstacle and row.obstacle.code == "gid_index_too_high":
            yield row.obstacle
            break
    active = [str(port) for port in inventory.ports if not port_fault(port)]
    if active and not any(row.obstacle is None and not row.endpoint.link_local for row in rows):
        yield Reason(
            "no_address",
            f"no interface of {', '.join(active)} in this network namespace is up with an address "
            "beyond link-local, so RDMA cannot leave its VLAN, if it works at all",
            "Give the card's interface, or a VLAN on it, an address: `ip addr add IP/PREFIX dev "
            "NETDEV`. In a container, use the host's network or add an interface on that card.",
        )
