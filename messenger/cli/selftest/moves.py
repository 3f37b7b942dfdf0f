"""The ways to move bytes once. Each verifies them all, and returns the seconds that they took.

Only the crossing is timed, since to fill and verify memory is slower than a fast card.
"""

from __future__ import annotations

import time

from ..._api.sharing import RemoteRegion
from . import pattern
from .requests import Fill, ReceivePayload, SendPayload, Verify, as_payload
from .scratch import RegionScratch, Scratch
from .sizes import Scatter
from .trial import Trial


async def send(trial: Trial, scratch: Scratch, size: int) -> float:
    scratch.fill(start := pattern.any_start(), size)
    await trial.ask(ReceivePayload())
    began = time.perf_counter()
    await scratch.send(trial.channel)
    await trial.result()
    seconds = time.perf_counter() - began
    await trial.ask(Verify([(start, size)]))
    trial.count(sent=size)
    return seconds


async def receive(trial: Trial, scratch: Scratch, size: int) -> float:
    await trial.ask(Fill(start := pattern.any_start(), size))
    began = time.perf_counter()
    await trial.tell(SendPayload())
    await scratch.receive(trial.channel)
    seconds = time.perf_counter() - began
    scratch.verify([(start, size)])
    trial.count(received=size)
    return seconds


async def write(
    trial: Trial, scratch: RegionScratch, remote: RemoteRegion, shape: Scatter
) -> float:
    ours, theirs = await _fill_both(trial, scratch, shape.extent)
    began = time.perf_counter()
    await remote.write(scratch.buffer, shape.sinks(), shape.sources(), shape.size)
    seconds = time.perf_counter() - began
    await trial.ask(Verify(shape.result(source=ours, sink=theirs)))
    trial.count(sent=shape.size * shape.pieces)
    return seconds


async def read(trial: Trial, scratch: RegionScratch, remote: RemoteRegion, shape: Scatter) -> float:
    ours, theirs = await _fill_both(trial, scratch, shape.extent)
    began = time.perf_counter()
    await remote.read(scratch.buffer, shape.sources(), shape.sinks(), shape.size)
    seconds = time.perf_counter() - began
    scratch.verify(shape.result(source=theirs, sink=ours))
    trial.count(received=shape.size * shape.pieces)
    return seconds


async def _fill_both(trial: Trial, scratch: RegionScratch, size: int) -> tuple[int, int]:
    ours = pattern.any_start()
    await trial.tell(Fill(theirs := pattern.next_start(ours), size))
    scratch.fill(ours, size)
    await trial.result()
    return ours, theirs


class Echoes:
    """Messages that `serve` verifies and answers, after an `Echo` from `start`."""

    def __init__(self, trial: Trial) -> None:
        self._channel, self.start = trial.channel, pattern.any_start()

    async def send(self, size: int) -> pattern.Run:
        """Returns what its answer will be."""
        await self._channel.send(pattern.make(self.start, size))
        answer = pattern.next_start(self.start)
        self.start = pattern.next_start(answer)
        return answer, size

    async def receive(self, answer: pattern.Run) -> None:
        pattern.verify(memoryview(as_payload(await self._channel.receive())), [answer])
