"""A typed method's arguments, to the wire and from it."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

from .._errors import ConfigError, DecodeError, EncodeError
from .._typed.converter import Converter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def converter_for(annotation: Any, label: str) -> Converter:
    try:
        return Converter(Any if annotation is Parameter.empty else annotation, label)
    except ConfigError as error:
        raise ConfigError(f"{label}: {error}") from error.__cause__


class ParameterTable:
    """Binds and converts arguments. `inspect.Signature.bind` alone would cost as much as a call."""

    def __init__(self, method: str, parameters: list[Parameter]) -> None:
        self._method = method
        self.converters = {
            each.name: converter_for(each.annotation, f"{method}() argument {each.name}")
            for each in parameters
        }
        by_kind = {each.kind: self.converters[each.name] for each in parameters}
        self._more_args = by_kind.get(Parameter.VAR_POSITIONAL)
        self._more_kwargs = by_kind.get(Parameter.VAR_KEYWORD)
        # Those by position come first, so a parameter is given by position if its place is less
        # than the number of such arguments.
        self._fixed = [each for each in parameters if each.kind in (*POSITIONAL, *_NAMED)]
        self._positional = [self.converters[p.name] for p in parameters if p.kind in POSITIONAL]
        self._places = {p.name: place for place, p in enumerate(self._fixed) if p.kind in _NAMED}
        self._required = [
            (place, each.name)
            for place, each in enumerate(self._fixed)
            if each.default is each.empty
        ]
        self._most = len(self._positional)
        self._least = max([place + 1 for place, _ in self._required], default=0)
        self._all = self._most if self._most == len(self._fixed) else -1

    def dump(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Only what the caller gave, so that a server need not know of what is left out."""
        converters = self._positional
        if kwargs or not self._least <= len(args) <= self._most:
            converters = self._bind(len(args), kwargs, EncodeError)
            kwargs = {name: self._named(name).dump(value) for name, value in kwargs.items()}
        wire: list[Any] = []
        for value in args:
            wire.append(converters[len(wire)].dump(value))
        return wire, kwargs

    def load(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """With defaults filled in, and by position where possible, whatever the caller did."""
        is_complete = len(args) == self._all and not kwargs
        converters = self._positional if is_complete else self._bind(len(args), kwargs, DecodeError)
        values: list[Any] = []
        for wire in args:
            values.append(converters[len(values)].load(wire))
        return (values, kwargs) if is_complete else self._complete(values, kwargs)

    def _complete(self, args: list[Any], wires: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {}
        for name, wire in wires.items():
            kwargs[name] = self._named(name).load(wire)
        for place in range(min(len(args), self._most), len(self._fixed)):
            parameter = self._fixed[place]
            name = parameter.name
            if name in kwargs and name in self._places:
                value = kwargs.pop(name)
            elif (value := parameter.default) is ...:  # as in a stub: the implementation has one
                continue
            if place == len(args) < self._most:
                args.append(value)
            elif name in self._places:
                kwargs[name] = value
        return args, kwargs

    def _named(self, name: str) -> Converter:
        if name in self._places or self._more_kwargs is None:
            return self.converters[name]
        return self._more_kwargs

    def _bind(self, count: int, kwargs: dict[str, Any], error: type[Exception]) -> list[Converter]:
        """Check that the call fits, and give a converter for each argument by position."""
        converters = self._positional
        if count > self._most:
            if self._more_args is None:
                raise error(
                    f"{self._method}() takes at most {self._most} arguments by position, "
                    f"not {count}"
                )
            converters = converters + [self._more_args] * (count - self._most)
            count = self._most
        for name in kwargs:
            if name not in self._places:
                if self._more_kwargs is None or type(name) is not str:
                    raise error(f"{self._method}() takes no argument named {name!r:.100}")
            elif self._places[name] < count:
                raise error(f"{self._method}() got the argument {name!r} twice")
        for place, name in self._required:
            if place >= count and not (name in kwargs and name in self._places):
                raise error(f"{self._method}() is missing the argument {name!r}")
        return converters
