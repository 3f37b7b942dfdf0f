"""Runs the handshake over a link."""

from __future__ import annotations

import hmac
from typing import Any

import trio

from .._runtime.runtime import Runtime
from ..protocols.errors import ProtocolError
from ..protocols.handshake import Handshake, Hello, Place, Refused, Seen
from ..protocols.noise import KEY_SIZE
from ..protocols.paths import Contact
from ..transports.link import Link, LinkError, StreamLink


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
        self.unsent = b""
        """What the rail must send before any record."""
        self.unread = b""
        """The start of the first record, if that has been read."""
        self.is_rail = False

    def close_unless_rail(self) -> None:
        if not self.is_rail:
            self.link.close()

    def contact(self) -> Contact | None:
        """Where a link that we dialled has led, after `begin`."""
        if not isinstance(self.link, StreamLink):
            return None
        seen = self.state.seen
        return Contact(self.link.remote, seen.place if seen else None)

    async def begin(self) -> None:
        """The dialler's first round trip, which is small."""
        self.peer = self.state.read_answer(await self._round_trip(self.state.greet()))

    async def request(self, fields: dict[str, Any], pad_to: int = 0) -> dict[str, Any]:
        """The dialler's second round trip."""
        await self.send(fields | {"hello": self._runtime.hello.to_wire()}, pad_to)
        return await self.receive()

    async def receive_request(self) -> dict[str, Any]:
        """The listener's side of `begin` and `request`. After this the peer is authenticated."""
        link, seen = self.link, None
        if isinstance(link, StreamLink):
            seen = Seen(Place(*self._runtime.host, *link.local), link.remote[0])
        answer = self.state.answer(await self._read(), seen)
        request = self.state.unseal(await self._round_trip(answer))
        self.peer = Hello.from_wire(request.get("hello"))
        return request

    async def send(self, fields: dict[str, Any], pad_to: int = 0) -> None:
        await self._write(self.state.seal(fields, pad_to))

    async def receive(self) -> dict[str, Any]:
        return self.state.unseal(await self._read())

    def check_waiting(self) -> None:
        """Raise unless the dialler still waits for our answer to its request."""
        if self.link.receive_into(self._runtime.scratch[:1]):
            raise ProtocolError("the peer did not wait for the handshake's answer")

    async def wait_for_record(self) -> None:
        """Wait until the dialler uses the link as a rail."""
        byte = self._runtime.scratch[:1]
        while not self.link.receive_into(byte):
            await self.link.wait_readable()
        self.unread = byte.tobytes()

    def is_proof(self, proof: bytes, ticket: bytes, *, dialler: bool) -> bool:
        """Whether it shows that the other end, which is the `dialler` or not, holds the ticket."""
        return hmac.compare_digest(proof, self.state.proof(ticket, dialler=dialler))

    def send_refusal(self, error: ProtocolError) -> None:
        """Say why, if the link takes it at once."""
        try:
            if isinstance(error, Refused) and error.reply:
                # Unread input would turn our close into a reset, which may overtake the reply.
                self.link.receive_into(self._runtime.scratch)
                self.link.send(error.reply)
        except LinkError:
            pass

    async def _round_trip(self, message: bytes) -> bytes:
        began = trio.current_time()
        await self._write(message)
        reply = await self._read()
        self.rtt = trio.current_time() - began
        return reply

    async def _write(self, data: bytes) -> None:
        while data := data[self.link.send(data) :]:
            await self.link.wait_writable()

    async def _read(self) -> bytes:
        state, scratch = self.state, self._runtime.scratch
        while True:
            if count := self.link.receive_into(scratch[: state.wanted]):
                if (message := state.feed(scratch[:count].tobytes())) is not None:
                    return message
            else:
                await self.link.wait_readable()
