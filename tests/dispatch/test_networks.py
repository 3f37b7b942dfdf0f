"""Rails for each kind of peer, and RPC on the same messenger."""

import pytest
import trio

import messenger
from messenger import dispatch, rpc
from messenger._runtime.tasks import open_background

from ..support import simulated
from .rig import MIB, Note, open_cluster, send_all

SPLIT = {"client": dispatch.Policy(rails="sim1"), "osd": dispatch.Policy(rails=["netdev=eth2"])}


def carriers(m, peer):
    (connection,) = [each for each in m.statistics().connections if each.peer.name == peer]
    return {(rail.transport, rail.netdev) for rail in connection.rails if rail.state == "active"}


@pytest.mark.parametrize("first", ["osd.0", "osd.1"])
@simulated
async def test_each_kind_of_peer_has_its_own_rails_whoever_dials(fabric, first):
    async with open_cluster(fabric) as cluster:
        osd = await cluster.start("osd.0", policies=SPLIT, listen=True)
        other, client = await cluster.start("osd.1"), await cluster.start("client", listen=False)
        await client.send("osd.0", Note(0))
        await (osd.send("osd.1", Note(0)) if first == "osd.0" else other.send("osd.0", Note(0)))
        await trio.sleep(1)
        assert carriers(osd.messenger, "client") == {("rdma", "eth1")}
        assert carriers(osd.messenger, "osd.1") == {("rdma", "eth2")}

        osd.host.cards[2].block_rdma()
        osd.host.cards[0].cut()  # so that the offers are made again
        await send_all(osd, "osd.1", [1], MIB)
        await trio.sleep(10)
        assert other.notes("osd.0")[-1] == 1
        assert carriers(osd.messenger, "client") == {("rdma", "eth1")}
        assert carriers(osd.messenger, "osd.1") == {("tcp", "eth2")}


@simulated
async def test_a_peer_that_dialled_before_serve_gets_its_rails_too(fabric):
    async with (
        open_cluster(fabric) as cluster,
        fabric.host("b").open_messenger("osd.0", listen="0.0.0.0:1") as b,
        open_background() as nursery,
    ):
        cluster.addresses["osd.0"] = "b:1"
        client = await cluster.start("client", policies={"osd": dispatch.Policy(lossy=True)})
        await client.send("osd.0", Note(0))
        await trio.sleep(1)
        await nursery.start(dispatch.Dispatcher(b, policies=SPLIT).serve)
        await client.flush("osd.0")
        await trio.sleep(1)
        assert carriers(b, "client") == {("rdma", "eth1")}


@simulated
async def test_bad_rails_are_named(fabric):
    for rails, words in ("vlna=100", "Did you mean 'vlan'"), (100, "rails takes selectors"):
        with pytest.raises(messenger.ConfigError, match=words):
            dispatch.Policy(rails=rails)
    async with fabric.host("a").open_messenger("a") as a:
        dispatcher = dispatch.Dispatcher(a, policies={"osd": dispatch.Policy(rails="vlan=7")})
        with pytest.raises(messenger.ConfigError, match="vlan=7"):
            await dispatcher.serve()


@pytest.mark.parametrize("stopped", ["rpc", "dispatch"])
@simulated
async def test_rpc_and_dispatch_serve_one_messenger_and_stop_apart(fabric, stopped):
    service, notes = rpc.Service(), []
    service.method(lambda: "well", name="health")

    async def call(connection):
        async with rpc.open_client(connection) as client:
            assert await client.call("health") == "well"

    async with (
        open_cluster(fabric) as cluster,
        fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as b,
        fabric.host("admin").open_messenger("admin") as admin,
        open_background() as nursery,
        open_background() as dispatching,
    ):
        cluster.addresses["b"], dispatcher = "b:1", dispatch.Dispatcher(b)
        dispatcher.handler(Note)(lambda sender, note: notes.append(note.number))
        await dispatching.start(dispatcher.serve)
        early = await admin.connect("b:1")
        server = await nursery.start(rpc.serve, b, service)
        for number in range(4):
            client = await cluster.start(f"client.{number}", listen=False)
            await client.send("b", Note(number))
            await call(await admin.connect("b:1"))
        if stopped == "rpc":
            await server.shutdown()
            await client.send("b", Note(4))
            await client.flush("b")
            assert (notes, client.heard("b")) == ([0, 1, 2, 3, 4], ["connect"])
            dispatching.cancel_scope.cancel()
            assert (await early.wait_closed()).code == "closed"
        else:
            dispatching.cancel_scope.cancel()
            await trio.sleep(1)
            await call(early)
