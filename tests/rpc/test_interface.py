"""Reading an interface, and carrying its methods' arguments."""

from __future__ import annotations

import abc
import enum
import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar
from uuid import UUID

import numpy as np
import pytest
from numpy.typing import NDArray

from messenger import ConfigError, DecodeError, EncodeError
from messenger.rpc._interface import idempotent, is_idempotent, methods_of

from ..test_values import crossed

T = TypeVar("T")
ID = UUID(int=7)


class Kind(enum.Enum):
    FILE = "file"
    LINK = "link"


@dataclass
class Item:
    key: str
    kind: Kind = Kind.FILE


class Reader(Protocol[T]):
    @idempotent
    async def get(self, key: str, token: str = "secret") -> T | None:
        """Find one.

        Or none.
        """

    def scan(self) -> AsyncIterator[T]: ...


class Store(Reader[Item], Protocol):
    async def put(self, item: Item) -> None: ...
    async def every(self, a: int, /, b: UUID = ID, *c: Kind, d: int, e: int = 5, **f: UUID): ...
    async def stub(self, a: int = ..., b: int = 2) -> None: ...
    async def untyped(self, value): ...
    async def fill(self, key: str, items: AsyncIterable[Item], limit: int = 9) -> int: ...
    async def echo(self, *, rows: AsyncIterator[NDArray[np.int8]]) -> AsyncGenerator[None, None]:
        yield

    def _private(self): ...
    @property
    def size(self) -> int: ...
    @staticmethod
    def helper(): ...


METHODS = methods_of(Store)


def carry(name, *args, **kwargs):
    return METHODS[name].load_arguments(*crossed(METHODS[name].dump_arguments(args, kwargs)))


def test_public_methods_are_found_once_with_those_inherited():
    assert list(METHODS) == ["get", "scan", "put", "every", "stub", "untyped", "fill", "echo"]
    assert methods_of(Store) is METHODS
    assert [name for name, each in METHODS.items() if each.is_stream] == ["scan", "echo"]
    assert [name for name, each in METHODS.items() if each.upload] == ["fill", "echo"]
    assert [name for name, each in METHODS.items() if each.is_idempotent] == ["get"]
    assert METHODS["put"].signature.parameters["item"].annotation is Item


def test_type_variables_are_bound():
    assert METHODS["scan"].result.load({"key": "a"}) == Item("a")
    assert methods_of(Reader[UUID])["get"].result.load(str(ID)) == ID
    assert methods_of(Reader)["get"].result.load([1]) == [1]


def test_an_abstract_or_a_plain_class_is_an_interface_too():
    def logged(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Base(abc.ABC):
        @abc.abstractmethod
        @idempotent
        async def first(self) -> int: ...

    class Plain(Base):
        @dataclass
        class Nested:
            a: int

        @logged
        async def second(self, nested: Nested) -> None: ...

    methods = methods_of(Plain)
    assert (list(methods), methods["first"].is_idempotent) == (["first", "second"], True)
    assert methods["second"].load_arguments([{"a": 1}], {}) == ([Plain.Nested(1)], {})


def test_idempotent_marks_the_function_itself():
    class Thing:
        async def method(self): ...

    assert not is_idempotent(Thing.method)
    assert idempotent(Thing.method) is Thing.method
    assert is_idempotent(Thing().method)


def test_only_what_the_caller_gave_is_sent():
    assert crossed(METHODS["get"].dump_arguments(("a",), {})) == [["a"], {}]
    assert crossed(METHODS["get"].dump_arguments((), {"key": "a"})) == [[], {"key": "a"}]


def test_arguments_arrive_as_declared_with_their_defaults():
    assert carry("put", Item("a")) == carry("put", item=Item("a")) == ([Item("a")], {})
    assert carry("get", "a") == (["a", "secret"], {})
    assert carry("untyped", (1,)) == ([[1]], {})
    assert carry("every", 1, d=4) == ([1, ID], {"d": 4, "e": 5})
    assert carry("every", 1, ID, Kind.LINK, Kind.FILE, d=4, e=6, a=ID, c=ID) == (
        [1, ID, Kind.LINK, Kind.FILE],
        {"d": 4, "e": 6, "a": ID, "c": ID},
    )


def test_a_default_of_three_dots_is_left_to_the_implementation():
    assert carry("stub") == ([], {"b": 2})
    assert carry("stub", 1) == ([1, 2], {})


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "text"),
    [
        ("get", [], {}, "get() is missing the argument 'key'"),
        ("get", ["a", "b", "c"], {}, "at most 2"),
        ("get", ["a"], {"key": "a"}, "'key' twice"),
        ("get", ["a"], {"other": 1}, "no argument named 'other'"),
        ("every", [1], {}, "missing the argument 'd'"),
        ("every", [], {"a": 1, "d": 1}, "missing the argument 'a'"),
        ("every", [1], {"d": 1, 2: 1}, "no argument named 2"),
        ("fill", ["a"], {"items": []}, "no argument named 'items'"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_at_either_end(name, args, kwargs, text):
    method = METHODS[name]
    for convert, error in (
        (method.dump_arguments, EncodeError),
        (method.load_arguments, DecodeError),
    ):
        with pytest.raises(error) as caught:
            convert(args, kwargs)
        assert text in str(caught.value)


def test_a_mismatch_names_the_parameter_and_the_field():
    with pytest.raises(DecodeError, match=r"put\(\) argument item\.key: expected `str`"):
        carry("put", Item(1))
    with pytest.raises(DecodeError, match=r"every\(\) argument c: invalid enum value"):
        carry("every", 1, ID, "pipe", d=1)
    with pytest.raises(EncodeError, match=r"get\(\) result\.key: expected `str`, got `UUID`"):
        METHODS["get"].result.dump(Item(ID))


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "expected"),
    [
        ("fill", ("a", "source"), {}, (["a", "given", 9], {})),
        ("fill", ("a", "source", 1), {}, (["a", "given", 1], {})),
        ("fill", (), {"limit": 1, "items": "source", "key": "a"}, (["a", "given", 1], {})),
        ("echo", (), {"rows": "source"}, ([], {"rows": "given"})),
    ],
)
def test_an_upload_is_taken_out_and_put_back(name, args, kwargs, expected):
    source, args, kwargs = METHODS[name].take_upload(args, kwargs)
    assert source == "source"
    assert METHODS[name].give_upload("given", *carry(name, *args, **kwargs)) == expected


def test_an_upload_is_given_once():
    with pytest.raises(EncodeError, match="missing the argument 'items'"):
        METHODS["fill"].take_upload(("a",), {})
    with pytest.raises(EncodeError, match="twice"):
        METHODS["fill"].take_upload(("a", []), {"items": []})


def test_a_description_has_the_types_and_no_defaults():
    assert METHODS["get"].describe() == {
        "signature": "(key: str, token: str = ...) -> Item | None",
        "summary": "Find one.",
        "stream": False,
        "idempotent": True,
        "types": {"Item": "{key: str, kind: Kind = ...}", "Kind": "'file' | 'link'"},
    }
    assert METHODS["echo"].describe()["signature"] == (
        "(*, rows: AsyncIterator[ndarray[int8]]) -> AsyncGenerator[None, None]"
    )
    assert list(METHODS["fill"].describe()["types"]) == ["Item", "Kind"]


def plain(self) -> int: ...
async def unresolved(self, a: Missing): ...  # noqa: F821
async def uncarried(self, a: list[Path]): ...
async def selfless(): ...
async def two_streams(self, a: AsyncIterable[int], b: AsyncIterable[int]): ...
async def generator(self) -> int:
    yield 1


@pytest.mark.parametrize(
    ("member", "text"),
    [
        (None, "Bad has no public methods"),
        (plain, "Bad.method() is not `async def`"),
        (unresolved, "name 'Missing' is not defined"),
        (uncarried, "Bad.method() argument a: cannot carry a Path"),
        (selfless, "no `self`"),
        (two_streams, "several streams"),
        (generator, "AsyncIterator"),
    ],
    ids=lambda each: each.__name__ if inspect.isfunction(each) else "",
)
def test_an_interface_that_cannot_work_is_refused(member, text):
    with pytest.raises(ConfigError) as caught:
        methods_of(type("Bad", (), {"method": member}))
    assert text in str(caught.value)


def test_an_instance_is_no_interface():
    with pytest.raises(ConfigError, match="is a class, not an instance"):
        methods_of(Item("a"))
