"""What the layers use: one declared type, both ways."""

from __future__ import annotations

from typing import Any

from .._errors import DecodeError, EncodeError
from .build import build_form
from .form import cause_of, within


class Converter:
    """Converts the values of one type to what the codec packs, and checks what it unpacks."""

    def __init__(self, annotation: Any, label: str | None = None, strict: bool = False) -> None:
        """`label` begins the path in an error. Raises `ConfigError` for what cannot be carried.

        With `strict`, `dump` too refuses a value of the wrong type.
        """
        self._form = build_form(annotation)
        for form in self._form.reachable():
            form.is_strict = strict
        self.name = self._form.name
        """The type, as it would be written."""
        self.exact = self._form.exact
        """A value of just this class needs no converting, either way."""
        self.is_record = self._form.is_record and dict in self._form.kinds
        """Whether it is dumped as a map of its fields."""
        self._label = label or self.name

    def dump(self, value: Any) -> Any:
        """The result may share lists and buffers with `value`. Raises `EncodeError`."""
        if type(value) is self.exact:
            return value
        try:
            return self._form.dump(value)
        except Exception as error:
            raise EncodeError(str(within(self._label, error))) from cause_of(error)

    def load(self, wire: Any) -> Any:
        """Raises `DecodeError`."""
        if type(wire) is self.exact:
            return wire
        try:
            return self._form.load(wire)
        except Exception as error:
            raise DecodeError(str(within(self._label, error))) from cause_of(error)

    def definitions(self) -> dict[str, str]:
        """The fields or the values of each named type within it."""
        return {form.name: text for form in self._form.reachable() if (text := form.definition())}
