"""A key-value service with a typed interface and a streaming scan.

python examples/kv.py                   # a server and a client, on loopback
python examples/kv.py 127.0.0.1:6800    # only the server, for `messenger call`
"""

import signal
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import trio

from messenger import open_messenger, rpc


@dataclass
class Item:
    key: str
    value: str
    version: int


class Store(Protocol):
    """All that the client and the server share."""

    @rpc.idempotent
    async def get(self, key: str) -> Item:
        """Return an item, or fail with not_found."""

    async def put(self, key: str, value: str) -> Item:
        """Store a value, as the key's next version."""

    def scan(self, prefix: str = "") -> AsyncIterator[Item]:
        """Yield items in order, no faster than the caller takes them."""


class MemoryStore:
    def __init__(self) -> None:
        self._items: dict[str, Item] = {}

    async def get(self, key: str) -> Item:
        if key not in self._items:
            raise rpc.Error("not_found", "no such key", details={"key": key})
        return self._items[key]

    async def put(self, key: str, value: str) -> Item:
        old = self._items.get(key)
        self._items[key] = Item(key, value, old.version + 1 if old else 1)
        return self._items[key]

    async def scan(self, prefix: str = "") -> AsyncIterator[Item]:
        for key in sorted(self._items):
            if key.startswith(prefix):
                yield self._items[key]


async def use(address: str) -> None:
    async with open_messenger("client") as m, rpc.connect(m, address) as client:
        store = client.stub(Store)
        await store.put("fruit/pear", "green")
        await store.put("fruit/apple", "red")
        await store.put("nut/pecan", "brown")
        with trio.fail_after(5):  # the server learns this deadline too
            print("got", await store.get("nut/pecan"))
        async for item in store.scan("fruit/"):
            print("scanned", item.key, item.value)
        try:
            await store.get("nut/acorn")
        except rpc.RemoteError as error:
            print("failed with", error.code, error.details)


async def main(listen: str | None) -> None:
    service = rpc.Service.of(Store, MemoryStore())
    async with open_messenger("kv", listen=listen or "127.0.0.1:0") as m:
        async with trio.open_nursery() as nursery:
            server: rpc.Server = await nursery.start(rpc.serve, m, service)
            with trio.open_signal_receiver(signal.SIGTERM) as signals:
                print("serving on", m.address, flush=True)
                if listen:
                    await anext(signals)
                else:
                    assert m.address
                    await use(m.address)
                await server.shutdown(grace=10)  # the calls that have come are finished first


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if len(sys.argv) > 1 else None)
