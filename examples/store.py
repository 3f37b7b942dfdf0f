"""A small object store in the manner of Ceph: a monitor, three storage daemons and a client.

    python examples/store.py      # all of them on loopback; one daemon dies during the writes

    python examples/store.py mon      --listen HOST:PORT                     --secret-file FILE
    python examples/store.py osd.0    --listen HOST:PORT --monitor HOST:PORT --secret-file FILE
    python examples/store.py client.0                    --monitor HOST:PORT --secret-file FILE

A write is acknowledged once every daemon in the map holds it, and the map only shrinks. So what was
acknowledged can be read while one daemon lives. Objects are written once, and kept in memory.
"""

import argparse
import itertools
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

import messenger
from messenger.dispatch import Dispatcher, Policy, Sender, message

DAEMONS = 3
POLICIES = {"client": Policy(lossy=True)}


@message(1, urgent=True)
@dataclass
class Heartbeat:
    address: str


@message(2)
@dataclass
class Subscribe:
    pass


@message(3, urgent=True)
@dataclass
class Map:
    epoch: int
    osds: dict[str, str]  # the address of each one that is up


@message(4)
@dataclass
class Request:
    number: int
    key: str
    data: bytes | None = None  # None reads


@message(5)
@dataclass
class Reply:
    number: int
    epoch: int
    data: bytes | None = None


@message(6)
@dataclass
class Copy:
    number: int
    key: str
    data: bytes


@message(7)
@dataclass
class Copied:
    number: int


async def run_monitor(m: messenger.Messenger, grace: float) -> None:
    dispatcher = Dispatcher(m, policies={"osd": Policy(lossy=True), **POLICIES})
    current, heard = Map(0, {}), dict[str, float]()
    subscribers: set[str] = set()

    async def publish() -> None:
        current.epoch += 1
        print(f"map {current.epoch}: {' '.join(sorted(current.osds))}", flush=True)
        for name in [*subscribers, *current.osds]:
            await dispatcher.send(name, current)

    @dispatcher.handler(Heartbeat)
    async def on_heartbeat(sender: Sender, beat: Heartbeat) -> None:
        heard[sender.name] = trio.current_time()
        if current.epoch:
            await dispatcher.send(sender.name, current)
        else:  # a daemon that came later would lack objects
            current.osds[sender.name] = beat.address
            if len(current.osds) == DAEMONS:
                await publish()

    @dispatcher.handler(Subscribe)
    async def on_subscribe(sender: Sender, _: Subscribe) -> None:
        subscribers.add(sender.name)
        if current.epoch:
            await dispatcher.send(sender.name, current)

    async with trio.open_nursery() as nursery:
        await nursery.start(dispatcher.serve)
        while True:
            await trio.sleep(grace / 5)
            for name in list(current.osds):
                if current.epoch and trio.current_time() > heard[name] + grace:
                    del current.osds[name]
                    await publish()


class Member:
    """A daemon or client that follows the monitor's map."""

    def __init__(self, m: messenger.Messenger, monitor: str) -> None:
        self.addresses = {"mon": monitor}
        self.dispatcher = Dispatcher(m, self.addresses, policies=POLICIES)
        self.dispatcher.handler(Map)(self.on_map)
        self.map, self.changed = Map(0, {}), trio.Event()

    async def on_map(self, _: Sender, new: Map) -> None:
        if new.epoch > self.map.epoch:
            for name in self.map.osds.keys() - new.osds.keys():
                self.dispatcher.mark_down(name)
            self.addresses.update(new.osds)
            self.map = new
            self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


async def run_osd(m: messenger.Messenger, monitor: str, grace: float) -> None:
    member, objects, numbers = Member(m, monitor), dict[str, bytes](), itertools.count()
    dispatcher, holders = member.dispatcher, dict[int, set[str]]()

    async def replicate(client: str, request: Request, data: bytes) -> None:
        holders[number := next(numbers)] = {m.name}
        for name in member.map.osds.keys() - {m.name}:
            await dispatcher.send(name, Copy(number, request.key, data))
        while member.map.osds.keys() - holders[number]:
            await member.changed.wait()
        del holders[number]
        await dispatcher.send(client, Reply(request.number, member.map.epoch))

    @dispatcher.handler(Request)
    async def on_request(sender: Sender, request: Request) -> None:
        while not member.map.epoch:
            await member.changed.wait()
        if request.data is None:
            reply = Reply(request.number, member.map.epoch, objects.get(request.key))
            await dispatcher.send(sender.name, reply)
        else:  # in a task, so that this client's next request need not wait
            objects[request.key] = request.data
            nursery.start_soon(replicate, sender.name, request, request.data)

    @dispatcher.handler(Copy)
    async def on_copy(sender: Sender, copy: Copy) -> None:
        objects[copy.key] = copy.data
        await dispatcher.send(sender.name, Copied(copy.number))

    @dispatcher.handler(Copied)
    def on_copied(sender: Sender, copied: Copied) -> None:
        holders.get(copied.number, set()).add(sender.name)
        member.wake()

    async with trio.open_nursery() as nursery:
        await nursery.start(dispatcher.serve)
        while True:
            await dispatcher.send("mon", Heartbeat(m.address))
            await trio.sleep(grace / 5)


class Client(Member):
    def __init__(self, m: messenger.Messenger, monitor: str) -> None:
        super().__init__(m, monitor)
        self.numbers, self.replies = itertools.count(), dict[int, Reply | None]()
        self.dispatcher.handler(Reply)(self.on_reply)

    def on_reply(self, _: Sender, reply: Reply) -> None:
        if reply.number in self.replies:
            self.replies[reply.number] = reply
            self.wake()

    async def request(self, key: str, data: bytes | None = None) -> bytes | None:
        """Write or read through the key's primary. Try again whenever the map changes."""
        while True:
            epoch, osds, number = self.map.epoch, sorted(self.map.osds), next(self.numbers)
            self.replies[number] = None
            if osds:
                primary = osds[zlib.crc32(key.encode()) % len(osds)]
                await self.dispatcher.send(primary, Request(number, key, data))
            else:
                await self.dispatcher.send("mon", Subscribe())
            with trio.move_on_after(30):
                while not self.replies[number] and self.map.epoch == epoch:
                    await self.changed.wait()
            if (reply := self.replies.pop(number)) and reply.epoch == epoch:
                return reply.data
            await self.dispatcher.send("mon", Subscribe())


@asynccontextmanager
async def open_client(m: messenger.Messenger, monitor: str) -> AsyncIterator[Client]:
    client = Client(m, monitor)
    async with trio.open_nursery() as nursery:
        await nursery.start(client.dispatcher.serve)
        yield client
        nursery.cancel_scope.cancel()


async def exercise(client: Client, victim: trio.CancelScope | None = None) -> None:
    objects = {f"object-{number}": bytes([number]) * 100_000 for number in range(50)}
    for number, (key, data) in enumerate(objects.items()):
        await client.request(key, data)
        if victim and number == 25:
            victim.cancel()
    intact = sum([await client.request(key) == data for key, data in objects.items()])
    print(f"{intact} of {len(objects)} objects read back")


async def demonstrate(grace: float) -> None:
    async def osd(name: str, life: trio.CancelScope) -> None:
        with life:
            async with messenger.open_messenger(name, listen="127.0.0.1:0") as m:
                await run_osd(m, mon.address, grace)

    async with (
        messenger.open_messenger("mon", listen="127.0.0.1:0") as mon,
        messenger.open_messenger("client.0") as m,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(run_monitor, mon, grace)
        for number in range(DAEMONS):
            nursery.start_soon(osd, f"osd.{number}", life := trio.CancelScope())
        async with open_client(m, mon.address) as client:
            await exercise(client, victim=life)
        nursery.cancel_scope.cancel()


async def main(args: argparse.Namespace) -> None:
    if args.name is None:
        return await demonstrate(args.grace)
    options = {key: value for key in ("listen", "secret_file") if (value := getattr(args, key))}
    async with messenger.open_messenger(args.name, **options) as m:
        print(args.name, "is at", m.address, flush=True)
        if args.name == "mon":
            return await run_monitor(m, args.grace)
        if args.name.startswith("osd."):
            return await run_osd(m, args.monitor, args.grace)
        async with open_client(m, args.monitor) as client:
            return await exercise(client)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A small replicated object store.")
    parser.add_argument(
        "name", nargs="?", help="mon, osd.N or client.N (default: all, on loopback)"
    )
    parser.add_argument("--listen", help="an address that the others can dial")
    parser.add_argument("--monitor", help="the monitor's address")
    parser.add_argument("--secret-file", help="from `messenger keygen`")
    parser.add_argument("--grace", type=float, default=2, help="seconds until a silent OSD is out")
    args = parser.parse_args()
    if args.name and not args.name.startswith("client.") and not args.listen:
        parser.error(f"{args.name} needs --listen")
    if args.name not in (None, "mon") and not args.monitor:
        parser.error(f"{args.name} needs --monitor")
    trio.run(main, args)
