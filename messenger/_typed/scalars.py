"""The forms of types that have no parts, and of constraints on any type."""

from __future__ import annotations

import datetime
import reprlib
from collections.abc import Callable
from enum import Enum
from typing import Any, get_args

import msgspec

from .form import BUFFERS, Form, Mismatch, from_numpy


class AnyForm(Form):
    """Whatever a channel carries, unchecked."""

    def __init__(self) -> None:
        super().__init__(Any, (object,), ())

    def dump(self, value: Any) -> Any:
        return value

    def load(self, wire: Any) -> Any:
        return wire


class PlainForm(Form):
    """None, a bool, an int, a float or a str."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls, (cls,), (cls,))
        self.exact, self.is_evident = cls, True
        self.other_kinds = (int,) if cls is float else ()

    def dump(self, value: Any) -> Any:
        wire = super().dump(value)
        # In a union, an int could be taken for another member.
        return float(wire) if self.exact is float and type(wire) is int else wire


class HandleForm(PlainForm):
    """A `RemoteRegion`, which the codec carries itself."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.is_native = False

    def dump(self, value: Any) -> Any:
        return value if isinstance(value, self.classes) else super().dump(value)

    def load(self, wire: Any) -> Any:
        if not isinstance(wire, self.classes):
            raise self.unexpected(wire)
        return wire


class BufferForm(Form):
    """bytes, a bytearray or a memoryview. Any buffer may be given for one."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls, (cls,), (bytes,))
        if cls is bytes:
            self.exact, self.is_evident = cls, True

    def dump(self, value: Any) -> Any:
        try:
            memoryview(value := from_numpy(value)).release()
        except TypeError:
            return super().dump(value)
        return value

    def holds(self, value: Any) -> bool:
        return isinstance(value, BUFFERS)


class TextForm(Form):
    """A date, a time, a duration, a UUID or a Decimal."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls, (cls,), (str,))

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self.classes):
            return super().dump(value)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()  # msgspec would round an offset, and refuse a subclass
        return msgspec.to_builtins(value)


class EnumForm(Form):
    """A member's value, or its name unless the values are all ints or all strs."""

    def __init__(self, cls: type[Enum]) -> None:
        self._members = cls.__members__
        kinds = {type(each.value) for each in self._members.values()}
        self._by_value = kinds in ({int}, {str})
        super().__init__(cls, (cls,), tuple(kinds) if self._by_value else (str,))
        self.is_native = self._by_value

    def dump(self, value: Any) -> Any:
        if isinstance(value, Enum) and isinstance(value, self.classes):
            return value.value if self._by_value else value.name
        if isinstance(value, Enum):  # another's IntEnum would pass for one of ours
            raise self.unexpected(value)
        return super().dump(value)

    def load(self, wire: Any) -> Any:
        if self._by_value:
            return super().load(wire)
        if type(wire) is not str or wire not in self._members:
            raise Mismatch(f"invalid enum value {reprlib.repr(wire)}")
        return self._members[wire]

    def definition(self) -> str:
        return " | ".join(repr(self.dump(each)) for each in self._members.values())


class LiteralForm(Form):
    """One of a few values."""

    def __init__(self, hint: Any) -> None:
        values = get_args(hint)
        wires = [self.dump(each) for each in values]
        super().__init__(hint, tuple(map(type, values)), tuple(map(type, wires)))
        self._values = {
            (type(wire), wire): value for wire, value in zip(wires, values, strict=True)
        }
        self.is_native = self.is_evident = self.classes == self.kinds

    def dump(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return value.value if type(value.value) in (int, str) else value.name
        return super().dump(value)

    def load(self, wire: Any) -> Any:
        if self.likeness(wire) < 0:
            raise Mismatch(f"expected `{self.name}`, got {reprlib.repr(wire)}")
        return self._values[type(wire), wire]

    def holds(self, value: Any) -> bool:
        return super().holds(value) and self.likeness(self.dump(value)) >= 0

    def likeness(self, wire: Any) -> int:
        return 0 if type(wire) in self.kinds and (type(wire), wire) in self._values else -1


class CheckedForm(Form):
    """Another form, whose values must also pass a check from `Annotated`."""

    def __init__(self, hint: Any, inner: Form, check: Callable[[Any], Any]) -> None:
        super().__init__(hint, inner.classes, inner.kinds)
        self.other_kinds, self.is_evident = inner.other_kinds, inner.is_evident
        self.is_record = inner.is_record
        self.inner, self.parts, self._check = inner, [inner], check

    def dump(self, value: Any) -> Any:
        return self.inner.dump(value)

    def load(self, wire: Any) -> Any:
        return self._check(self.inner.load(wire))

    def holds(self, value: Any) -> bool:
        return self.inner.holds(value)

    def likeness(self, wire: Any) -> int:
        return self.inner.likeness(wire)
