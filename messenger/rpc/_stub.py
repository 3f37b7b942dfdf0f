"""Stubs: objects whose methods make the calls that an interface declares."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from .._typed import name_of
from ._hooks import Hook
from ._interface import TypedMethod, methods_of
from ._outgoing import Router
from ._typed_stream import StreamTask, TypedStream


class Stub:
    """Its methods are its attributes, so that a call passes through no frame of its own."""

    def __init__(self, name: str, methods: dict[str, Callable[..., Any]]) -> None:
        self._name = name
        vars(self).update(methods)

    def __repr__(self) -> str:
        return f"<messenger.rpc stub of {self._name}>"


def make_stub(
    interface: Any,
    call: Callable[..., Any],
    router: Router,
    around: Hook | None,
    nursery: trio.Nursery,
) -> Stub:
    def stream(method: TypedMethod, /, *args: Any, **kwargs: Any) -> TypedStream:
        return TypedStream(StreamTask(router, around, nursery, method, args, kwargs))

    async def upload(method: TypedMethod, /, *args: Any, **kwargs: Any) -> Any:
        async with stream(method, *args, **kwargs) as results:
            (result,) = [each async for each in results]
            return result

    methods: dict[str, Callable[..., Any]] = {
        name: partial(stream if method.is_stream else upload if method.upload else call, method)
        for name, method in methods_of(interface).items()
    }
    return Stub(name_of(interface), methods)
