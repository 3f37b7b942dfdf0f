"""Programs, crashes, pauses and disks."""

import pytest
import trio

import messenger
from messenger.testing import Fabric, Fault

from ..support import connected, simulated
from .rig import answers, dial, echo, said


def ticking(ticks):
    """A program whose work is in a task of its own nursery."""

    async def tick():
        while True:
            await trio.sleep(1)
            ticks.append(round(trio.current_time(), 3))

    async def program(host):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tick)

    return program


@pytest.mark.parametrize(
    ("stop", "go", "expected"),
    [("crash", "boot", [1, 2, 11.5]), ("pause", "resume", [1, 2, 10.5, 11.5])],
)
@simulated
async def test_a_host_s_tasks_stop_until_it_is_back(fabric, stop, go, expected):
    host, ticks, others = fabric.host("a"), [], []
    host.start(ticking(ticks))
    fabric.host("b").start(ticking(others))
    await trio.sleep(2.5)
    for _ in range(2):
        getattr(host, stop)()
    fabric.heal()
    await trio.sleep(8)
    for _ in range(2):
        getattr(host, go)()
    await trio.sleep(1.2)
    assert (ticks, others) == (expected, list(range(1, 12)))


@pytest.mark.parametrize(("stop", "go"), [("crash", "boot"), ("pause", "resume")])
@pytest.mark.parametrize("is_before_the_run", [True, False])
def test_a_program_waits_for_a_host_that_is_out(stop, go, is_before_the_run):
    async def program(host):
        began.append(trio.current_time())

    def prepare():
        getattr(host, stop)()
        host.start(program)

    async def main():
        if not is_before_the_run:
            prepare()
        await trio.sleep(5)
        getattr(host, go)()
        await trio.sleep(1)

    fabric, began = Fabric(), []
    host = fabric.host("a")
    if is_before_the_run:
        prepare()
    fabric.run(main)
    assert began == [5]


@simulated
async def test_a_program_runs_after_each_boot_once_the_last_has_unwound(fabric):
    async def program(host):
        story.append("begins")
        try:
            await trio.sleep_forever()
        finally:
            for _ in range(10):
                await trio.lowlevel.cancel_shielded_checkpoint()
            story.append("ends")

    host, story = fabric.host("a"), []
    host.start(program)
    await trio.sleep(1)
    for _ in range(10):
        for _ in range(2):  # the boot in between has no time to start it
            host.restart()
        await trio.sleep(1)
    assert story == ["begins", *["ends", "begins"] * 10]


def test_programs_end_with_the_run_and_do_not_reach_the_next():
    fabric, ticks = Fabric(), []
    fabric.host("a").start(ticking(ticks))
    fabric.run(trio.sleep, 1.5)

    async def main():
        fabric.host("a").restart()
        await trio.sleep(3)

    fabric.run(main)
    assert ticks == [1]


def test_a_program_s_exception_fails_the_run_at_once():
    async def program(host):
        async with trio.open_nursery():
            await trio.sleep(1)
            raise KeyError("mine")

    fabric = Fabric()
    fabric.host("a").start(program)
    with pytest.raises(KeyError, match="mine"):
        fabric.run(trio.sleep, 100)
    assert fabric.trace[-1].split()[0] == "1.000000"


async def test_programs_need_the_fabric_s_own_run():
    with pytest.raises(messenger.ConfigError, match=r"fabric\.run"):
        Fabric().host("a").start(echo)


# Crashes


@pytest.mark.parametrize("network", ["tcp", "rdma"])
def test_a_host_that_is_down_is_silent_and_then_is_another(network):
    async def main():
        async with fabric.host("a").open_messenger("a") as m:
            channel = await dial(m, "b")
            assert await answers(channel)
            host.crash()
            with pytest.raises(messenger.ConnectError) as caught:
                await m.connect("b:1")
            assert caught.value.reason.code != "refused"
            host.boot()
            with pytest.raises(messenger.PeerRestarted):
                await answers(channel, 10)
            assert await answers(await dial(m, "b"))

    fabric = Fabric(networks=[network])
    (host := fabric.host("b")).start(echo)
    fabric.run(main)


@pytest.mark.parametrize("delay", [0.0005, 0.0015], ids=["request", "answer"])
@simulated(networks=["tcp"], latency=0.001)
async def test_a_peer_whose_packets_a_crash_lost_soon_hears_of_it(fabric, delay):
    (host := fabric.host("b")).start(echo)
    async with fabric.host("a").open_messenger("a") as m:
        channel = await dial(m, "b")
        await trio.sleep(0.5)
        await channel.send("ping")
        await trio.sleep(delay)
        host.restart()
        with trio.fail_after(2), pytest.raises(messenger.PeerRestarted):
            await channel.receive()


@simulated(networks=["tcp"])
async def test_so_does_one_that_has_filled_its_buffer(fabric, monkeypatch):
    monkeypatch.setattr("messenger.testing._links._CAPACITY", 10_000)
    (host := fabric.host("b")).start(echo)
    async with fabric.host("a").open_messenger("a") as m:
        channel = await dial(m, "b")
        host.pause()
        await channel.send(bytes(50_000))
        await trio.sleep(0.5)
        host.restart()
        with trio.fail_after(2), pytest.raises(messenger.PeerRestarted):
            await channel.receive()


@simulated
async def test_cleanup_after_a_crash_reaches_neither_peer_nor_disk(fabric):
    async def program(host):
        if lives:
            return lives.append(trio.current_time())
        lives.append(0)
        async with host.open_messenger("a") as m:
            channel = await dial(m, "b")
            try:
                await trio.sleep_forever()
            finally:
                host.disk["last"] = b"words"
                with trio.CancelScope(shield=True):
                    await channel.send("last words")
                    await channel.flush()

    host, lives = fabric.host("a"), []
    async with fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as m:
        host.start(program)
        channel = await (await m.accept()).accept_channel()
        await trio.sleep_until(1)
        host.restart()
        with pytest.raises(messenger.ConnectionLost):
            await channel.receive()
        await trio.sleep(100)
    assert not host.disk and lives == [0, pytest.approx(1, abs=0.001)]


@simulated
async def test_a_block_ends_at_a_crash_and_the_next_waits_for_the_boot(fabric):
    async def daemon():
        for _ in range(2):
            async with host.open_messenger("a"):
                opened.append(round(trio.current_time()))
                await trio.sleep(5)

    host, opened = fabric.host("a"), []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(daemon)
        await trio.sleep(1)
        host.crash()
        await trio.sleep(2)
        host.boot()
    assert opened == [0, 3]


@simulated
async def test_so_does_a_block_that_is_closing(fabric):
    fabric.host("b").start(echo)
    async with trio.open_nursery() as nursery, fabric.host("a").open_messenger("a") as m:
        channel = await dial(m, "b")
        faults = [Fault(0, "partition", "a", lasting=0.5), Fault(0.5, "crash", "a", lasting=0)]
        nursery.start_soon(fabric.play, faults)
        await trio.sleep(0.1)
        await channel.send("held")
    assert trio.current_time() < 1


# Pauses


@pytest.mark.parametrize("network", ["tcp", "rdma"])
def test_a_paused_host_keeps_its_links_and_what_was_sent_to_it(network):
    async def main():
        async with fabric.host("a").open_messenger("a") as m:
            channel = await dial(m, "b")
            await trio.sleep(1)
            host.pause()
            assert not await answers(channel, 10)
            (connection,) = m.statistics().connections
            assert "down" not in {rail.state for rail in connection.rails}
            host.resume()
            with trio.fail_after(0.001):
                assert await channel.receive() == "ping"

    fabric = Fabric(networks=[network])
    (host := fabric.host("b")).start(echo)
    fabric.run(main)


@simulated
async def test_a_paused_messenger_is_silent_whoever_calls_it(fabric):
    async with connected(fabric) as link:
        fabric.host("b").pause()
        await link.x.send("in")
        await link.y.send("out")
        for channel in link.x, link.y:
            with trio.move_on_after(1):
                pytest.fail(await channel.receive())
        assert link.x.statistics().acknowledged == 0
        fabric.host("b").resume()
        assert [await link.y.receive(), await link.x.receive()] == ["in", "out"]


@simulated
async def test_a_task_that_was_ready_is_held_and_loses_nothing(fabric):
    async def program(host):
        with trio.move_on_after(2):
            got.append(await receive.receive())

    (send, receive), got, host = trio.open_memory_channel(0), [], fabric.host("a")
    host.start(program)
    await trio.sleep(1)
    send.send_nowait("kept")
    host.pause()
    await trio.sleep(5)
    assert not got
    host.resume()
    await trio.sleep(0.1)
    assert got == ["kept"]


@simulated
async def test_a_crash_ends_a_pause(fabric):
    host, ticks = fabric.host("a"), []
    host.start(ticking(ticks))
    await trio.sleep(0.5)
    host.pause()
    await trio.sleep(2)
    host.restart()
    await trio.sleep(1.2)
    assert ticks == [3.5]


@pytest.mark.parametrize("fails", [True, False])
def test_a_run_ends_though_a_host_is_paused(fails):
    async def main():
        async with connected(fabric):
            for name in "bc":
                fabric.host(name).pause()
            await trio.sleep(2)
            assert not fails, "mine"

    fabric = Fabric()
    fabric.host("c").start(echo)
    try:
        fabric.run(main)
    except AssertionError as error:
        assert fails and "mine" in str(error)
    else:
        assert not fails


# Disks


def after_a_crash(seed, work):
    async def main():
        await work(host.disk)
        host.restart()
        survivors = dict(host.disk)
        host.restart()
        assert dict(host.disk) == survivors, "what survives once is durable"
        return survivors

    fabric = Fabric(seed)
    host = fabric.host("a")
    return fabric.run(main)


def test_a_crash_keeps_what_was_synced_and_may_undo_the_rest():
    async def work(disk):
        disk.update(kept=b"old", changed=b"old", deleted=b"old")
        await disk.sync()
        disk.update(changed=b"new", added=b"new")
        del disk["deleted"]

    found = [after_a_crash(seed, work) for seed in range(40)]
    assert found[0] == after_a_crash(0, work)
    assert {
        name: {each.get(name) for each in found} for name in ("kept", "changed", "added", "deleted")
    } == {
        "kept": {b"old"},
        "changed": {b"old", b"new"},
        "added": {None, b"new"},
        "deleted": {None, b"old"},
    }


def test_a_sync_covers_only_what_was_written_before_it():
    async def work(disk):
        async with trio.open_nursery() as nursery:
            for value in b"1", b"2":
                disk["x"] = value
                nursery.start_soon(disk.sync)
                await trio.testing.wait_all_tasks_blocked()
            disk["x"] = b"3"

    assert {after_a_crash(seed, work)["x"] for seed in range(40)} == {b"2"}


@simulated(seed=1)
async def test_a_sync_that_a_crash_interrupts_does_not_succeed(fabric):
    async def crash():
        host.crash()

    host = fabric.host("a")
    host.disk.update({str(number): b"" for number in range(20)})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(crash)
        with pytest.raises(OSError, match="crashed"):
            await host.disk.sync()
    assert len(host.disk) < 20 and said(fabric)[1].startswith("a loses unsynced changes to '")


def test_a_disk_holds_copies_of_bytes_and_nothing_else():
    disk, data = Fabric().host("a").disk, bytearray(b"one")
    disk["x"] = data
    data[:] = b"two"
    with pytest.raises(TypeError, match="Encode"):
        disk["y"] = 3
    assert dict(disk) == {"x": b"one"}


def test_each_host_has_chance_of_its_own_from_the_seed():
    def draw(seed, name):
        return Fabric(seed).host(name).random.random()

    assert draw(1, "a") == draw(1, "a") not in (draw(2, "a"), draw(1, "b"))


def test_a_program_is_not_silently_left_out_of_trio_s_own_run():
    fabric = Fabric()
    fabric.host("a").start(echo)
    with pytest.raises(messenger.ConfigError, match=r"fabric\.run"):
        trio.run(echo, fabric.host("b"))
