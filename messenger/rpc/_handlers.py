"""Calls a user's handler. Each of these lets Ctrl-C in, so none may be compiled."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from trio.lowlevel import disable_ki_protection

from .._api.layer import LayerChannel
from ._arguments import load_arguments
from ._service import CURRENT, Around, Call, Method


@disable_ki_protection
def run_plain(call: Call, function: Callable[..., Any]) -> Any:
    """In a context of its own."""
    CURRENT.set(call)
    return function(*call.args, **call.kwargs)


@disable_ki_protection
async def run_async(call: Call, function: Callable[..., Any]) -> Any:
    return await function(*call.args, **call.kwargs)


@disable_ki_protection
async def run_in_hook(call: Call, method: Method, channel: LayerChannel, around: Around) -> Any:
    """The hook comes first, so that it sees a call with wrong arguments, and may refuse it."""
    async with around(call):
        if method.typed is not None:
            load_arguments(method.typed, call)
        return await run_any(call, method, channel)


@disable_ki_protection
async def run_any(call: Call, method: Method, channel: LayerChannel) -> Any:
    result = method.function(*call.args, **call.kwargs)
    if inspect.isawaitable(result):
        result = await result
    if method.kind != "stream":
        return result
    try:
        async for item in result:
            await channel.public.send((method.typed.result.dump(item) if method.typed else item,))
    finally:
        if hasattr(result, "aclose"):
            await result.aclose()
    return None
