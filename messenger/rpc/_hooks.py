"""The client's hook around calls."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, final

from .._errors import ConfigError
from ._interface import TypedMethod
from ._metadata import METADATA
from ._outgoing import OutgoingCall, Router


@final
@dataclass(slots=True, eq=False)
class Request:
    """A call that is about to be made, as a client's hook sees it. The hook may change it."""

    method: str
    args: list[Any] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)


Hook = Callable[[Request], AbstractAsyncContextManager[object]]


def check_hook(around: object) -> None:
    if around is not None and not callable(around):
        raise ConfigError(
            f"around is a function that gives an async context manager, not {around!r}"
        )


@asynccontextmanager
async def begin_call(
    router: Router,
    around: Hook | None,
    kind: int,
    method: str | TypedMethod,
    args: Any,
    kwargs: dict[str, Any],
) -> AsyncIterator[OutgoingCall]:
    """Make the call inside its hook, which sees all its attempts as one."""
    outer = METADATA.get() or {}
    if around is None:
        yield OutgoingCall(router, kind, method, args, kwargs, outer)
        return
    name = method.name if isinstance(method, TypedMethod) else method
    request = Request(name, list(args), kwargs, dict(outer))
    async with around(request):
        inner = METADATA.get() or {}  # the hook may use `metadata` too
        added = {key: value for key, value in inner.items() if outer.get(key, inner) is not value}
        method = method if request.method == name else request.method
        args, metadata = tuple(request.args), request.metadata | added
        yield OutgoingCall(router, kind, method, args, request.kwargs, metadata)
