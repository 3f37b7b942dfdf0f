"""Asks the messengers on this host for their status, over the sockets that `server` serves."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import trio

from .._errors import ConfigError
from .directory import Directory, locate, pid_of


async def ask(
    status_dir: Path | None, name: str | None, request: dict[str, str], timeout: float = 10.0
) -> list[dict[str, Any]]:
    """The reply of every messenger with this name, or of all. A silent one has only an `error`."""
    path = locate(status_dir)
    try:
        # Anyone could have made the default directory, so root visits only one that it names.
        directory = Directory(path, visitor=status_dir is not None)
    except FileNotFoundError:
        return []
    except OSError as error:
        cure = "Run this as the messenger's user, with its status_dir."
        raise ConfigError(f"cannot look in {path}: {error.strerror}. {cure}") from None
    replies: list[dict[str, Any]] = []
    limiter = trio.CapacityLimiter(64)

    async def ask_one(entry: str) -> None:
        async with limiter:
            try:
                with trio.fail_after(timeout):
                    replies.append(await _exchange(directory.address(entry), request))
            except (ConnectionRefusedError, FileNotFoundError):
                pass  # it has gone
            except (trio.TooSlowError, trio.BrokenResourceError, OSError, ValueError):
                error = "it does not answer. Its process may be stopped, busy or exiting."
                replies.append({"name": name, "pid": pid_of(entry), "error": error})

    with directory:
        directory.sweep()
        async with trio.open_nursery() as nursery:
            for entry in directory.entries(name):
                nursery.start_soon(ask_one, entry)
    return sorted(replies, key=lambda reply: (reply["name"] or "", reply["pid"]))


async def _exchange(address: str, request: dict[str, str]) -> Any:
    async with await trio.open_unix_socket(address) as stream:
        await stream.send_all(json.dumps(request).encode() + b"\n")
        return json.loads(b"".join([data async for data in stream]))
