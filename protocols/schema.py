"""Frozen dataclasses to and from the plain types of JSON and msgpack, with every type checked."""

from __future__ import annotations

import dataclasses
import types
import typing
from functools import cache
from typing import Any, Literal, TypeVar

from .errors import printable

T = TypeVar("T")


def dump(value: Any) -> Any:
    if isinstance(value, tuple):
        return [dump(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: dump(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def load(cls: type[T], value: object, where: str, *, most: int, longest: int) -> T:
    """Build a `cls` from a mapping, ignoring unknown keys. `ValueError` names what is amiss.

    No list may have more than `most` items. Text is cut to `longest`, and made printable.
    """

    def convert(hint: Any, value: object, where: str) -> Any:
        origin, arguments = _parts(hint)
        if origin in (types.UnionType, typing.Union):  # always `X | None`
            return None if value is None else convert(arguments[0], value, where)
        if origin is Literal:
            if isinstance(value, str) and value in arguments:
                return value
            raise _unexpected(where, " or ".join(arguments), value)
        if origin is tuple:
            if not isinstance(value, list | tuple):
                raise _unexpected(where, "a list", value)
            if len(value) > most:
                raise ValueError(f"{where} has more than {most} items")
            return tuple(convert(arguments[0], v, f"{where}[{i}]") for i, v in enumerate(value))
        if hint in _SCALARS:
            if type(value) is not hint or (type(value) is int and not 0 <= value < 2**32):
                raise _unexpected(where, _SCALARS[hint], value)
            if isinstance(value, str):
                lines = value[:longest].split("\n") if where.endswith(".remedy") else [value]
                return "\n".join(printable(line, longest) for line in lines)
            return value
        if not isinstance(value, dict):
            raise _unexpected(where, "an object", value)
        found = {}
        for name, field_hint, required in _fields(hint):
            if name in value:
                found[name] = convert(field_hint, value[name], f"{where}.{name}")
            elif required:
                raise ValueError(f"{where} has no {name!r}")
        return hint(**found)

    return typing.cast(T, convert(cls, value, where))


_SCALARS = {str: "text", int: "a whole number from 0 to 2^32 - 1", bool: "true or false"}


@cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(hint), typing.get_args(hint)


@cache
def _fields(cls: Any) -> list[tuple[str, Any, bool]]:
    hints = typing.get_type_hints(cls)
    return [
        (field.name, hints[field.name], field.default is dataclasses.MISSING)
        for field in dataclasses.fields(cls)
    ]


def _unexpected(where: str, expected: str, value: object) -> ValueError:
    if isinstance(value, str):
        shown = repr(value[:40])
    elif value is None or isinstance(value, float) or (isinstance(value, int) and value < 2**64):
        shown = repr(value)
    else:
        shown = f"a {type(value).__name__}"
    return ValueError(f"{where} must be {expected}, not {shown}")
