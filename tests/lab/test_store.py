"""The example store, across a router between two VLANs, on real verbs."""

import trio

import messenger
from examples import store

from . import guest

A, B = "198.51.100.1", "203.0.113.2"
MONITOR = f"{A}:6789"
SECRET = b"the lab's own secret"
GRACE = 10
OSDS = {"osd.0": B, "osd.1": B, "osd.2": B}


async def monitor():
    async with messenger.open_messenger("mon", listen=MONITOR, secret=SECRET) as m:
        guest.send("listening")
        await store.run_monitor(m, GRACE)


async def osd(name):
    async with messenger.open_messenger(name, listen=f"{OSDS[name]}:0", secret=SECRET) as m:
        await store.run_osd(m, MONITOR, GRACE)


def rails_to_osds(m, transport):
    return {
        connection.peer.name: rail
        for connection in m.statistics().connections
        for rail in connection.rails
        if connection.peer.name in OSDS and (rail.transport, rail.state) == (transport, "active")
    }


async def client():
    acknowledged, enough = {}, trio.Event()

    async def write():
        number = len(acknowledged)
        key, data = f"object-{number}", number.to_bytes(4) * (20_000 if number % 3 else 100)
        await session.request(key, data)
        acknowledged[key] = data

    async def keep_writing():
        while not enough.is_set():
            await write()
            await trio.sleep(0.2)

    async with (
        messenger.open_messenger("client.0", rails=["vlan=100"], secret=SECRET) as m,
        store.open_client(m, MONITOR) as session,
    ):
        while len(rails := rails_to_osds(m, "rdma")) < 3 or not all(
            rail.bytes_sent > 80_000 for rail in rails.values()
        ):
            await write()
        guest.send((len(acknowledged), {rail.vlan for rail in rails.values()}))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_writing)
            await guest.receive()
            while len(session.map.osds) == 3:
                await session.changed.wait()
            enough.set()
        for _ in range(3):
            await write()
        wrong = [key for key, data in acknowledged.items() if await session.request(key) != data]
        carriers = {kind: sorted(rails_to_osds(m, kind)) for kind in ("rdma", "tcp")}
        return len(acknowledged), wrong, sorted(session.map.osds), carriers


def test_every_acknowledged_object_reads_back(lab):
    lab.fabric("routed")
    before = lab.b.rdma_counters("rxe1")["rcvd_pkts"]
    lab.a.start(monitor).receive()
    daemons = [lab.b.start(osd, name) for name in OSDS]
    writer = lab.a.start(client)
    over_rdma, vlans = writer.receive()
    assert vlans == {100}
    assert lab.b.rdma_counters("rxe1")["rcvd_pkts"] - before > 60

    lab.sh("block_roce")
    daemons[2].kill()
    writer.send("the harm is done")
    written, wrong, survivors, carriers = writer.result()
    assert written > over_rdma + 3
    assert wrong == []
    assert survivors == ["osd.0", "osd.1"]
    assert carriers == {"rdma": [], "tcp": survivors}
