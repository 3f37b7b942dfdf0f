import io
from dataclasses import dataclass, field, make_dataclass, replace
from datetime import UTC, datetime
from uuid import UUID

import msgpack
import msgspec
import numpy as np
import pydantic
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger import dispatch
from messenger._runtime.tasks import open_background
from messenger.protocols import features
from messenger.protocols.dispatch import HELLO, Greeting, Profile, Taken, channels_for
from messenger.testing import Fabric

from ..support import simulated, undecodable
from .rig import MIB, Beat, Note, open_cluster, send_all, taking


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
async def test_on_error_takes_each_exception_and_its_own_are_logged(fabric, caplog):
    seen = []

    async def on_error(sender, note, error):
        seen.append((sender.name, note.number, type(error)))
        await sender.reply(Beat(note.number))
        raise OSError("from on_error")

    async def fail(sender, note):
        async with trio.open_nursery():
            raise [KeyError, MemoryError, RecursionError][note.number]

    async with (
        open_cluster(fabric) as cluster,
        fabric.host("b").open_messenger("b", listen="0.0.0.0:1") as b,
        open_background() as nursery,
    ):
        a, cluster.addresses["b"] = await cluster.start("a"), "b:1"
        dispatcher = dispatch.Dispatcher(b, on_error=on_error)
        dispatcher.handler(Note)(fail)
        await nursery.start(dispatcher.serve)
        await send_all(a, "b", range(3))
        await trio.sleep(1)
    assert seen == [("a", 0, KeyError), ("a", 1, MemoryError), ("a", 2, RecursionError)]
    assert a.heard("b") == ["connect", "beat 0", "beat 1", "beat 2"]
    assert sum("on_error raised OSError" in line for line in caplog.messages) == 3


@pytest.mark.parametrize("target", ["a", "b"])
@simulated
async def test_a_message_that_does_not_fit_harms_only_its_sender(fabric, monkeypatch, target):
    def unpack(data, **options):
        if b"too much" in data:
            raise MemoryError
        return real(data, **options)

    real = msgpack.unpackb
    async with open_cluster(fabric) as cluster:
        a, b, c = [await cluster.start(name) for name in "abc"]
        with monkeypatch.context() as patch:
            patch.setattr(msgpack, "unpackb", unpack)
            await a.send(target, Note(0, ["too much", bytes(MIB), msgpack.ExtType(1, b"")]))
            await trio.sleep(20)
            await c.send(target, Note(1))
            await c.flush(target)
            assert a.notes("a") == b.notes("a") == []
        await a.flush(target)
        assert b.notes("a") == ([0] if target == "b" else [])


@dispatch.message(10, typed=True)
@dataclass
class Typed:
    when: datetime
    extent: "Extent"
    weights: np.ndarray
    tags: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Extent:
    span: tuple[int, int]
    data: bytes


@dispatch.message(11, typed=True)
class Struct(msgspec.Struct):
    id: UUID


@dispatch.message(12, typed=True)
class Model(pydantic.BaseModel):
    span: tuple[int, int]


@pytest.mark.parametrize("target", ["a", "b"])
@simulated
async def test_typed_fields_arrive_as_declared(fabric, target):
    seen, weights = [], np.arange(100_000, dtype="f4").reshape(2, -1)
    typed = Typed(datetime(2026, 1, 2, tzinfo=UTC), Extent((1, 2), bytes(MIB)), weights, {"x"})
    others = [Struct(UUID(int=7)), Model(span=(3, 4))]
    async with open_cluster(fabric) as cluster:
        daemons = {name: await cluster.start(name) for name in "ab"}
        for each in typed, *others:
            daemons[target].dispatcher.handler(type(each))(lambda _, message: seen.append(message))
            await daemons["a"].send(target, each)
        await daemons["a"].flush(target)
    assert replace(seen[0], weights=None) == replace(typed, weights=None) and seen[1:] == others
    assert seen[0].weights.dtype == "f4" and np.array_equal(seen[0].weights, weights)


@simulated
async def test_a_typed_mismatch_names_its_field(fabric, caplog):
    @dispatch.message(9, typed=True)
    @dataclass
    class Checked:
        key: str

    seen = []
    async with open_cluster(fabric) as cluster:
        a, b = await cluster.start("a"), await cluster.start("b")
        b.dispatcher.handler(Checked)(lambda _, message: seen.append(message))
        for wrong, words in [
            (Checked(object()), "Checked.key: expected `str`"),
            (Checked(5), "Checked.key: expected `str`, got `int`"),
            (Typed(datetime.min, Extent((1, None), b""), np.zeros(1)), r"extent.span\[1\]: exp"),
        ]:
            with pytest.raises(messenger.EncodeError, match=words):
                await a.send("b", wrong)
        for message in Old(5), New("an untyped sender", 7):
            await a.send("b", message)
        await a.flush("b")
        for cls, words in [
            (make_dataclass("Odd", [("file", io.IOBase)]), "Odd.file: cannot carry"),
            (msgspec.defstruct("Row", ["x"], array_like=True), "no fields that go by name"),
            (type("Bare", (), {}), "cannot carry a Bare"),
        ]:
            with pytest.raises(messenger.ConfigError, match=words):
                b.dispatcher.handler(dispatch.message(20, typed=True)(cls))(print)
    assert seen == [Checked("an untyped sender")]
    assert "dropped a message from a: Checked.key: expected `str`, got `int`" in caplog.text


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
acknowledgements = st.lists(small, min_size=2, max_size=4).map(lambda each: Taken(each).to_wire())
hops = st.lists(st.tuples(small, small, small, st.text(max_size=3)) | values, max_size=3)
controls = st.tuples(st.just("waiting"), small | values, hops) | st.tuples(
    st.sampled_from(["profile", "later"]), st.dictionaries(small, small | values), values
)
traffic = st.lists(st.tuples(st.integers(0, 4), values | notes | acknowledgements | controls))


@settings(max_examples=150)
@given(st.lists(st.tuples(hellos | values, traffic), max_size=3))
def test_no_peer_can_harm_a_dispatcher(script):
    async def main():
        async with open_cluster(fabric) as cluster, fabric.host("x").open_messenger("x") as rogue:
            a, b = await cluster.start("a"), await cluster.start("b")
            for hello, messages in script:
                connection = await rogue.connect(cluster.addresses["b"])
                channels = [connection._open(*each) for each in channels_for(features.ALL)]
                try:
                    for index, message in [(0, Profile({}, None).to_wire()), (0, hello), *messages]:
                        await channels[index].send(message)
                except messenger.ChannelBroken:
                    pass
            await trio.sleep(0.01)
            await a.send("b", Note(1))
            await a.flush("b")
            assert b.heard("a") == ["connect", 1]

    fabric = Fabric(networks=["tcp"])
    fabric.run(main)
