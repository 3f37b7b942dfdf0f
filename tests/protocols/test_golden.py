"""Wire version 1, byte for byte. Releases must talk to each other, so never change golden.json."""

import json
from pathlib import Path

import pytest

from messenger._driver.codec import Codec
from messenger.protocols import frames
from messenger.protocols.connection import Ended
from messenger.protocols.control import Drain
from messenger.protocols.endpoint import Endpoint
from messenger.protocols.errors import Reason
from messenger.protocols.offer import Offer

from .pair import HELLO, SEALS, End, handshakes, shake

GOLDEN = Path(__file__).with_name("golden.json")
REASON = Reason("aborted", "why", "cure")
ROCE = Endpoint("roce2", "192.0.2.1", 24, "eth0.100", 100, None, "mlx5_0", 1, 3, 4096, group="s")
OFFER = Offer((ROCE, Endpoint("tcp", "2001:db8::1", 64)), REASON, "host", "a")


def conversation(seal):
    """Every kind of record but PLACED, and every kind of frame. Long turns keep their two ends."""
    a, b, turns = End(True, seal), End(False, seal), []

    def talk():
        for speaker, hearer in [(a, b), (b, a)] * 3:
            hearer.feed(data := speaker.output())
            turns.append(data if len(data) < 999 else data[:200] + data[-200:])

    first, second = a.core.open_channel("first", 0), a.core.open_channel("second", 7)
    a.core.try_send(first, b"raw", frames.RAW, 0)
    a.core.try_send(first, b"\x01", frames.PACKED, 0)
    for kind in frames.RAW, frames.RAW, frames.PACKED, frames.PACKED:
        a.core.try_send(second, b"\x02", kind, 0)
    a.core.try_send(first, b"big!" * 20_000, frames.RAW, 0)
    a.core.send_control(Drain(1, True))
    talk()
    b.core.try_receive(first, None)
    a.core.has_room(first, (1 << 20) - 80_289 - 96 + 1)
    talk()
    a.core.close_channel(first)
    a.core.close_channel(second, REASON)
    talk()
    a.core.end(REASON, 0)
    (ended,) = a.seen(Ended)
    return [*turns, ended.last[0].data]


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
