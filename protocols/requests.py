"""What the two ends say once a handshake has authenticated them.

The dialler asks for a new connection or for a further rail of one, and the listener answers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

from .endpoint import Endpoint
from .errors import ProtocolError
from .offer import Offer, ports_from_wire

FIRST_RAIL: Final = 1
TICKET_SIZE: Final = 48
ID_SIZE: Final = 16
"""A ticket's first bytes name its connection. The whole is the key that rails join with."""


@dataclass(frozen=True, slots=True)
class ConnectRequest:
    rail: int
    offer: Offer

    def to_wire(self) -> dict[str, Any]:
        return {"rail": self.rail, "offer": self.offer.to_wire()}

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> ConnectRequest:
        return cls(_field(fields, "rail", int), Offer.from_wire(fields.get("offer")))


@dataclass(frozen=True, slots=True)
class ConnectAnswer:
    ticket: bytes
    offer: Offer
    ports: dict[str, int]
    """The TCP port at each of the listener's addresses."""

    def to_wire(self) -> dict[str, Any]:
        return {"ticket": self.ticket, "offer": self.offer.to_wire(), "doors": self.ports}

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> ConnectAnswer:
        if len(ticket := _field(fields, "ticket", bytes)) != TICKET_SIZE:
            raise ProtocolError("the peer sent a malformed ticket")
        offer = Offer.from_wire(fields.get("offer"))
        return cls(ticket, offer, ports_from_wire(fields.get("doors")))


@dataclass(frozen=True, slots=True)
class JoinRequest:
    rail: int
    connection: bytes
    proof: bytes
    ends: tuple[Endpoint, Endpoint] | None
    """The dialler's and the listener's. None for the address that the user dialled."""

    def to_wire(self) -> dict[str, Any]:
        return {
            "rail": self.rail,
            "connection": self.connection,
            "proof": self.proof,
            "path": self.ends and [end.to_wire() for end in self.ends],
        }

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> JoinRequest:
        match fields.get("path"):
            case None:
                ends = None
            case [dialler, listener, *_]:
                ends = Endpoint.from_wire(dialler), Endpoint.from_wire(listener)
            case _:
                raise ProtocolError("the peer named a malformed path")
        rail, connection = _field(fields, "rail", int), _field(fields, "connection", bytes)
        return cls(rail, connection, _field(fields, "proof", bytes), ends)


@dataclass(frozen=True, slots=True)
class JoinAnswer:
    proof: bytes

    def to_wire(self) -> dict[str, Any]:
        return {"proof": self.proof}

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> JoinAnswer:
        return cls(_field(fields, "proof", bytes))


def parse_request(fields: dict[str, Any]) -> ConnectRequest | JoinRequest:
    return (JoinRequest if "connection" in fields else ConnectRequest).from_wire(fields)


def _field(fields: dict[str, Any], key: str, kind: type[Any]) -> Any:
    if type(fields.get(key)) is not kind:
        raise ProtocolError(f"the peer's handshake lacks a valid {key}")
    return fields[key]
