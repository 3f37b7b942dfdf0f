"""Cores and handshakes joined back to back, with no trio."""

from array import array
from dataclasses import replace

from messenger._pieces import Pieces, select
from messenger.protocols.connection import (
    TARGET,
    ConnectionCore,
    Limits,
    LoanEnded,
    LoanWanted,
    SourceReleased,
    Timeouts,
)
from messenger.protocols.handshake import Handshake, Hello, key_of
from messenger.protocols.records import Cipher, Encryption
from messenger.transports.traits import RDMA, TCP

WINDOW = 1 << 20
HELLO = Hello("a", 1, 0, True, False, False, WINDOW, 1 << 24, 128, 1 << 20)
SEALS = {"plain": replace(TCP, needs_checksum=False), "checksum": TCP, "cipher": TCP}
TRANSPORTS = SEALS | {"writable": RDMA}
FAST = {"fast": replace(SEALS["plain"], min_chunk=512 << 10)}
"""As TCP is once its chunks have grown."""


def wire_bytes(parts):
    *parts, last = parts
    if isinstance(last, Encryption | Pieces):
        last = last.rest() if isinstance(last, Encryption) else last.gather()
    return b"".join([*parts, last])


def pieces(memory, *runs):
    """Those at each (offset, size). With no memory, they are the peer's."""
    offsets, sizes = (array("q", each).tobytes() for each in zip(*runs, strict=True))
    view = None if memory is None else memoryview(memory)
    return select(view, 1 << 40 if view is None else len(view), offsets, sizes)


class End:
    """A core with one rail, and the least that a driver must do. It never writes remotely."""

    def __init__(self, dialler, kind="plain", features=0, *, window=WINDOW, rtt=0.001):
        limits, scratch = Limits(window, 1 << 24, 8, 8, features), memoryview(bytearray(1 << 18))
        self.core = ConnectionCore(limits, Timeouts(1, 2, 20, 60), scratch, dialler=dialler)
        ciphers = (Cipher(bytes(32)), Cipher(bytes(32))) if kind == "cipher" else None
        self.core.add_rail(1, (TRANSPORTS | FAST)[kind], 1, 0, ciphers=ciphers, rtt=rtt)
        self.rail, self.events, self.lent, self.writes = 1, [], [], []
        self.slow_loans = None
        """If it is a list, loans that have ended wait there for the test to return them."""

    def handle_events(self):
        for event in iter(self.core.next_event, None):
            self.events.append(event)
            if isinstance(event, LoanWanted):
                self.lent.append(event.block)
                self.core.lend(event.block, TARGET.pack(4096, 7, len(event.pieces)), 0)
                self.events[-1] = replace(event, pieces=None)  # which hold the memory
            elif isinstance(event, LoanEnded) and self.slow_loans is not None:
                self.slow_loans.append(event.block)
            elif isinstance(event, LoanEnded):
                self.core.on_loan_returned(event.block, 0)
            elif isinstance(event, SourceReleased):
                self.core.on_source_returned(event.source)

    def seen(self, kind):
        self.handle_events()
        return [event for event in self.events if isinstance(event, kind)]

    def output(self):
        self.handle_events()
        records = list(iter(lambda: self.core.next_record(0), None))
        self.writes += [write for *_, write in records if write]
        return b"".join(wire_bytes(parts) for _, parts, _, _ in records)

    def feed(self, data, step=1 << 30):
        data = memoryview(data)
        while data and (room := self.core.receive_buffer(self.rail)) is not None:
            count = min(len(room), len(data), step)
            room[:count], data = data[:count], data[count:]
            self.core.receive_data(self.rail, count, 0)
            self.handle_events()

    def received(self, channel):
        return list(iter(lambda: self.core.try_receive(channel, None), None))


def settle(a, b, step=1 << 30):
    """Let them talk until both are quiet, and return all that `a` said."""
    said = b""
    while True:
        b.feed(there := a.output(), step)
        a.feed(back := b.output(), step)
        said += there
        if not there and not back:
            return said


def handshakes(secrets=(b"s",), accepted=(b"s",), ephemerals=(b"\1" * 32, b"\2" * 32)):
    return (
        Handshake(HELLO, [*map(key_of, secrets)], ephemerals[0], 1 << 16),
        Handshake(replace(HELLO, name="b"), [*map(key_of, accepted)], ephemerals[1], 1 << 16),
    )


def read(handshake, data):
    """The first message in `data`, or None if it is not all there."""
    while data:
        piece, data = data[: handshake.wanted], data[handshake.wanted :]
        if (message := handshake.feed(piece)) is not None:
            return message
    return None


def shake(dialler, listener, meddle=lambda step, data: data):
    """Run a whole handshake, and return its four messages. None if an end is left waiting."""
    wire = []

    def cross(data, reader):
        wire.append(data)
        return read(reader, meddle(len(wire) - 1, data))

    if (greeting := cross(dialler.greet(), listener)) is None:
        return None
    if (answer := cross(listener.answer(greeting), dialler)) is None:
        return None
    dialler.read_answer(answer)
    if (request := cross(dialler.seal({"hello": HELLO.to_wire(), "rail": 1}), listener)) is None:
        return None
    Hello.from_wire(listener.unseal(request).get("hello"))
    if (verdict := cross(listener.seal({"ticket": b"t"}), dialler)) is None:
        return None
    dialler.unseal(verdict)
    return wire
