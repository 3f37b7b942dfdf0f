"""The status socket. A client sends one line of JSON, and reads one JSON object to the end.

The request is `{}`, `{"drain": CARD}` or `{"restore": CARD}`. The reply is the messenger's
statistics, with `pid`, `drained`, and an `error` if the request was refused.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from ._errors import ConfigError
from ._log import log
from ._status_directory import Directory, is_trusted, locate, new_entry, pid_of

if TYPE_CHECKING:
    from ._messenger import Messenger

_LONGEST_REQUEST = 4096
_MOST_CLIENTS = 16
_PATIENCE = 30.0
_swept: set[Path] = set()


@contextmanager
def serve_status(messenger: Messenger) -> Iterator[None]:
    """Serve in the messenger's nursery, which must end before this block does."""
    path, entry = locate(messenger._node.settings.status_dir), new_entry(messenger.name)
    pid, listener = os.getpid(), None
    try:
        listener = _listen(path, entry)
    except OSError as error:
        log.warning(
            "%s: `messenger status` will not see it, as %s cannot hold its socket: %s. "
            "Set status_dir to a directory of this user's own, or status to false.",
            messenger.name,
            path,
            error.strerror,
        )
    else:
        messenger._node.nursery.start_soon(_Server(messenger).run, listener)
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


class _Server:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._clients: dict[trio.CancelScope, None] = {}  # oldest first

    async def run(self, listener: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                client, _ = listener.accept()
            except OSError:  # most likely out of descriptors, which may pass
                await trio.sleep(0.1)
                continue
            if len(self._clients) >= _MOST_CLIENTS:
                self._dismiss(next(iter(self._clients)))
            scope = trio.move_on_after(_PATIENCE)
            self._clients[scope] = None
            self._messenger._node.nursery.start_soon(self._attend, client, scope)

    def _dismiss(self, scope: trio.CancelScope) -> None:
        self._clients.pop(scope, None)
        scope.cancel()

    async def _attend(self, client: socket.socket, scope: trio.CancelScope) -> None:
        try:
            with scope, client:
                if is_trusted(client):
                    await self._converse(trio.SocketStream(trio.socket.from_stdlib_socket(client)))
        except (trio.BrokenResourceError, OSError):
            pass
        except Exception:
            log.exception("%s: a status request failed", self._messenger.name)
        finally:
            self._dismiss(scope)

    async def _converse(self, stream: trio.SocketStream) -> None:
        line = b""
        while b"\n" not in line and len(line) < _LONGEST_REQUEST:
            if not (data := await stream.receive_some(_LONGEST_REQUEST - len(line))):
                break
            line += data
        error = self._obey(line)
        node, connections = self._messenger._node, []
        for paths in list(node.connections.values()):
            connections.append(json.dumps(asdict(paths.connection.statistics())))
            await trio.lowlevel.checkpoint()  # there may be thousands
        head = {
            "name": node.name,
            "address": self._messenger.address,
            "pid": os.getpid(),
            "drained": sorted(node.drained),
            "error": error,
        }
        reply = f'{json.dumps(head)[:-1]}, "connections": [{", ".join(connections)}]}}\n'
        await stream.send_all(reply.encode())

    def _obey(self, line: bytes) -> str | None:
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
            return f"a request is one line of JSON, of under {_LONGEST_REQUEST} bytes"
        return None


async def ask(
    status_dir: Path | None, name: str | None, request: dict[str, str], patience: float = 10.0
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
                with trio.fail_after(patience):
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
