"""A real TCP relay on loopback that a test can stall, reset, damage and record."""

import socket
import struct
from functools import partial

import trio


class Relay:
    def __init__(self, nursery):
        self._nursery = nursery
        self._sockets, self._scopes = [], []
        self._stalled = False
        self.holding = trio.Event()
        """Set once a stall has swallowed some bytes."""
        self.recordings = []
        """For each connection, what went to the listener and what came back."""
        self.tamper = lambda data: data

    async def to(self, address):
        host, _, port = address.rpartition(":")
        self.target = host, int(port)
        serve = partial(trio.serve_tcp, self._handle, 0, host="127.0.0.1")
        (listener,) = await self._nursery.start(serve)
        return f"127.0.0.1:{listener.socket.getsockname()[1]}"

    def stall(self):
        self._stalled, self.holding = True, trio.Event()

    def reset(self):
        for sock in self._sockets:
            if sock.fileno() >= 0:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.close()
        for scope in self._scopes:
            scope.cancel()
        self._sockets, self._scopes, self._stalled = [], [], False

    async def _handle(self, near):
        try:
            far = await trio.open_tcp_stream(*self.target)
        except OSError:
            return
        self._sockets += [near.socket, far.socket]
        self.recordings.append(recording := (bytearray(), bytearray()))
        async with far, trio.open_nursery() as nursery:
            self._scopes.append(nursery.cancel_scope)
            nursery.start_soon(self._copy, near, far, recording[0], nursery.cancel_scope)
            nursery.start_soon(self._copy, far, near, recording[1], nursery.cancel_scope)

    async def _copy(self, source, target, recording, scope):
        try:
            async for data in source:
                if self._stalled:
                    self.holding.set()
                    await trio.sleep_forever()
                if len(recording) < 1 << 20:
                    recording += data
                await target.send_all(self.tamper(data))
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            pass
        scope.cancel()
