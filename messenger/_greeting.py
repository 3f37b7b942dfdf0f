"""Runs the handshake over a link."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import trio

from ._errors import ConfigError
from ._node import Node
from ._seals import QuickChecksumSeal, QuickCipherSeal, QuickSeal
from .fabric.address import Address, is_loopback
from .protocols.errors import ProtocolError, Reason
from .protocols.handshake import Handshake, Hello, Refused
from .protocols.rail import Rail, Tier
from .protocols.records import Seal
from .transports.link import Link, LinkError, StreamLink


def need_secret(doing: str) -> ConfigError:
    return ConfigError(
        f"{doing} goes beyond loopback, so it needs a secret. Give every host the same secret= "
        "(`messenger keygen FILE` makes one), or on a network that you trust say insecure=True."
    )


async def dial(node: Node, address: Address) -> StreamLink:
    """Dial the user's address. Its name may not resolve as it did when that was checked."""
    link = await node.host.dial(address.host, address.port)
    if not (node.settings.may_leave_loopback or is_loopback(link.remote[0])):
        link.close()
        raise LinkError(Reason("secret_missing", str(need_secret(f"dialling {address}"))))
    return link


class Greeting:
    """Its steps raise LinkError or ProtocolError. Deadlines and closing are the caller's."""

    peer: Hello

    def __init__(self, node: Node, link: Link, keys: list[bytes]) -> None:
        self._node, self.link = node, link
        self.handshake: Handshake = node.handshake(keys)
        self.rtt = 0.0
        self.source = link.remote[0] if isinstance(link, StreamLink) else None

    async def begin(self) -> None:
        """The dialler's first round trip, which is small."""
        answer = await self._round_trip(self.handshake.greet())
        self.peer = self.handshake.hear_answer(answer)

    async def request(self, fields: dict[str, Any], pad_to: int = 0) -> dict[str, Any]:
        await self.say(fields | {"hello": asdict(self._node.hello)}, pad_to)
        return await self.listen()

    async def hear_request(self) -> dict[str, Any]:
        """The listener's side of `begin` and `request`. After this the peer is authenticated."""
        answer = self.handshake.answer(await self._read())
        request = self.handshake.unseal(await self._round_trip(answer))
        self.peer = Hello.from_wire(request.get("hello"))
        return request

    async def say(self, fields: dict[str, Any], pad_to: int = 0) -> None:
        await self._write(self.handshake.seal(fields, pad_to))

    async def listen(self) -> dict[str, Any]:
        return self.handshake.unseal(await self._read())

    def send_refusal(self, error: ProtocolError) -> None:
        """Say why, if the link takes it at once."""
        try:
            if isinstance(error, Refused) and error.reply:
                # Unread input would turn our close into a reset, which may overtake the reply.
                self.link.receive_into(self._node.scratch)
                self.link.send(error.reply, b"")
        except LinkError:
            pass

    def rail(self, number: int, tier: Tier, *, encrypt: bool) -> Rail:
        link, register = self.link, None
        seal: Seal
        if encrypt:
            seal = QuickCipherSeal(*self.handshake.ciphers)
        elif isinstance(link, StreamLink):
            seal = QuickChecksumSeal()
        else:
            seal, register = QuickSeal(), link.register
        return Rail(
            number,
            tier,
            seal,
            self._node.scratch,
            rtt=self.rtt,
            wire_rtt=link.wire_rtt(),
            register=register,
            is_unreachable=link.is_unreachable,
        )

    async def _round_trip(self, message: bytes) -> bytes:
        began = trio.current_time()
        await self._write(message)
        reply = await self._read()
        self.rtt = trio.current_time() - began
        return reply

    async def _write(self, data: bytes) -> None:
        while data := data[self.link.send(data, b"") :]:
            await self.link.wait_writable()

    async def _read(self) -> bytes:
        handshake, scratch = self.handshake, self._node.scratch
        while True:
            if count := self.link.receive_into(scratch[: handshake.wanted]):
                if (message := handshake.feed(scratch[:count].tobytes())) is not None:
                    return message
            else:
                await self.link.wait_readable()
