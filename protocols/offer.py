"""What one end tells the other: the endpoints that it is willing to use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Final

from . import schema
from .endpoint import KINDS, Endpoint
from .errors import ProtocolError, Reason
from .ip import canonical

MAX_ENDPOINTS: Final = 256
MAX_SPARE: Final = 16
MAX_MORE: Final = 1024
_PLAIN_FIELDS = {"host_id": "host_id", "name": "name", "addresses": "addresses"}  # by wire key


@dataclass(frozen=True, slots=True)
class Offer:
    """One end's endpoints. `fabric.offer` chooses them, and `fabric.pairing` pairs two offers."""

    endpoints: tuple[Endpoint, ...] = ()
    reason: Reason | None = None
    """Why it has no RDMA endpoint, apart from any held in reserve."""
    host_id: str = ""
    name: str = ""
    spare: tuple[Endpoint, ...] = ()
    """RDMA rows that the selectors shut out. Never used, but named when they would have worked."""
    addresses: tuple[str, ...] = ()
    """All of the host's own, offered or not."""
    notes: tuple[Reason, ...] = ()
    """Warnings for the local log. They are not sent."""
    more: tuple[str, ...] = ()
    """The addresses of the endpoints that there was no room for."""
    uncut: tuple[Endpoint, ...] = ()
    """All the endpoints, if there was no room for some. They are not sent."""

    def to_wire(self) -> dict[str, Any]:
        return {
            "endpoints": [end.to_wire() for end in self.endpoints],
            "reason": self.reason and self.reason.to_wire(),
            "host_id": self.host_id,
            "name": self.name,
            "spare": [end.to_wire() for end in self.spare],
            "addresses": list(self.addresses),
        } | ({"more": list(self.more)} if self.more else {})

    @classmethod
    def from_wire(cls, value: object) -> Offer:
        """Read a peer's offer, trusting none of it. Raises only `ProtocolError`."""
        if not isinstance(value, dict) or "endpoints" not in value:
            raise ProtocolError("the peer sent a malformed offer")
        plain = {name: value[key] for key, name in _PLAIN_FIELDS.items() if key in value}
        try:
            offer = schema.load(cls, plain, "offer", most=MAX_ENDPOINTS, longest=255)
            addresses = tuple(map(canonical, offer.addresses))
            extra = {"more": value.get("more", ())}
            more = schema.load(cls, extra, "offer", most=MAX_MORE, longest=255).more
            more = tuple(map(canonical, more))
        except ValueError as error:
            raise ProtocolError(f"the peer sent a malformed offer: {error}") from None
        return replace(
            offer,
            endpoints=_endpoints_from_wire(value["endpoints"], MAX_ENDPOINTS),
            reason=None if value.get("reason") is None else Reason.from_wire(value["reason"]),
            spare=_endpoints_from_wire(value.get("spare", ()), MAX_SPARE),
            addresses=addresses,
            more=more,
        )


def _endpoints_from_wire(value: object, most: int) -> tuple[Endpoint, ...]:
    if not isinstance(value, list | tuple) or len(value) > most:
        raise ProtocolError(f"the peer's offer does not hold a list of at most {most} endpoints")
    return tuple(Endpoint.from_wire(item) for item in value if not _is_of_unknown_kind(item))


def _is_of_unknown_kind(item: object) -> bool:
    """A kind that we do not know cannot pair with ours, and is no reason to refuse the rest."""
    kind = item.get("kind") if isinstance(item, dict) else None
    return isinstance(kind, str) and kind not in KINDS


def ports_from_wire(value: object) -> dict[str, int]:
    """Read the TCP port at each of a listener's addresses, which comes with its offer."""
    if not isinstance(value, dict) or not all(
        type(port) is int and 0 < port < 65536 for port in value.values()
    ):
        raise ProtocolError("the peer sent malformed port numbers")
    return value
