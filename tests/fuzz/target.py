"""Whatever a peer sends, the only errors are ProtocolError and DecodeError.

An input's first byte chooses a parser, or the terms of a connection. For a connection the rest is
steps, each of which is something that our user does and then a record from the peer. So the input
also leads the core into its state. Records are padded with zeros to the size in their headers, and
then sealed, so that small inputs make large messages and mutations get past the seal.
"""

import struct
import time
from contextlib import suppress
from dataclasses import replace
from itertools import product

import msgpack
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from messenger import DecodeError
from messenger._bytes import check_msgpack, crc32c, crc32c_portable
from messenger._driver.codec import Codec
from messenger.protocols import control, features, frames, rpc
from messenger.protocols.connection import ChannelOpened, Ended, Release
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.records import Cipher
from messenger.protocols.shares import ShareHandle
from messenger.protocols.trust import MALFORMED

from ..protocols import certified
from ..protocols.pair import HELLO, TRANSPORTS, WINDOW, End, pieces
from ..protocols.test_control import MESSAGES

KINDS = list(TRANSPORTS)
FEATURES, DIALLER, TRICKLE, PARSER = 4, 8, 16, 128  # the first byte, above the index in KINDS
CERTIFIED = 64  # with PARSER
STEP = struct.Struct("<BBH32s")  # action, manner, how much of the body follows, header
OTHER_RAIL, HELD_BACK, DAMAGED, UNSEALED, NO_RECORD = 1, 2, 4, 8, 16  # manners
LARGEST = WINDOW + frames.UNIT
ZEROS, BUFFER = bytes(LARGEST), memoryview(bytearray(1 << 24))
REASON = Reason("code", "detail", "remedy")
CODEC = Codec(replace(HELLO, features=features.ALL, max_depth=8, max_elements=64), lambda h: h)
TOKEN, POOL = b"token", 2 * frames.UNIT  # enough to be lent
GUARD = b"\xa5" * 64  # on each side of the pool


class User(End):
    """An end whose methods are what a driver and its user may do, on the latest channel."""

    def __init__(self, terms):
        self.kind = KINDS[terms % len(KINDS)]
        super().__init__(bool(terms & DIALLER), self.kind, features.ALL if terms & FEATURES else 0)
        self.channel, self.now, self.rails, self.messages = None, 0.0, 1, 0
        self.memory, self.jobs = bytearray(GUARD + bytes(POOL) + GUARD), []
        self.pool = memoryview(self.memory)[len(GUARD) : -len(GUARD)]
        self.may_share = bool(terms & FEATURES)

    def act(self, action):
        if self.channel or action in (User.open, User.add_rail, User.wait, *JOBS):
            action(self)
        return self.output()

    def output(self):
        for event in self.seen(ChannelOpened):
            self.events.remove(event)
            self.channel = event.channel
        return super().output()

    def idle(self):
        pass

    def open(self):
        if isinstance(channel := self.core.open_channel("name", 0), int):
            self.channel = channel

    def send_small(self):
        self.core.try_send(self.channel, b"small", frames.RAW, 0)

    def send_batch(self):
        for value in range(3):
            self.core.try_send(self.channel, msgpack.packb([value]), frames.PACKED, 0)

    def send_whole(self):
        self.core.try_send(self.channel, ZEROS[: frames.MAX_INLINE + 1], frames.RAW, 0)

    def send_large(self):
        self.core.try_send(self.channel, [memoryview(ZEROS)[: frames.MIN_PULL]], frames.RAW, 1)

    def send_parts(self):
        parts = [memoryview(b"\xd5\x7f\x01\x01"), memoryview(ZEROS)[:70_000]]
        self.core.try_send(self.channel, parts, frames.PACKED, 2)

    def send_oversize(self):
        self.core.try_send(self.channel, ZEROS, frames.RAW, 0)

    def receive(self):
        self.release()
        for message in self.received(self.channel):
            self.messages += 1
            if isinstance(message, tuple):
                with suppress(DecodeError):
                    CODEC.decode(message)

    def receive_into(self):
        if not (head := self.core.peek(self.channel)) or not head.packed:
            self.core.try_receive(self.channel, BUFFER)

    def release(self):
        while self.core.release_buffer(self.channel, self.now, force=True) is not Release.DONE:
            self.handle_events()

    def end(self):
        self.core.end_channel(self.channel)

    def close(self):
        self.core.close_channel(self.channel)

    def reset(self):
        self.core.close_channel(self.channel, REASON)

    def share(self):
        if self.may_share and not self.core.reason:
            token = TOKEN + bytes([len(self.jobs) % 256])
            self.jobs.append(self.core.share(token, self.pool, "rw"))

    def transfer(self, runs, read):
        if self.may_share and not self.core.reason:
            here, there = pieces(self.pool, *runs), pieces(None, *runs)
            self.jobs.append(self.core.transfer(TOKEN + b"\0", here, there, read=read))

    def read_small(self):
        self.transfer([(POOL - 9, 9), (0, 1)], True)

    def read_large(self):
        self.transfer([(0, POOL)], True)

    def write_small(self):
        self.transfer([(POOL - 9, 9), (0, 1)], False)

    def write_large(self):
        self.transfer([(0, POOL)], False)

    def stop_job(self):
        if self.jobs:
            self.core.stop_job(self.jobs[-1], self.now, force=False)

    def force_job(self):
        if self.jobs:
            self.core.stop_job(self.jobs.pop(), self.now, force=True)

    def add_rail(self):
        if self.rails == 1 and not self.core.reason:
            self.rails = 2
            ciphers = (Cipher(bytes(32)), Cipher(bytes(32))) if self.kind == "cipher" else None
            self.core.add_rail(2, TRANSPORTS[self.kind], 1, self.now, ciphers=ciphers, rtt=0.001)

    def wait(self):
        if not self.core.reason:
            self.now += 0.5
            self.core.tick(self.now, 1)

    def read(self, rail, data, step):
        data = memoryview(data)
        while data and (room := self.core.receive_buffer(rail)) is not None:
            count = min(len(room), len(data), step)
            room[:count], data = data[:count], data[count:]
            self.core.receive_data(rail, count, self.now)
            self.handle_events()


SENDS = [
    *(User.send_small, User.send_batch, User.send_whole),
    *(User.send_large, User.send_parts, User.send_oversize),
]
TRANSFERS = [User.read_small, User.read_large, User.write_small, User.write_large]
JOBS = [User.share, *TRANSFERS, User.stop_job, User.force_job]
ACTIONS = [
    *(User.idle, User.open, *SENDS, User.receive, User.receive_into, User.release),
    *(User.end, User.close, User.reset, User.add_rail, User.wait, *JOBS),
]


def size_in(head):
    return int.from_bytes(head[4:8], "little")


def sealed(kind, cipher, head, body):
    if kind == "cipher":
        return cipher.encrypt(head) + cipher.encrypt(body)
    if kind == "checksum":
        head += crc32c(body).to_bytes(4, "little")
        head += crc32c(head).to_bytes(4, "little")
    return head + body


def run_connection(terms, data):
    user, at = User(terms), 0
    ciphers, held = {1: Cipher(bytes(32)), 2: Cipher(bytes(32))}, {1: b"", 2: b""}
    with suppress(ProtocolError):
        while at + STEP.size <= len(data):
            action, manner, given, head = STEP.unpack_from(data, at)
            at += STEP.size + given
            user.act(ACTIONS[action % len(ACTIONS)])
            if manner & NO_RECORD:
                continue
            rail, body = 2 if manner & OTHER_RAIL else 1, data[at - given : at]
            if manner & UNSEALED:
                wire = head + body
            else:
                size = size_in(head) if size_in(head) <= LARGEST else given
                wire = sealed(user.kind, ciphers[rail], head, body[:size].ljust(size, b"\0"))
            if manner & DAMAGED:
                wire = wire[:-1] + bytes([wire[-1] ^ 1])
            keep = len(wire) // 2 if manner & HELD_BACK else len(wire)
            wire, held[rail] = held[rail] + wire[:keep], wire[keep:]
            user.read(rail, wire, 1 + len(wire) // 5 if terms & TRICKLE else len(wire))
            user.output()
    user.core.end(REASON, user.now)
    assert user.seen(Ended) and not user.act(User.receive)
    assert user.memory.startswith(GUARD) and user.memory.endswith(GUARD), "a write strayed"
    return user


def run_parsers(attachments, data):
    assert crc32c(data) == crc32c_portable(data)
    for parse in rpc.parse_request, rpc.parse_answer, rpc.parse_error, rpc.peek_method:
        with suppress(ProtocolError):
            parse(data)
    fault = check_msgpack(data, 500, 1 << 20)
    with suppress(DecodeError):
        value = CODEC.decode([data] + [b"part"] * attachments)
        assert not fault, "msgpack takes what the walker refuses"
        of_values = rpc.parse_invocation, rpc.parse_value, rpc.parse_failure, rpc.parse_names
        for parse in *of_values, rpc.parse_request, rpc.parse_answer:
            with suppress(ProtocolError):
                parse(value)


def run_certified(state, data):
    """As a certificate, or in place of one message. What TLS encrypts differs in each run."""
    if state == 0:
        try:
            chain = x509.load_der_x509_certificate(data), *certified.IDENTITIES["a"].chain[1:]
        except MALFORMED:
            return
        certified.TRUST.verify(chain, "a", time.time())
    elif state <= certified.MESSAGES:
        a, b = certified.Party("a"), certified.Party("b")
        with suppress(ProtocolError):
            certified.shake(a, b, lambda step, sound: data if step == state - 1 else sound)
        assert not a.is_done, "a handshake took a message that was not its own"
    else:
        at, flight = state - certified.MESSAGES, control.Flight(data, b"")
        with suppress(ProtocolError):
            certified.renew(lambda step, sound: flight if step == at else sound)


def run(data):
    if data and data[0] & PARSER and data[0] & CERTIFIED:
        run_certified(data[0] % 12, data[1:])
    elif data and data[0] & PARSER:
        run_parsers(data[0] % 4, data[1:])
    elif data:
        run_connection(data[0], data[1:])


def conversation(terms, script):
    """What one end does and hears, as an input. `script` has what each end does in each turn."""
    # Every seal on TCP carries the same records.
    unsealed = terms if KINDS[terms % len(KINDS)] == "writable" else terms & ~3
    ours, theirs, steps = User(unsealed), User(unsealed ^ DIALLER), [bytes([terms])]
    for our_action, their_action in script:
        steps.append(STEP.pack(ACTIONS.index(our_action), NO_RECORD, 0, b""))
        theirs.feed(ours.act(our_action))
        heard = theirs.act(their_action)
        while heard:
            head, end = heard[:32], 32 + size_in(heard)
            body = heard[32:end].rstrip(b"\0")
            steps.append(STEP.pack(0, 0, len(body), head) + body)
            ours.feed(heard[:end])
            theirs.feed(ours.output())
            heard = heard[end:] + theirs.output()
    return b"".join(steps)


def scripts():
    idle = User.idle
    for send in SENDS:
        yield [(idle, User.open), (idle, send), (User.receive, idle), (User.end, User.end)]
        yield [(User.open, idle), (send, idle), (idle, User.receive), (idle, User.reset)]
    for send in User.send_large, User.send_oversize:
        into = User.receive_into
        yield [(idle, User.open), (into, send), (into, idle), (into, send), (User.release, idle)]
    yield [(idle, User.open), (User.close, User.send_large), (User.wait, User.wait)]
    for transfer in TRANSFERS:
        yield [(User.share, idle), (idle, transfer), (User.stop_job, idle), (idle, transfer)]
        yield [(idle, User.share), (transfer, idle), (transfer, User.stop_job)]
    for _, message, _ in MESSAGES:
        yield [(idle, idle), (idle, idle), (idle, User.open), (idle, _sending(message))]
    yield [(idle, User.open), (idle, _sending(control.RailStalled(1)))]


def _sending(message):
    return lambda user: user.core.send_control(message)


def seeds():
    """Real traffic. Each script runs with features and without, and the other terms take turns."""
    for number, (script, agreed) in enumerate(product(scripts(), (0, FEATURES))):
        for kind in 0, 1 + number // 2 % 3:
            yield conversation(kind | agreed | (DIALLER if number // 2 % 2 else 0), script)
    values = [
        ["method", [1, -1.5, None, "é", b"bin", 2**63], {"key": {(1, 2): True}}],
        [msgpack.ExtType(127, b"\1\0\1"), msgpack.ExtType(127, b"\0x"), msgpack.Timestamp(1, 1)],
        msgpack.ExtType(127, ShareHandle(bytes(16), POOL, "rw").to_wire()),
    ]
    envelopes = [
        rpc.REQUEST.pack(rpc.CALL, 1, 0.5) + b"\x90",
        rpc.ANSWER.pack(rpc.HELD, 1) + bytes(8),
        rpc.ANSWER.pack(rpc.ERROR, 1) + rpc.error_body("KeyError", "missing", 99),
    ]
    for data in *map(msgpack.packb, values), *envelopes:
        yield bytes([PARSER | 1]) + data
    certificate = certified.IDENTITIES["a"].chain[0].public_bytes(Encoding.DER)
    handshake = certified.shake(certified.Party("a"), certified.Party("b"))
    flights = [message.data for message in certified.renew()[0][1:]]
    for state, data in enumerate([certificate, *handshake, *flights]):
        yield bytes([PARSER | CERTIFIED | state]) + data
