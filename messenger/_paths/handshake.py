"""Runs the handshake over a link."""

from __future__ import annotations

import hmac
from typing import Any

import trio

from .._runtime.runtime import Runtime
from ..protocols.errors import ProtocolError
from ..protocols.handshake import Handshake, Hello, Refused
from ..protocols.noise import KEY_SIZE
from ..transports.link import Link, LinkError


class LinkHandshake:
    """One end of the handshake on one link, which a `PathDriver` may then make a rail.

    Its steps raise LinkError or ProtocolError. Deadlines and closing are the caller's.
    """

    peer: Hello

    def __init__(self, runtime: Runtime, link: Link, keys: list[bytes]) -> None:
        self._runtime, self.link = runtime, link
        ephemeral = runtime.platform.random(KEY_SIZE)
        self.state = Handshake(runtime.hello, keys, ephemeral, runtime.settings.max_handshake_size)
        self.rtt = 0.0

    async def begin(self) -> None:
        """The dialler's first round trip, which is small."""
        self.peer = self.state.read_answer(await self._round_trip(self.state.greet()))

    async def request(self, fields: dict[str, Any], pad_to: int = 0) -> dict[str, Any]:
        """The dialler's second round trip."""
        await self.send(fields | {"hello": self._runtime.hello.to_wire()}, pad_to)
        return await self.receive()

    async def receive_request(self) -> dict[str, Any]:
        """The listener's side of `begin` and `request`. After this the peer is authenticated."""
        answer = self.state.answer(await self._read())
        request = self.state.unseal(await self._round_trip(answer))
        self.peer = Hello.from_wire(request.get("hello"))
        return request

    async def send(self, fields: dict[str, Any], pad_to: int = 0) -> None:
        await self._write(self.state.seal(fields, pad_to))

    async def receive(self) -> dict[str, Any]:
        return self.state.unseal(await self._read())

    def is_proof(self, proof: bytes, ticket: bytes, *, dialler: bool) -> bool:
        """Whether it shows that the other end, which is the `dialler` or not, holds the ticket."""
        return hmac.compare_digest(proof, self.state.proof(ticket, dialler=dialler))

    def send_refusal(self, error: ProtocolError) -> None:
        """Say why, if the link takes it at once."""
        try:
            if isinstance(error, Refused) and error.reply:
                # Unread input would turn our close into a reset, which may overtake the reply.
                self.link.receive_into(self._runtime.scratch)
                self.link.send(error.reply, b"")
        except LinkError:
            pass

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
        state, scratch = self.state, self._runtime.scratch
        while True:
            if count := self.link.receive_into(scratch[: state.wanted]):
                if (message := state.feed(scratch[:count].tobytes())) is not None:
                    return message
            else:
                await self.link.wait_readable()
