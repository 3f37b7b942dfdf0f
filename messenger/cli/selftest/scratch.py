"""One end's memory for a check. Filling and verifying are apart from moving, which is timed."""

from __future__ import annotations

from collections.abc import Sequence

from ..._api.channel import Channel
from ..._api.memory import Buffer
from . import pattern
from .reasons import refusal
from .requests import as_payload


class MessageScratch:
    """Ordinary messages."""

    def __init__(self) -> None:
        self._message = b""

    def fill(self, start: int, size: int) -> None:
        self._message = pattern.make(start, size)

    async def send(self, channel: Channel) -> None:
        await channel.send(self._message)

    async def receive(self, channel: Channel) -> None:
        self._message = as_payload(await channel.receive())

    def verify(self, runs: Sequence[pattern.Run]) -> None:
        pattern.verify(memoryview(self._message), runs)


class RegionScratch:
    """A region, which messages leave and enter in place."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._size = 0  # of what was last filled or received

    def fill(self, start: int, size: int) -> None:
        if size > len(self.buffer):
            raise refusal(f"{size} bytes do not fit a region of {len(self.buffer)}")
        self._size = size
        pattern.fill(memoryview(self.buffer)[:size], start)

    async def send(self, channel: Channel) -> None:
        released = await channel.send_from(self.buffer, self._size)
        await channel.flush()  # or a delayed acknowledgement could count against the rate
        await released.wait()

    async def receive(self, channel: Channel) -> None:
        self._size = await channel.receive_into(self.buffer)

    def verify(self, runs: Sequence[pattern.Run]) -> None:
        pattern.verify(memoryview(self.buffer)[: self._size], runs)


Scratch = MessageScratch | RegionScratch
