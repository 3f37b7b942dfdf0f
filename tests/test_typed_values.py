"""A declared value arrives as declared, or is refused by the name of its field."""

import dataclasses
import datetime as dt
import enum
import subprocess
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypeVar,
)
from uuid import UUID

import annotated_types
import msgpack
import msgspec
import numpy as np
import pydantic
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Meta
from numpy.typing import NDArray
from typing_extensions import TypeAliasType, TypedDict  # which pydantic needs before Python 3.12

from messenger import ConfigError, DecodeError, EncodeError, RemoteRegion
from messenger._driver.codec import Codec
from messenger._typed import Converter

from .support import MIB, connected
from .test_values import NEW, crossed

T = TypeVar("T")
Name = NewType("Name", str)
Positive = Annotated[int, Meta(gt=0)]
Nest = TypeAliasType("Nest", "UUID | list[Nest] | dict[str, Nest]")
ID = UUID(int=7)
NOON = dt.datetime(2026, 1, 2, 12, 0, 0, 5)
ROW = np.arange(3, dtype=np.float32)


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ, WRITE = 1, 2


class Planet(enum.Enum):
    EARTH = (6e24, 6e6)


@dataclass(frozen=True, slots=True)
class Circle:
    size: float


@dataclass(frozen=True)
class Square:
    size: float


@dataclass(kw_only=True)
class Item:
    key: str
    data: bytes = b""
    tags: list[str] = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Crate(Box[list[T]], Generic[T]):
    label: T


@dataclass
class Tree:
    leaf: Circle | Square
    children: "list[Tree]" = field(default_factory=list)


@dataclass
class Add:
    term: "Add | Negate | int"


@dataclass
class Negate:
    term: "Add | Negate | int"
    twice: bool = False


@dataclass
class Span:
    start: int
    end: int
    length: int = field(init=False, default=0)

    def __post_init__(self):
        assert self.start <= self.end, "it ends before it starts"
        self.length = self.end - self.start


class Get(msgspec.Struct, tag=True, rename="camel"):
    the_key: str


class Put(msgspec.Struct, tag=True, kw_only=True):
    note: str | msgspec.UnsetType = msgspec.UNSET
    row: np.ndarray | None


class Packed(msgspec.Struct, array_like=True, tag=7):
    shape: Circle | Square
    count: int = 0


class Closed(msgspec.Struct, forbid_unknown_fields=True):
    shape: Circle | Square


class Options(TypedDict):
    when: dt.date
    row: "NotRequired[np.ndarray]"


class Named(TypedDict):
    name: Name


class Point(NamedTuple):
    x: int
    id: UUID = ID


class User(pydantic.BaseModel, arbitrary_types_allowed=True, strict=True):
    name: str = pydantic.Field(alias="userName", min_length=1)
    photo: bytes = b""
    row: NDArray[np.float32] | None = None
    shape: Circle | Square | None = None
    seen: set[dt.datetime] = set()
    friend: "User | None" = None


class Account(pydantic.BaseModel, extra="allow"):
    home: Path
    hosts: list[IPv4Address]
    password: pydantic.SecretStr
    encoded: pydantic.Base64Bytes
    words: list[str]

    @pydantic.field_serializer("words")
    def join(self, words):
        return ",".join(words)

    @pydantic.field_validator("words", mode="before")
    @classmethod
    def split(cls, text):
        return text.split(",")


class Cat(pydantic.BaseModel, extra="forbid"):
    age: int


class Dog(pydantic.BaseModel):
    age: int


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


@pydantic.dataclasses.dataclass
class Port:
    number: int = pydantic.Field(80, lt=65536)


Ids, Paths = pydantic.RootModel[list[UUID]], pydantic.RootModel[list[Path]]
ACCOUNT = Account(home="/a", hosts=["192.0.2.1"], password="p", encoded=b"YQ==", words="a,b", x=1)

VALUES = [
    *[(type(each), each) for each in (None, True, 2**64 - 1, 0.5, "é", b"a", bytearray(b"a"))],
    *[(type(each), each) for each in (NOON, NOON.date(), NOON.time(), dt.timedelta(-1, 2, 3))],
    *[(type(each), each) for each in (ID, Decimal("1.10"), Colour.RED, Level.LOW, Planet.EARTH)],
    (dt.datetime, NOON.replace(tzinfo=dt.timezone(dt.timedelta(hours=-3)))),
    (Access, Access.READ | Access.WRITE),
    (Literal["a", 1, None], 1),
    (Literal[Colour.RED, b"a"], Colour.RED),
    (Name, "a"),
    (Nest, [ID, {"a": [[ID]]}]),
    (TypeAliasType("Pair", tuple[T, T], type_params=(T,))[UUID], (ID, ID)),
    (Positive | None, 1),
    (Annotated[int, {"unhashable": []}], 1),
    (Annotated[list[Circle | Square], Meta(max_length=1)], [Square(1.0)]),
    (Annotated[int, pydantic.Field(gt=0)], 1),
    (Annotated[Cat | Dog, pydantic.Field(description="a pet")], Dog(age=1)),
    (Any, {"a": [1, msgpack.ExtType(1, b"a")]}),
    (object, [b"a"]),
    (tuple[()], ()),
    (tuple[int, UUID], (1, ID)),
    (tuple[Colour, ...], (Colour.RED,)),
    (tuple, (1, "a")),
    (set[tuple[int, int]], {(1, 2)}),
    (frozenset[Circle], frozenset([Circle(1.0)])),
    (deque[int], deque([1])),
    (Sequence[bytes], [b"a"]),
    (Mapping[str, Item], {"a": Item(key="a")}),
    (OrderedDict[str, int], OrderedDict(a=1)),
    (dict[int, str], {1: "a"}),
    (dict[UUID, Level], {ID: Level.LOW}),
    (dict[tuple[Point, frozenset[int]], int], {(Point(1), frozenset([2])): 3}),
    (dict[Circle | Square, int], {Circle(1.0): 1, Square(1.0): 2}),
    (Item, Item(key="a", data=b"\xff", tags=["b"])),
    (Span, Span(1, 3)),
    (Box[UUID], Box(ID)),
    (Box, Box([1])),
    (Crate[UUID], Crate([ID], ID)),
    (Crate[np.ndarray], Crate([ROW], ROW)),
    (Tree, Tree(Circle(1.0), [Tree(Square(1.0))])),
    (Add, Add(Negate(Add(1)))),
    (Get, Get("a")),
    (Get | Put, Get("a")),
    (Get | Put, Put(row=ROW)),
    (Packed, Packed(Square(1.0), 2)),
    (Closed | Item, Closed(Square(1.0))),
    (Options, {"when": NOON.date()}),
    (Options | Named, {"when": NOON.date(), "row": ROW}),
    (Options | Named, {"name": "a"}),
    (Point, Point(1)),
    (User, User(userName="a", photo=b"\xff", row=ROW, shape=Square(1.0), seen={NOON})),
    (User, User(userName="a", friend=User(userName="b"))),
    (Account, ACCOUNT),
    (Page[UUID], Page[UUID](items=[ID])),
    (Ids, Ids([ID])),
    (Paths, Paths(["/a"])),
    (Port, Port(1)),
    *[(Cat | Dog, each(age=1)) for each in (Cat, Dog)],
    *[(Circle | Square | None, each) for each in (Circle(1.0), Square(1.0), None)],
    *[(np.ndarray | list[float] | None, each) for each in (ROW, [1.0], None)],
    *[(NDArray[np.int8] | NDArray[np.float32], each) for each in (ROW, ROW.astype(np.int8))],
    *[(UUID | str | dict[str, str], each) for each in (ID, str(ID), {"$type": "UUID"})],
    *[(Level | float | int | bool, each) for each in (Level.LOW, 1.0, 1, True)],
    *[(dt.date | dt.datetime, each) for each in (NOON, NOON.date())],
    *[(str | bytes | bytearray, each) for each in ("a", b"a", bytearray(b"a"))],
    *[(Sequence[str] | str, each) for each in ("ab", ["ab"])],
    *[(list[UUID] | list[str] | set[str], each) for each in ([ID], [str(ID)], {"a"})],
    *[(Box[UUID] | Box[str], Box(each)) for each in (ID, str(ID))],
    *[(Literal["all"] | Colour | Positive, each) for each in ("all", Colour.RED, 1)],
]


def carry(hint, value, as_hint=None):
    return Converter(as_hint or hint).load(crossed([Converter(hint).dump(value)])[0])


@pytest.mark.parametrize(("hint", "value"), VALUES)
def test_a_value_arrives_as_declared_alone_and_within_others(hint, value):
    Inner = make_dataclass("Inner", [("value", hint)])
    Struct = msgspec.defstruct("Struct", [("value", hint), ("row", np.ndarray)])
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    Model = pydantic.create_model("Model", __config__=config, value=(hint, ...))
    cases = [
        (hint, value),
        (Inner, Inner(value)),
        (dict[str, list[Inner | None]], {"a": [Inner(value), None]}),
        (Struct, Struct(value, ROW)),
        (Model, Model.model_construct(value=value)),
    ]
    for outer, whole in cases:
        arrived = carry(outer, whole)
        assert (type(arrived), repr(arrived)) == (type(whole), repr(whole))


def test_a_model_s_secret_arrives():
    assert carry(Account, ACCOUNT) == ACCOUNT


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (int, np.int8(1), 1),
        (float, np.float32(0.5), 0.5),
        (float, 1, 1.0),
        (float | Level, 1, 1.0),
        (bool | None, np.True_, True),
        (int | str | UUID, np.int64(1), 1),
        (Circle, Circle(np.float64(2)), Circle(2.0)),
        (Circle, {"size": 2}, Circle(2.0)),
        (dict[int, float], {np.int8(1): np.float16(1)}, {1: 1.0}),
        (list[int] | None, range(2), [0, 1]),
        (list[float], ROW, [0.0, 1.0, 2.0]),
        (Iterable[int], iter([1]), [1]),
        (bytes, memoryview(b"a"), b"a"),
        (Any, (1, ROW[:1]), [1, bytes(4)]),
    ],
)
def test_a_value_of_a_like_type_arrives_as_the_declared_one(hint, value, expected):
    assert repr(carry(hint, value)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value", "wire"),
    [
        (Item | None, Item(key="a"), {"key": "a", "data": b"", "tags": []}),
        (
            tuple[UUID, dt.date, Colour],
            (ID, NOON.date(), Colour.RED),
            [str(ID), "2026-01-02", "red"],
        ),
        (Get | Put, Get("a"), {"type": "Get", "theKey": "a"}),
        (Circle | Square, Square(1.0), {"$type": "Square", "size": 1.0}),
        (str | UUID, ID, {"$type": "UUID", "$value": str(ID)}),
        (np.ndarray, np.ones(1, "u1"), {"dtype": "|u1", "shape": [1], "data": b"\1"}),
    ],
)
def test_the_wire_form(hint, value, wire):
    assert crossed([Converter(hint).dump(value)]) == [wire]


@pytest.mark.parametrize(
    ("hint", "wire", "expected"),
    [
        (Circle | Item, {"key": "a"}, Item(key="a")),
        (Add | Negate, {"term": 1, "twice": True}, Negate(1, True)),
        (dt.date | dt.datetime, NOON.isoformat(), NOON),
        (UUID | str, str(ID), str(ID)),
        (list[int] | list[str], ["a"], ["a"]),
        (dict[int, str], [[1, "a"]], {1: "a"}),
        (Point, {"x": 1}, Point(1)),
        (User, {"name": "a"}, User(userName="a")),
        (NDArray[np.float32], [0, 1, 2.0], ROW),
        (NDArray[np.floating], [1], np.ones(1)),
        (np.ndarray, [[1], [2]], np.array([[1], [2]])),
        (np.ndarray, [True], np.array([True])),
        (np.ndarray, [], np.array([])),
    ],
)
def test_what_an_untyped_caller_would_write(hint, wire, expected):
    assert repr(Converter(hint).load(wire)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "wire", "text"),
    [
        (int, True, "int: expected `int`, got `bool`"),
        (bytes, "YQ==", "expected `bytes`, got `str`"),
        (list[Item], [{"key": "a", "data": "YQ=="}], "[0].data: expected `bytes`"),
        (Item, {"key": "a", "tags": ["b", 1]}, "Item.tags[1]: expected `str`"),
        (Item, {}, "missing required field `key`"),
        (Circle, {"size": "1"}, "Circle.size: expected `float`"),
        (Tree, {"leaf": {"$type": "Circle", "size": 1}, "children": [{"leaf": 1}]}, "[0].leaf:"),
        (Tree, {"leaf": {"size": 1}}, "Tree.leaf: it could be `Circle` or `Square`"),
        (Tree, {"leaf": {"$type": "Star"}}, "got $type 'Star'"),
        (Circle | Item, {}, "Item: object missing required field `key`"),
        (Span, {"start": 2, "end": 1}, "it ends before it starts"),
        (Box[Positive], {"content": 0}, ".content: expected `int` >= 1"),
        (Annotated[int, annotated_types.Gt(0)], 0, ">= 1"),
        (Box[Annotated[int, pydantic.Field(gt=0)]], {"content": 0}, ".content: Input should be"),
        (Annotated[list[np.ndarray], Meta(min_length=1)], [], "length >= 1"),
        (Annotated[dt.datetime, Meta(tz=True)], NOON.isoformat(), "timezone"),
        (dt.date, NOON.isoformat(), "date"),
        (Literal[1], True, "got True"),
        (dict[int, Colour], {5: "blue"}, "[5]: invalid enum value 'blue'"),
        (tuple[int, int], [1], "got 1 items"),
        (Put, {"type": "Get", "row": None}, "Put.type:"),
        (Closed, {"shape": {"$type": "Circle", "size": 1}, "x": 1}, "['x']: unknown field"),
        (User, {"userName": ""}, "User.name: String should have at least 1"),
        (User, {"name": "a", "photo": "a"}, "User.photo: expected `bytes`"),
        (Cat, {"age": "1"}, "Cat.age: expected `int`"),
        (Cat, {"age": 1, "x": 1}, "Cat.x: Extra inputs"),
        (Port, {"number": 1 << 16}, "Port.number:"),
        (Box[RemoteRegion | None], {"content": b""}, ".content: expected `RemoteRegion | None`"),
        (NDArray[np.float32], {"dtype": "<f8", "shape": [], "data": bytes(8)}, "got dtype float64"),
        (np.ndarray[tuple[int, Literal[3]], Any], [[1, 2]], "shape (any, 3), got (1, 2)"),
        (NDArray[np.int8], [1.5], "other types"),
        (NDArray[np.int8], [300], "Overflow"),
        (NDArray[np.float16], [1e10], "overflow"),
        (np.ndarray, [[1], []], "ragged"),
        (np.ndarray, ["a"], "other types"),
    ],
)
def test_a_mismatch_names_the_field(hint, wire, text):
    with pytest.raises(DecodeError) as caught:
        Converter(hint).load(wire)
    assert text in str(caught.value)


@pytest.mark.parametrize(
    ("hint", "value", "text"),
    [
        (Item, Item(key=ID), "Item.key: expected `str`, got `UUID`"),
        (list[Circle], [Square(1)], "[0]: expected `Circle`, got `Square`"),
        (Circle | Square, Item(key="a"), "got `Item`"),
        (Box[np.ndarray], Box(np.array([None])), ".content: cannot send dtype=object"),
        (np.ndarray, np.zeros(1, [("a", "O")]), "cannot send dtype"),
        (np.ndarray, np.ma.array([1], mask=[True]), "mask"),
        (tuple[int, int], (1, 2, 3), "got 3 items"),
    ],
)
def test_what_cannot_be_sent_names_the_field(hint, value, text):
    with pytest.raises(EncodeError) as caught:
        Converter(hint).dump(value)
    assert text in str(caught.value)


@pytest.mark.parametrize(("hint", "value"), [(list[str], "ab"), (str, b"ab"), (bytes, "ab")])
def test_text_is_never_taken_for_something_else(hint, value):
    with pytest.raises(DecodeError):
        carry(hint, value)


def test_a_value_that_holds_itself_is_refused():
    tree = Tree(Circle(1))
    tree.children.append(tree)
    with pytest.raises(EncodeError, match="Recursion") as caught:
        Converter(Tree).dump(tree)
    assert len(str(caught.value)) < 1000


@pytest.mark.timeout(5)
def test_a_deep_mismatch_in_a_union_is_found_quickly():
    wire = "wrong"
    for _ in range(60):
        wire = {"term": wire, "twice": True}
    with pytest.raises(DecodeError):
        Converter(Add).load(wire)


@pytest.mark.parametrize(
    ("hint", "text"),
    [
        (Box[Path], "Box[Path].content: cannot carry a Path. Declare"),
        (Callable[[], int], "cannot carry"),
        (list["Item"], "cannot resolve"),
        (make_dataclass("Lost", [("a", "Missing")]), "'Missing' is not defined"),
        (make_dataclass("Seed", [("a", dataclasses.InitVar[int])]), "InitVar"),
        (Circle | make_dataclass("Circle", []), "named Circle"),
        (NDArray[np.object_], "pointers"),
        (np.ma.MaskedArray, "plain numpy.ndarray"),
        (np.float32, "Declare int, float or bool"),
        (Annotated[str, Meta(gt=0)], "cannot constrain"),
    ],
)
def test_a_type_that_cannot_be_carried_is_refused_at_once(hint, text):
    with pytest.raises(ConfigError) as caught:
        Converter(hint)
    assert text in str(caught.value)


def _model(name, fields):
    return pydantic.create_model(name, **{each[0]: (*each[1:], ...)[:2] for each in fields})


def _named_tuple(name, fields):
    cls = NamedTuple(name, [each[:2] for each in fields])
    cls.__new__.__defaults__ = tuple(each[2] for each in fields if len(each) > 2)
    return cls


@pytest.mark.parametrize("make", [make_dataclass, msgspec.defstruct, _model, _named_tuple])
@pytest.mark.parametrize(("hint", "value"), [(int, 1), (UUID, ID), (Circle | Square, Square(1.0))])
def test_versions_tolerate_each_other_s_added_fields(make, hint, value):
    Old, New = make("V", [("a", hint)]), make("V", [("a", hint), ("b", int, 5)])
    assert carry(Old, Old(a=value), New) == New(a=value, b=5)
    assert carry(New, New(a=value, b=6), Old) == Old(a=value)


GRID = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
NESTED = np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", [("when", "M8[s]")])], align=True)


@pytest.mark.parametrize(
    "array",
    [
        *[GRID, GRID.T, GRID[:, ::2, ::-1], GRID[:0], GRID.astype(">i2"), np.array(1.5)],
        *[GRID.astype(each) for each in ("?", "f2", "c16", "g", "U3", "S3", "M8[ns]", "m8[2D]")],
        GRID.astype("M8[D]")[..., ::2],
        GRID.astype(NESTED),
        GRID.astype(NESTED)[["c", "a"]],
        np.broadcast_to(ROW, (2, 3)),
        np.arange(MIB)[::2],
        np.arange(MIB).reshape(1024, -1).T,
        np.frombuffer(bytes(17), "f8", offset=1),
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}",
)
def test_an_array_arrives_whole_writable_and_aligned(array):
    arrived = carry(np.ndarray, array)
    assert (arrived.dtype, arrived.shape) == (array.dtype, array.shape)
    assert np.array_equal(arrived, array)
    assert arrived.flags.writeable and arrived.flags.aligned
    assert arrived.flags.f_contiguous or not array.flags.f_contiguous


@pytest.mark.parametrize(
    "change",
    [
        *[{"dtype": each} for each in ("O", "|O8", "T", "<i3", "i8,i8", "|V0", "<M8[0s]", None)],
        {"dtype": ["<i8", [1]]},
        {"dtype": {"names": ["a"], "formats": ["O"], "offsets": [0], "itemsize": 8}},
        {"dtype": {"names": ["a"], "formats": ["<i8"], "offsets": [8], "itemsize": 8}},
        {"dtype": {"names": [], "formats": [], "offsets": [], "itemsize": 0}, "data": b""},
        *[{"shape": each} for each in ([2], [-1], [-1, -1], [2**40], [1] * 100, [1.0], 1)],
        {"shape": [0, 2**63], "data": b""},
        {"data": "12345678"},
        {"order": "K"},
    ],
)
def test_a_malformed_array_is_refused(change):
    with pytest.raises(DecodeError):
        Converter(np.ndarray).load({"dtype": "<i8", "shape": [1], "data": bytes(8)} | change)


BIG = np.zeros((1024, 1024), np.float32)


@pytest.mark.parametrize(
    ("hint", "value", "memory"),
    [
        *[(Item, Item(key="a", data=b), b) for b in (bytes(MIB), bytearray(MIB), BIG.data)],
        *[(Box[np.ndarray | None], Box(each), BIG) for each in (BIG, BIG.T, BIG[::2])],
        (User, User(userName="a", row=BIG), BIG),
        (Box[Any], Box(BIG), BIG),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_large_buffer_travels_beside_the_msgpack_uncopied(hint, value, memory):
    (packed, part), _ = Codec(NEW).encode([Converter(hint).dump(value)])
    assert len(packed) < 200
    assert np.shares_memory(np.asarray(part), np.asarray(memoryview(memory)))


def test_large_bytes_are_loaded_uncopied():
    data = bytes(MIB)
    assert Converter(Item).load({"key": "a", "data": data}).data is data
    assert Converter(User).load({"name": "a", "photo": data}).photo is data


async def test_a_handle_and_a_strided_array_cross_a_connection():
    converter = Converter(tuple[Box[RemoteRegion | None], np.ndarray])
    strided = np.arange(2 * MIB).astype("M8[s]")[::2]
    async with connected() as pair:
        with pair.a.register(bytearray(64)) as region:
            async with pair.ab.share(region, "r") as handle, trio.open_nursery() as nursery:
                nursery.start_soon(pair.x.send, converter.dump((Box(handle), strided)))
                box, array = converter.load(await pair.y.receive())
    assert (type(box.content), box.content.size) == (RemoteRegion, 64)
    assert np.array_equal(array, strided)


def test_neither_numpy_nor_pydantic_is_imported_unasked():
    program = """
import dataclasses, sys
from messenger._typed import Converter
Item = dataclasses.make_dataclass("Item", [("a", int | str | bytes)])
converter = Converter(list[Item | None])
converter.load(converter.dump([Item(1)]))
assert not {"numpy", "pydantic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 2**64 - 1, 0.5, "", "a", "Circle", "<f8", b"", bytes(8)])
    | st.just(msgpack.ExtType(1, b"a")),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["$type", "$value", "size", 1, (1,)]), inner, max_size=3)
    ),
    max_leaves=4,
)
CONVERTERS = [Converter(hint) for hint, _ in VALUES]


def spoiled(wire, junk, random):
    """With junk in one place, so that the rest leads a converter all the way there."""
    if not wire or type(wire) not in (list, dict) or random.random() < 0.2:
        return junk
    wire, key = wire.copy(), random.choice(list(wire) if type(wire) is dict else range(len(wire)))
    wire[key] = spoiled(wire[key], junk, random)
    return wire


@settings(max_examples=100)
@given(JUNK, st.randoms(use_true_random=True))
def test_any_wire_value_gives_a_value_or_a_decode_error(junk, random):
    for converter, (_, value) in zip(CONVERTERS, VALUES, strict=True):
        wire = spoiled(crossed([converter.dump(value)])[0], junk, random)
        try:
            loaded = converter.load(wire)
        except DecodeError:
            continue
        crossed([converter.dump(loaded)])
