"""The form of a numpy array. Only a type that names one has this module imported."""

from __future__ import annotations

import functools
import math
import re
import reprlib
from typing import Any, Literal, get_args, get_origin

import msgspec
import numpy as np

from .._errors import ConfigError
from .form import Form, Mismatch
from .hints import scalar_types, unwrap

# numpy reads far more than this, pointers included, so it is shown nothing else of a peer's.
_SIMPLE_DTYPE = re.compile(
    r"[<>|][biufcSUV][1-9]\d{0,9}|[<>][mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?"
    r"|bool|(u?int|float|complex)\d{1,3}",
    re.ASCII,
)
_MAX_DIMENSIONS = 64
# What a nested list may hold, for each kind of dtype.
_NUMBERS: dict[str, set[type]] = {
    "b": {bool},
    **{kind: {int} for kind in "iu"},
    **{kind: {int, float} for kind in "fc"},
}


class _WireArray(msgspec.Struct):
    dtype: Any
    shape: list[int]
    data: Any
    order: Literal["C", "F"] = "C"


class _WireDtype(msgspec.Struct):
    names: list[str]
    formats: list[Any]
    offsets: list[int]
    itemsize: int


def _dump_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_dump_dtype(dtype.base), list(dtype.shape)]
    if dtype.fields is None or dtype.names is None:
        return dtype.str
    return {
        "names": list(dtype.names),
        "formats": [_dump_dtype(dtype[name]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def _load_dtype(wire: Any) -> np.dtype[Any]:
    match wire:
        case str() if _SIMPLE_DTYPE.fullmatch(wire):
            return np.dtype(wire)
        case [base, list(shape)]:
            return np.dtype((_load_dtype(base), tuple(msgspec.convert(shape, list[int]))))
        case dict():
            layout: Any = msgspec.structs.asdict(msgspec.convert(wire, _WireDtype))
            layout["formats"] = [_load_dtype(each) for each in layout["formats"]]
            dtype: np.dtype[Any] = np.dtype(layout)
            return dtype
    raise Mismatch(f"invalid dtype {reprlib.repr(wire)}")


@functools.lru_cache(256)
def _can_cross(dtype: np.dtype[Any]) -> bool:
    """Whether it would arrive the same. Another library's may describe itself as raw bytes."""
    try:
        return dtype.itemsize > 0 and _load_dtype(_dump_dtype(dtype)) == dtype
    except (Mismatch, TypeError):
        return False


class ArrayForm(Form):
    """A map of its dtype, its shape and its bytes. A nested list of numbers will do too."""

    def __init__(self, hint: Any) -> None:
        super().__init__(hint, (np.ndarray,), (dict,))
        self.other_kinds, self.is_native = (list,), False
        self._scalars = tuple(get_origin(each) or each for each in scalar_types(hint))
        if (get_origin(hint) or hint) is not np.ndarray:
            raise ConfigError(f"cannot carry a {self.name}. Declare a plain numpy.ndarray.")
        for each in self._scalars:
            if not isinstance(each, type) or not issubclass(each, np.generic) or each is np.object_:
                raise ConfigError(
                    f"cannot carry {self.name}. Declare a dtype that holds no pointers, such as "
                    "NDArray[numpy.float32], or a list."
                )
        self._lengths = _declared_lengths(hint)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return super().dump(value)
        if type(value) is not np.ndarray and hasattr(type(value), "mask"):
            raise Mismatch("a masked array would lose its mask. Send its data and mask apart")
        array = np.asarray(value)
        if array.dtype.hasobject or not _can_cross(array.dtype):
            raise Mismatch(f"cannot send dtype={array.dtype}. Send a list of its values")
        wire = {"dtype": _dump_dtype(array.dtype), "shape": array.shape}
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            array, wire["order"] = array.T, "F"
        # Not every dtype has a buffer, but every one can be seen as bytes, whatever its strides.
        wire["data"] = array[..., np.newaxis].view(np.uint8) if array.size else b""
        return wire

    def load(self, wire: Any) -> Any:
        if type(wire) is dict:
            array = _from_bytes(msgspec.convert(wire, _WireArray))
        elif type(wire) is list:
            array = self._from_numbers(wire)
        else:
            raise self.unexpected(wire)
        if not self._has_dtype(array):
            raise Mismatch(f"expected `{self.name}`, got dtype {array.dtype}")
        if not self._has_shape(array):
            lengths = ", ".join(" | ".join(map(str, each)) or "any" for each in self._lengths or ())
            raise Mismatch(f"expected the shape ({lengths}), got {array.shape}")
        return array

    def _from_numbers(self, wire: list[Any]) -> Any:
        items = np.array(wire, dtype=object)  # left to guess, numpy might make huge strings
        found = set(map(type, items.ravel()))
        for scalar in *self._scalars, np.float64, np.int64, np.bool_:
            if scalar in _ABSTRACT or not found <= _NUMBERS.get(np.dtype(scalar).kind, set()):
                continue
            if scalar is np.float64 and found == {int} and self._allows(np.int64):
                scalar = np.int64
            if self._allows(scalar):
                with np.errstate(over="raise"):
                    return items.astype(scalar)
        raise Mismatch(f"expected `{self.name}`, got a list that is ragged or holds other types")

    def _allows(self, scalar: type) -> bool:
        return not self._scalars or issubclass(scalar, self._scalars)

    def _has_dtype(self, array: Any) -> bool:
        return self._allows(array.dtype.type)

    def _has_shape(self, array: Any) -> bool:
        if self._lengths is None:
            return True
        return array.ndim == len(self._lengths) and all(
            length in allowed or not allowed
            for length, allowed in zip(array.shape, self._lengths, strict=True)
        )

    def holds(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and self._has_dtype(value) and self._has_shape(value)

    def likeness(self, wire: Any) -> int:
        return 0 if type(wire) is list or wire.keys() >= {"dtype", "shape", "data"} else -1


_ABSTRACT = {
    *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger),
    *(np.inexact, np.floating, np.complexfloating, np.flexible, np.character),
}


def _declared_lengths(hint: Any) -> list[tuple[int, ...]] | None:
    """The lengths that each axis may have, if its shape is like `tuple[int, Literal[3]]`."""
    shape = unwrap((*get_args(hint), Any)[0])[0]
    axes = get_args(shape)
    if get_origin(shape) is not tuple or ... in axes:
        return None
    if any(get_origin(axis) not in (None, Literal) for axis in axes):  # it unpacks another
        return None
    return [get_args(axis) for axis in axes]


def _from_bytes(wire: _WireArray) -> Any:
    dtype, shape = _load_dtype(wire.dtype), wire.shape
    if dtype.subdtype or not dtype.itemsize:
        raise Mismatch(f"invalid dtype {reprlib.repr(wire.dtype)}")
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise Mismatch(f"invalid shape {reprlib.repr(shape)}")
    if type(wire.data) is not bytes:
        raise Mismatch(f"expected `bytes`, got `{type(wire.data).__name__}`", ".data")
    if math.prod(shape) * dtype.itemsize != len(wire.data):
        raise Mismatch(f"{len(wire.data)} bytes do not make the shape {tuple(shape)} of {dtype}")
    # What arrived is immutable, so this one copy is the price of being writable.
    memory = np.frombuffer(wire.data, np.uint8).copy()
    return np.ndarray(shape, dtype, memory, order=wire.order)
