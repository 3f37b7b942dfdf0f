"""`call`: one remote call, from a shell."""

from __future__ import annotations

import base64
import json
import re
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import trio

from .. import rpc
from .._config.units import seconds
from .._errors import Explained
from ..protocols.errors import ProtocolError, Reason, printable
from ..protocols.rpc import LIST_METHODS
from . import options
from .output import console, print_json, print_line
from .running import run

_BYTES = "$base64"
_GLUE = "\N{NO-BREAK SPACE}"  # `printable` leaves none of a peer's
_MAX_TEXT = 10_000


@click.command()
@click.argument("address")
@click.argument("method", required=False)
@click.argument("arguments", metavar="[JSON]", default="[]")
@click.option(
    "--timeout",
    type=options.parsed(partial(seconds, most=86400)),
    metavar="TIME",
    default="30s",
    show_default=True,
    help="The call's deadline.",
)
@options.connecting
@options.as_json
def call(
    address: str,
    method: str | None,
    arguments: str,
    timeout: float,
    flags: options.Flags,
    as_json: bool,
) -> None:
    """Call a method of an RPC service, or list its methods.

    A JSON array gives the arguments, an object gives keywords, and any other value is the only
    argument. The result, or each item of a stream, is printed as one line of JSON. Bytes are
    written {"$base64": "..."}, both ways.
    """
    args, kwargs = _parse(arguments)
    if method is not None:
        show: Callable[[Any], None] = _print_value
    else:
        method, show = LIST_METHODS, partial(_print_methods, as_json=as_json)

    async def main() -> None:
        async with flags.open("call") as messenger:
            async with rpc.open_client(await messenger.connect(address)) as client:
                with trio.move_on_after(timeout):
                    # A method that is no stream gives one item.
                    async with client.stream(method, *args, **kwargs) as items:
                        async for item in items:
                            show(item)
                    return
        detail = f"the call did not end within {timeout:g} s"
        remedy = "Check that the peer runs messenger.rpc.serve, or raise --timeout."
        raise Explained(Reason("call_timeout", detail, remedy))

    try:
        run(main)
    except rpc.RemoteError as error:
        if as_json:
            failure = {"type": error.type, "message": error.message, "code": error.code}
            print_json({"error": {**failure, "details": _to_json(error.details)}})
        raise


def _parse(text: str) -> tuple[list[Any], dict[str, Any]]:
    def revive(value: dict[str, Any]) -> object:
        return base64.b64decode(value[_BYTES], validate=True) if list(value) == [_BYTES] else value

    try:
        value = json.loads(text, object_hook=revive)
    except (ValueError, TypeError, RecursionError) as error:
        hint = """Write it as '["key", 1]' or '{"key": "k"}'."""
        raise click.BadParameter(f"{error}. {hint}", param_hint="JSON") from None
    if isinstance(value, dict):
        return [], value
    return value if isinstance(value, list) else [value], {}


def _to_json(value: object) -> object:
    match value:
        case bytes():
            return {_BYTES: base64.b64encode(value).decode()}
        case list():
            return [_to_json(each) for each in value]
        case dict():
            return {
                key if isinstance(key, str) else repr(key): _to_json(each)
                for key, each in value.items()
            }
    return value if isinstance(value, str | int | float | None) else repr(value)


def _print_value(value: object) -> None:
    click.echo(json.dumps(_to_json(value)))


def _print_methods(methods: object, as_json: bool) -> None:
    if not isinstance(methods, dict) or not all(type(each) is dict for each in methods.values()):
        raise ProtocolError("the peer sent a malformed list of methods")
    if as_json:
        print_json(_to_json(methods))
        return
    types: dict[object, object] = {}
    for name, about in methods.items():
        marks = ", ".join(mark for mark in ("stream", "idempotent") if about.get(mark))
        _print_folded(f"{name}{about.get('signature')}{f'  ({marks})' if marks else ''}")
        if about.get("summary"):
            _print_folded(str(about["summary"]), "dim", 4, 4)
        if isinstance(about.get("types"), dict):  # only a typed method has them
            types |= about["types"]
    if types:
        print_line()
    for name, text in types.items():
        _print_folded(f"{name} = {text}")
    if not methods:
        print_line("The service has no methods.")


def _print_folded(text: str, style: str = "", indent: int = 0, hanging: int = 8) -> None:
    """Later lines hang, and no line ends between a name and its type."""
    text = re.sub(r"(?<=:) | (?==)|(?<==) ", _GLUE, printable(text, _MAX_TEXT))
    width = max(console().width, 20)
    for line in textwrap.wrap(
        text, width, initial_indent=" " * indent, subsequent_indent=" " * hanging
    ):
        print_line(line.replace(_GLUE, " "), style)
