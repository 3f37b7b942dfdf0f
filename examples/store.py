"""A small object store in the manner of Ceph: a monitor, three storage daemons and a client.

    python examples/store.py

runs them all on loopback. One daemon dies during the writes, returns at another address, and
catches up. docs/dispatch.md says how to run each on its own host.

A write is acknowledged once every daemon in the map holds it, and a daemon that joins serves no
client until it has copied all that the others hold. So what was acknowledged can be read while one
of those lives. Objects are written once, and kept in memory.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

import messenger
from messenger import rpc
from messenger.dispatch import Dispatcher, Policy, Sender, UnknownPeer, message

DAEMONS = 3
RETRY = 30  # seconds until a request is made again, if no new map has come


@dataclass
class Osd:
    public: str
    cluster: str
    incarnation: int
    is_ready: bool = False  # whether it holds every object


@message(1, urgent=True, ttl=2, typed=True)  # a late one would vouch for a daemon that is cut off
@dataclass
class Heartbeat:
    osd: Osd
    caught_up: int  # the last epoch in which it did


@message(2)
@dataclass
class Subscribe:
    pass


@message(3, urgent=True, typed=True)
@dataclass
class Map:
    epoch: int
    osds: dict[str, Osd]

    def ready(self) -> list[str]:
        return sorted(name for name, osd in self.osds.items() if osd.is_ready)


@message(4, typed=True)
@dataclass
class Request:
    number: int
    epoch: int
    key: str
    data: bytes | None  # None reads


@message(5, typed=True)
@dataclass
class Pull:
    number: int
    epoch: int
    held: set[str]


@message(6, typed=True)
@dataclass
class Reply:
    number: int
    data: bytes | None = None


@message(7, typed=True)
@dataclass
class Copy:
    key: str
    data: bytes
    write: int | None = None  # if it is to be answered


@message(8, typed=True)
@dataclass
class Copied:
    write: int


def handle(
    dispatcher: Dispatcher,
    kind: str,
    handlers: dict[type, Callable[[Sender, Any], Awaitable[None]]],
) -> None:
    """Take these messages from one kind of peer only. Its certificate has proved its name."""

    async def checked(sender: Sender, received: object) -> None:
        if sender.name.partition(".")[0] != kind:
            raise PermissionError(f"only a {kind} may send that")
        await handlers[type(received)](sender, received)

    for message_type in handlers:
        dispatcher.handler(message_type)(checked)


def report(sender: Sender, received: object, error: Exception) -> None:
    print(f"{type(received).__name__} from {sender.name}: {error!r}", file=sys.stderr)


class Monitor:
    """Keeps the map of the daemons that are up."""

    def __init__(self, m: messenger.Messenger, public: str | None = None) -> None:
        policies = dict.fromkeys(["osd", "client"], Policy(lossy=True, rails=public))
        self.dispatcher = Dispatcher(m, policies=policies, on_down=self.remove, on_error=report)
        handle(self.dispatcher, "osd", {Heartbeat: self.on_heartbeat})
        handle(self.dispatcher, "client", {Subscribe: self.on_subscribe})
        self.map, self.heard, self.subscribers = Map(0, {}), dict[str, float](), set[str]()

    async def run(self, grace: float) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.dispatcher.serve)
            while True:
                await trio.sleep(grace / 5)
                for name in list(self.map.osds):
                    if trio.current_time() > self.heard[name] + grace:
                        await self.remove(name)

    async def on_heartbeat(self, sender: Sender, beat: Heartbeat) -> None:
        self.heard[sender.name] = trio.current_time()
        osd = self.map.osds.get(sender.name)
        if osd is None or osd.incarnation != sender.incarnation:
            self.map.osds[sender.name] = osd = beat.osd
            osd.is_ready = not (self.map.epoch and self.map.ready())  # there is nothing to copy
            await self.publish()
        elif not osd.is_ready and beat.caught_up == self.map.epoch:
            osd.is_ready = True
            await self.publish()
        await sender.reply(self.map)

    async def on_subscribe(self, sender: Sender, _: Subscribe) -> None:
        self.subscribers.add(sender.name)
        await sender.reply(self.map)

    async def remove(self, name: str) -> None:
        self.subscribers.discard(name)
        if name in self.map.osds and self.map.ready() != [name]:  # the last may yet return
            del self.map.osds[name]
            await self.publish()

    async def publish(self) -> None:
        if self.map.epoch or len(self.map.osds) == DAEMONS:
            self.map.epoch += 1
            osds = sorted(self.map.osds.items())
            names = [name if osd.is_ready else f"({name})" for name, osd in osds]
            print(f"map {self.map.epoch}:", *names, flush=True)
            for name in [*self.subscribers, *self.map.osds]:
                await self.dispatcher.send(name, self.map)


class Member:
    """A daemon or client that follows the monitor's map."""

    def __init__(self, m: messenger.Messenger, monitor: str, policies: dict[str, Policy]) -> None:
        self.addresses = {"mon": monitor}
        self.dispatcher = Dispatcher(m, self.addresses, policies=policies, on_error=report)
        handle(self.dispatcher, "mon", {Map: self.on_map})
        handle(self.dispatcher, "osd", {Reply: self.on_reply})
        self.map, self.changed = Map(0, {}), trio.Event()
        self.numbers, self.replies = itertools.count(), dict[int, Reply | None]()

    def address_of(self, osd: Osd) -> str:
        return osd.public

    async def on_map(self, _: Sender, new: Map) -> None:
        if new.epoch > self.map.epoch:
            for name in self.map.osds.keys() - new.osds.keys():
                del self.addresses[name]
                self.dispatcher.mark_down(name)  # which drops its queue
            self.addresses.update({name: self.address_of(osd) for name, osd in new.osds.items()})
            self.map = new
            self.wake()

    async def on_reply(self, _: Sender, reply: Reply) -> None:
        if reply.number in self.replies:
            self.replies[reply.number] = reply
            self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed.wait()

    async def ask(self, name: str, request: Request | Pull) -> Reply | None:
        """None means that the map has changed, or that no reply has come."""
        self.replies[request.number] = None
        with suppress(UnknownPeer):  # it has just left the map
            await self.dispatcher.send(name, request)
        with trio.move_on_after(RETRY):
            await self.until(lambda: self.replies[request.number] or self.map.epoch > request.epoch)
        return self.replies.pop(request.number)


class Client(Member):
    async def request(self, key: str, data: bytes | None = None) -> bytes | None:
        """Write or read through the key's primary. Try again whenever the map changes."""
        while True:
            if ready := self.map.ready():
                primary = ready[zlib.crc32(key.encode()) % len(ready)]
                request = Request(next(self.numbers), self.map.epoch, key, data)
                if reply := await self.ask(primary, request):
                    return reply.data
            await self.dispatcher.send("mon", Subscribe())
            with trio.move_on_after(RETRY):
                await self.until(lambda: self.map.ready())


@asynccontextmanager
async def open_client(
    m: messenger.Messenger, monitor: str, public: str | None = None
) -> AsyncIterator[Client]:
    client = Client(m, monitor, dict.fromkeys(["mon", "osd"], Policy(rails=public)))
    async with trio.open_nursery() as nursery:
        await nursery.start(client.dispatcher.serve)
        yield client
        nursery.cancel_scope.cancel()


class Daemon(Member):
    """Stores objects. Its first address is public, and any second is on the cluster network."""

    def __init__(
        self,
        m: messenger.Messenger,
        monitor: str,
        public: str | None = None,
        cluster: str | None = None,
    ) -> None:
        policies = {
            "mon": Policy(rails=public),
            "client": Policy(rails=public, lossy=True),
            "osd": Policy(rails=cluster),
        }
        super().__init__(m, monitor, policies)
        handle(self.dispatcher, "client", {Request: self.on_request})
        replication = {Copy: self.on_copy, Copied: self.on_copied, Pull: self.on_pull}
        handle(self.dispatcher, "osd", replication)
        self.messenger, self.objects, self.caught_up = m, dict[str, bytes](), 0
        self.writes: dict[int, tuple[Sender, Reply, set[str]]] = {}  # and who has yet to hold each

    def address_of(self, osd: Osd) -> str:
        return osd.cluster

    async def run(self, grace: float) -> None:
        m, admin = self.messenger, rpc.Service()
        admin.method(self.status)
        ourselves = Osd(m.address, m.addresses[-1] if m.addresses[1:] else m.address, m.incarnation)
        async with trio.open_nursery() as nursery:
            await nursery.start(self.dispatcher.serve)
            await nursery.start(rpc.serve, m, admin)
            nursery.start_soon(self.catch_up)
            while True:
                await self.dispatcher.send("mon", Heartbeat(ourselves, self.caught_up))
                await trio.sleep(grace / 5)

    def status(self) -> dict[str, Any]:
        """What this daemon holds, and how its peers are."""
        peers = {name: self.dispatcher.peer(name).state for name in self.addresses}
        return {"epoch": self.map.epoch, "objects": len(self.objects), "peers": peers}

    async def on_map(self, sender: Sender, new: Map) -> None:
        if new.epoch > self.map.epoch:
            self.writes.clear()  # their clients make them again
        await super().on_map(sender, new)

    async def on_request(self, sender: Sender, request: Request) -> None:
        await self.until(lambda: self.map.epoch >= request.epoch)
        if self.map.epoch > request.epoch:
            return
        if request.data is None:
            await sender.reply(Reply(request.number, self.objects.get(request.key)))
            return
        self.objects[request.key], write = request.data, next(self.numbers)
        self.writes[write] = sender, Reply(request.number), set(self.map.osds)
        for name in list(self.map.osds):  # to itself too, so that all answer alike
            with suppress(UnknownPeer):  # while this waits for room, so does the client
                await self.dispatcher.send(name, Copy(request.key, request.data, write))

    async def on_copy(self, sender: Sender, copy: Copy) -> None:
        self.objects[copy.key] = copy.data
        if copy.write is not None:
            await sender.reply(Copied(copy.write))

    async def on_copied(self, sender: Sender, copied: Copied) -> None:
        if copied.write in self.writes:
            client, reply, lacking = self.writes[copied.write]
            lacking.discard(sender.name)
            if not lacking:
                del self.writes[copied.write]
                await client.reply(reply)

    async def on_pull(self, sender: Sender, pull: Pull) -> None:
        await self.until(lambda: self.map.epoch >= pull.epoch)  # so later writes go to it too
        for key in self.objects.keys() - pull.held:
            await sender.reply(Copy(key, self.objects[key]))
        await sender.reply(Reply(pull.number))

    async def catch_up(self) -> None:
        """Pull from every daemon that is ready, since each may have had writes under way."""

        def is_behind() -> bool:
            osd = self.map.osds.get(self.messenger.name)
            return osd is not None and not osd.is_ready and self.caught_up < self.map.epoch

        while True:
            await self.until(is_behind)
            epoch = self.map.epoch
            for name in self.map.ready():
                if not await self.ask(name, Pull(next(self.numbers), epoch, set(self.objects))):
                    break
            else:
                self.caught_up = epoch


def open_as(
    name: str, folder: Path, holder: str | None = None, **options: Any
) -> AbstractAsyncContextManager[messenger.Messenger]:
    """Open a messenger with the files that `messenger cert` has made."""
    return messenger.open_messenger(
        name,
        certificate_file=folder / f"{holder or name}.crt",
        key_file=folder / f"{holder or name}.key",
        ca_file=folder / "ca.crt",
        crl_file=folder / "ca.crl",
        **options,
    )


def contents(number: int, size: int) -> bytes:
    return number.to_bytes(4) * (size // 4)


async def write_all(client: Client, numbers: range, size: int) -> None:
    async with trio.open_nursery() as nursery:
        for number in numbers:
            nursery.start_soon(client.request, f"object-{number}", contents(number, size))


async def read_back(client: Client, count: int, size: int) -> None:
    same = [await client.request(f"object-{n}") == contents(n, size) for n in range(count)]
    print(f"{sum(same)} of {count} objects read back")


async def demonstrate(args: argparse.Namespace, folder: Path) -> None:
    async def run_daemon(name: str, task_status: trio.TaskStatus[Any]) -> None:
        with trio.CancelScope() as life:
            async with open_as(name, folder, listen=["127.0.0.1:0", "127.0.0.1:0"]) as m:
                task_status.started((daemon := Daemon(m, mon.address), life))
                await daemon.run(args.grace)

    async with (
        open_as("mon", folder, listen="127.0.0.1:0") as mon,
        trio.open_nursery() as nursery,
        open_as("client.0", folder) as m,
        open_client(m, mon.address) as client,
    ):
        nursery.start_soon(Monitor(mon).run, args.grace)
        for number in range(DAEMONS):
            victim, life = await nursery.start(run_daemon, f"osd.{number}")
        async with trio.open_nursery() as writing:
            writing.start_soon(write_all, client, range(args.writes), args.size)
            while len(victim.objects) < args.writes // 4:  # noqa: ASYNC110
                await trio.sleep(0.001)
            life.cancel()
        await client.until(lambda: "osd.2" not in client.map.osds)
        await nursery.start(run_daemon, "osd.2")
        await client.until(lambda: "osd.2" in client.map.ready())
        async with rpc.connect(m, [client.map.osds["osd.2"].public]) as admin:
            print("osd.2 is back, and holds", (await admin.call("status"))["objects"], "objects")
        await read_back(client, args.writes, args.size)

        async with open_as("osd.1", folder, holder="client.0") as impostor:
            try:
                await impostor.connect(mon.address)
            except messenger.ConnectError as error:
                print("a client that poses as osd.1 is refused:", error.reason.code)
        nursery.cancel_scope.cancel()


async def run_role(args: argparse.Namespace) -> None:
    options = {"listen": args.listen, "advertise": args.advertise}
    async with open_as(args.name, args.certificates, **options) as m:
        print(args.name, "is at", m.address, flush=True)
        if args.name == "mon":
            await Monitor(m, args.public).run(args.grace)
        elif args.name.startswith("osd."):
            await Daemon(m, args.monitor, args.public, args.cluster).run(args.grace)
        else:
            async with open_client(m, args.monitor, args.public) as client:
                await write_all(client, range(args.writes), args.size)
                await read_back(client, args.writes, args.size)


def main() -> None:
    parser = argparse.ArgumentParser(description="A small replicated object store.")
    parser.add_argument("name", nargs="?", help="mon, osd.N or client.N (default: all of them)")
    parser.add_argument("--certificates", type=Path, help="a folder from `messenger cert`")
    parser.add_argument("--monitor", help="the monitor's address")
    parser.add_argument("--listen", nargs="+", help="a public address, and then a cluster address")
    parser.add_argument("--advertise", help="the public address, from beyond a NAT")
    parser.add_argument("--public", help="the rails for clients, such as vlan=100")
    parser.add_argument("--cluster", help="the rails for replication, such as vlan=200")
    parser.add_argument("--grace", type=float, default=5, help="seconds until a silent OSD is out")
    parser.add_argument("--writes", type=int, default=50, help="how many are made at once")
    parser.add_argument("--size", type=int, default=100_000, help="of each, in bytes")
    args = parser.parse_args()
    if args.name is None:
        names = ["mon", "client.0", *(f"osd.{number}" for number in range(DAEMONS))]
        with tempfile.TemporaryDirectory() as folder:
            for command in ["init", folder], ["issue", folder, *names]:
                subprocess.check_output([sys.executable, "-m", "messenger", "cert", *command])
            trio.run(demonstrate, args, Path(folder))
        return
    needed = {"mon": ["listen"], "osd": ["listen", "monitor"]}.get(args.name[:3], ["monitor"])
    for option in "certificates", *needed:
        if not getattr(args, option):
            parser.error(f"{args.name} needs --{option}")
    trio.run(run_role, args)


if __name__ == "__main__":
    main()
