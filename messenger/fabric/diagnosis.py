"""Turn a failed probe into its likely cause and cure.

The causes are tried from the most certain to the least. Each names its host, because both ends
log the result. Commands are given only for the host that we can see.
"""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace

from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from ..protocols.ip import parse_ip, parse_subnet
from ..protocols.offer import Offer
from ..protocols.paths import Path
from . import routing
from .evidence import has_route, same_subnet
from .inventory import Inventory
from .pairing import better_rows, link_local_reason, names

# The failures that say only that nothing came back. Any other already names its cause.
_SILENCE = {"no_neighbour", "no_route", "retry_exceeded", "probe_timeout", "silent"}


def explain(
    path: Path, failure: Reason, step: str, local: Offer, remote: Offer, inventory: Inventory
) -> Reason:
    """The likely cause of `failure`, or `failure` itself.

    `step` is "connect", "probe" (the first small round trip), "mtu" (the full-size one) or
    "traffic" (it worked, then stopped). `inventory` should be fresh, for its neighbour entries.
    """
    case = _Case(path, failure, step, local, remote, inventory)
    if failure.code == "refused" and step == "connect" and path.transport == "tcp":
        return case.refused()
    if failure.code == "link_reset" and step != "traffic":
        # A socket that is tied to one card does not take what arrives by another.
        return case.shared_subnet() or case.wrong_mac() or failure
    if failure.code not in _SILENCE:
        return failure
    if step == "mtu":
        return case.only_small_packets()
    if step == "traffic":
        return case.link_down() or case.wrong_mac() or case.stopped()
    return (
        case.link_down()
        or case.link_local()
        or case.no_route()
        or case.shared_subnet()
        or case.wrong_mac()
        or case.no_neighbour()
        or case.filtered()
        or failure
    )


@dataclass(frozen=True)
class _Case:
    path: Path
    failure: Reason
    step: str
    local: Offer
    remote: Offer
    inventory: Inventory

    @property
    def us(self) -> str:
        return names(self.local, self.remote)[0]

    @property
    def them(self) -> str:
        return names(self.local, self.remote)[1]

    @property
    def never_worked(self) -> str:
        return f"the path from {self.path} never worked ({self.failure.detail})"

    def link_down(self) -> Reason | None:
        interface = self.inventory.interface(self.path.local.netdev)
        if interface is None or interface.up:
            return None
        return Reason(
            "link_down",
            f"{interface.name} on {self.us} is down or has no carrier",
            "Check the cable and the switch port. The rail returns with the link.",
        )

    def link_local(self) -> Reason | None:
        if not self.path.local.link_local:
            return None
        if self._neighbour_mac() and self.step != "connect":
            return None  # the peer answered on this link, so the scope is not at fault
        reason = link_local_reason(self.local, self.remote, (self.path.local, self.path.remote))
        return replace(reason, detail=f"{reason.detail} ({self.failure.detail})")

    def no_route(self) -> Reason | None:
        ours, theirs = self.path.local, self.path.remote
        if same_subnet(ours, theirs) or ours.link_local:
            return None
        for name, source, target in (self.us, ours, theirs), (self.them, theirs, ours):
            if has_route(source, target) is False:
                subnet = parse_subnet(f"{target.address}/{target.prefix}")
                command = f"ip route add {subnet} via {self._gateway(source)} dev {source.netdev}"
                return Reason(
                    "no_route",
                    f"{name} has no route to {target.address} by {source.netdev}, and a rail never "
                    f"leaves by another card: {self.never_worked}",
                    better_rows(self.local, self.remote)
                    or f"If a router joins the two subnets, run `{command}` on {name}.",
                )
        return None

    def _gateway(self, source: Endpoint) -> str:
        routes = self.inventory.routes or () if source is self.path.local else ()
        subnet = parse_subnet(f"{source.address}/{source.prefix}")
        known = (r.gateway for r in routes if r.gateway and parse_ip(r.gateway) in subnet)
        return next(known, "ROUTER")

    def shared_subnet(self) -> Reason | None:
        ours, theirs = self.path.local, self.path.remote
        details, remedy = [], []
        for group in routing.shared_subnets(self.inventory):
            if ours.netdev in group.netdevs and parse_ip(ours.address) in group.subnet:
                details.append(f"on {self.us}, {group.reason.detail}")
                remedy += [f"On {self.us}:", group.reason.remedy]
        if theirs.rivals:
            details.append(
                f"on {self.them}, {theirs.netdev} shares its subnet with "
                f"{', '.join(theirs.rivals)} and lacks the ARP settings or source rules for that"
            )
            remedy.append(f"On {self.them}, run `messenger doctor` and then the lines it prints.")
        if not details:
            return None
        if wrong := self.wrong_mac():
            details.append(wrong.detail)
            remedy += [] if ours.rivals else [wrong.remedy]
        detail = f"{'; '.join(details)}. So {self.never_worked}"
        return Reason("shared_subnet", detail, "\n".join(remedy))

    def _neighbour_mac(self) -> str | None:
        wanted = self.path.local.netdev, parse_ip(self.path.remote.address)
        entries = self.inventory.neighbours
        return next((n.mac for n in entries if (n.netdev, parse_ip(n.address)) == wanted), None)

    def wrong_mac(self) -> Reason | None:
        ours, theirs = self.path.local, self.path.remote
        seen = self._neighbour_mac()
        if not (seen and theirs.mac and ours.netdev) or seen.lower() == theirs.mac.lower():
            return None
        others = (*self.remote.endpoints, *self.remote.spare)
        owner = next((f" ({end.netdev}'s)" for end in others if end.mac == seen), "")
        flush = ["ip", "neigh", "flush", "to", theirs.address, "dev", ours.netdev]
        return Reason(
            "wrong_mac",
            f"the neighbour entry of {self.us} for {theirs.address} has the MAC {seen}{owner}, "
            f"but {theirs.netdev} on {self.them} has {theirs.mac}",
            f"Make sure that only that card answers for the address. Then, on {self.us}:\n"
            f"$ {shlex.join(flush)}",
        )

    def no_neighbour(self) -> Reason | None:
        ours, theirs = self.path.local, self.path.remote
        if self.failure.code != "no_neighbour" or ours.kind == "ib":
            return None
        who = theirs.address if same_subnet(ours, theirs) else "the router"
        tags = [f"VLAN {end.vlan}" if end.vlan else "no VLAN" for end in (ours, theirs)]
        differ = same_subnet(ours, theirs) and ours.vlan != theirs.vlan
        return Reason(
            "no_neighbour",
            f"{who} does not answer {'ARP' if ours.family == 4 else 'neighbour discovery'} on "
            f"{ours.netdev} of {self.us}: {self.never_worked}"
            + (f". {self.us} uses {tags[0]} and {self.them} uses {tags[1]}" if differ else ""),
            "Check the cabling, and that the switch ports carry this VLAN.",
        )

    def filtered(self) -> Reason | None:
        if self.step != "probe" or self.path.transport == "tcp":
            return None
        if self.path.local.kind == "roce2":
            return Reason(
                "roce_filtered",
                f"the next hop answers but RoCE v2 does not pass: {self.never_worked}",
                f"Allow UDP port 4791 over IPv{self.path.local.family}, both ways, in both hosts' "
                "firewalls and on the switches and routers between them.",
            )
        return Reason(
            "never_worked",
            self.never_worked,
            "Check that both ports are on one fabric, in the same VLAN or partition.",
        )

    def refused(self) -> Reason:
        return Reason(
            "refused",
            f"{self.them} refused TCP at {self.path.remote} ({self.failure.detail})",
            self.failure.remedy or "Allow the messenger's port on that card in the firewall.",
        )

    def only_small_packets(self) -> Reason:
        return Reason(
            "mtu_blackhole",
            f"small packets pass from {self.path}, but full-size ones vanish",
            "Raise the MTU of the switches and routers on the way to that of the cards, "
            "or give the selector a smaller mtu=.",
        )

    def stopped(self) -> Reason:
        return Reason(
            "path_stopped",
            f"the path from {self.path} worked, then stopped ({self.failure.detail})",
            "Look for a failed link or switch, a new firewall rule, or congestion. "
            "The path is probed until it returns.",
        )
