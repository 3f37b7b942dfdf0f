"""One end of a conversation, in the public API alone, so that any release can run it.

    peer.py listener|dialler WORK ADDRESS OPTIONS

A listener prints its address first. Each end checks all that it gets, and ends by printing a line
of JSON that says which code it ran on and what it saw.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

import trio

import messenger
from messenger import dispatch, rpc

MIB = 1 << 20
WINDOW = 2 * MIB


def noise(size):
    return Random(size).randbytes(size)


def samples():
    """Each way that a message can cross: alone, batched, announced, in parts, past the window."""
    small = [b"", b"one", {"n": 1, "list": [1.5, None, "é"]}, *map(noise, range(200))]
    return [*small, noise(70_000), {"data": noise(300_000), "after": 1}, noise(5 * MIB), b"last"]


async def exchange(channel):
    """Both ends send all the samples at once."""

    async def send():
        for message in samples():
            await channel.send(message)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        for number, message in enumerate(samples()):
            assert await channel.receive() == message, f"message {number} differs"


async def exchange_buffers(m, channel):
    with m.allocate(MIB) as source, m.allocate(MIB) as target:
        source[:] = noise(MIB)
        released = await channel.send_from(source)
        assert await channel.receive_into(target) == MIB and target[:] == source[:]
        await released.wait()


async def until(connection, condition):
    events = connection.rail_events()
    while not condition(connection.statistics().rails):
        await anext(events)


def reset_sockets():
    """Break this process's TCP connections, as a middlebox might."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if os.path.exists(path := f"/proc/self/fd/{fd}") and "socket:" in os.readlink(path):
            with socket.socket(fileno=os.dup(fd)) as sock, suppress(OSError):  # not connected
                if sock.family == socket.AF_INET:
                    sock.shutdown(socket.SHUT_RDWR)


async def open_pair(m, address):
    """The connection, and a channel that the dialler opened."""
    if address:
        connection = await m.connect(address)
        return connection, await connection.open_channel("data", 3)
    connection = await m.accept()
    return connection, await connection.accept_channel()


async def finish(connection, channel, *, dialler):
    if dialler:
        await channel.send_eof()
        assert [message async for message in channel] == ["goodbye"]
        await connection.aclose()
    else:
        assert [message async for message in channel] == []
        await channel.send("goodbye")
        await channel.aclose()
    return (await connection.wait_closed()).code


async def channels(m, address):
    connection, channel = await open_pair(m, address)
    assert (channel.name, channel.priority) == ("data", 3)
    await exchange(channel)
    await exchange_buffers(m, channel)
    if address:
        abandoned = await connection.accept_channel()
        assert await abandoned.receive() == b"before"
        try:
            await abandoned.receive()
        except messenger.ChannelBroken as error:
            assert error.reason.code == "channel_abandoned"
        else:
            raise AssertionError("an abandoned channel went on")
        await channel.send(noise(MIB))
        reset_sockets()
    else:
        abandoned = await connection.open_channel("abandoned")
        await abandoned.send(b"before")
        await trio.aclose_forcefully(abandoned)
        assert await channel.receive() == noise(MIB)
    await exchange(channel)
    encrypted = connection.statistics().encrypted
    return {"encrypted": encrypted, "end": await finish(connection, channel, dialler=bool(address))}


async def values(m, address):
    """What only a later release can take is sent to this one in the old way, or refused."""
    connection, channel = await open_pair(m, address)
    many = [noise(66_000)] * 1100
    await channel.send(many)
    assert await channel.receive() == many
    try:
        await channel.send({(1, 2): 3})
    except messenger.EncodeError as error:  # so the peer is release 1, which sends it
        assert "Upgrade" in str(error) and await channel.receive() == {(1, 2): 3}
    encrypted = connection.statistics().encrypted
    return {"encrypted": encrypted, "end": await finish(connection, channel, dialler=bool(address))}


async def memory(m, address):
    """Release 1 cannot share memory. A later one says so, and the connection goes on."""
    connection, channel = await open_pair(m, address)
    if hasattr(connection, "share"):
        with m.register(bytearray(MIB)) as region:
            try:
                async with connection.share(region, "rw"):
                    await channel.send("it was shared")
            except messenger.MessengerError as error:
                await channel.send(str(error))
    else:
        assert await channel.receive() == f"{m.name!r} is too old to share memory. Upgrade it."
    await exchange(channel)
    seen = {"encrypted": connection.statistics().encrypted}
    return seen | {"end": await finish(connection, channel, dialler=bool(address))}


async def rails(m, address):
    """On two RDMA rails. Each end drains one in turn, and the other must see that."""

    def count(state, number):
        return lambda rails: sum((r.transport, r.state) == ("rdma", state) for r in rails) == number

    async def meet():
        await channel.send("here")
        assert await channel.receive() == "here"

    connection, channel = await open_pair(m, address)
    await until(connection, count("active", 2))
    await exchange(channel)
    await exchange_buffers(m, channel)
    for mine in (bool(address), not address):
        await meet()
        if mine:
            m.drain("rxe1")
        await until(connection, count("standby", 1))
        await meet()
        if mine:
            m.restore("rxe1")
        await until(connection, count("active", 2))
    carried = sum(r.bytes_received for r in connection.statistics().rails if r.transport == "rdma")
    return {"by_rdma": carried, "end": await finish(connection, channel, dialler=bool(address))}


async def calls(m, address):
    if not address:
        return await serve_calls(m)
    async with await m.connect(address) as connection, rpc.open_client(connection) as client:
        for value in samples()[:3] + samples()[-4:]:
            assert await client.call("echo", value=value) == value
        assert await client.call("noise", MIB) == noise(MIB)  # held, and then fetched
        try:
            await client.call("fail")
        except rpc.RemoteError as error:
            raised = [error.type, error.message]
        async with client.stream("double") as stream:
            for number in range(3):
                await stream.send(number)
            await stream.send_eof()
            assert [item async for item in stream] == [0, 2, 4]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call, "hang")
            await client.call("wait", "hanging")
            nursery.cancel_scope.cancel()
        await client.call("wait", "cancelled")
        await client.notify("set", "notified")
        await client.call("wait", "notified")
        for number, size in enumerate([0, 60_000, 60_000, 70_000, 0, MIB, 0]):
            await client.notify("note", number, noise(size))
        assert await client.call("note", 7, b"") == list(range(8))
        with trio.fail_after(1000):
            assert 900 < await client.call("seconds_left") <= 1000
        return {"raised": raised, "encrypted": connection.statistics().encrypted}


async def serve_calls(m):
    events = {name: trio.Event() for name in ("hanging", "cancelled", "notified")}
    service = rpc.Service()
    service.method(noise)
    service.method(lambda value: value, name="echo")
    service.method(lambda: {}["missing"], name="fail")
    service.method(lambda name: events[name].set(), name="set")
    service.method(lambda: rpc.current_call().deadline - trio.current_time(), name="seconds_left")

    notes = []

    @service.method
    async def note(number, _):
        notes.append(number)
        return notes

    @service.method
    async def wait(name):
        await events[name].wait()

    @service.method
    async def hang():
        events["hanging"].set()
        try:
            await trio.sleep_forever()
        finally:
            events["cancelled"].set()

    @service.method
    async def double():
        async for item in rpc.current_call().incoming:
            yield 2 * item

    connection = await m.accept()
    await rpc.serve(connection, service)
    end = await connection.wait_closed()
    return {"end": end.code, "encrypted": connection.statistics().encrypted}


@dispatch.message(1)
@dataclass
class Write:
    number: int
    data: object


@dispatch.message(2, urgent=True)
@dataclass
class Written:
    number: int


async def daemons(m, address):
    expected = [*samples(), [noise(66_000)] * 1100]  # packed before its connection is known
    numbers, done, encrypted = [], trio.Event(), set()
    addresses = {"listener": address} if address else {}
    policies = {"dialler": dispatch.Policy()}  # lossless, though it has no address
    dispatcher = dispatch.Dispatcher(m, addresses, policies=policies)

    def count(number):
        numbers.append(number)
        encrypted.update(each.encrypted for each in m.statistics().connections)
        if len(numbers) == len(expected):
            done.set()

    @dispatcher.handler(Write)
    async def on_write(sender, write):
        if write.data == expected[write.number]:
            can_reply = hasattr(sender, "reply")  # the release cannot, and must understand one
            answer = sender.reply if can_reply else partial(dispatcher.send, sender.name)
            await answer(Written(write.number))
            count(write.number)

    dispatcher.handler(Written)(lambda _, written: count(written.number))
    async with trio.open_nursery() as nursery:
        await nursery.start(dispatcher.serve)
        if address:
            for number, data in enumerate(expected):
                await dispatcher.send("listener", Write(number, data))
        await done.wait()
        await dispatcher.flush("listener" if address else "dialler")
        nursery.cancel_scope.cancel()
    return {"in_order": numbers == list(range(len(expected))), "encrypted": encrypted == {True}}


async def main(role, work, address, options):
    listen, target = (address, None) if role == "listener" else (None, address)
    options = json.loads(options) | {"listen": listen, "window": WINDOW, "status": False}
    async with messenger.open_messenger(role, **options) as m:
        if listen:
            print(m.address, flush=True)
        seen = await globals()[work](m, target)
    print(json.dumps(seen | {"code": messenger.__file__}), flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
