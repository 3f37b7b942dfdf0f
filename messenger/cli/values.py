"""What a call carries, to JSON and from it."""

from __future__ import annotations

import base64
import json
import math
import struct
from typing import Any

_BYTES, _FLOAT = "$base64", "$float"
_MAX_DIMENSIONS = 64
# What `struct` calls each of numpy's dtypes, since numpy may not be installed here.
_FORMATS = {
    f"{order}{kind}{struct.calcsize(f'<{letter}')}": (order.replace("|", "<"), letter)
    for order in "<>|"
    for kind, letters in {"b": "?", "i": "bhiq", "u": "BHIQ", "f": "efd"}.items()
    for letter in letters
}


def from_json(text: str) -> object:
    def revive(value: dict[str, Any]) -> object:
        if list(value) == [_BYTES]:
            return base64.b64decode(value[_BYTES], validate=True)
        return float(value[_FLOAT]) if list(value) == [_FLOAT] else value

    return json.loads(text, object_hook=revive)


def to_json(value: object, *, raw: bool = False) -> object:
    """Make it fit for `json.dumps`. Unless `raw`, an array of numbers becomes nested lists."""
    match value:
        case bytes():
            return {_BYTES: base64.b64encode(value).decode()}
        case float() if not math.isfinite(value):
            return {_FLOAT: str(value)}
        case list() | tuple():
            return [to_json(each, raw=raw) for each in value]
        case dict() if not raw and (numbers := _numbers_of(value)) is not None:
            return to_json(numbers)
        case dict() if set(map(type, value)) in (set(), {str}, {int}):
            return {str(key): to_json(each, raw=raw) for key, each in value.items()}
        case dict():  # as text, two of its keys might be the same
            return to_json(list(value.items()), raw=raw)
    return value if isinstance(value, str | int | float | None) else repr(value)


def _numbers_of(wire: dict[Any, Any]) -> list[Any] | None:
    """Nested lists, if it is an array as docs/types.md has it, and they can show its shape."""
    match wire:
        case {"dtype": str(dtype), "shape": list(shape), "data": bytes(data), **rest}:
            if dtype not in _FORMATS or rest not in ({}, {"order": "F"}):
                return None
        case _:
            return None
    if shape == [0] and not data:
        return []
    if not 0 < len(shape) <= _MAX_DIMENSIONS or not all(type(n) is int and n > 0 for n in shape):
        return None
    (order, letter), count = _FORMATS[dtype], math.prod(shape)
    if count * struct.calcsize(order + letter) != len(data):
        return None
    return _nest(struct.unpack(f"{order}{count}{letter}", data), shape, is_fortran=bool(rest))


def _nest(flat: tuple[Any, ...], shape: list[int], *, is_fortran: bool) -> list[Any]:
    length, *inner = shape
    if not inner:
        return list(flat)
    size = len(flat) // length
    rows = (
        flat[n::length] if is_fortran else flat[n * size : (n + 1) * size] for n in range(length)
    )
    return [_nest(row, inner, is_fortran=is_fortran) for row in rows]
