"""The directory of status sockets, which only its owner may write to.

A socket is called `NAMEHASH-PID-RANDOM.sock`, so any name fits and equal names do not collide.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

_ENTRY = re.compile(r"([0-9a-f]{12})-([0-9]{1,7})-[0-9a-f]{12}\.sock")
_CREDENTIALS = struct.Struct("iII")


def locate(status_dir: Path | None) -> Path:
    # Not $XDG_RUNTIME_DIR or $TMPDIR, which differ between a daemon and its operator's shell.
    return (status_dir or Path(f"/tmp/messenger-{os.geteuid()}")).absolute()


def _digest(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def new_entry(name: str) -> str:
    return f"{_digest(name)}-{os.getpid()}-{os.urandom(6).hex()}.sock"


def pid_of(entry: str) -> int:
    return int(entry.split("-")[1])


def is_trusted(peer: socket.socket) -> bool:
    """Whether the other end is our own user, or root."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] in (0, os.geteuid())


class Directory:
    """Raises OSError unless the path is a real directory that is ours alone.

    Root may look into another user's, as a `visitor`.
    """

    def __init__(self, path: Path, *, visitor: bool = False) -> None:
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        found, user = os.fstat(self._fd), os.geteuid()
        if found.st_uid != user and not (visitor and user == 0):
            fault = "It belongs to another user"
        elif found.st_mode & 0o022:
            fault = "Other users may write to it"
        else:
            return
        os.close(self._fd)
        raise PermissionError(errno.EPERM, fault)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def address(self, entry: str) -> str:
        """A path to the entry that is short enough for a socket."""
        return f"/proc/self/fd/{self._fd}/{entry}"

    def entries(self, name: str | None = None) -> list[str]:
        found = filter(None, map(_ENTRY.fullmatch, os.listdir(self._fd)))
        digest = None if name is None else _digest(name)
        return sorted(each[0] for each in found if digest in (None, each[1]))

    def remove(self, entry: str) -> None:
        with suppress(OSError):
            os.unlink(entry, dir_fd=self._fd)

    def sweep(self) -> None:
        """Remove the sockets of processes that died."""
        for entry in self.entries():
            with suppress(OSError):
                # One that is new may refuse only because it is about to listen.
                age = time.time() - os.stat(entry, dir_fd=self._fd).st_mtime
                if (age > 60 or not os.path.exists(f"/proc/{pid_of(entry)}")) and self._dead(entry):
                    self.remove(entry)

    def _dead(self, entry: str) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            return probe.connect_ex(self.address(entry)) == errno.ECONNREFUSED
