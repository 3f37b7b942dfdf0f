"""Wire version 1, byte for byte. Releases must talk to each other, so never change golden.json."""

import json
from pathlib import Path

import pytest

from messenger._codec import Codec
from messenger.fabric.endpoint import Endpoint
from messenger.fabric.offer import Offer
from messenger.protocols import frames
from messenger.protocols.errors import Reason
from messenger.protocols.outbound import Outgoing

from .pair import HELLO, SEALS, End, handshakes, shake

GOLDEN = Path(__file__).with_name("golden.json")
REASON = Reason("aborted", "why", "cure")
ROCE = Endpoint("roce2", "192.0.2.1", 24, "eth0.100", 100, None, "mlx5_0", 1, 3, 4096, slot="s")
OFFER = Offer((ROCE, Endpoint("tcp", "2001:db8::1", 64)), REASON, "host", "a")


def conversation(seal):
    """Every kind of record but PLACED, and every kind of frame. Long turns keep their two ends."""
    a, b, turns = End(True, seal), End(False, seal), []

    def talk():
        for speaker, hearer in [(a, b), (b, a)] * 3:
            hearer.feed(data := speaker.output())
            turns.append(data if len(data) < 999 else data[:200] + data[-200:])

    first, second = a.channels.open("first", 0), a.channels.open("second", 7)
    first.outbound.push(b"raw", frames.RAW)
    first.outbound.push(b"\x01", frames.PACKED)
    for kind in frames.RAW, frames.RAW, frames.PACKED, frames.PACKED:
        second.outbound.push(b"\x02", kind)
    first.outbound.offer(Outgoing([memoryview(b"big!" * 20_000)], None, None), frames.RAW)
    a.session.tell("drain", 1, True)
    talk()
    b.channels.flows[1].inbound.consumed = 99
    first.outbound.has_room((1 << 20) - 80_289 - 96 + 1)
    talk()
    a.channels.close(first)
    a.channels.close(second, REASON)
    talk()
    ((_, head, body, _),) = a.session.end(REASON, 0)
    return [*turns, head + body]


def handshake():
    dialler, listener = handshakes()
    return [*shake(dialler, listener), *(dialler.proof(b"t", dialler=end) for end in (True, False))]


def message():
    parts, _ = Codec(HELLO).encode({"op": 1, "data": bytes(70_000)})
    return [bytes(parts[0]), frames.pack(OFFER.to_wire())]


SAMPLES = {"handshake": handshake, "message": message} | {
    seal: lambda seal=seal: conversation(seal) for seal in SEALS
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_bytes_have_not_changed(name):
    assert [each.hex() for each in SAMPLES[name]()] == json.loads(GOLDEN.read_text())[name]


def test_version_1_s_offer_is_still_understood():
    data = bytes.fromhex(json.loads(GOLDEN.read_text())["message"][1])
    assert Offer.from_wire(frames.unpack(data)) == OFFER
