"""Sizes, times and booleans, as programs pass them and as people type them.

A parser raises ValueError with the end of a sentence that begins with the setting and its value.
"""

from __future__ import annotations

import codecs
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ..fabric.selectors import suggest

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_MAX_LIMIT = 1 << 60  # limits travel as 64-bit integers, and are added to

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES[f"{_prefix}ib"] = _BYTES[f"{_prefix}i"] = 1024**_power
    _BYTES[f"{_prefix}b"] = 1000**_power
_MICROSECONDS = {
    unit: scale
    for units, scale in [
        (("us", "\N{GREEK SMALL LETTER MU}s"), 1),
        (("ms",), 10**3),
        (("", "s", "sec", "second", "seconds"), 10**6),
        (("m", "min", "minute", "minutes"), 60 * 10**6),
        (("h", "hour", "hours"), 3600 * 10**6),
    ]
    for unit in units
}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def decode(data: bytes) -> str:
    """Text as any editor saves it, with plain newlines. Raises UnicodeError."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        text = data.decode("utf-8-sig")
    return re.sub(r"\r+\n?", "\n", text)


def _word(value: object) -> str:
    return str(value).strip().strip("\"'").strip().casefold()


def _quantity(value: object) -> tuple[Fraction, str] | None:
    """A number and its unit. A comma is refused: it marks thousands here and a fraction there."""
    number = r"-?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[-+]?[0-9]{1,2})?"
    found = re.fullmatch(rf"({number})\s*([^\W\d]*)", _word(value).replace("_", ""))
    return found and (Fraction(found[1]), found[2])


def _within(number: int, least: int, most: int, show: Callable[[int], str]) -> int:
    if number < least:
        raise ValueError(f"is too small. The least is {show(least)}")
    if number > most:
        raise ValueError(f"is too large. The most is {show(most)}")
    return number


def size(value: object, least: int = 1, most: int = _MAX_LIMIT) -> int:
    number, unit = _quantity(value) or (Fraction(), "?")
    if unit in ("k", "m", "g", "t"):
        stem = f"{float(number):g}{unit.upper()}"
        raise ValueError(f"is ambiguous. Write {stem}iB for powers of 1024, or {stem}B for 1000")
    if unit not in _BYTES:
        raise ValueError("is not a size. Write a number of bytes, or a size such as 16MiB")
    if (exact := number * _BYTES[unit]).denominator != 1:
        raise ValueError("is not a whole number of bytes. Use a smaller unit")
    return _within(int(exact), least, most, show_size)


def count(value: Any, least: int = 1, most: int = _MAX_LIMIT) -> int:
    if isinstance(value, str) and re.fullmatch("-?[0-9][0-9_]{0,30}", _word(value)):
        value = int(_word(value).replace("_", ""))
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError("is not a whole number. Write digits alone, such as 1000")
    return _within(operator.index(value), least, most, str)


def seconds(value: object, *, zero: bool = False, most: float = math.inf) -> float:
    number, unit = _quantity(value) or (Fraction(), "?")
    if _word(value) in ("inf", "infinity"):
        time = math.inf
    elif unit in _MICROSECONDS:
        time = float(number * _MICROSECONDS[unit] / 10**6)
    else:
        raise ValueError("is not a time. Write seconds, such as 1.5, or 500ms, 2s or 5min")
    if time < 0 or not (time or zero):
        raise ValueError(f"is too short. It must be {'0 or more' if zero else 'more than 0'}")
    if time > most:
        raise ValueError(f"is too long. The most is {show_seconds(most)}")
    return time


def boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise ValueError("is not a switch. Write true or false")
    return _BOOLEANS[_word(value)]


def choice(value: object, among: tuple[str, ...]) -> str:
    if (word := _word(value)) not in among:
        raise ValueError(f"is unknown.{suggest(word, among)} Choose from {', '.join(among)}")
    return word


def show_size(number: int) -> str:
    """Exactly, in a form that `size` reads."""
    for unit, scale in ("GiB", GIB), ("MiB", MIB), ("KiB", KIB):
        if number and not number % scale:
            return f"{number // scale}{unit}"
    return f"{number}B"


def show_seconds(time: float) -> str:
    if time in (0, math.inf):
        return f"{time:g}"
    unit, scale = ("s", 1) if time >= 1 else ("ms", 1e3) if time >= 1e-3 else ("us", 1e6)
    return f"{time * scale:.9g}{unit}"
