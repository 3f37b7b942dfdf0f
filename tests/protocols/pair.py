"""Sessions and handshakes joined back to back, with no trio."""

from dataclasses import asdict, replace

from messenger._seals import QuickChecksumSeal, QuickCipherSeal, QuickSeal
from messenger.protocols.channels import Channels, Limits
from messenger.protocols.handshake import Handshake, Hello, key_of
from messenger.protocols.health import Timeouts
from messenger.protocols.rail import Rail, Tier
from messenger.protocols.records import Cipher
from messenger.protocols.session import Session

HELLO = Hello("a", 1, 0, True, False, False, 1 << 20, 1 << 24, 128, 1 << 20)
SEALS = {
    "plain": QuickSeal,
    "checksum": QuickChecksumSeal,
    "cipher": lambda: QuickCipherSeal(Cipher(bytes(32)), Cipher(bytes(32))),
}


def allocate(size):
    buffer = bytearray(size)
    return buffer, memoryview(buffer)


class End:
    def __init__(self, dialler, seal="plain"):
        self.channels = Channels(Limits(1 << 20, 1 << 24, 8, 8), allocate, dialler=dialler)
        self.session = Session(self.channels, Timeouts(1, 2, 20, 60))
        self.rail = Rail(1, Tier.TCP, SEALS[seal](), memoryview(bytearray(1 << 18)), rtt=0.001)
        self.session.add_rail(self.rail, 0)

    def output(self):
        records = iter(lambda: self.session.transmit(0), None)
        return b"".join(head + body for _, head, body, _ in records)

    def feed(self, data, step=1 << 30):
        data = memoryview(data)
        while data and not self.rail.dropped:
            room = self.rail.reader.room
            count = min(len(room), len(data), step)
            room[:count], data = data[:count], data[count:]
            self.session.receive(self.rail, count, 0)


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
    dialler.hear_answer(answer)
    if (request := cross(dialler.seal({"hello": asdict(HELLO), "rail": 1}), listener)) is None:
        return None
    Hello.from_wire(listener.unseal(request).get("hello"))
    if (verdict := cross(listener.seal({"ticket": b"t"}), dialler)) is None:
        return None
    dialler.unseal(verdict)
    return wire
