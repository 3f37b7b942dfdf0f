"""Dataclasses to and from what is sent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import ConfigError, DecodeError, EncodeError

T = TypeVar("T")
_MARK = "__message_type__"


@dataclasses.dataclass(frozen=True, slots=True)
class MessageType:
    cls: type[Any]
    id: int
    version: int
    compatible: int
    urgent: bool
    fields: tuple[str, ...]

    def to_wire(self, value: object) -> tuple[object, ...]:
        fields = {name: getattr(value, name) for name in self.fields}
        return self.id, self.version, self.compatible, fields

    def from_wire(self, compatible: int, fields: dict[Any, Any]) -> Any:
        if compatible > self.version:
            raise DecodeError(
                f"it needs version {compatible} of {self.cls.__name__}, and this daemon has "
                f"version {self.version}. Upgrade it."
            )
        try:
            return self.cls(**{name: fields[name] for name in self.fields if name in fields})
        except Exception as error:
            raise DecodeError(f"{error}. Give every added field a default.") from None


def message(
    type_id: int, *, version: int = 1, compatible: int = 1, urgent: bool = False
) -> Callable[[type[T]], type[T]]:
    """Make a dataclass a message.

    A receiver ignores the fields that it does not know, and gives missing ones their defaults. It
    drops the message if its own version is below `compatible`. An urgent message overtakes others.
    """
    if not all(
        type(each) is int and 0 <= each < 1 << 32 for each in (type_id, version, compatible)
    ):
        raise ConfigError("a type id and its versions are 32-bit numbers, as in @message(7)")
    if compatible > max(version, 1):
        raise ConfigError(f"compatible={compatible} is above version={version}. Lower it.")

    def mark(cls: type[T]) -> type[T]:
        if "__dataclass_fields__" not in vars(cls):
            raise ConfigError(f"{cls.__name__} is not a dataclass. Put @dataclass below @message.")
        names = tuple(each.name for each in dataclasses.fields(cls) if each.init)  # type: ignore[arg-type]
        oldest = min(compatible, version)
        setattr(cls, _MARK, MessageType(cls, type_id, version, oldest, bool(urgent), names))
        return cls

    return mark


def type_of(cls: type[Any], error: type[ConfigError | EncodeError]) -> MessageType:
    found = getattr(cls, _MARK, None)
    if not isinstance(found, MessageType) or found.cls is not cls:
        raise error(f"{cls!r} is not a message. Decorate it with @messenger.dispatch.message.")
    return found
