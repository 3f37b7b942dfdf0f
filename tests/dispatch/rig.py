"""Daemons in the simulator that record all that happens to them."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import trio

from messenger import dispatch
from messenger._runtime.tasks import open_background

MIB = 1 << 20


@dispatch.message(1)
@dataclass
class Note:
    number: int
    data: bytes = b""


@dispatch.message(2, urgent=True)
@dataclass
class Beat:
    number: int


@dispatch.message(3)
@dataclass
class Answer:
    number: int
    data: bytes = b""


async def greet(sender, receiver, number=-1):
    await sender.send(receiver.name, Note(number))
    await sender.flush(receiver.name)


async def send_all(daemon, peer, numbers, size=0):
    for number in numbers:
        await daemon.send(peer, Note(number, bytes(size)))


def taking(seconds):
    async def handle(sender, note):
        await trio.sleep(seconds)

    return handle


class Daemon:
    def __init__(self, host, messenger, addresses, policies, catch):
        self.host, self.messenger, self.name = host, messenger, messenger.name
        self.log = []
        self.downs, self.errors = [], []
        self.after_note = self.after_answer = None
        self.dispatcher = dispatch.Dispatcher(
            messenger,
            addresses,
            policies=policies,
            on_connect=lambda peer: self.log.append((peer, "connect")),
            on_reset=lambda peer: self.log.append((peer, "reset")),
            on_restart=lambda peer: self.log.append((peer, "restart")),
            on_down=self.downs.append,
            on_error=(lambda sender, message, error: self.errors.append(error)) if catch else None,
        )
        self.send, self.flush = self.dispatcher.send, self.dispatcher.flush
        self.mark_down, self.peer = self.dispatcher.mark_down, self.dispatcher.peer

        @self.dispatcher.handler(Note)
        async def on_note(sender, note):
            self.log.append((sender.name, note.number))
            if self.after_note:
                await self.after_note(sender, note)

        @self.dispatcher.handler(Answer)
        async def on_answer(sender, answer):
            self.log.append((sender.name, f"answer {answer.number}"))
            if self.after_answer:
                await self.after_answer(sender, answer)

        @self.dispatcher.handler(Beat)
        def on_beat(sender, beat):
            self.log.append((sender.name, f"beat {beat.number}"))

    def heard(self, peer):
        return [what for name, what in self.log if name == peer]

    def notes(self, peer):
        return [what for what in self.heard(peer) if type(what) is int]

    def answers(self, peer):
        return [int(what[7:]) for what in map(str, self.heard(peer)) if what.startswith("answer")]

    @property
    def connections(self):
        return len(self.messenger.statistics().connections)

    def cut(self):
        for card in self.host.cards:
            card.blackhole()


class Cluster:
    def __init__(self, fabric, nursery, options):
        self._fabric, self._nursery, self._options = fabric, nursery, options
        self.addresses = {}

    async def start(
        self, name, *, listen=True, mapped=True, policies=None, host=None, catch=False, **options
    ):
        """With `catch`, it keeps its handlers' exceptions. With `features`, it has only those."""
        host = self._fabric.host(host or name)
        if listen and mapped:
            self.addresses[name] = f"{host.address}:1"
        options = {"listen": "0.0.0.0:1" if listen else None} | self._options | options
        features = options.pop("features", None)

        async def run(task_status):
            async with host.open_messenger(name, **options) as messenger:
                if features is not None:
                    runtime = messenger._runtime
                    runtime.hello = replace(runtime.hello, features=features)
                daemon = Daemon(host, messenger, self.addresses, policies, catch)
                async with open_background() as nursery:
                    await nursery.start(daemon.dispatcher.serve)
                    task_status.started(daemon)
                    await trio.sleep_forever()

        return await self._nursery.start(run)


@asynccontextmanager
async def open_cluster(fabric, **options):
    async with open_background() as nursery:
        yield Cluster(fabric, nursery, {"reconnect_timeout": 2, "peer_timeout": 4} | options)
