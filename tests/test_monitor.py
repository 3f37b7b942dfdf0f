"""How much the `HostMonitor` does when its host keeps changing, counted on a mock clock."""

from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import trio

from messenger._config.settings import Settings
from messenger._runtime.monitor import HostMonitor
from messenger.fabric.inventory import Route
from messenger.fabric.routing import RouteChanges

from .fabric.hosts import cards, nic, roce, routed
from .fabric.hosts import host as make_host

SMALL = routed(make_host(roce("rdma0", nic("eth0", "10.0.0.1/24", index=2))))
LARGE = replace(SMALL, truncated=("routes",))


def with_guests(inventory, numbers):
    guests = [nic(f"v{n}", "fe80::1/64", kind="veth", index=10 + n) for n in numbers]
    routes = [Route(f"10.8.{n >> 8}.{n & 255}/32", f"v{n}") for n in numbers]
    return replace(
        inventory, interfaces=(*inventory.interfaces, *guests), routes=(*inventory.routes, *routes)
    )


class Host:
    """A platform whose scans take `cost` seconds, and a record of what the monitor does."""

    def __init__(self, inventory, cost):
        self.inventory, self.cost = inventory, cost
        self.scans, self.told, self.lost = [], [], []

    async def scan(self, *, rdma):
        self.scans.append(rdma)
        found = self.inventory
        await trio.sleep(self.cost)
        return found if rdma else replace(found, ports=())

    async def watch(self, changed, rerouted, *, task_status):
        self.changed, self.rerouted = changed, rerouted
        task_status.started()


@asynccontextmanager
async def watched(inventory, cost=0.001):
    host = Host(inventory, cost)
    async with trio.open_nursery() as nursery:
        monitor = HostMonitor("a", Settings(), host, nursery)
        monitor.changed, monitor.link_lost = host.told.append, host.lost.append
        await monitor.start()
        await trio.sleep(100)
        host.scans.clear()
        yield host, monitor
        nursery.cancel_scope.cancel()


async def repeat(action, seconds):
    for _ in range(10 * seconds):
        action()
        await trio.sleep(0.1)


async def test_churning_guests_cost_a_small_share_and_disturb_no_connection(autojump_clock):
    busy = [with_guests(SMALL, range(first, first + 600)) for first in (0, 1)]
    async with watched(busy[0], cost=0.05) as (host, monitor):

        def churn():
            host.inventory = busy[len(host.scans) % 2]
            host.changed(10)

        await repeat(churn, 60)
        assert 0.01 < len(host.scans) * host.cost / 60 < 0.02
        assert host.told == host.lost == []
        began = trio.current_time()
        await monitor.refresh()
        assert trio.current_time() - began < 4 * host.cost


async def test_an_occasional_change_is_seen_at_once(autojump_clock):
    async with watched(SMALL, cost=0.005) as (host, _):
        for count in 1, 2, 3:
            host.inventory = cards(f"10.0.{count}.1/24")
            host.changed(None)
            await trio.sleep(0.02)
            assert len(host.told) == count


@pytest.mark.parametrize(("count", "is_told"), [(1, True), (100, False)])
async def test_a_new_route_opens_no_device(autojump_clock, count, is_told):
    routes = [Route(f"172.16.{n}.0/24", "eth0") for n in range(count + 1)]
    async with watched(routed(SMALL, *routes[:-1])) as (host, monitor):
        host.inventory, seen = routed(SMALL, *routes), []
        monitor.followers = lambda: [lambda _: seen.append(monitor.inventory)]
        host.rerouted(RouteChanges(unknown=True))
        await trio.sleep(0.1)
        assert (host.scans, monitor.inventory) == ([False], host.inventory)
        assert (bool(host.told), seen) == (is_told, [] if is_told else [host.inventory])


async def test_a_flood_of_routes_needs_no_scan_and_reaches_every_connection(autojump_clock):
    cost, calls = 0.0005, [0] * 200

    def follow(number):
        calls[number] += 1
        autojump_clock.jump(cost)

    async with watched(LARGE) as (host, monitor):
        monitor.followers = lambda: (lambda _, n=n: follow(n) for n in range(len(calls)))
        await repeat(lambda: host.rerouted(RouteChanges(unknown=True)), 60)
    assert host.scans == [] and min(calls) >= 8 and sum(calls) * cost / 60 < 0.02


@pytest.mark.parametrize("announced", [2, None])
async def test_a_lost_link_is_reported_once_though_its_announcement_is_dropped(
    autojump_clock, announced
):
    async with watched(SMALL) as (host, _):
        host.inventory = replace(SMALL, interfaces=(replace(SMALL.interfaces[0], up=False),))
        host.changed(announced)
        await trio.sleep(10)
        assert host.lost == ["eth0"]
