"""What it costs to watch a host whose routes and interfaces keep changing."""

import itertools
import logging
import subprocess
import time
from contextlib import contextmanager

import trio

import messenger
from tests.lab import guest
from tests.namespaces import MANAGEMENT, two_hosts
from tests.puppet import PORT, pair

from .report import Row, bounded
from .scale import connections

ROUTES, VETHS, PEERS = 100_000, 2000, 1000
SECONDS = 10  # several of the longest pauses between scans
FLOOD = 10**6
ADDRESS = f"{MANAGEMENT}:{PORT}"


def ipv4(n):
    return f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}/32 via 198.51.100.9"


def ipv6(n):
    return f"2001:db8:{n >> 16:x}:{n & 65535:x}::/64 via fe80::9 dev eth1 table 100"


def flap(route, count=ROUTES):
    return [f"route {verb} {route(n)}" for n in range(count) for verb in ("delete", "add")]


def load(host, commands):
    command = ["ip", "-n", host.name, "-batch", "-"]
    subprocess.run(command, input="\n".join(commands) + "\n", text=True, check=True)


async def churn(commands, rate):
    """Give `ip` so many commands a second, an even number in all, and count them."""
    batch, source = 2 * min(rate // 40 + 1, 500), itertools.cycle(commands)
    began, count = trio.current_time(), 0
    with subprocess.Popen(["ip", "-batch", "-"], stdin=subprocess.PIPE, text=True) as ip:  # noqa: ASYNC220

        async def feed():
            nonlocal count
            while trio.current_time() < began + 30 * SECONDS:
                print(*itertools.islice(source, batch), sep="\n", file=ip.stdin, flush=True)
                count += batch
                await trio.sleep_until(began + count / rate)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(feed)
            await guest.receive()
            nursery.cancel_scope.cancel()
    assert ip.returncode == 0
    return count / (trio.current_time() - began)


@contextmanager
def churning(host, commands, rate):
    """Gives a list that holds, afterwards, the rate that was reached."""
    job, reached = host.start(churn, commands, rate), []
    yield reached
    job.send(None)
    reached.append(job.result())


async def share(puppet):
    await trio.sleep(2)
    began = time.process_time()
    await trio.sleep(SECONDS)
    return 100 * (time.process_time() - began) / SECONDS


async def start(address):
    """Milliseconds of the processor to open a messenger and connect it."""
    logging.disable()
    began = time.process_time()
    async with messenger.open_messenger("c", insecure=True) as m:
        await m.connect(address)
        return 1000 * (time.process_time() - began)


async def accept(puppet):
    await (await puppet.m.accept()).aclose()


def rail_by_a_new_route(hosts, a):
    """Seconds until a rail comes up that lacked only a route."""
    for host, ours, theirs in zip(hosts, (1, 2), (2, 1), strict=True):
        host.sh(f"ip addr flush dev eth2; ip addr add 198.18.{ours}.1/24 dev eth2")
        if ours == 2:
            host.sh(f"ip route add 198.18.{theirs}.1/32 dev eth2")
    a.until("tcp", "down", 1)
    time.sleep(3)  # for the scans that follow a change of address
    began = time.perf_counter()
    hosts[0].sh("ip route add 198.18.2.1/32 dev eth2")
    a.until("tcp", "active", 2)
    return time.perf_counter() - began


class Watcher:
    """A messenger on the first host, connected to the second, and what it cost there at first."""

    def __init__(self, hosts):
        self.host = hosts[0]
        self.a, self.b = pair(*hosts, MANAGEMENT, rails=["eth1", "eth2"], quiet=True)
        self.quiet, self.at_first = self.a.apply(share), self.time_to_open()

    def time_to_open(self):
        taken = self.host.start(start, ADDRESS).result()
        self.b.apply(accept)
        return taken

    def start_up(self, what):
        ours, against = f"{self.time_to_open():.0f} ms", f"a small host: {self.at_first:.0f}"
        return Row(f"{what}, CPU to open and connect", ours, against)

    def cost(self, what, commands, rate):
        with churning(self.host, commands, rate) as reached:
            ours = self.a.apply(share)
        row = bounded(f"{what}, {reached[0]:,.0f} changes a second", ours, "% of a core", 5)
        row.against = f"a quiet host: {self.quiet:.2f}"
        return row

    def add_connections(self, count):
        self.b.job.send(("apply", (connections, count), {}))
        self.a.apply(connections, count, ADDRESS)
        self.b.job.receive()
        time.sleep(SECONDS)  # for their rails
        self.quiet = self.a.apply(share)


def with_routes(hosts):
    watcher, many = Watcher(hosts), f"{ROUTES:,} routes"
    load(hosts[0], (f"route add {ipv4(n)}" for n in range(900)))
    yield watcher.cost("900 routes", flap(ipv4, 900), 100)
    load(hosts[0], (f"route add {ipv4(n)}" for n in range(900, ROUTES)))
    yield watcher.start_up(many)
    for rate in 10, 1000, FLOOD:
        yield watcher.cost(many, flap(ipv4), rate)
    with churning(hosts[0], flap(ipv4), FLOOD):
        delay = rail_by_a_new_route(hosts, watcher.a)
    yield Row("in that flood, from a new route to its rail", f"{delay:.2f} s")
    load(hosts[0], (f"route add {ipv6(n)}" for n in range(ROUTES)))
    yield watcher.cost("as many again in IPv6, in another table", flap(ipv6), FLOOD)
    watcher.add_connections(PEERS)
    yield watcher.cost(f"and {PEERS:,} connections", flap(ipv4), FLOOD)


def with_veths(hosts):
    watcher, many = Watcher(hosts), f"{VETHS:,} veths"
    veth = "link add v{0} up type veth peer name w{0}".format
    load(hosts[0], map(veth, range(VETHS // 2)))
    yield watcher.start_up(many)
    yield watcher.cost(f"{many} that come and go", [veth("x"), "link delete vx"], 10)
    yield watcher.cost(many, ["link set v0 mtu 1400", "link set v0 mtu 1500"], FLOOD)


def run(options):
    for measure in with_routes, with_veths:
        with two_hosts() as hosts:
            yield from measure(hosts)
