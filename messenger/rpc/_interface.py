"""Interfaces: classes whose annotations say what each method takes and gives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Sequence
from inspect import Parameter
from typing import Any, TypeVar, final, get_args, get_origin

from .._errors import ConfigError, EncodeError
from .._typed import Converter, bind_variables, name_of, resolve_hints, unwrap
from ._parameters import POSITIONAL, ParameterTable, converter_for

F = TypeVar("F", bound=Callable[..., Any])
Arguments = tuple[list[Any], dict[str, Any]]

_STREAMS = (AsyncIterator, AsyncIterable, AsyncGenerator)
_MARK = "__idempotent__"


def idempotent(function: F) -> F:
    """Mark a method as safe to run twice, so that a call which may have run can be repeated."""
    setattr(function, _MARK, True)
    return function


def is_idempotent(function: object) -> bool:
    return getattr(function, _MARK, False) is True


@final
class TypedMethod:
    """One method of an interface, as both ends see it."""

    def __init__(self, name: str, function: Callable[..., Any], hints: dict[str, Any]) -> None:
        self.name = name
        self.is_idempotent = is_idempotent(function)
        self.signature = _signature(function, hints)
        """Without `self`, and with its annotations resolved."""
        self._summary = (inspect.getdoc(function) or "").partition("\n")[0]

        returned = self.signature.return_annotation
        item = _item_of(returned)
        is_generator = inspect.isasyncgenfunction(inspect.unwrap(function))
        self.is_stream = item is not None or is_generator
        if is_generator and item is None and returned not in (Parameter.empty, Any):
            raise ConfigError(f"{name}() yields. Declare that it returns AsyncIterator[...].")
        if not self.is_stream and not _is_async(function):
            raise ConfigError(
                f"{name}() is not `async def`, but a remote call has to be awaited. Make it so, "
                "or begin its name with an underscore to leave it out."
            )
        self.result = converter_for(item or returned, f"{name}() result")
        """Of what it returns, or of each item of a stream."""

        parameters = list(self.signature.parameters.values())
        self._source = _find_upload(name, parameters)
        self._place = -1
        self.upload: Converter | None = None
        """Of each item that the caller streams to it."""
        if source := self._source:
            label = f"{name}() argument {source.name}"
            self.upload = converter_for(_item_of(source.annotation), label)
            self._place = parameters.index(source) if source.kind in POSITIONAL else -1
            parameters.remove(source)
        self._table = ParameterTable(name, parameters)
        self.dump_arguments = self._table.dump
        """From what a caller gave, to the wire. Raises `EncodeError`."""
        self.load_arguments = self._table.load
        """From the wire, to what the implementation is given. Raises `DecodeError`."""

    def take_upload(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """Part the caller's stream from the arguments that go on the wire."""
        assert self._source is not None
        name, rest, kwargs = self._source.name, list(args), dict(kwargs)
        by_name = name in kwargs and self._source.kind is not Parameter.POSITIONAL_ONLY
        by_place = 0 <= self._place < len(rest)
        if by_name and by_place:
            raise EncodeError(f"{self.name}() got the argument {name!r} twice")
        if not by_name and not by_place:
            raise EncodeError(f"{self.name}() is missing the argument {name!r}")
        source = kwargs.pop(name) if by_name else rest.pop(self._place)
        return source, tuple(rest), kwargs

    def give_upload(self, source: Any, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
        """Put the stream back among the arguments that were loaded."""
        assert self._source is not None
        if 0 <= self._place <= len(args):
            return [*args[: self._place], source, *args[self._place :]], kwargs
        return args, {**kwargs, self._source.name: source}

    def describe(self) -> dict[str, Any]:
        converters = [*self._table.converters.values(), self.upload, self.result]
        types = [each.definitions() for each in converters if each]
        return {
            "signature": _show(self.signature),
            "summary": self._summary,
            "stream": self.is_stream,
            "idempotent": self.is_idempotent,
            "types": {name: text for each in types for name, text in each.items()},
        }


def methods_of(interface: Any) -> dict[str, TypedMethod]:
    """The public methods of a class, or of one such as `Store[Item]`. Do not change the result."""
    if not isinstance(get_origin(interface) or interface, type):
        raise ConfigError(
            f"an interface is a class, not an instance of {type(interface).__name__}. "
            "Give a Protocol that declares the methods."
        )
    return _methods_of(interface)


@functools.lru_cache(1024)
def _methods_of(interface: Any) -> dict[str, TypedMethod]:
    cls, variables = get_origin(interface) or interface, bind_variables(interface)
    owners = {name: owner for owner in reversed(cls.__mro__) for name in vars(owner)}
    methods = {}
    for name, owner in owners.items():
        function = vars(owner)[name]
        if not name.startswith("_") and inspect.isfunction(function):
            hints = resolve_hints(function, owner, variables.get(owner, {}))
            try:
                methods[name] = TypedMethod(name, function, hints)
            except ConfigError as error:
                raise ConfigError(f"{cls.__name__}.{error}") from error.__cause__
    if not methods:
        raise ConfigError(
            f"{cls.__name__} has no public methods. Declare each as `async def name(self, ...)`."
        )
    return methods


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))


def _signature(function: Callable[..., Any], hints: dict[str, Any]) -> inspect.Signature:
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].kind in POSITIONAL:
        del parameters[0]
    elif not parameters or parameters[0].kind is not Parameter.VAR_POSITIONAL:
        raise ConfigError(f"{function.__name__}() takes no `self`. Add it.")
    return inspect.Signature(
        [each.replace(annotation=hints.get(each.name, each.empty)) for each in parameters],
        return_annotation=hints.get("return", Parameter.empty),
    )


def _item_of(annotation: Any) -> Any:
    """The type of a stream's items, or None if it is no stream."""
    bare = unwrap(annotation)[0]
    if (get_origin(bare) or bare) not in _STREAMS:
        return None
    item = (*get_args(bare), Any)[0]
    return type(None) if item is None else item


def _find_upload(method: str, parameters: list[Parameter]) -> Parameter | None:
    match [each for each in parameters if _item_of(each.annotation) is not None]:
        case []:
            return None
        case [one] if one.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            return one
    raise ConfigError(f"{method}() takes several streams. Declare one, of a union of their items.")


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _show(signature: inspect.Signature) -> str:
    def short(annotation: Any) -> Any:
        return annotation if annotation is Parameter.empty else _Verbatim(name_of(annotation))

    hidden = _Verbatim("...")  # a default might be a secret
    parameters = [
        each.replace(
            annotation=short(each.annotation),
            default=each.empty if each.default is each.empty else hidden,
        )
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters, return_annotation=short(signature.return_annotation)))
