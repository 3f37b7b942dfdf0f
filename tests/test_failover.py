"""Rails that die, stall, flap and return, in virtual time."""

import logging

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger.testing import Fabric, strategies

from .conditions import CONDITIONS, in_each_condition
from .support import KIB, MIB, SECRET, active, connected, mixed, noise, rails, simulated, transfer

TCP = {"networks": ["tcp"] * 2, "bandwidth": 125e6}


def sent(connection, transport):
    return sum(rail.bytes_sent for rail in rails(connection, transport))


async def longest_pause(link, seconds, message):
    """Keep the channel full for that long, and return the longest wait for a message."""

    async def send():
        while True:
            await link.x.send(message)

    longest, last = 0, trio.current_time()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        with trio.move_on_after(seconds):
            while await link.y.receive() == message:
                longest, last = max(longest, trio.current_time() - last), trio.current_time()
            pytest.fail("a message was damaged")
        nursery.cancel_scope.cancel()
    return max(longest, trio.current_time() - last)


@in_each_condition()
async def test_traffic_goes_rdma_then_tcp_then_rdma(fabric, turn, caplog):
    async with connected(fabric) as link:
        await active(link.ab, "rdma", 2)
        await active(link.ba, "rdma", 2)
        before = sent(link.ab, "tcp")
        await transfer(link.x, link.y, mixed(12))
        fabric.host("a").cards[1].cut()
        await transfer(link.x, link.y, mixed(12))
        assert sent(link.ab, "tcp") == before
        with caplog.at_level(logging.INFO):
            fabric.host("b").cards[2].block_rdma()
            await transfer(link.x, link.y, mixed(12))
            await trio.sleep(20)
        assert sent(link.ab, "tcp") > 12 * MIB
        assert all(
            rail.reason for rail in rails(link.ab) + rails(link.ba) if rail.state != "standby"
        )
        lines = [line for line in caplog.messages if line.startswith("a: RDMA rail to b (sim2")]
        assert sum("worked, then stopped" in line for line in lines) == 1
        fabric.heal()
        with trio.fail_after(3 + 40 * turn):
            await active(link.ab, "rdma", 2)
        assert {rail.reason.code for rail in rails(link.ab, "rdma", "active")} == {"returned"}
        before = sent(link.ab, "tcp")
        await transfer(link.x, link.y, mixed(12))
        assert sent(link.ab, "tcp") == before


@pytest.mark.slow
@pytest.mark.parametrize("size", [16 * KIB, 256 * KIB])
@pytest.mark.parametrize("host", ["a", "b"])
@pytest.mark.parametrize(
    ("fault", "pause"),
    [
        ("cut", 0.05),
        ("reset", 0.05),
        ("blackhole", 0.5),
        ("deaf", 0.5),
        ("mute", 0.5),
        ("stall", 0.5),
    ],
)
@simulated(**TCP)
async def test_a_fault_pauses_delivery_briefly(fabric, fault, pause, host, size):
    async with connected(fabric, window=2 * MIB) as link, trio.open_nursery() as nursery:
        await active(link.ab, "tcp", 2)
        nursery.start_soon(fabric.play, [messenger.testing.Fault(0.05, fault, host, 1, 0.6)])
        assert await longest_pause(link, 0.6, noise(size)) <= pause


@pytest.mark.parametrize("direction", ["in", "out", "both"])
@in_each_condition(**TCP)
async def test_silent_loss_is_found_while_idle_and_the_rail_returns(fabric, turn, direction):
    async with connected(fabric) as link:
        await active(link.ba, "tcp", 2)
        events = link.ba.rail_events()
        fabric.host("a").cards[1].blackhole(direction)
        with trio.fail_after(5 + 40 * turn):
            while (event := await anext(events)).rail.state != "down":
                pass
        assert (event.peer.name, event.rail.netdev, event.rail.step) == ("a", "eth1", "traffic")
        await trio.sleep(100)
        fabric.heal()
        with trio.fail_after(3 + 40 * turn):
            await active(link.ab, "tcp", 2)


@in_each_condition(**TCP)
async def test_the_dialler_returns_by_any_address_that_it_has_learned(fabric, turn):
    async with connected(fabric) as link:
        await active(link.ab, "tcp", 2)
        first, second = fabric.host("b").cards
        second.cut()
        await trio.sleep(5)  # so its address has left the listener's offer
        first.cut()
        await link.x.send(b"there")
        await link.y.send(b"back")
        await trio.sleep(45)
        second.heal()
        with trio.fail_after(3 + 40 * turn):
            assert (await link.y.receive(), await link.x.receive()) == (b"there", b"back")


@simulated(**TCP)
async def test_a_flapping_rail_is_damped(fabric):
    async with connected(fabric) as link:
        joins = 0
        for _ in range(120):
            await trio.sleep(0.5)
            joins += len(rails(link.ab, state="active")) - 1
            fabric.host("a").cards[1].reset()
        assert 3 < joins < 12
        await active(link.ab, "tcp", 2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [16 * KIB, MIB])
@simulated(**TCP)
async def test_a_very_slow_rail_cannot_stall_the_channel(fabric, size):
    async with connected(fabric) as link:
        await active(link.ab, "tcp", 2)
        fabric.host("a").cards[1].slow(100_000)
        with trio.fail_after(128 * MIB / 125e6 + 1):
            await transfer(link.x, link.y, [noise(size)] * (128 * MIB // size))


@pytest.mark.slow
@simulated(**TCP)
async def test_striping_follows_each_rail_s_rate(fabric):
    async with connected(fabric) as link:
        await active(link.ab, "tcp", 2)
        fabric.host("a").cards[1].slow(125e6 / 4)
        with trio.fail_after(128 * MIB / (0.9 * 1.25 * 125e6)):
            await transfer(link.x, link.y, [noise(4 * MIB)] * 32)
        await link.x.flush()  # until then, the fast rail may seem to have a queue
        slow = rails(link.ab)[1].bytes_sent
        await transfer(link.x, link.y, [b"small"] * 100)
        assert rails(link.ab)[1].bytes_sent - slow < 100


@pytest.mark.parametrize("host", "ab")
@simulated
async def test_the_cause_replaces_a_symptom_that_came_first(fabric, host):
    async with connected(fabric) as link:
        connection = link.ab if host == "a" else link.ba
        await active(connection, "rdma", 2)
        card = fabric.host(host).cards[1]
        card.blackhole()
        card.reset()
        await trio.sleep(0.01)
        (symptom,) = [r.reason for r in rails(connection, "rdma") if r.netdev == card.name]
        assert symptom.code != "link_down"
        card.cut()
        await trio.sleep(3)
        (cause,) = [r.reason for r in rails(connection, "rdma") if r.netdev == card.name]
        assert cause.code == "link_down"


@in_each_condition()
async def test_a_peer_that_is_silent_for_ten_seconds_is_not_dead(fabric, turn):
    async with connected(fabric, reconnect_timeout=0) as link:
        await trio.sleep(1 + 40 * turn)
        events = link.ab.rail_events()
        for card in fabric.host("b").cards:
            card.stall()
        await link.x.send(noise(MIB))
        await trio.sleep(10)
        fabric.heal()
        assert await link.y.receive() == noise(MIB)
        with trio.move_on_after(5):
            pytest.fail(str(await anext(events)))


@simulated
async def test_a_peer_that_is_gone_gives_the_counts(fabric):
    async with connected(fabric, reconnect_timeout=5, window=MIB) as link:
        for message in b"one", b"two":
            await link.x.send(message)
        await link.x.flush()
        await link.x.send(noise(2 * MIB))
        await link.x.send(b"held behind it")
        await trio.sleep(1)
        for card in fabric.host("b").cards:
            card.blackhole()
        with trio.fail_after(10), pytest.raises(messenger.ConnectionLost) as caught:
            await link.x.flush()
        assert (caught.value.acknowledged, caught.value.in_doubt) == (2, 2)
        assert (await link.ba.wait_closed()).code == "reconnect_timeout"
        assert [await link.y.receive(), await link.y.receive()] == [b"one", b"two"]
        with pytest.raises(messenger.ConnectionLost):
            await link.y.receive()
        assert not any(card._nic.links for name in "ab" for card in fabric.host(name).cards)


@simulated(networks=["tcp"])
async def test_no_reconnect_timeout_means_lossy(fabric):
    async with connected(fabric, reconnect_timeout=0) as link:
        fabric.host("a").cards[0].reset()
        with trio.fail_after(0.01), pytest.raises(messenger.ConnectionLost):
            await link.x.receive()


@in_each_condition()
async def test_a_peer_that_restarts_is_known_at_once(fabric, turn):
    async def daemon(task_status):
        async with fabric.host("b").open_messenger("b", listen="0.0.0.0:1"):
            task_status.started()
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery, fabric.host("a").open_messenger("a") as a:
        await nursery.start(daemon)
        channel = await (await a.connect("b:1")).open_channel("data")
        await trio.sleep(1 + 40 * turn)
        fabric.host("b").restart()
        await nursery.start(daemon)
        await channel.send(b"in doubt")
        with trio.fail_after(2 + 40 * turn), pytest.raises(messenger.PeerRestarted) as caught:
            await channel.flush()
        assert caught.value.in_doubt == 1
        nursery.cancel_scope.cancel()


@in_each_condition()
async def test_a_peer_that_has_given_up_says_so(fabric, turn):
    async with connected(fabric, b={"reconnect_timeout": 1}) as link:
        for card in fabric.host("b").cards:
            card.cut()
        await link.ba.wait_closed()
        fabric.heal()
        with trio.fail_after(5 + 40 * turn):
            assert (await link.ab.wait_closed()).code == "unknown_connection"


@settings(max_examples=60)
@given(
    strategies.fault_schedules(["a", "b"], seconds=3),
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from(list(CONDITIONS.values())),
)
def test_no_schedule_of_faults_loses_a_message(faults, encrypt, seed, conditions):
    async def talk(sender, receiver):
        for _ in range(12):
            await transfer(sender, receiver, mixed(4, 600 * KIB))
            await trio.sleep(0.25)

    async def main():
        async with connected(fabric, secret=SECRET, encrypt=encrypt, window=MIB) as link:
            with trio.fail_after(60 + 300 * conditions.turn):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(fabric.play, faults)
                    nursery.start_soon(talk, link.x, link.y)
                    nursery.start_soon(talk, link.y, link.x)
                await active(link.ab, "rdma", 2)
        assert not any(card._nic.links for name in "ab" for card in fabric.host(name).cards)

    fabric = conditions.fabric(seed, bandwidth=10e6)
    fabric.run(main)


def test_a_seed_repeats_a_run():
    def run(seed):
        async def main():
            async with connected(fabric) as link, trio.open_nursery() as nursery:
                nursery.start_soon(fabric.play, [messenger.testing.Fault(0.001, "mute", "a", 1)])
                await transfer(link.x, link.y, mixed(8))
                return trio.current_time(), link.ab.statistics()

        fabric = Fabric(seed)
        return fabric.run(main)

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("busy", [0.07, 0.13, 0.3])
@simulated(**TCP)
async def test_a_busy_event_loop_still_fails_over(fabric, busy):
    async def hog():
        while True:
            trio.lowlevel.current_clock().jump(busy)
            await trio.sleep(0.001)

    async with connected(fabric) as link, trio.open_nursery() as nursery:
        await active(link.ba, "tcp", 2)
        nursery.start_soon(hog)
        fabric.host("a").cards[1].blackhole()
        with trio.fail_after(60 * busy):
            await transfer(link.x, link.y, [noise(3 * MIB)])
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("name", ["b", "stranger"])
@simulated(**TCP)
async def test_another_messenger_at_a_rail_s_address_is_no_restart(fabric, name):
    host = fabric.host("b")
    async with connected(fabric) as link, host.open_messenger(name, listen="0.0.0.0:1") as other:
        host.cards[1].blackhole()
        listeners = host._platform.dialled.listeners
        listeners[host.cards[1].address, 6800] = listeners["0.0.0.0", 1]
        host.cards[1].reset()
        fabric.heal()
        await trio.sleep(10)
        assert [rail.state for rail in rails(link.ab)] == ["active", "down"]
        assert not other.statistics().connections
        await transfer(link.x, link.y, [b"to the right peer"])


@simulated(networks=["rdma"])
async def test_the_peer_is_told_why_a_rail_was_dropped_before_its_link_closes(fabric):
    async with connected(fabric) as link:
        await active(link.ba, "rdma", 1)
        events = link.ba.rail_events()
        link.ab._core.drop_rail(1, messenger.Reason("silent", "a test"), trio.current_time())
        link.ab._driver.flush()
        while (event := await anext(events)).rail.state != "down":
            pass
        assert event.rail.reason.code == "silent"
