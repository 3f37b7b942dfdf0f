"""Gives a typed handler what its interface declares."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from .._errors import DecodeError
from ._errors import BadCall
from ._interface import TypedMethod
from ._service import Call


def load_arguments(typed: TypedMethod, call: Call) -> None:
    try:
        call.args, call.kwargs = typed.load_arguments(call.args, call.kwargs)
    except DecodeError as error:
        raise BadCall("TypeError", error) from None
    if typed.upload is not None:
        call.incoming = Upload(typed, aiter(call.incoming))
        call.args, call.kwargs = typed.give_upload(call.incoming, call.args, call.kwargs)


class Upload:
    """What the caller sends on a stream, as its interface declares it."""

    def __init__(self, typed: TypedMethod, items: AsyncIterator[Any]) -> None:
        self._typed, self._items = typed, items

    def __aiter__(self) -> Upload:
        return self

    async def __anext__(self) -> Any:
        assert self._typed.upload is not None
        try:
            return self._typed.upload.load(await anext(self._items))
        except DecodeError as error:
            raise BadCall("TypeError", f"an item sent to {self._typed.name}: {error}") from None
