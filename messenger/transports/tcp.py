"""TCP links, each tied to the card that owns its source address."""

from __future__ import annotations

import errno
import os
import socket
import struct
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._bytes import SocketIO
from .._log import Repeats, log
from ..protocols.endpoint import Endpoint
from ..protocols.errors import Reason
from .link import LinkError, LinkListener, StreamLink
from .traits import TCP

_TCP_INFO = struct.Struct("=2x BB")  # tcpi_retransmits, tcpi_probes
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}
_CLOSED = Reason("link_closed", "this end closed the link")
_untied = Repeats()


def _failure(error: int | None, doing: str) -> LinkError:
    if error == errno.EBADF:
        return LinkError(_CLOSED)
    if error == errno.ESHUTDOWN:
        return LinkError(Reason("link_reset", "the other end closed the socket"))
    detail = f"{doing}: {os.strerror(error or errno.EIO)}"
    if error == errno.ECONNREFUSED:
        return LinkError(Reason("refused", detail, "Check that the peer listens on that address."))
    if error in (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.ENODEV, errno.ENETDOWN):
        return LinkError(Reason("no_route", detail, "Check the card's state, address and routes."))
    if error == errno.EHOSTUNREACH:
        return LinkError(Reason("no_neighbour", detail, "Check the cable, the VLAN and the peer."))
    if error in _EXHAUSTED:
        return LinkError(Reason("no_descriptors", detail, "Raise the limit (ulimit -n)."))
    return LinkError(Reason("link_reset", detail))


def _plain(address: tuple[str, int]) -> tuple[str, int]:
    """A dual-stack socket shows IPv4 as mapped addresses."""
    host = address[0]
    return host.removeprefix("::ffff:") if "." in host else host.partition("%")[0], address[1]


def _mark(sock: socket.socket, traffic_class: int) -> None:
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, traffic_class)
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, traffic_class)


def _tie(sock: socket.socket, endpoint: Endpoint) -> None:
    """A source address alone does not choose the card: the routing table would."""
    if endpoint.netdev:
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(endpoint.netdev))
        except PermissionError:
            log.log(_untied.level(endpoint.netdev), "%s", _not_tied(endpoint))
    _mark(sock, endpoint.traffic_class)


def _not_tied(endpoint: Endpoint) -> Reason:
    return Reason(
        "not_tied",
        f"a TCP rail may not be tied to {endpoint.netdev}, so it has only the address "
        f"{endpoint.address}, and the routing table chooses its card",
        "Before Linux 5.7 that needs CAP_NET_RAW. Or give each card a subnet or a source rule.",
    )


def _close(sock: socket.socket, owner: int) -> None:
    """A forked child shares the socket. It must neither keep it alive nor end it."""
    if os.getpid() == owner:
        trio.lowlevel.notify_closing(sock)
        try:
            sock.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
    sock.close()


class TcpLink(StreamLink):
    """A connected socket."""

    __slots__ = ("_io", "_pid", "_socket", "local", "remote")

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local, self.remote = _plain(sock.getsockname()), _plain(sock.getpeername())
        self._socket = sock
        self._io, self._pid = SocketIO(sock.fileno(), _failure), os.getpid()

    def send(self, *parts: bytes | memoryview) -> int:
        return self._io.send(list(parts))

    def receive_into(self, buffer: memoryview) -> int:
        return self._io.receive_into(buffer)

    def native_io(self) -> SocketIO:
        return self._io

    async def wait_readable(self) -> None:
        if self._io.fd < 0:
            raise LinkError(_CLOSED)
        try:
            await trio.lowlevel.wait_readable(self._io.fd)
        except trio.ClosedResourceError:
            pass

    async def wait_writable(self) -> None:
        if self._io.fd < 0:
            raise LinkError(_CLOSED)
        try:
            await trio.lowlevel.wait_writable(self._io.fd)
        except trio.ClosedResourceError:
            pass

    def is_unreachable(self) -> bool:
        if self._io.fd < 0:
            return True
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return any(count > 1 for count in _TCP_INFO.unpack(info))

    def tie(self, endpoint: Endpoint) -> None:
        try:
            _tie(self._socket, endpoint)
        except OSError as error:
            raise _failure(error.errno, f"tie to {endpoint.netdev}") from error

    def mark(self, traffic_class: int) -> None:
        if self._io.fd >= 0:
            _mark(self._socket, traffic_class)

    def close(self) -> None:
        if self._io.fd >= 0:
            self._io.fd = -1
            _close(self._socket, self._pid)


async def _dial(host: str, port: int, via: Endpoint | None = None) -> StreamLink:
    """Connect to the first of the host's addresses that answers."""
    try:
        found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        reason = Reason("unknown_host", f"cannot resolve {host}: {error}", "Check the name.")
        raise LinkError(reason) from error
    targets: list[tuple[int, Any]] = [(entry[0], entry[4]) for entry in found]
    if len(targets) == 1:  # on a busy loop, each further task costs a whole pass
        return await _connect(*targets[0], via)
    links: list[TcpLink] = []
    failures: list[LinkError] = []

    @enable_ki_protection
    async def attempt(family: int, address: tuple[str, int], failed: trio.Event) -> None:
        try:
            links.append(await _connect(family, address, via))
            nursery.cancel_scope.cancel()
        except LinkError as error:
            failures.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for family, address in targets:
                nursery.start_soon(attempt, family, address, failed := trio.Event())
                with trio.move_on_after(0.25):  # RFC 8305
                    await failed.wait()
        if not links:
            raise failures[0]
        return links.pop()
    except BaseExceptionGroup as group:  # such as a Ctrl-C, which the caller expects bare
        raise group.exceptions[0] from None
    finally:
        for link in links:
            link.close()


async def _connect(family: int, address: tuple[str, int], via: Endpoint | None) -> TcpLink:
    try:
        return await _open_socket(family, address, via)
    except OSError as error:
        raise _failure(error.errno, f"connect to {address[0]} port {address[1]}") from None


async def _open_socket(family: int, address: tuple[str, int], via: Endpoint | None) -> TcpLink:
    sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        if via:
            _tie(sock, via)
            sock.bind((via.address, 0))
        if (error := sock.connect_ex(address)) == errno.EINPROGRESS:
            error = sock.connect_ex(address)  # within one host it is done by now
        if error == errno.EALREADY:
            await trio.lowlevel.wait_writable(sock)
            error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if not error and sock.getsockname() == sock.getpeername():
            error = errno.ECONNREFUSED  # TCP met itself on a free ephemeral port
        if error:
            raise OSError(error, os.strerror(error))
        return TcpLink(sock)
    except BaseException:
        sock.close()
        raise


class TcpListener(LinkListener):
    def __init__(self, family: int, address: tuple[str, int]) -> None:
        dual = address[0] == "::" and socket.has_dualstack_ipv6()
        self._socket = socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
        )
        self._socket.setblocking(False)
        self.address, self._pid = _plain(self._socket.getsockname()), os.getpid()

    async def accept(self) -> StreamLink:
        while self._socket.fileno() >= 0:
            try:
                sock, _ = self._socket.accept()
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    raise _failure(error.errno, "accept") from error
                # accept(2): the rest mean that none waits, or belong to one would-be connection
                await trio.lowlevel.wait_readable(self._socket)
                continue
            try:
                return TcpLink(sock)
            except OSError:
                sock.close()
            except BaseException:
                sock.close()
                raise
        raise trio.ClosedResourceError

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            _close(self._socket, self._pid)


async def _listen(host: str, port: int) -> LinkListener:
    found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return TcpListener(family, address)  # type: ignore[arg-type]


class Tcp:
    """The `DialledTransport` of a real host."""

    traits = TCP
    listen = staticmethod(_listen)
    dial = staticmethod(_dial)
