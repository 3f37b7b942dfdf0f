"""A messenger in another process, here or in the lab, that does what a test tells it to."""

import io
import logging
import os
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import trio

import messenger

from .lab import guest, wire
from .support import noise, rails, until

PORT = 6800


class Puppet:
    """The far side. Each public method is a command."""

    def __init__(self, m, nursery, log):
        self.m, self._nursery, self._log = m, nursery, log
        self._sent = self._received = 0
        self._pouring = None
        self._progress = trio.Event()
        self._pause = 0.0

    async def connect(self, address):
        self.connection = await self.m.connect(address)
        self.channel = await self.connection.open_channel("data")

    async def accept(self):
        self.connection = await self.m.accept()
        self.channel = await self.connection.accept_channel()

    async def rails(self, transport=None, state=None):
        return rails(self.connection, transport, state)

    async def until(self, transport, state, count):
        await until(self.connection, lambda: len(rails(self.connection, transport, state)) == count)
        return rails(self.connection, transport, state)

    async def until_reason(self, transport, code):
        def found():
            return [
                r for r in rails(self.connection, transport) if r.reason and r.reason.code == code
            ]

        await until(self.connection, found)
        return found()[0]

    async def pour(self, sizes, count=10**7):
        """Start sending numbered messages of these sizes in turn, until `stop` or `count`."""

        async def run():
            payloads = [(data := noise(size, size), zlib.crc32(data)) for size in sizes]
            with scope:
                for number in range(count):
                    await self.channel.send([self._sent, *payloads[number % len(sizes)]])
                    self._sent += 1
            ended.set()

        self._pouring = scope, ended = trio.CancelScope(), trio.Event()
        self._nursery.start_soon(run)

    async def stop(self):
        """Stop sending, and return how many messages there have been."""
        scope, ended = self._pouring
        scope.cancel()
        await ended.wait()  # a send that has already been woken still goes through
        await self.channel.flush()
        return self._sent

    async def drink(self):
        """Start checking what `pour` sends."""

        async def run():
            last = None
            async for number, data, checksum in self.channel:
                assert (number, zlib.crc32(data)) == (self._received, checksum)
                now = time.monotonic()
                self._pause, last = max(self._pause, now - (last or now)), now
                self._received += 1
                self._progress.set()

        self._nursery.start_soon(run)

    async def received(self, *, total=0, more=0):
        """Wait for so many messages, and return how many there have been."""
        target = max(total, self._received + more)
        while self._received < target:
            self._progress = trio.Event()
            await self._progress.wait()
        return self._received

    async def longest_pause(self):
        """Between two messages, since this was last asked."""
        pause, self._pause = self._pause, 0.0
        return pause

    async def log(self):
        return self._log.getvalue()

    async def apply(self, function, *args):
        return await function(self, *args)


async def play(name, options):
    quiet = options.pop("quiet", False)
    log = io.StringIO()
    handlers = [logging.StreamHandler(log), *([] if quiet else [logging.StreamHandler()])]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=handlers)
    async with messenger.open_messenger(name, **options) as m, trio.open_nursery() as nursery:
        puppet = Puppet(m, nursery, log)
        guest.send(m.address)
        while command := await guest.receive():
            method, args, keywords = command
            try:
                guest.send(await getattr(puppet, method)(*args, **keywords))
            except messenger.MessengerError as error:
                guest.send(Raised(f"{type(error).__name__}: {error}"))
        nursery.cancel_scope.cancel()


class Raised(Exception):
    pass


class Strings:
    """The near side. `strings.connect(...)` runs that command and returns its result."""

    def __init__(self, job):
        self.job = job
        self.address = job.receive()

    def __getattr__(self, method):
        def call(*args, **keywords):
            self.job.send((method, args, keywords))
            if isinstance(result := self.job.receive(), Raised):
                raise result
            return result

        return call

    def close(self):
        self.job.send(None)
        self.job.result()


class Process:
    """A lab job's look-alike on this machine, perhaps in a network namespace."""

    def __init__(self, namespace=None):
        self.prefix = ["ip", "netns", "exec", namespace] if namespace else []
        self.env, self._jobs = {}, []

    def start(self, function, *args):
        self._jobs.append(LocalJob(self.prefix, self.env, function, args))
        return self._jobs[-1]

    def kill_jobs(self):
        for job in self._jobs:
            job.kill()


class LocalJob:
    def __init__(self, prefix, env, function, args):
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "tests.puppet", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parents[1],
                env=os.environ | env,
            )
        self.send((function, args))

    def send(self, value):
        wire.write(self._socket.fileno(), value)

    def receive(self):
        return wire.read(self._socket.fileno())[1]

    def result(self):
        value = self.receive()
        assert self.process.wait() == 0
        return value

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._socket.close()


def pair(host_a, host_b, address, *, a=None, b=None, **both):
    """Two puppets, connected from a to b, and b ready to check what a pours."""
    both = both if "secret" in both else both | {"insecure": True}
    jobs = [
        host_a.start(play, "a", both | (a or {})),
        host_b.start(play, "b", {"listen": f"0.0.0.0:{PORT}"} | both | (b or {})),
    ]
    dialler, listener = map(Strings, jobs)
    dialler.connect(f"{address}:{PORT}")
    listener.accept()
    listener.drink()
    return dialler, listener


def carry(a, b, sizes, count):
    """Send so many messages, and return what each of a's rails carried of them, by netdev."""
    before = dict(enumerate(rail.bytes_sent for rail in a.rails()))
    total = b.received() + count
    a.pour(sizes, count)
    assert b.received(total=total) == a.stop() == total
    carried = {}
    for number, rail in enumerate(a.rails()):
        if more := rail.bytes_sent - before.get(number, 0):
            carried[rail.transport, rail.netdev] = more
    return carried


if __name__ == "__main__":
    guest.pipe = int(sys.argv[1])
    function, args = guest.receive_blocking()
    guest.send(trio.run(function, *args))
