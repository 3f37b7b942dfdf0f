"""A key-value service with a streaming scan.

python examples/kv.py                   # a server and a client, on loopback
python examples/kv.py 127.0.0.1:6800    # only the server, for `messenger call`
"""

import sys
from collections.abc import AsyncIterator

import trio

import messenger

service = messenger.rpc.Service()
table: dict[str, object] = {}


@service.method
def put(key: str, value: object) -> None:
    """Store a value."""
    table[key] = value


@service.method
def get(key: str) -> object:
    """Return a value, or raise KeyError."""
    return table[key]


@service.method
async def scan(prefix: str = "") -> AsyncIterator[tuple[str, object]]:
    """Yield keys and values in order, no faster than the caller takes them."""
    for key in sorted(table):
        if key.startswith(prefix):
            yield key, table[key]


async def use(address: str) -> None:
    async with messenger.open_messenger("client") as m:
        async with messenger.rpc.open_client(await m.connect(address)) as client:
            for key in "fruit/pear", "fruit/apple", "nut/pecan":
                await client.call("put", key, value=len(key))
            with trio.fail_after(5):  # the server learns this deadline too
                print("nut/pecan is", await client.call("get", "nut/pecan"))
            async with client.stream("scan", prefix="fruit/") as items:
                async for key, value in items:
                    print("scanned", key, value)
            try:
                await client.call("get", "nut/acorn")
            except messenger.rpc.RemoteError as error:
                print("the server raised", error.type)


async def main(listen: str | None = None) -> None:
    async with messenger.open_messenger("kv", listen=listen or "127.0.0.1:0") as m:
        async with trio.open_nursery() as nursery:
            await nursery.start(messenger.rpc.serve, m, service)
            print("serving on", m.address, flush=True)
            if listen is None:
                await use(m.address)
                nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
