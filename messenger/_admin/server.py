"""The status socket. A client sends one line of JSON, and reads one JSON object to the end.

The request is `{}`, `{"drain": CARD}` or `{"restore": CARD}`. The reply is the messenger's
statistics, with `pid`, `drained`, `calls`, and an `error` if the request was refused.
"""

from __future__ import annotations

import heapq
import json
import math
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import trio

from .._errors import ConfigError
from .._log import log
from .._runtime.meters import CallMeters
from .._runtime.runtime import Runtime
from .._statistics import ConnectionStatistics
from .directory import Directory, is_trusted, locate, new_entry

_MAX_REQUEST_SIZE = 4096
_MAX_CLIENTS = 16
_MAX_CALLS = 20
_CLIENT_TIMEOUT = 30.0
_swept: set[Path] = set()


class Administered(Protocol):
    """What the socket needs of its messenger."""

    @property
    def address(self) -> str | None: ...

    def drain(self, card: str) -> None: ...

    def restore(self, card: str) -> None: ...


Describe = Callable[[], Iterable[ConnectionStatistics]]
"""Describes the connections one at a time, as they are asked for."""


@contextmanager
def serve_status(runtime: Runtime, messenger: Administered, describe: Describe) -> Iterator[None]:
    """Serve in the runtime's nursery, which must end before this block does."""
    path, entry = locate(runtime.settings.status_dir), new_entry(runtime.name)
    pid, listener = os.getpid(), None
    try:
        listener = _listen(path, entry)
    except OSError as error:
        log.warning(
            "%s: `messenger status` will not see it, as %s cannot hold its socket: %s. "
            "Set status_dir to a directory of this user's own, or status to false.",
            runtime.name,
            path,
            error.strerror,
        )
    else:
        runtime.start_soon(_StatusServer(runtime, messenger, describe).run, listener)
    try:
        yield
    finally:
        if listener:
            listener.close()
            if os.getpid() == pid:  # a forked child leaves its parent's socket alone
                with suppress(OSError):
                    (path / entry).unlink()


def _listen(path: Path, entry: str) -> socket.socket:
    with suppress(FileExistsError):
        path.mkdir(0o700, parents=True)
    with Directory(path) as directory:
        if path not in _swept:  # once, or opening many messengers would take quadratic time
            _swept.add(path)
            directory.sweep()
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            # Cleaners of /tmp spare a live socket only if it was bound by its real path.
            real = os.fsencode(path / entry)
            listener.bind(real if len(real) < 108 else directory.address(entry))
            os.chmod(directory.address(entry), 0o600)  # nobody can connect before `listen`
            listener.listen()
        except OSError:
            listener.close()
            directory.remove(entry)
            raise
    return listener


def _describe_calls(meters: CallMeters) -> dict[str, object]:
    """How many are being served, and the oldest of them, since those may be stuck."""
    running, waiting = meters.open_calls()
    now = trio.current_time()
    oldest = [
        {
            "peer": call.peer,
            "method": call.method,
            "seconds": now - call.arrived,
            "seconds_left": call.deadline - now if math.isfinite(call.deadline) else None,
        }
        for call in heapq.nsmallest(_MAX_CALLS, running, key=lambda call: call.arrived)
    ]
    return {"running": len(running), "waiting": waiting, "oldest": oldest}


class _StatusServer:
    """Answers a bounded number of clients, each for a bounded time."""

    def __init__(self, runtime: Runtime, messenger: Administered, describe: Describe) -> None:
        self._runtime, self._messenger, self._describe = runtime, messenger, describe
        self._clients: dict[trio.CancelScope, None] = {}  # oldest first

    async def run(self, listener: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                client, _ = listener.accept()
            except OSError:  # most likely out of descriptors, which may pass
                await trio.sleep(0.1)
                continue
            if len(self._clients) >= _MAX_CLIENTS:
                self._disconnect(next(iter(self._clients)))
            scope = trio.move_on_after(_CLIENT_TIMEOUT)
            self._clients[scope] = None
            self._runtime.start_soon(self._serve, client, scope)

    def _disconnect(self, scope: trio.CancelScope) -> None:
        self._clients.pop(scope, None)
        scope.cancel()

    async def _serve(self, client: socket.socket, scope: trio.CancelScope) -> None:
        try:
            with scope, client:
                if is_trusted(client):
                    await self._answer(trio.SocketStream(trio.socket.from_stdlib_socket(client)))
        except (trio.BrokenResourceError, OSError):
            pass
        except Exception:
            log.exception("%s: a status request failed", self._runtime.name)
        finally:
            self._disconnect(scope)

    async def _answer(self, stream: trio.SocketStream) -> None:
        line = b""
        while b"\n" not in line and len(line) < _MAX_REQUEST_SIZE:
            if not (data := await stream.receive_some(_MAX_REQUEST_SIZE - len(line))):
                break
            line += data
        error = self._carry_out(line)
        connections = []
        for statistics in self._describe():
            connections.append(json.dumps(asdict(statistics)))
            await trio.lowlevel.checkpoint()  # there may be thousands
        head = {
            "name": self._runtime.name,
            "address": self._messenger.address,
            "pid": os.getpid(),
            "drained": sorted(self._runtime.drained),
            "calls": _describe_calls(self._runtime.calls),
            "error": error,
        }
        reply = f'{json.dumps(head)[:-1]}, "connections": [{", ".join(connections)}]}}\n'
        await stream.send_all(reply.encode())

    def _carry_out(self, line: bytes) -> str | None:
        """Carry out a request, or say why not."""
        try:
            match json.loads(line):
                case {"drain": str(card)}:
                    self._messenger.drain(card)
                case {"restore": str(card)}:
                    self._messenger.restore(card)
                case request if request != {}:
                    return "the request is unknown. Use the same release at both ends."
        except ConfigError as error:
            return str(error)
        except (ValueError, RecursionError):
            return f"a request is one line of JSON, of under {_MAX_REQUEST_SIZE} bytes"
        return None
