"""No memory at each allocation, and Ctrl-C at each step, through a send, a receive and a close."""

import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import pytest
import trio

import messenger
from messenger._runtime.tasks import open_background
from messenger.testing import Fabric

from .support import KIB, SECRET, active, is_released, noise, transfer
from .sweep import Sweep, allocations, lines, press_ctrl_c, run_out_of_memory

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
VISITS = int(os.environ.get("SWEEP_VISITS", "1"))
SHARE = float(os.environ.get("SWEEP_SHARE", "1"))
LARGE, LENT = noise(70 * KIB), noise(300 * KIB, 1)
MESSAGES = [b"small", {"n": 1}, {"n": 2}, {"data": LARGE, "more": [LARGE]}, LARGE, LENT, LENT]
QUIET = {"heartbeat": 86400, "reconnect_timeout": 5, "window": 256 * KIB, "secret": SECRET}
FABRICS = {
    "rdma": ({"networks": ["rdma"]}, {"encrypt": False}),
    "distant tcp": ({"networks": ["tcp"], "latency": 0.005}, {}),
}


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR)


@dataclass
class Story:
    """One connection's traffic. A call that raises `passing` is made again."""

    passing: type | tuple = ()
    mutable: bytearray = field(default_factory=lambda: bytearray(LARGE))
    target: bytearray = field(default_factory=lambda: bytearray(len(LENT)))
    sent: int = 0
    received: list = field(default_factory=list)
    clean_end: bool = False

    async def repeat(self, call, *args):
        while True:
            try:
                return await call(*args)
            except self.passing:
                pass

    async def send(self, connection, buffer):
        channel = await self.repeat(connection.open_channel, "data")
        for message in MESSAGES[:-1]:
            await self.repeat(channel.send, self.mutable if message is LARGE else message)
            self.sent += 1
        released = await self.repeat(channel.send_from, buffer)
        self.sent += 1
        await self.repeat(released.wait)
        await self.repeat(channel.flush)
        return channel

    async def receive(self, connection):
        channel = await self.repeat(connection.accept_channel)
        try:
            while len(self.received) < len(MESSAGES) - 2:
                self.received.append(await self.repeat(channel.receive))
            for patience in 0.0001, 0.0001, 0.01, *[1000] * 3:  # the first are cancelled half way
                with trio.move_on_after(patience):
                    size = await self.repeat(channel.receive_into, self.target)
                    self.received.append(bytes(self.target[:size]))
        except trio.EndOfChannel:
            self.clean_end = True

    def check(self):
        assert self.received == MESSAGES[: len(self.received)], "wrong data"
        assert not self.clean_end or len(self.received) == self.sent, "a loss looked like an end"
        assert is_released(self.mutable) and is_released(self.target), "a buffer is still held"


def links(fabric):
    return {link for name in "ab" for link in fabric.host(name).cards[0]._nic.links}


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("name", FABRICS)
def test_each_allocation_can_fail(name):
    async def life(story, ends, others, buffer):
        async def send():
            for link in links(fabric) - others:
                link.reset()
            await trio.sleep(0.1)
            channel = await story.send(ends[0], buffer)
            await story.repeat(channel.aclose)

        async def run(connection, job, *args):
            try:
                await job(*args)
                await story.repeat(connection.aclose)
            except (messenger.ChannelBroken, trio.EndOfChannel):
                await story.repeat(connection.aclose)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, ends[0], send)
            nursery.start_soon(run, ends[1], story.receive, ends[1])

    async def main():
        async with (
            fabric.host("b").open_messenger("b", listen="0.0.0.0:1", **options) as b,
            fabric.host("a").open_messenger("a", **options) as a,
        ):
            bystander = await (await a.connect("b:1")).open_channel("other")
            its_peer = await (await b.accept()).accept_channel()
            await trio.sleep(1)
            others = links(fabric)
            while sweep:
                ends, story = (await a.connect("b:1"), await b.accept()), Story(MemoryError)
                with a.allocate(len(LENT)) as buffer:
                    buffer[:] = LENT
                    with sweep.run(), trio.fail_after(100):
                        await life(story, ends, others, buffer)
                story.check()
                codes = {(await end.wait_closed()).code for end in ends}
                assert "no_memory" in codes or (story.clean_end and codes == {"closed"})
                await transfer(bystander, its_peer, [b"unharmed"])
                await trio.sleep(2)
                assert links(fabric) == others
                assert len(a.statistics().connections) == len(b.statistics().connections) == 1

    fabric, options = Fabric(**FABRICS[name][0]), QUIET | FABRICS[name][1]
    sweep = Sweep(allocations, run_out_of_memory, VISITS, SHARE)
    with sweep.explained():
        fabric.run(main)
    assert sweep.interrupted > 1000 * SHARE


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_each_allocation_of_connecting_can_fail():
    async def accept_all(b):
        while True:
            accepted.append(await story.repeat(b.accept))

    async def main():
        async with (
            fabric.host("b").open_messenger("b", listen="0.0.0.0:1", **QUIET) as b,
            fabric.host("a").open_messenger("a", **QUIET) as a,
            open_background() as nursery,
        ):
            nursery.start_soon(accept_all, b)
            await (await a.connect("b:1")).aclose()
            while sweep:
                with sweep.run(), trio.fail_after(10):
                    connection = await story.repeat(a.connect, "b:1")
                    await trio.sleep(0.01)
                with suppress(messenger.ConnectionLost):
                    await connection.aclose()
                await trio.sleep(10)
                assert not (
                    a.statistics().connections or b.statistics().connections or links(fabric)
                )
                assert not b._connections._coming_up
            assert len(accepted) > sweep.interrupted / 2

    # It is quick enough for more visits, and its helpers run both before and after the dial.
    fabric, sweep = Fabric(networks=["tcp"]), Sweep(allocations, run_out_of_memory, max(VISITS, 3))
    story, accepted = Story((MemoryError, messenger.ConnectError)), []
    with sweep.explained():
        fabric.run(main)
    assert sweep.interrupted > 500


@pytest.mark.parametrize(
    ("role", "caught"), [("sender", True), ("receiver", True), ("sender", False)]
)
def test_ctrl_c_can_come_at_each_step(role, caught):
    """The program is the main task, at host a. Its peer is another task, at host b."""

    async def play(story, connection, sends, buffer):
        if sends:
            await story.send(connection, buffer)
        else:
            await story.receive(connection)

    async def peer(story, b, buffer, outcome):
        connection = await b.accept()
        try:
            await play(story, connection, role == "receiver", buffer)
            if role == "receiver":
                await connection.aclose()
        except (messenger.ChannelBroken, trio.EndOfChannel):
            pass
        await outcome.send((await connection.wait_closed()).code)

    async def program(story, buffer):
        async with fabric.host("a").open_messenger("a", **options) as a:
            connection = await a.connect("b:1")
            await active(connection, "rdma", 1)
            await trio.sleep(0.01)
            stack.enter_context(sweep.run())
            await play(story, connection, role == "sender", buffer)
            await story.repeat(trio.lowlevel.checkpoint)
            story.passing = ()

    async def main():
        async with (
            fabric.host("b").open_messenger("b", listen="0.0.0.0:1", **options) as b,
            open_background() as nursery,
        ):
            outcome, outcomes = trio.open_memory_channel(1)
            while sweep:
                story, left = Story(KeyboardInterrupt if caught else ()), False
                with b.allocate(len(LENT)) as buffer:
                    buffer[:] = LENT
                    nursery.start_soon(peer, story, b, buffer, outcome)
                    try:
                        with trio.fail_after(100), stack:
                            await program(story, buffer)
                        await trio.lowlevel.checkpoint()
                    except KeyboardInterrupt:
                        left = True
                    with trio.fail_after(2):  # so it was told, and did not time out
                        code = await outcomes.receive()
                story.check()
                assert left or (story.clean_end and code == "closed")
                assert code in ("aborted", "closed") and not (caught and left and story.passing)
                assert caught or left == bool(sweep.where)

    fabric, options = Fabric(**FABRICS["rdma"][0]), QUIET | FABRICS["rdma"][1]
    sweep, stack = Sweep(lines, press_ctrl_c, VISITS), ExitStack()
    with sweep.explained():
        fabric.run(main)
    assert sweep.interrupted > 300  # compiled code has no steps at which it can come
