"""The example store on real verbs."""

from pathlib import Path

import trio

import messenger
from examples import store
from messenger import rpc

from ..authority import Authority, pem
from . import guest

SECRET = b"the lab's own secret"
GRACE = 10
OSDS = ["osd.0", "osd.1", "osd.2"]


def rails_to_osds(m, transport):
    return {
        connection.peer.name: rail
        for connection in m.statistics().connections
        for rail in connection.rails
        if connection.peer.name in OSDS and (rail.transport, rail.state) == (transport, "active")
    }


# Across a router between two VLANs

MONITOR = "198.51.100.1:6789"


async def monitor():
    async with messenger.open_messenger("mon", listen=MONITOR, secret=SECRET) as m:
        guest.send("listening")
        await store.Monitor(m).run(GRACE)


async def osd(name):
    async with messenger.open_messenger(name, listen="203.0.113.2:0", secret=SECRET) as m:
        await store.Daemon(m, MONITOR).run(GRACE)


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


# On a public VLAN and a cluster VLAN

PUBLIC, CLUSTER = "vlan=100", "vlan=200"
FOLDER = Path("/tmp/store")
COUNT, SIZE = 12, 150_000


def open_role(name, **options):
    return store.open_as(name, FOLDER, rdma="require", **options)


async def split_monitor():
    async with open_role("mon", listen=MONITOR) as m:
        guest.send("listening")
        await store.Monitor(m, PUBLIC).run(10 * GRACE)


async def split_osd(name, host):
    async with open_role(name, listen=[f"198.51.100.{host}:0", f"203.0.113.{host}:0"]) as m:
        await store.Daemon(m, MONITOR, PUBLIC, CLUSTER).run(GRACE)


async def split_client():
    async with open_role("client.0") as m, store.open_client(m, MONITOR, PUBLIC) as session:
        await store.write_all(session, range(COUNT), SIZE)
        former = session.map.osds["osd.2"].cluster
        guest.send("written")

        await guest.receive()
        for number in range(COUNT):
            assert await session.request(f"object-{number}") == store.contents(number, SIZE)
        guest.send("read")

        await session.until(lambda: "osd.2" not in session.map.osds)
        guest.send("out")
        await session.until(lambda: "osd.2" in session.map.ready())
        returned = session.map.osds["osd.2"]
        assert returned.cluster != former
        async with rpc.connect(m, [returned.public]) as admin:
            return await admin.call("status"), all(
                each.peer.verified for each in m.statistics().connections
            )


def test_clients_and_replication_each_keep_to_their_own_vlan(lab):
    def count():
        """Bytes on each of b's VLANs, both ways, and the packets of the RDMA device beneath."""
        for netdev, device in ("eth1.100", "rxe1"), ("eth2.200", "rxe2"):
            link, rdma = lab.b.netdev_counters(netdev), lab.b.rdma_counters(device)
            yield link["rx_bytes"] + link["tx_bytes"]
            yield rdma["rcvd_pkts"] + rdma["sent_pkts"]

    def since(before):
        return [now - then for now, then in zip(count(), before, strict=True)]

    lab.fabric("vlans")
    ca = Authority()
    files = {"ca.crt": pem(ca.certificate), "ca.crl": pem(ca.crl())}
    for name in "mon", "client.0", *OSDS:
        chain, key = ca.issue(name, starts=-1800)  # a guest's clock may be behind
        files |= {f"{name}.crt": pem(*chain), f"{name}.key": pem(key)}
    writes = (f"printf %s '{data.decode()}' > {FOLDER / name}" for name, data in files.items())
    lab.sh("\n".join([f"mkdir -p {FOLDER}", *writes]))

    lab.a.start(split_monitor).receive()
    lab.a.start(split_osd, "osd.0", 1)
    daemons = [lab.b.start(split_osd, name, 2) for name in OSDS[1:]]
    reader = lab.a.start(split_client)
    assert reader.receive() == "written"

    before = list(count())
    reader.send("read them")
    assert reader.receive() == "read"
    public, public_packets, cluster, _ = since(before)
    assert public > COUNT * SIZE / 2 and public_packets > public / 4400 and cluster < SIZE

    daemons[1].kill()
    assert reader.receive() == "out"
    before = list(count())
    lab.b.start(split_osd, "osd.2", 2)
    status, verified = reader.result()
    public, _, cluster, cluster_packets = since(before)
    assert cluster > COUNT * SIZE and cluster_packets > cluster / 4400 and public < 2 * SIZE
    assert (status["objects"], status["peers"]["osd.0"], verified) == (COUNT, "up", True)
