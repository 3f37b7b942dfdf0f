"""What every form has, and how a mismatch finds its path."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any

import msgspec

from .hints import name_of

BUFFERS = (bytes, bytearray, memoryview)
_PACKABLE = (NoneType, int, float, str, list, tuple, dict, *BUFFERS)
_MAX_TEXT = 300  # a problem may quote a peer's value, and a path be as deep as one

Build = Callable[[Any], "Form"]


class Mismatch(Exception):
    """A value that does not fit. Each form that it passes on the way out adds to its path."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem, self.path = problem[:_MAX_TEXT], path

    def __str__(self) -> str:
        path, half = self.path, _MAX_TEXT // 2
        if len(path) > _MAX_TEXT:
            path = f"{path[:half]} ... {path[-half:]}"
        return f"{path}: {self.problem}"


def within(step: str, error: Exception) -> Mismatch:
    """`error`, as seen from one step further out. Users' validators may raise anything."""
    if isinstance(error, Mismatch):
        error.path = step + error.path
        return error
    if isinstance(error, msgspec.ValidationError):
        problem, _, place = str(error).partition(" - at `")
        if place.startswith("key"):
            problem += ", as a key"
        path = place.partition("$")[2].removesuffix("`")
        return Mismatch(problem[:1].lower() + problem[1:], step + path)
    return Mismatch(f"{type(error).__name__}: {error}", step)


def cause_of(error: Exception) -> BaseException | None:
    """What is worth a traceback: the exception of a user's own code, if there was one."""
    return error.__cause__ if isinstance(error, Mismatch | msgspec.ValidationError) else error


def at_key(key: object) -> str:
    return f"[{reprlib.repr(key)}]"


def from_numpy(value: Any) -> Any:
    """Python's own value for a numpy scalar, and any other value as it is."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufSU":
        return value.item()
    return value


class Form:
    """How the values of one type cross the wire."""

    is_strict = False
    """Whether to raise for a value of another type, where no receiver's error could come back."""

    def __init__(self, hint: Any, classes: tuple[type, ...], kinds: tuple[type, ...]) -> None:
        self.hint, self.name = hint, name_of(hint)
        self.classes = classes
        """What its values are instances of."""
        self.kinds = kinds
        """What they are once the codec has unpacked them."""
        self.other_kinds: tuple[type, ...] = ()
        """What else it loads."""
        self.exact: type | None = None
        """A value of just this class is its own wire form, so callers need not call at all."""
        self.parts: list[Form] = []
        self.is_native = True
        """Whether msgspec would load it as we do, if it would its parts."""
        self.is_evident = False
        """Whether the wire form shows the type, so that a union need not."""
        self.is_record = False
        """Whether the keys of its map are its own, so that a union may add one."""
        self.is_whole = False
        """Whether one call to msgspec loads it, parts and all."""
        self._builtin_types: tuple[type, ...] | None = None

    def link(self, build: Build) -> None:
        """Make its parts. It is known to `build` by now, so a part may lead back to it."""

    def reachable(self) -> Iterator[Form]:
        forms, seen = [self], {self}
        for form in forms:
            yield form
            forms += [part for part in dict.fromkeys(form.parts) if part not in seen]
            seen.update(form.parts)

    def prepare(self) -> None:
        """Decide how to load, once the whole graph is linked."""
        forms = list(self.reachable())
        if any(bytes in form.kinds for form in forms):
            self._builtin_types = BUFFERS  # or msgspec would take a str for base64
        if all(form.is_native for form in forms):
            try:
                msgspec.msgpack.Decoder(self.hint)
            except (TypeError, NameError):
                return
            self.is_whole = True

    def dump(self, value: Any) -> Any:
        """Pass on a value that is not of this type, for the receiver to judge, if that can be."""
        if isinstance(value := from_numpy(value), _PACKABLE):
            if self.is_strict:
                self.load(value)
            return value
        raise self.unexpected(value)

    def load(self, wire: Any) -> Any:
        if self._builtin_types is None:
            return msgspec.convert(wire, self.hint)
        return msgspec.convert(wire, self.hint, builtin_types=self._builtin_types)

    def holds(self, value: Any) -> bool:
        """Whether a union should dump `value` as this member, of several with the same class."""
        return isinstance(from_numpy(value), self.classes)

    def likeness(self, wire: Any) -> int:
        """How much `wire` looks like this member of a union. Negative if it cannot be one."""
        return 0

    def definition(self) -> str | None:
        """What its name stands for, if it is the user's own."""
        return None

    def unexpected(self, value: object) -> Mismatch:
        return Mismatch(f"expected `{self.name}`, got `{name_of(type(value))}`")
