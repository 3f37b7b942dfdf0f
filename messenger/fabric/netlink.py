"""The framing of rtnetlink(7): dumps, single requests, and attributes.

A host may have thousands of links, and we read a few fields of each. pyroute2 decodes them all, at
some 30 times the cost, and needs an asyncio loop to do it.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

MAX_DATAGRAM = 1 << 16
FAMILIES: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 6}

_HEADER = struct.Struct("=IHH8x")  # struct nlmsghdr: length, type, flags
_ATTRIBUTE = struct.Struct("=HH")  # struct nlattr: length, type
_TYPE_MASK = 0x3FFF
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_NLM_F_REQUEST, _NLM_F_DUMP_INTR, _NLM_F_DUMP = 0x1, 0x10, 0x300
_ATTEMPTS = 3


class NetlinkMessage(NamedTuple):
    kind: int
    flags: int
    body: bytes


def open_socket(protocol: int = socket.NETLINK_ROUTE) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def dump(kind: int, header: bytes, most: int = sys.maxsize) -> list[bytes]:
    """The body of each entry in one of the kernel's lists. It stops once it has `most` or more.

    If the list changes meanwhile, the kernel may skip or repeat entries, and says so. Where it
    never stands still, this gives what all attempts found, the latest last. That may include an
    entry that has just gone, but its going has been announced, so another scan follows.
    """
    found = []
    for _ in range(_ATTEMPTS):
        bodies, interrupted = _dump_once(kind, header, most)
        if not interrupted:
            return bodies
        found += bodies
    return found


def _dump_once(kind: int, header: bytes, most: int) -> tuple[list[bytes], bool]:
    bodies: list[bytes] = []
    interrupted = False
    with open_socket() as sock:  # only closing it ends a dump early
        sock.send(_request(kind, _NLM_F_DUMP, header))
        while len(bodies) < most:
            for message in messages(sock.recv(MAX_DATAGRAM)):
                interrupted |= bool(message.flags & _NLM_F_DUMP_INTR)
                if message.kind in (_NLMSG_ERROR, _NLMSG_DONE):
                    code = -int.from_bytes(message.body[:4], sys.byteorder, signed=True)
                    if code not in (0, errno.EOPNOTSUPP):  # a kernel may be built with no rules
                        raise OSError(code, os.strerror(code))
                    return bodies, interrupted
                bodies.append(message.body)
    return bodies, interrupted


def get(sock: socket.socket, kind: int, header: bytes, keys: dict[int, bytes]) -> bytes | None:
    """The body of one entry, or None if there is none. The kernel answers before `send` returns."""
    body = header + b"".join(
        _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), key) + value + bytes(-len(value) % 4)
        for key, value in keys.items()
    )
    sock.send(_request(kind, 0, body))
    answer = next(messages(sock.recv(MAX_DATAGRAM, socket.MSG_DONTWAIT)))
    return None if answer.kind == _NLMSG_ERROR else answer.body


def _request(kind: int, flags: int, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, _NLM_F_REQUEST | flags) + body


def messages(datagram: bytes) -> Iterator[NetlinkMessage]:
    offset = 0
    while offset + _HEADER.size <= len(datagram):
        length, kind, flags = _HEADER.unpack_from(datagram, offset)
        yield NetlinkMessage(kind, flags, datagram[offset + _HEADER.size : offset + length])
        offset += max((length + 3) & ~3, _HEADER.size)


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    """The value of each attribute from `offset` on, by its type."""
    found = {}
    unpack, last = _ATTRIBUTE.unpack_from, len(data) - _ATTRIBUTE.size
    while offset <= last:
        length, kind = unpack(data, offset)
        found[kind & _TYPE_MASK] = data[offset + 4 : offset + length]
        offset += (length + 3) & ~3 or 4
    return found


def number(value: bytes | None) -> int:
    """An attribute that is absent counts as 0."""
    return int.from_bytes(value or b"", sys.byteorder)


def text(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="replace")
