"""Faults that the simulator could flatter: real resets, and real processes."""

import signal
import subprocess
import sys

import pytest
import trio

import messenger

from .relay import Relay
from .support import KIB, MIB, SECRET, connected, noise, transfer

ECHO = """
import sys, time, trio, messenger

async def main():
    async with messenger.open_messenger("echo", listen=sys.argv[1]) as m:
        print(m.address, flush=True)
        channel = await (await m.accept()).accept_channel()
        async for message in channel:
            if message == "be busy":
                time.sleep(10)
            await channel.send(message)

trio.run(main)
"""


@pytest.fixture
def echo():
    """Starts an echo server in a process of its own."""
    started = []

    def start(address="127.0.0.1:0"):
        started.append(
            subprocess.Popen([sys.executable, "-c", ECHO, address], stdout=subprocess.PIPE)
        )
        return started[-1], started[-1].stdout.readline().decode().strip()

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("secret", [None, SECRET])
async def test_numbered_messages_survive_a_hundred_stalls_and_resets(nursery, secret):
    relay, padding = Relay(nursery), noise(200 * KIB)
    received, progress = [0, 0], trio.Event()

    async def send(channel):
        for number in range(10**7):
            await channel.send(
                [number, padding[: number * 7919 % len(padding) * (number % 9 == 0)]]
            )

    async def receive(side, channel):
        async for number, data in channel:
            assert number == received[side] and padding.startswith(data)
            received[side] += 1
            if len(relay.recordings) > resets and len(relay.recordings[-1][0]) > 20 * KIB:
                progress.set()

    resets = 0
    async with (
        connected(secret=secret, via=relay.to, window=MIB) as link,
        trio.open_nursery() as tasks,
    ):
        for side, (sender, receiver) in enumerate([(link.x, link.y), (link.y, link.x)]):
            tasks.start_soon(send, sender)
            tasks.start_soon(receive, side, receiver)
        while resets < 100:
            await progress.wait()
            relay.stall()
            await relay.holding.wait()
            relay.reset()
            resets, progress = len(relay.recordings), trio.Event()
        tasks.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            for side, (sender, receiver) in enumerate([(link.x, link.y), (link.y, link.x)]):
                rest = range(received[side], sender.statistics().sent)
                assert [(await receiver.receive())[0] for _ in rest] == list(rest)
    assert min(received) > 100


@pytest.mark.slow
async def test_a_busy_or_stopped_peer_is_not_a_bad_rail(echo):
    async def endure(stop):
        process, address = echo()
        connection = await m.connect(address)
        channel, events = await connection.open_channel("data"), connection.rail_events()
        await transfer(channel, channel, ["hello"])
        if stop:  # for as long as the other is busy
            process.send_signal(signal.SIGSTOP)
            nursery.start_soon(resume, process)
        await transfer(channel, channel, ["hello" if stop else "be busy", noise(15 * MIB)])
        woken.set()
        await connection.aclose()
        assert [event.rail.reason.code async for event in events] == ["closed"]

    async def resume(process):
        await woken.wait()
        process.send_signal(signal.SIGCONT)

    woken = trio.Event()
    async with (
        messenger.open_messenger("a", reconnect_timeout=0) as m,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(endure, False)
        nursery.start_soon(endure, True)


async def test_a_killed_peer_is_lost_and_its_successor_is_a_restart(echo):
    async with (
        messenger.open_messenger("a", reconnect_timeout=0.2) as hasty,
        messenger.open_messenger("a") as m,
    ):
        for dialler, error in (hasty, messenger.ConnectionLost), (m, messenger.PeerRestarted):
            process, address = echo()
            channel = await (await dialler.connect(address)).open_channel("data")
            await transfer(channel, channel, ["hello"])
            process.kill()
            process.wait()
            await channel.send("in doubt")
            if dialler is m:
                echo(address)
            with pytest.raises(messenger.ConnectionLost) as caught:
                await channel.receive()
            assert (type(caught.value), caught.value.acknowledged, caught.value.in_doubt) == (
                error,
                1,
                1,
            )
