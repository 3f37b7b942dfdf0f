"""Message classes to and from what is sent."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from .._errors import ConfigError, DecodeError, EncodeError
from .._typed import Converter

T = TypeVar("T")
_MARK = "__message_type__"


@dataclasses.dataclass(frozen=True)
class MessageType:
    cls: type[Any]
    id: int
    version: int
    compatible: int
    urgent: bool
    ttl: float
    fields: tuple[str, ...] | None
    """None if it is typed."""

    @cached_property
    def converter(self) -> Converter:
        """Made at its first use, when the types that its fields name have been defined."""
        converter = Converter(self.cls, strict=True)
        if not converter.is_record:
            raise ConfigError(f"{converter.name} has no fields that go by name. Use a dataclass.")
        return converter

    def to_wire(self, value: object) -> tuple[int, int, int, dict[str, Any]]:
        if self.fields is None:
            return self.id, self.version, self.compatible, self.converter.dump(value)
        fields = {name: getattr(value, name) for name in self.fields}
        return self.id, self.version, self.compatible, fields

    def from_wire(self, compatible: int, fields: dict[Any, Any]) -> Any:
        if compatible > self.version:
            raise DecodeError(
                f"it needs version {compatible} of {self.cls.__name__}, and this daemon has "
                f"version {self.version}. Upgrade it."
            )
        if self.fields is None:
            return self.converter.load(fields)
        try:
            return self.cls(**{name: fields[name] for name in self.fields if name in fields})
        except Exception as error:
            raise DecodeError(f"{error}. Give every added field a default.") from None


def message(
    type_id: int,
    *,
    version: int = 1,
    compatible: int = 1,
    urgent: bool = False,
    ttl: float | None = None,
    typed: bool = False,
) -> Callable[[type[T]], type[T]]:
    """Make a dataclass a message.

    A receiver ignores the fields that it does not know, and gives missing ones their defaults. It
    drops the message if its own version is below `compatible`. An urgent message overtakes others.
    One that has not left within `ttl` seconds is dropped.

    With `typed`, fields are checked and arrive as declared, and the class may also be a msgspec
    struct or a pydantic model.
    """
    if not all(
        type(each) is int and 0 <= each < 1 << 32 for each in (type_id, version, compatible)
    ):
        raise ConfigError("a type id and its versions are 32-bit numbers, as in @message(7)")
    if compatible > max(version, 1):
        raise ConfigError(f"compatible={compatible} is above version={version}. Lower it.")
    if ttl is not None and not (isinstance(ttl, int | float) and ttl > 0):
        raise ConfigError(f"ttl is a number of seconds above 0, not {ttl!r}")

    def mark(cls: type[T]) -> type[T]:
        fields = None
        if "__dataclass_fields__" in vars(cls) and not typed:
            fields = tuple(each.name for each in dataclasses.fields(cls) if each.init)  # type: ignore[arg-type]
        elif not typed:
            raise ConfigError(f"{cls.__name__} is not a dataclass. Put @dataclass below @message.")
        oldest = min(compatible, version)
        kind = MessageType(cls, type_id, version, oldest, bool(urgent), ttl or math.inf, fields)
        setattr(cls, _MARK, kind)
        return cls

    return mark


def type_of(cls: type[Any], error: type[ConfigError | EncodeError]) -> MessageType:
    found = getattr(cls, _MARK, None)
    if not isinstance(found, MessageType) or found.cls is not cls:
        raise error(f"{cls!r} is not a message. Decorate it with @messenger.dispatch.message.")
    return found
