"""The loops over a record's fields, which most typed calls run, and so are compiled."""

from __future__ import annotations

from typing import Any

from msgspec import UNSET

from .form import Form, Mismatch, cause_of, within

_new, _set = object.__new__, object.__setattr__


class RecordField:
    """One field: its `name` in Python, and its `key` on the wire."""

    def __init__(self, name: str, key: str, form: Form, is_required: bool) -> None:
        self.name, self.key, self.form, self.is_required = name, key, form, is_required
        self.exact = form.exact


def dump_fields(fields: list[RecordField], value: Any) -> dict[str, Any]:
    wire = {}
    for field in fields:
        try:
            item = getattr(value, field.name)
            if type(item) is field.exact:
                wire[field.key] = item
            elif item is not UNSET:
                wire[field.key] = field.form.dump(item)
        except Exception as error:
            raise within(f".{field.name}", error) from cause_of(error)
    return wire


def load_fields(fields: list[RecordField], wire: dict[Any, Any]) -> dict[str, Any]:
    """Those that are there, by name."""
    values = {}
    for field in fields:
        item = wire.get(field.key, UNSET)
        if type(item) is field.exact:
            values[field.name] = item
        elif item is not UNSET:
            try:
                values[field.name] = field.form.load(item)
            except Exception as error:
                raise within(f".{field.key}", error) from cause_of(error)
        elif field.is_required:
            raise Mismatch(f"object missing required field `{field.key}`")
    return values


def instantiate(cls: Any, values: dict[str, Any], guards_attributes: bool) -> Any:
    """As msgspec makes a dataclass: without `__init__`, which need not take every field."""
    value = _new(cls)
    for name, item in values.items():
        if guards_attributes:
            _set(value, name, item)
        else:
            setattr(value, name, item)
    return value
