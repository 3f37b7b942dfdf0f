from dataclasses import dataclass

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger import dispatch
from messenger.protocols.dispatch import CHANNELS, HELLO, TAKEN, Greeting
from messenger.testing import Fabric

from ..support import simulated, undecodable
from .rig import MIB, Beat, Note, open_cluster, taking


@dispatch.message(9)
@dataclass
class Old:
    key: str


@dispatch.message(9, version=2)
@dataclass(frozen=True, slots=True)
class New:
    key: str
    flags: int = 0


@dispatch.message(9, version=3, compatible=2)
@dataclass
class Newer:
    key: str


@simulated
async def test_old_and_new_daemons_tolerate_each_other(fabric, caplog):
    seen = []
    async with open_cluster(fabric) as cluster:
        old, new = await cluster.start("old"), await cluster.start("new")
        for daemon, kind in (old, Old), (new, New):
            daemon.dispatcher.handler(kind)(lambda by, message: seen.append((by.version, message)))
        await new.send("old", Newer("too new"))
        await new.send("old", New("a", 7))
        await new.flush("old")
        await old.send("new", Old("b"))
        await old.flush("new")
    assert seen == [(2, Old("a")), (1, New("b", 0))]
    assert "needs version 2 of Old" in caplog.text


@pytest.mark.parametrize("target", ["a", "b"])
@simulated
async def test_a_message_is_as_it_was_when_sent(fabric, target):
    seen = []

    async def keep(sender, note):
        seen.append((sender.name, note))

    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a", listen=False), await cluster.start("b")
        a.after_note = b.after_note = keep
        for size in 10, MIB:
            data = bytearray(size)
            await a.send(target, Note(size, data))
            data[0] = 1
        await a.flush(target)
        assert seen == [("a", Note(size, bytes(size))) for size in (10, MIB)]
        assert a.connections == (target == "b")


@simulated
async def test_bad_messages_and_failing_handlers_stop_nothing(fabric, caplog):
    async def fail(sender, note):
        raise ValueError(note.data)

    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b", max_message_size=MIB)
        b.after_note = fail
        await a.send("b", Old("no handler"))
        await a.send("b", Note(0, undecodable()))
        await a.send("b", Note(1, "\x1b[2J\nforged"))
        await a.send("b", Note(2, bytes(2 * MIB)))
        await a.flush("b")
        await a.send("b", Note(3))
        await a.flush("b")
        assert b.heard("a") == ["connect", 1, 3]
    for words in "type 9 has no handler", "cannot decode", r"\x1b[2J\nforged", "max_message_size":
        assert words in caplog.text


@simulated
async def test_mistakes_are_named(fabric):
    async with open_cluster(fabric) as cluster:
        a = await cluster.start("a")
        with pytest.raises(dispatch.UnknownPeer):
            await a.send("nobody", Note(1))
        for value in {"number": 1}, Note(object()):
            with pytest.raises(messenger.EncodeError):
                await a.send("a", value)
        with pytest.raises(messenger.ConfigError, match="already has a handler"):
            a.dispatcher.handler(Note)(print)
        with pytest.raises(messenger.ConfigError, match="not a dataclass"):
            dispatch.message(5)(type("Bare", (), {}))
        with pytest.raises(messenger.ConfigError, match="not serving"):
            await dispatch.Dispatcher(a.messenger).send("a", Note(1))
    with pytest.raises(messenger.ClosedError):
        await a.send("a", Note(1))


@simulated
async def test_a_heartbeat_overtakes_bulk_data_and_a_busy_handler(fabric):
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        b.after_note = taking(0.5)
        for card in a.host.cards:
            card.slow(10e6)
        for number in range(6):
            await a.send("b", Note(number, bytes(10 * MIB)))
        for number in range(3):
            await trio.sleep(0.5)
            await a.send("b", Beat(number))
            await trio.sleep(0.3)
            assert f"beat {number}" in b.heard("a")
        assert 5 not in b.heard("a")
        await a.flush("b")
        assert [each for each in b.heard("a") if type(each) is int] == list(range(6))


values = st.recursive(
    st.none() | st.integers(-1, 2**64 - 1) | st.text(max_size=3) | st.binary(max_size=20),
    lambda inner: st.lists(inner, max_size=5),
    max_leaves=5,
)
small = st.integers(0, 3)
notes = st.tuples(small, small, small, st.dictionaries(st.sampled_from(["number", "x", 1]), values))
hellos = st.builds(Greeting, st.just(HELLO), small, small, st.booleans()).map(Greeting.to_wire)
traffic = st.lists(
    st.tuples(st.integers(0, 2), values | notes | st.builds(TAKEN.pack, small, small))
)


@settings(max_examples=150)
@given(st.lists(st.tuples(hellos | values, traffic), max_size=3))
def test_no_peer_can_harm_a_dispatcher(script):
    async def main():
        async with open_cluster(fabric) as cluster, fabric.host("x").open_messenger("x") as rogue:
            a, b = await cluster.start("a"), await cluster.start("b")
            for hello, messages in script:
                connection = await rogue.connect(cluster.addresses["b"])
                channels = [connection._open(*each) for each in CHANNELS]
                try:
                    for index, message in [(0, hello), *messages]:
                        await channels[index].send(message)
                except messenger.ChannelBroken:
                    pass
            await trio.sleep(0.01)
            await a.send("b", Note(1))
            await a.flush("b")
            assert b.heard("a") == ["connect", 1]

    fabric = Fabric(networks=["tcp"])
    fabric.run(main)
