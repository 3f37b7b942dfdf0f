"""The forms of pydantic's classes. Only a type that names one has this module imported.

Each field crosses as its type would anywhere else, so arrays, buffers and unions work in a model
too, and then pydantic validates the whole. A field that only pydantic understands is left to it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import pydantic
import pydantic_core

from .._errors import ConfigError
from .fields import RecordField
from .form import BUFFERS, Build, Mismatch, at_key, cause_of, within
from .hints import annotate, name_of
from .records import RecordForm
from .scalars import AnyForm

# Metadata with which a field's input differs from its value.
RECODERS = (
    *(pydantic.PlainSerializer, pydantic.WrapSerializer),
    *(pydantic.Json, pydantic.EncodedBytes, pydantic.EncodedStr),
)


def _validate(validator: Any, value: Any, **options: Any) -> Any:
    try:
        return validator.validate_python(value, **options)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        path = [
            f".{step[:100]}" if isinstance(step, str) else at_key(step) for step in first["loc"]
        ]
        raise Mismatch(first["msg"], "".join(path)) from None


def make_check(hint: Any) -> Callable[[Any], Any]:
    """For pydantic's constraints and validators, in an `Annotated` outside any model."""
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    adapter: Any = pydantic.TypeAdapter(tuple[hint], config=config)  # a model refuses a config

    def check(value: Any) -> Any:
        try:
            return _validate(adapter, (value,))[0]
        except Mismatch as mismatch:
            raise Mismatch(mismatch.problem, mismatch.path.removeprefix("[0]")) from None

    return check


def _simplify(value: Any) -> Any:
    if hasattr(value, "get_secret_value"):  # pydantic would send asterisks
        return value.get_secret_value()
    return pydantic_core.to_jsonable_python(value)


class _OpaqueForm(AnyForm):
    """Stands for a field that its model dumps."""

    def __init__(self, hint: Any) -> None:
        super().__init__()
        self.name = name_of(hint)


class ModelForm(RecordForm):
    """A model, or one of pydantic's dataclasses."""

    def __init__(self, hint: Any) -> None:
        super().__init__(hint)
        self.is_native = False
        self._opaque: set[str] = set()
        self._excluded: list[str] = []
        self._keys: dict[str, str] = {}

    def link(self, build: Build) -> None:
        if _version() < (2, 11):
            raise ConfigError(f"{self.name} needs pydantic 2.11 or later. Upgrade it.")
        if issubclass(self.cls, pydantic.BaseModel):
            self.cls.model_rebuild(raise_errors=False)
        else:
            pydantic.dataclasses.rebuild_dataclass(self.cls, raise_errors=False)
        if not self.cls.__pydantic_complete__:
            raise ConfigError(f"{self.name} names a type that is not defined. Define it first.")
        serializers = self.cls.__pydantic_decorators__.field_serializers.values()
        recoded = {name for each in serializers for name in each.info.fields}
        for name, info in self.cls.__pydantic_fields__.items():
            hint = annotate(info.annotation, info.metadata)
            try:
                form = None if recoded & {name, "*"} else build(hint)
            except ConfigError:
                form = None
            if form is None:
                form = _OpaqueForm(hint)
                self._opaque.add(name)
            key = info.validation_alias if isinstance(info.validation_alias, str) else name
            self.fields.append(RecordField(name, key, form, info.is_required()))
            self.parts.append(form)
            self._keys[name] = key
            if info.exclude:
                self._excluded.append(key)

    def dump(self, value: Any) -> Any:
        wire = super().dump(value)
        if not isinstance(value, self.cls):
            return wire
        if self._opaque:
            for name, item in self._dump_opaque(value).items():
                try:
                    plain = msgspec.to_builtins(item, builtin_types=BUFFERS, enc_hook=_simplify)
                except Exception as error:
                    raise within(f".{name}", error) from cause_of(error)
                wire[self._keys[name]] = plain
        for key in self._excluded:
            del wire[key]
        extra = getattr(value, "__pydantic_extra__", None)
        return extra | wire if extra else wire

    def _dump_opaque(self, value: Any) -> Any:
        dump = partial(self.cls.__pydantic_serializer__.to_python, by_alias=False, round_trip=True)
        if isinstance(value, pydantic.RootModel):
            return {"root": dump(value)}
        return dump(value, include=self._opaque)

    def load(self, wire: Any) -> Any:
        if type(wire) is not dict:
            raise self.unexpected(wire)
        # A field may come by its name as well as by its alias. The model rules on the others.
        known = set(self._keys.values())
        wire = {key if key in known else self._keys.get(key, key): wire[key] for key in wire}
        others = {key: item for key, item in wire.items() if key not in known}
        return self.make(others | self.read(wire))

    def make(self, values: Any) -> Any:
        # Strictness has been seen to, but for opaque fields, which come as text.
        options = {"strict": False, "by_alias": False, "by_name": True}
        return _validate(self.cls.__pydantic_validator__, values, **options)


class RootModelForm(ModelForm):
    """A `RootModel`, which travels as its root."""

    def link(self, build: Build) -> None:
        self.is_record = False
        self.kinds = (dict, list, str, bytes, int, float, bool)  # as far as its own root can know
        super().link(build)
        root = self.parts[0]
        self.kinds, self.other_kinds = root.kinds or self.kinds, root.other_kinds

    def dump(self, value: Any) -> Any:
        wire = super().dump(value)
        return wire["root"] if isinstance(value, self.cls) else wire

    def load(self, wire: Any) -> Any:
        return self.make(self.parts[0].load(wire))

    def likeness(self, wire: Any) -> int:
        return self.parts[0].likeness(wire)

    def definition(self) -> str:
        return self.parts[0].name


def _version() -> tuple[int, ...]:
    return tuple(map(int, pydantic.VERSION.split(".")[:2]))
