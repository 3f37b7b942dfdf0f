"""A bond has a queue pair for each member, and is one rail."""

from dataclasses import replace

import pytest
import trio

from messenger.fabric.inventory import Interface
from messenger.protocols import features
from messenger.testing._platform import SimulatedPlatform

from .support import MIB, active, connected, mixed, rails, simulated, transfer

ONE = {"networks": ("tcp", "rdma")}


@pytest.fixture(params=["a", "b"])
def bond(request, monkeypatch):
    """That host's RDMA card is a bond of three."""

    async def scan(platform, *, rdma):
        inventory = await plain_scan(platform, rdma=rdma)
        if platform.name != request.param:
            return inventory
        management, card = inventory.interfaces
        members = [Interface(f"port{n}", master=card.name) for n in range(3)]
        return replace(inventory, interfaces=(management, replace(card, kind="bond"), *members))

    plain_scan = SimulatedPlatform.scan
    monkeypatch.setattr(SimulatedPlatform, "scan", scan)


def queue_pairs(fabric, host="a"):
    return [link for link in fabric.host(host).cards[1]._nic.links if link.mtu]


@simulated(**ONE)
async def test_its_queue_pairs_share_the_load_and_are_counted_together(fabric, bond):
    async with connected(fabric) as link:
        await trio.sleep(1)
        await transfer(link.x, link.y, [bytes(MIB)] * 12)
        assert [len(queue_pairs(fabric, host)) for host in "ab"] == [3, 3]
        assert all(each.ticket() for each in queue_pairs(fabric))
        (ours,), (theirs,) = rails(link.ab, "rdma"), rails(link.ba, "rdma")
        assert (ours.state, theirs.state) == ("active", "active")
        assert 12 * MIB < ours.bytes_sent == theirs.bytes_received < 13 * MIB


@pytest.mark.parametrize("lane", [0, 2])
@simulated(**ONE)
async def test_the_loss_of_one_is_no_news_and_it_is_made_again(fabric, bond, lane):
    async with connected(fabric) as link:
        await trio.sleep(1)
        events = link.ab.rail_events()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transfer, link.x, link.y, mixed(12))
            await trio.sleep(0.002)
            queue_pairs(fabric)[lane].reset()
        with trio.move_on_after(5):
            pytest.fail(f"{await anext(events)} was announced")
        assert len(queue_pairs(fabric)) == 3


@simulated(**ONE)
async def test_it_fails_drains_and_returns_as_one_rail(fabric, bond):
    async with connected(fabric) as link:
        await trio.sleep(1)
        link.b.drain("eth1")
        await active(link.ab, "rdma", 0)
        link.b.restore("eth1")
        await active(link.ab, "rdma", 1)
        fabric.host("a").cards[1].cut()
        await transfer(link.x, link.y, mixed(4))
        assert [(r.state, r.reason.code) for r in rails(link.ab, "rdma")] == [("down", "link_down")]
        fabric.heal()
        await trio.sleep(5)
        assert (len(rails(link.ba, "rdma", "active")), len(queue_pairs(fabric))) == (1, 3)


@simulated(**ONE)
async def test_a_peer_that_knows_no_lanes_gets_one_queue_pair(fabric, bond, monkeypatch):
    monkeypatch.setattr(features, "ALL", features.ALL & ~features.LANES)
    async with connected(fabric) as link:
        await trio.sleep(5)
        assert (len(rails(link.ab, "rdma", "active")), len(queue_pairs(fabric))) == (1, 1)
