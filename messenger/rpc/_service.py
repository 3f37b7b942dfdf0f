"""Services, and what their handlers know of a call."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeVar, final

from .._api.layer import RESERVED, Connection
from .._errors import ConfigError
from ..protocols.rpc import LIST_METHODS
from ._errors import NoCall, UnknownMethod

F = TypeVar("F", bound=Callable[..., Any])


class _Nothing:
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        raise StopAsyncIteration


@final
@dataclass(slots=True, eq=False)
class Call:
    """The call that a handler is serving. See `current_call`."""

    connection: Connection
    deadline: float
    """When the handler will be cancelled, on this end's trio clock. `math.inf` is never."""
    method: str
    args: list[Any] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    incoming: AsyncIterable[Any] = field(default=_Nothing(), repr=False)
    """What the caller sends with `Stream.send`."""


CURRENT: ContextVar[Call] = ContextVar("messenger.rpc.call")


def current_call() -> Call:
    """The call being served, in a handler and in the tasks and threads that it starts."""
    try:
        return CURRENT.get()
    except LookupError:
        raise NoCall("no call is being served here. Use current_call in a handler.") from None


class Method(NamedTuple):
    function: Callable[..., Any]
    kind: Literal["plain", "async", "stream"]


Around = Callable[[Call], AbstractAsyncContextManager[object]]


@final
class Service:
    """A set of methods for `serve`.

    `around(call)` gives an async context manager in which each handler runs. It sees the handler's
    exception, and refuses a call by raising.
    """

    def __init__(self, *, around: Around | None = None) -> None:
        self.__methods__ = MethodTable(around)
        """What `serve` reads, as `dataclasses` reads `__dataclass_fields__`."""

    def method(self, function: F, *, name: str | None = None) -> F:
        """Add an `async def`, an async generator, or a plain `def`, which must not block."""
        name = getattr(function, "__name__", None) if name is None else name
        if not callable(function) or not isinstance(name, str):
            raise ConfigError(f"{function!r} is not a named function. Give one, or add name=.")
        self.__methods__.add(name, function)
        return function


class MethodTable:
    """A service as its server sees it."""

    def __init__(self, around: Around | None) -> None:
        self.around = around
        self._methods = {LIST_METHODS: Method(self._describe, "plain")}

    def add(self, name: str, function: Callable[..., Any]) -> None:
        if name in self._methods or name.startswith(RESERVED):
            raise ConfigError(f"the method name {name!r} is taken. Choose another with name=.")
        self._methods[name] = Method(function, _kind_of(function))

    def find(self, name: str) -> Method:
        try:
            return self._methods[name]
        except KeyError:
            raise UnknownMethod(
                f"there is no method {name[:200]!r}. Call {LIST_METHODS!r} for a list."
            ) from None

    def _describe(self) -> dict[str, dict[str, object]]:
        return {
            name: {
                "signature": _signature(function),
                "summary": (inspect.getdoc(function) or "").partition("\n")[0],
                "stream": kind == "stream",
            }
            for name, (function, kind) in self._methods.items()
            if name != LIST_METHODS
        }


def _kind_of(function: Callable[..., Any]) -> Literal["plain", "async", "stream"]:
    for each in function, type(function).__call__, inspect.unwrap(function):
        if inspect.isasyncgenfunction(each):
            return "stream"
        if inspect.iscoroutinefunction(each):
            return "async"
    if inspect.isgeneratorfunction(function):
        raise ConfigError(f"{function!r} is a plain generator. To stream, make it `async def`.")
    return "plain"


def _signature(function: Callable[..., Any]) -> str:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some builtins have none
        return "(...)"
    # A default might be a secret.
    parameters = [
        each if each.default is each.empty else each.replace(default=...)
        for each in signature.parameters.values()
    ]
    return str(signature.replace(parameters=parameters)).replace("Ellipsis", "...")
