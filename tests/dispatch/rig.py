"""Daemons in the simulator that record all that happens to them."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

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


def taking(seconds):
    async def handle(sender, note):
        await trio.sleep(seconds)

    return handle


class Daemon:
    def __init__(self, host, messenger, addresses, policies):
        self.host, self.messenger, self.name = host, messenger, messenger.name
        self.log = []
        self.after_note = None
        self.dispatcher = dispatch.Dispatcher(
            messenger,
            addresses,
            policies=policies,
            on_connect=lambda peer: self.log.append((peer, "connect")),
            on_reset=lambda peer: self.log.append((peer, "reset")),
            on_restart=lambda peer: self.log.append((peer, "restart")),
        )
        self.send, self.flush = self.dispatcher.send, self.dispatcher.flush
        self.mark_down = self.dispatcher.mark_down

        @self.dispatcher.handler(Note)
        async def on_note(sender, note):
            self.log.append((sender.name, note.number))
            if self.after_note:
                await self.after_note(sender, note)

        @self.dispatcher.handler(Beat)
        def on_beat(sender, beat):
            self.log.append((sender.name, f"beat {beat.number}"))

    def heard(self, peer):
        return [what for name, what in self.log if name == peer]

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

    async def start(self, name, *, listen=True, policies=None, host=None, **options):
        host = self._fabric.host(host or name)
        if listen:
            self.addresses[name] = f"{host.address}:1"
        options = {"listen": "0.0.0.0:1" if listen else None} | self._options | options

        async def run(task_status):
            async with host.open_messenger(name, **options) as messenger:
                daemon = Daemon(host, messenger, self.addresses, policies)
                async with open_background() as nursery:
                    await nursery.start(daemon.dispatcher.serve)
                    task_status.started(daemon)
                    await trio.sleep_forever()

        return await self._nursery.start(run)


@asynccontextmanager
async def open_cluster(fabric, **options):
    async with open_background() as nursery:
        yield Cluster(fabric, nursery, {"reconnect_timeout": 2, "peer_timeout": 4} | options)
