"""From the offsets and sizes that a caller gives to checked `Pieces`."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from .._errors import AccessError, EncodeError
from .._pieces import Pieces, select
from ..protocols.errors import Reason

_WIDTH = 8


class _Array(Protocol):
    def tolist(self) -> Any: ...


Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | _Array


def parse_pieces(
    view: memoryview, local: Integers, remote_size: int, remote: Integers, size: Integers
) -> tuple[Pieces, Pieces]:
    """The pieces of the local region, and of the remote one."""
    there, here = _int64s(remote, "remote_offsets")[0], _int64s(local, "local_offsets")[0]
    sizes, is_one = _int64s(size, "size")
    if is_one:
        sizes *= len(there) // _WIDTH
    if not len(there) == len(here) == len(sizes):
        counts = [len(each) // _WIDTH for each in (there, here, sizes)]
        raise EncodeError(
            f"there are {counts[0]} remote offsets and {counts[1]} local ones"
            + ("" if is_one else f", and {counts[2]} sizes")
            + ". Give one of each for every piece."
        )
    return (
        _select(view, len(view), here, sizes, "local"),
        _select(None, remote_size, there, sizes, "remote"),
    )


def _select(view: memoryview | None, limit: int, offsets: bytes, sizes: bytes, side: str) -> Pieces:
    try:
        return select(view, limit, offsets, sizes)
    except IndexError as error:
        (number,) = error.args
    offset, size = array("q", offsets)[number], array("q", sizes)[number]
    raise _outside(
        f"piece {number}, of {size} bytes at {offset}, lies outside the {side} region's {limit}"
    )


def _outside(detail: str) -> AccessError:
    return AccessError(Reason("no_access", detail, "Give offsets and sizes in bytes, from 0."))


def _int64s(value: Any, name: str) -> tuple[bytes, bool]:
    """The numbers as native int64, and whether it was a single one."""
    try:
        if _is_int64_array(value):
            return memoryview(value).tobytes(), False
        plain = value.tolist() if hasattr(value, "tolist") else value
        is_one = not hasattr(plain, "__getitem__")
        numbers = [plain] if is_one else plain
        if isinstance(numbers, str | bytes | bytearray | dict):
            raise TypeError
        if numbers and type(numbers[0]) is bool:  # a mask, which would pass for offsets 0 and 1
            raise TypeError
        return array("q", numbers).tobytes(), is_one
    except OverflowError:
        raise _outside(f"{name} holds a number that lies outside any region") from None
    except (TypeError, ValueError, NotImplementedError):
        what = type(value).__name__
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            what += f" of {value.dtype} with shape {value.shape}"
        raise EncodeError(
            f"{name} is an int, a sequence of ints or a flat integer array, and this {what} is not"
        ) from None


def _is_int64_array(value: Any) -> bool:
    if isinstance(value, int | list):
        return False
    try:
        with memoryview(value) as view:
            return view.ndim == 1 and view.format in ("l", "q") and view.itemsize == _WIDTH
    except TypeError:
        return False
