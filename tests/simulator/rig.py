"""What the simulator's own tests share."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import trio

from messenger.dispatch import Dispatcher, message


@message(1)
@dataclass
class Note:
    text: object


async def echo(host):
    """A program that sends back what it gets, on the first channel of each connection."""

    async def serve(connection):
        try:
            channel = await connection.accept_channel()
            async for item in channel:
                await channel.send(item)
        except (trio.BrokenResourceError, trio.EndOfChannel):
            pass

    async with host.open_messenger(host.name, listen="0.0.0.0:1") as m:
        async with trio.open_nursery() as nursery:
            async for connection in m:
                nursery.start_soon(serve, connection)


async def answers(channel, within=1):
    with trio.move_on_after(within):
        await channel.send("ping")
        return await channel.receive() == "ping"
    return False


async def dial(m, name):
    await trio.sleep(0.01)  # for it to listen
    return await (await m.connect(f"{name}:1")).open_channel("echo")


@asynccontextmanager
async def dispatchers(fabric, names, **options):
    """One on each host, by name."""
    addresses, found = {name: f"{name}:1" for name in names}, {}
    async with AsyncExitStack() as stack:
        for name in names:
            opening = fabric.host(name).open_messenger(name, listen="0.0.0.0:1")
            found[name] = Dispatcher(await stack.enter_async_context(opening), addresses, **options)
        async with trio.open_nursery() as nursery:
            for each in found.values():
                await nursery.start(each.serve)
            yield found
            nursery.cancel_scope.cancel()


def said(fabric):
    """The trace, without its times."""
    return [line.split(maxsplit=1)[1] for line in fabric.trace]
