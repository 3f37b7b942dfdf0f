"""`serve`: the far end for ping, bench, doctor and selftest.

It echoes every channel but `SINK`. There the first message is the size of a buffer to receive
into, or 0 for none. The rest are discarded, and at their end it replies with how many came.
`selftest` has channels of its own.
"""

from __future__ import annotations

import json
import socket
from contextlib import suppress

import click
import trio

from .._api.channel import Channel
from .._api.connection import Connection
from .._api.messenger import Messenger, open_here
from .._config.settings import Settings
from .._config.units import GIB
from .._log import log
from ..protocols.errors import MessengerError
from . import options
from .running import log_as_daemon, run, until_signal
from .selftest.server import MAX_CHECKS, answer_checks

ECHO, SINK = "echo", "bench.sink"
_CLOSE_GRACE = 3.0  # how long peers get to take a clean close


@click.command()
@click.option("--listen", metavar="ADDRESS", help="Such as 0.0.0.0:6800. Port 0 is any free port.")
@options.connecting
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    metavar="LEVEL",
    help="debug, info, warning or error.  [default: info]",
)
@click.option("--default-name", default=socket.gethostname, hidden=True)
@click.option("--until-eof", is_flag=True, hidden=True)
@options.as_json
def serve(
    listen: str | None,
    flags: options.Flags,
    log_level: str,
    default_name: str,
    until_eof: bool,
    as_json: bool,
) -> None:
    """Be the far end for ping, bench, doctor and selftest.

    It prints its address, and then runs until Ctrl-C or SIGTERM. Its log goes to stderr.

    \b
      messenger serve --listen 0.0.0.0:6800 --secret-file cluster.key
    """
    log_as_daemon(log_level)
    name, settings = flags.resolve(default_name, **({} if listen is None else {"listen": listen}))
    if not settings.listen:
        raise click.UsageError("Give --listen ADDRESS, such as --listen 127.0.0.1:6800.")
    run(_serve, name, settings, until_eof, as_json)


async def _serve(name: str, settings: Settings, until_eof: bool, as_json: bool) -> None:
    with trio.CancelScope() as closing:
        async with open_here(name, settings) as messenger, trio.open_nursery() as nursery:
            nursery.start_soon(answer, messenger)
            async with until_signal():
                address = messenger.address
                facts = {"name": name, "address": address}
                with suppress(BrokenPipeError):
                    click.echo(json.dumps(facts) if as_json else f"Listening on {address}")
                if until_eof:  # `bench` holds our stdin, so that we cannot outlive it
                    await trio.lowlevel.wait_readable(0)
                else:
                    await trio.sleep_forever()
            closing.relative_deadline = _CLOSE_GRACE
            nursery.cancel_scope.cancel()


async def answer(messenger: Messenger) -> None:
    room = trio.Semaphore(MAX_CHECKS)
    async with trio.open_nursery() as nursery:
        async for connection in messenger:
            nursery.start_soon(_attend, messenger, connection)
            nursery.start_soon(answer_checks, messenger, connection, room)


async def _attend(messenger: Messenger, connection: Connection) -> None:
    async with trio.open_nursery() as nursery:
        with suppress(MessengerError):  # the library has logged why it ended
            async for channel in connection:
                nursery.start_soon(_handle, messenger, channel)


async def _handle(messenger: Messenger, channel: Channel) -> None:
    try:
        async with channel:
            if channel.name == SINK:
                await _sink(messenger, channel)
            else:
                async for message in channel:
                    await channel.send(message)
    except (MessengerError, trio.EndOfChannel, MemoryError, OSError) as error:
        log.debug("%s: gave up on %r: %r", messenger.name, channel, error)


async def _sink(messenger: Messenger, channel: Channel) -> None:
    size, count = await channel.receive(), 0
    if type(size) is not int or not 0 <= size <= GIB:
        return
    buffer = messenger.allocate(size) if size else None
    try:
        while True:
            await (channel.receive() if buffer is None else channel.receive_into(buffer))
            count += 1
    except trio.EndOfChannel:
        await channel.send(count)
    finally:
        if buffer is not None:
            with suppress(BufferError):  # a traceback may still hold a view
                buffer.close()
