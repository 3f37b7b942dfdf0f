"""Redialling: alone, in a crowd, and where another process answers."""

import itertools
import logging
from contextlib import AsyncExitStack, closing
from functools import partial

import pytest
import trio

import messenger
from messenger._paths.dials import DialDeadlines
from messenger._paths.handshake import LinkHandshake
from messenger._runtime.tasks import open_background
from messenger._runtime.timer import Timer, TrioAlarm
from messenger._runtime.trio_internals import trio_clock
from messenger.transports.tcp import Tcp

from .conditions import in_each_condition
from .support import KIB, active, connected, noise, rails, simulated, transfer

ONE = {"networks": ["tcp"]}


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR)


def record_dials(host, redirect=lambda address, port: (address, port)):
    """Note when the host dials. `redirect` stands for a balancer that keeps the source address."""
    transport, times = host._platform.dialled, []
    dial = transport.dial

    async def recording(address, port, via=None):
        times.append(trio.current_time())
        link = await dial(*redirect(address, port), via)
        link.remote = transport._network.resolve(address), port
        return link

    transport.dial = recording
    return times


def losses(events):
    return sum(
        event.previous in ("active", "standby") and event.rail.state == "down"
        for event in events.events
    )


@pytest.mark.parametrize("networks", [["tcp"], ["tcp", "tcp"], ["rdma"]], ids=str)
@in_each_condition()
async def test_one_reset_costs_each_rail_once(fabric, turn, networks):
    async with connected(
        fabric,
        rails=[f"eth{n}" for n in range(len(networks))],
        rdma="prefer" if "rdma" in networks else "off",
    ) as link:
        for _ in range(4):
            await trio.sleep(12)
            before = [rail for rail in rails(link.ab) if rail.state != "down"]
            events = link.ab.rail_events(), link.ba.rail_events()
            await link.x.send(noise(100 * KIB))
            for card in fabric.host("a").cards:
                card.reset()
            assert await link.y.receive() == noise(100 * KIB)
            await trio.sleep(12)
            assert [losses(each) for each in events] == [len(before)] * 2
            assert len([rail for rail in rails(link.ba) if rail.state != "down"]) == len(before)


@in_each_condition(**ONE)
async def test_a_translated_address_does_not_fight_the_pair_behind_it(fabric, turn):
    async def via(address):
        return "192.0.2.1:80"

    record_dials(fabric.host("a"), lambda *to: ("b", 6800) if to[1] == 80 else to)
    async with connected(fabric, via=via) as link:
        events = link.ba.rail_events()
        await trio.sleep(20)
        fabric.host("a").cards[0].reset()
        await trio.sleep(20)
        assert losses(events) == 1 and len(rails(link.ab, state="active")) == 1


@simulated(**ONE)
async def test_nor_does_a_proxy_on_the_dialler_s_own_host(fabric):
    async def via(address):
        return "192.0.2.1:80"

    async def through_proxy(address, port, via=None):
        link = await dial(address, port, via)
        if port == 80:
            link.local = "192.0.2.1", 0
        return link

    transport = fabric.host("a")._platform.dialled
    dials = record_dials(fabric.host("a"), lambda *to: ("b", 6800) if to[1] == 80 else to)
    dial, transport.dial = transport.dial, through_proxy
    async with connected(fabric, via=via):
        await trio.sleep(60)
        assert len(dials) == 1


@in_each_condition(networks=["tcp", "rdma"])
async def test_a_drain_survives_its_rail_s_rejoining(fabric, turn):
    async with connected(fabric) as link:
        await active(link.ba, "rdma", 1)
        link.a.drain("sim1")
        for _ in range(10):
            fabric.host("a").cards[1].reset()
            await trio.sleep(15)
            for end in link.ab, link.ba:
                assert [rail.reason.code for rail in rails(end, "rdma", "standby")] == ["drained"]


# Crowds


async def connect_all(client, address, count):
    async def connect():
        connections.append(await client.connect(address))

    connections = []
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(connect)
    return connections


async def accept_all(server):
    async for _ in server:
        pass


async def all_back(connections):
    for connection in connections:
        await active(connection, "tcp", 1)


@pytest.mark.parametrize("pass_time", [0.1, 1, 4])
@simulated(**ONE)
async def test_the_clients_of_a_busy_server_return_in_a_few_passes(fabric, pass_time):
    async with connected(fabric, b={"max_handshakes": 64}) as link:
        crowd = await connect_all(link.a, "b:6800", 100)
        await trio.sleep(1)
        fabric.host("b").slow(pass_time)
        fabric.host("a").cards[0].reset()
        await trio.sleep(0.001)
        with trio.fail_after(14 * pass_time):
            await all_back(crowd)
        fabric.host("b").slow(0)
        await trio.sleep(100)
        assert len(link.b.statistics().connections) == 101


@simulated(**ONE)
async def test_the_connections_of_a_busy_client_return(fabric):
    async with connected(fabric) as link:
        crowd = await connect_all(link.a, "b:6800", 20)
        fabric.host("a").slow(2)
        fabric.host("a").cards[0].reset()
        await trio.sleep(5)
        with trio.fail_after(30):
            await all_back(crowd)
        fabric.host("a").slow(0)


@pytest.mark.parametrize("pass_time", [0, 0.3])
@simulated(**ONE)
async def test_more_connects_at_once_than_any_limit_all_succeed(fabric, pass_time):
    limits = {"max_handshakes": 16, "backlog": 8}
    async with connected(fabric, b=limits) as link, open_background() as nursery:
        nursery.start_soon(accept_all, link.b)
        fabric.host("b").slow(pass_time)
        assert len(await connect_all(link.a, "b:6800", 200)) == 200
        fabric.host("b").slow(0)


@pytest.mark.parametrize(("later", "gives_up"), [(0, 25), (2, 15)])
async def test_a_dial_waits_for_those_that_began_with_it(autojump_clock, later, gives_up):
    async def succeed():
        await trio.sleep(later)
        with deadlines.watch("b"):
            await trio.sleep_until(10)

    deadlines = DialDeadlines(timer := Timer(TrioAlarm(), trio_clock()), 15)
    async with open_background() as nursery:
        nursery.start_soon(timer.run)
        nursery.start_soon(succeed)
        with deadlines.watch("b"):
            await trio.sleep_forever()
    assert trio.current_time() == gives_up


async def test_a_burst_of_connects_succeeds_on_real_sockets():
    async with connected(b={"max_handshakes": 32, "backlog": 16}) as link:
        async with open_background() as nursery:
            nursery.start_soon(accept_all, link.b)
            assert len(await connect_all(link.a, link.b.address, 300)) == 300


@simulated(**ONE)
async def test_a_dial_that_is_stuck_times_out_though_later_ones_succeed(fabric):
    async def keep_connecting():
        while True:
            await trio.sleep(1)
            await link.a.connect("b:6800")

    async with connected(fabric) as link, open_background() as nursery:
        await trio.sleep(20)
        await fabric.host("b")._platform.dialled.listen("0.0.0.0", 9)  # and never accepts
        turns = iter([("b", 9)])
        record_dials(fabric.host("a"), lambda *to: next(turns, to))
        nursery.start_soon(keep_connecting)
        with trio.fail_after(15.1), pytest.raises(messenger.ConnectError, match="connect_timeout"):
            await link.a.connect("b:6800")


@simulated(**ONE)
async def test_greetings_that_lead_nowhere_cannot_lock_out_a_real_peer(fabric):
    async with connected(fabric, max_handshakes=8) as link:
        runtime, idle = link.a._runtime, []
        for _ in range(100):
            idle.append(await runtime.platform.dialled.dial("b", 6800))
            idle[-1].send(LinkHandshake(runtime, idle[-1], []).state.greet(), b"")
        with trio.fail_after(4):
            await link.a.connect("b:6800")


@simulated(**ONE)
async def test_redials_to_a_peer_that_is_down_are_few_and_its_return_is_seen_at_once(fabric):
    async with connected(fabric) as link:
        crowd = await connect_all(link.a, "b:6800", 300)
        listeners = fabric.host("b")._platform.dialled.listeners
        listener = listeners.pop(("0.0.0.0", 6800))
        fabric.host("b").cards[0].reset()
        await trio.sleep(1)
        dials = record_dials(fabric.host("a"))
        await trio.sleep(50)
        assert len(dials) <= 21 * 50
        listeners["0.0.0.0", 6800] = listener
        with trio.fail_after(1.5):
            await all_back(crowd)


@simulated(**ONE)
async def test_the_redials_of_separate_hosts_do_not_keep_in_step(fabric):
    async with connected(fabric), AsyncExitStack() as stack:
        hosts = [fabric.host(f"client{n}") for n in range(10)]
        for host in hosts:
            client = await stack.enter_async_context(host.open_messenger("c", reconnect_timeout=9))
            await client.connect("b:6800")
        fabric.host("b")._platform.dialled.listeners.clear()
        dials = [record_dials(host) for host in hosts]
        fabric.host("b").cards[0].reset()
        await trio.sleep(70)
        tenth = sorted(times[10] for times in dials)
        assert tenth[-1] - tenth[0] > 0.2


@simulated(**ONE)
async def test_a_redial_that_is_swallowed_does_not_hold_up_the_next(fabric):
    async with connected(fabric, reconnect_timeout=5) as link:
        await fabric.host("b")._platform.dialled.listen("0.0.0.0", 9)  # and never accepts
        turns = iter([("b", 9)] * 2)
        record_dials(fabric.host("a"), lambda *to: next(turns, to))
        fabric.host("a").cards[0].reset()
        await transfer(link.x, link.y, [b"through"])


@simulated(**ONE)
async def test_a_crowd_returns_by_the_user_s_address_while_its_pair_is_filtered(fabric):
    async def filtered(address, port, via=None):
        if port != 80:
            await trio.sleep_forever()
        return await dial(address, port, via)

    target, transport = ["b", 6800], fabric.host("a")._platform.dialled
    async with connected(fabric, reconnect_timeout=10) as link:
        await link.ab.aclose()
        record_dials(fabric.host("a"), lambda *_: target)
        dial, transport.dial = transport.dial, filtered
        crowd = await connect_all(link.a, "192.0.2.1:80", 300)
        await trio.sleep(1)
        target[1] = 9
        fabric.host("a").cards[0].reset()
        await trio.sleep(3)
        target[1] = 6800
        with trio.fail_after(2):
            await all_back(crowd)


@simulated(**ONE)
async def test_a_dialler_that_gave_up_waiting_for_the_backlog_takes_no_place_in_it(fabric):
    async def give_up():
        with trio.move_on_after(0.1):
            await link.a.connect("b:6800")

    async with connected(fabric, b={"backlog": 2}) as link, open_background() as nursery:
        for _ in range(10):
            nursery.start_soon(give_up)
        await trio.sleep(0.2)
        nursery.start_soon(accept_all, link.b)
        await trio.sleep(1)
        assert len(link.b.statistics().connections) == 3
        await link.a.connect("b:6800")


async def test_a_listener_may_close_just_as_a_peer_connects():
    listener = await Tcp.listen("127.0.0.1", 0)
    listener.close()  # as if its task had been woken, and had yet to run
    with pytest.raises(trio.ClosedResourceError):
        await listener.accept()


async def test_a_socket_is_closed_if_there_is_no_memory_for_its_link(monkeypatch):
    def fail(sock):
        accepted.append(sock)
        raise MemoryError

    accepted = []
    with closing(await Tcp.listen("127.0.0.1", 0)) as listener:
        with closing(await Tcp.dial(*listener.address)), pytest.raises(MemoryError):
            monkeypatch.setattr("messenger.transports.tcp.TcpLink", fail)
            await listener.accept()
    assert [sock.fileno() for sock in accepted] == [-1]


# Replicas


async def replica(host, task_status, port=1):
    """It offers no address, so only the one that the user gave leads to it."""
    async with host.open_messenger("store", listen=f"0.0.0.0:{port}", rails="eth1") as m:
        task_status.started()
        async with trio.open_nursery() as nursery:
            async for connection in m:
                nursery.start_soon(echo, connection)


async def echo(connection):
    channel = await connection.accept_channel()
    async for message in channel:
        await channel.send(message)


def balance(fabric, how, replicas):
    """Have the client reach "store:1" at each of the replicas in turn."""
    client, turns = fabric.host("a"), itertools.cycle(replicas)
    if how == "balancer":
        fabric._network.addresses["store"] = "192.0.2.1"
        front = "store", "192.0.2.1"
        return record_dials(client, lambda *to: next(turns) if to[0] in front else to)

    async def resolve(name):
        return [fabric.host(each).address for each, _ in replicas]

    client._platform.resolve = resolve
    return record_dials(client, lambda *to: next(turns) if to[0] == "store" else to)


@pytest.mark.parametrize(
    ("how", "replicas"),
    [
        ("name", [("b", 1), ("c", 1), ("d", 1)]),
        ("balancer", [("b", 1), ("c", 1), ("d", 1)]),
        ("balancer", [("b", 1), ("b", 2), ("b", 3)]),
    ],
)
@simulated(networks=["tcp", "tcp"])
async def test_another_replica_is_no_restart_and_a_restart_is(fabric, how, replicas):
    async with open_background() as nursery, fabric.host("a").open_messenger("a") as a:
        for name, port in replicas:
            await nursery.start(partial(replica, port=port), fabric.host(name))
        fabric.host("a").cards[1].blackhole()
        dials, ours = balance(fabric, how, replicas), fabric.host("b")
        channel = await (await a.connect("store:1")).open_channel("echo")
        listeners = ours._platform.dialled.listeners
        for _ in range(3):
            await transfer(channel, channel, [b"to the same process"])
            listener, before = listeners.pop(("0.0.0.0", 1)), len(dials)
            fabric.host("a").cards[0].reset()
            await trio.sleep(20)
            assert len(dials) > before + 10
            listeners["0.0.0.0", 1] = listener
        await transfer(channel, channel, [b"to the same process"])
        ours.restart()
        await nursery.start(replica, ours)
        with trio.fail_after(3), pytest.raises(messenger.PeerRestarted):
            await transfer_one(channel)


async def transfer_one(channel):
    await channel.send(b"in doubt")
    await channel.receive()
