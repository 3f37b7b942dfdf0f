"""The forms of classes with named fields. Unknown fields are dropped, and missing ones default."""

from __future__ import annotations

import dataclasses
import inspect
import reprlib
from collections.abc import Iterator
from itertools import chain, count
from typing import Annotated, Any, NotRequired, Required, get_origin

import msgspec

from .._errors import ConfigError
from .fields import RecordField, dump_fields, instantiate, load_fields
from .form import Build, Form, Mismatch, at_key, cause_of, within
from .hints import field_hints
from .scalars import LiteralForm

_TAGGED = 1 << 16

Declared = Iterator[tuple[str, str, Any, bool]]
"""Each field's name, key and type, and whether it is required."""


class RecordForm(Form):
    """A map of its fields."""

    def __init__(self, hint: Any) -> None:
        self.cls: Any = get_origin(hint) or hint
        super().__init__(hint, (self.cls,), (dict,))
        self.fields: list[RecordField] = []
        self.is_record = True

    def declared(self) -> Declared:
        raise NotImplementedError

    def make(self, values: dict[str, Any]) -> Any:
        return self.cls(**values)

    def link(self, build: Build) -> None:
        for name, key, hint, is_required in self.declared():
            try:
                form = build(hint)
            except ConfigError as error:
                raise ConfigError(f"{self.name}.{name}: {error}") from error.__cause__
            self.fields.append(RecordField(name, key, form, is_required))
            self.parts.append(form)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self.cls):
            return super().dump(value)
        return dump_fields(self.fields, value)

    def load(self, wire: Any) -> Any:
        if self.is_whole:
            return Form.load(self, wire)
        return self.make(self.read(wire))

    def read(self, wire: Any) -> dict[str, Any]:
        """Its fields' values, by name."""
        if type(wire) is not dict:
            raise self.unexpected(wire)
        return load_fields(self.fields, wire)

    def holds(self, value: Any) -> bool:
        if not isinstance(value, self.cls):
            return False
        is_generic = self.hint is not self.cls  # then only its fields tell Box[int] from Box[str]
        return not is_generic or all(f.form.holds(getattr(value, f.name)) for f in self.fields)

    def likeness(self, wire: Any) -> int:
        """One for each field that it has, but a tag outweighs them all."""
        score = 1
        for field in self.fields:
            if field.key not in wire:
                if field.is_required:
                    return -1
            elif not isinstance(field.form, LiteralForm):
                score += 1
            elif field.form.likeness(wire[field.key]) < 0:
                return -1
            else:
                score += _TAGGED
        return score

    def definition(self) -> str:
        fields = ", ".join(self.describe_fields())
        return f"{{{fields}}}" if dict in self.kinds else f"[{fields}]"

    def describe_fields(self) -> list[str]:
        return [f"{f.key}: {f.form.name}{'' if f.is_required else ' = ...'}" for f in self.fields]


class DataclassForm(RecordForm):
    def __init__(self, hint: Any) -> None:
        super().__init__(hint)
        self._guards_attributes = self.cls.__setattr__ is not object.__setattr__
        self._post_init = getattr(self.cls, "__post_init__", None)

    def declared(self) -> Declared:
        hints = field_hints(self.hint)
        if any(isinstance(each, dataclasses.InitVar) for each in hints.values()):
            raise ConfigError(f"{self.name} has an InitVar, which it does not keep. Use a field.")
        for field in dataclasses.fields(self.cls):
            is_required = field.default is field.default_factory is dataclasses.MISSING
            yield field.name, field.name, hints[field.name], is_required

    def prepare(self) -> None:
        # To enter msgspec takes longer than to check fields that need no converting.
        if not all(field.exact for field in self.fields):
            super().prepare()

    def load(self, wire: Any) -> Any:
        if self.is_whole:
            return Form.load(self, wire)
        if type(wire) is not dict:
            raise self.unexpected(wire)
        values = load_fields(self.fields, wire)
        if len(values) < len(self.fields):
            fields = dataclasses.fields(self.cls)
            values = {f.name: values[f.name] if f.name in values else _default(f) for f in fields}
        value = instantiate(self.cls, values, self._guards_attributes)
        if self._post_init:
            self._post_init(value)
        return value


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


class TypedDictForm(RecordForm):
    def __init__(self, hint: Any) -> None:
        super().__init__(hint)
        self.classes = (dict,)

    def declared(self) -> Declared:
        for name, hint in field_hints(self.hint).items():
            # `__required_keys__` misses a qualifier that is in a string.
            qualifier = get_origin(hint.__origin__ if get_origin(hint) is Annotated else hint)
            by_default = name in self.cls.__required_keys__ and qualifier is not NotRequired
            yield name, name, hint, by_default or qualifier is Required

    def dump(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return Form.dump(self, value)
        wire = {}
        for field in self.fields:
            if field.key in value:
                try:
                    wire[field.key] = field.form.dump(value[field.key])
                except Exception as error:
                    raise within(f".{field.key}", error) from cause_of(error)
        return wire

    def holds(self, value: Any) -> bool:
        if not isinstance(value, dict) or not value.keys() <= {each.key for each in self.fields}:
            return False
        return all(
            each.form.holds(value[each.key]) if each.key in value else not each.is_required
            for each in self.fields
        )


class NamedTupleForm(RecordForm):
    """An array of its fields."""

    def __init__(self, hint: Any) -> None:
        super().__init__(hint)
        self.kinds, self.other_kinds = (list,), (tuple,)
        self.is_native = False  # msgspec refuses an added field

    def declared(self) -> Declared:
        hints = field_hints(self.hint)
        for name, each in inspect.signature(self.cls).parameters.items():
            yield name, name, hints.get(name, Any), each.default is each.empty

    def dump(self, value: Any) -> Any:
        wire = super().dump(value)
        return tuple(wire.values()) if isinstance(value, self.cls) else wire

    def load(self, wire: Any) -> Any:
        if type(wire) is list or type(wire) is tuple:
            wire = {field.key: item for field, item in zip(self.fields, wire, strict=False)}
        return super().load(wire)

    def likeness(self, wire: Any) -> int:
        return 0


class StructForm(RecordForm):
    """A `msgspec.Struct`, with its tag, its renamed fields, and as an array if it says so."""

    def __init__(self, hint: Any) -> None:
        super().__init__(hint)
        self._config = config = self.cls.__struct_config__
        self._tag = {} if config.tag is None else {config.tag_field: config.tag}
        self._keys = [*self._tag, *self.cls.__struct_encode_fields__]
        self.is_evident = bool(self._tag)
        if config.array_like:
            self.kinds, self.other_kinds = (list,), (tuple,)

    def declared(self) -> Declared:
        hints = field_hints(self.hint)
        names, defaults = self.cls.__struct_fields__, self.cls.__struct_defaults__
        defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
        keys = self.cls.__struct_encode_fields__
        for name, key, default in zip(names, keys, defaults, strict=True):
            yield name, key, hints[name], default is msgspec.NODEFAULT

    def dump(self, value: Any) -> Any:
        wire = super().dump(value)
        if not isinstance(value, self.cls):
            return wire
        wire = self._tag | wire if self._tag else wire
        if not self._config.array_like:
            return wire
        if len(wire) < len(self._keys):
            raise Mismatch("a field of an array_like struct is UNSET")
        return tuple(wire.values())

    def read(self, wire: Any) -> dict[str, Any]:
        if self._config.array_like:
            if type(wire) is not list and type(wire) is not tuple:
                raise self.unexpected(wire)
            wire = self._by_key(wire)
        values = super().read(wire)
        for key, tag in self._tag.items():
            if wire.get(key, tag) != tag:
                raise Mismatch(f"expected {tag!r}, got {reprlib.repr(wire[key])}", f".{key}")
        if self._config.forbid_unknown_fields and (unknown := wire.keys() - self._keys):
            raise Mismatch("unknown field", at_key(unknown.pop()))
        return values

    def _by_key(self, wire: Any) -> dict[Any, Any]:
        return dict(zip(chain(self._keys, count(len(self._keys))), wire, strict=False))

    def likeness(self, wire: Any) -> int:
        wire = self._by_key(wire) if self._config.array_like else wire
        for key, tag in self._tag.items():
            return _TAGGED + max(super().likeness(wire), 0) if wire.get(key) == tag else -1
        return super().likeness(wire)

    def describe_fields(self) -> list[str]:
        return [f"{key}: {tag!r}" for key, tag in self._tag.items()] + super().describe_fields()
