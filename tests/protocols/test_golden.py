"""Wire version 1, byte for byte. Releases must talk to each other, so never change golden.json."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from messenger._driver.codec import Codec
from messenger.protocols import features, frames
from messenger.protocols.connection import Ended
from messenger.protocols.control import Drain
from messenger.protocols.endpoint import Endpoint
from messenger.protocols.errors import Reason
from messenger.protocols.offer import Offer
from messenger.protocols.shares import ACCESSES, ShareHandle

from .pair import HELLO, SEALS, End, handshakes, pieces, shake

GOLDEN = Path(__file__).with_name("golden.json")
REASON = Reason("aborted", "why", "cure")
TOKEN = bytes(range(16))
ROCE = Endpoint("roce2", "192.0.2.1", 24, "eth0.100", 100, None, "mlx5_0", 1, 3, 4096, group="s")
OFFER = Offer((ROCE, Endpoint("tcp", "2001:db8::1", 64)), REASON, "host", "a")


def take_turns(a, b):
    """Long turns keep their two ends."""
    for speaker, hearer in [(a, b), (b, a)] * 3:
        hearer.feed(data := speaker.output())
        yield data if len(data) < 999 else data[:200] + data[-200:]


def conversation(seal):
    """Every kind of record but PLACED, and every kind of frame that a channel has."""
    a, b, turns = End(True, seal), End(False, seal), []

    def talk():
        turns.extend(take_turns(a, b))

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


def transfers():
    """A read and a write: copied, lent, and refused. Then the PLACED record of each loan."""
    a, b, turns = (
        End(True, "writable", features.MEMORY),
        End(False, "writable", features.MEMORY),
        [],
    )
    b.core.share(TOKEN, memoryview(bytearray(b"pool" * 20_000)), "rw")
    few, many = [(258, 3), (1, 2)], [(4, 1 << 16)]
    for token, runs in (TOKEN, few), (TOKEN, many), (bytes(16), few):
        for read in True, False:
            ours = bytearray(b"ours" * 20_000)
            a.core.transfer(token, pieces(ours, *runs), pieces(None, *runs), read=read)
            turns += filter(None, take_turns(a, b))
    return turns + [write.notice for write in b.writes + a.writes]


def handles():
    codec = Codec(replace(HELLO, features=features.MEMORY))
    shares = [(ShareHandle(TOKEN, 0x0102030405, access), codec) for access in ACCESSES]
    return [codec.encode(SimpleNamespace(__share__=share))[0] for share in shares]


def handshake():
    dialler, listener = handshakes()
    return [*shake(dialler, listener), *(dialler.proof(b"t", dialler=end) for end in (True, False))]


def message():
    parts, _ = Codec(HELLO).encode({"op": 1, "data": bytes(70_000)})
    return [bytes(parts[0]), frames.pack(OFFER.to_wire())]


SAMPLES = {"handshake": handshake, "message": message}
SAMPLES |= {"transfers": transfers, "handles": handles}
SAMPLES |= {seal: lambda seal=seal: conversation(seal) for seal in SEALS}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_bytes_have_not_changed(name):
    assert [each.hex() for each in SAMPLES[name]()] == json.loads(GOLDEN.read_text())[name]


def test_version_1_s_offer_is_still_understood():
    data = bytes.fromhex(json.loads(GOLDEN.read_text())["message"][1])
    assert Offer.from_wire(frames.unpack(data)) == OFFER
