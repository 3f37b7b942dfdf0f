from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from noise.connection import NoiseConnection

from messenger.protocols.errors import ProtocolError
from messenger.protocols.handshake import Hello, Refused
from messenger.protocols.noise import Noise
from messenger.protocols.records import Cipher

from .pair import HELLO, handshakes, read, shake
from .test_fuzz import VALUES, mutations


@pytest.mark.parametrize("we_begin", [True, False])
def test_our_noise_talks_to_an_independent_one(we_begin):
    psk = bytes(range(32))
    ours = Noise(psk, b"prologue", b"\7" * 32)
    theirs = NoiseConnection.from_name(b"Noise_NNpsk0_25519_AESGCM_SHA256")
    theirs.set_psks(psk)
    theirs.set_prologue(b"prologue")
    theirs.set_as_responder() if we_begin else theirs.set_as_initiator()
    theirs.start_handshake()
    for we_write in we_begin, not we_begin:
        if we_write:
            assert theirs.read_message(ours.write(b"ours")) == b"ours"
        else:
            assert ours.read(bytes(theirs.write_message(b"theirs"))) == b"theirs"
    assert ours.hash == theirs.get_handshake_hash()
    sending, receiving = map(Cipher, ours.split()[:: 1 if we_begin else -1])
    for _ in range(3):
        assert theirs.decrypt(sending.encrypt(b"there")) == b"there"
        assert receiving.decrypt(theirs.encrypt(b"back")) == b"back"


def test_keys_change_before_gcm_wears_out():
    unchanged = Cipher(bytes(32))
    expected = [unchanged.encrypt(bytes(60)) for _ in range(6)]
    sending, receiving = Cipher(bytes(32), 200), Cipher(bytes(32), 200)
    sealed = [sending.encrypt(bytes(60)) for _ in range(6)]
    assert [a == b for a, b in zip(sealed, expected, strict=True)] == [True] * 3 + [False] * 3
    assert {receiving.decrypt(each) for each in sealed} == {bytes(60)}


def test_no_bit_of_the_negotiation_can_be_changed():
    for step, message in enumerate(shake(*handshakes())):
        for at in range(len(message)):
            forged = message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :]
            try:
                done = shake(*handshakes(), lambda n, data, s=step, f=forged: f if n == s else data)
            except ProtocolError:
                continue
            assert done is None, f"byte {at} of message {step}"


def test_a_recording_is_useless():
    greeting, _, request, _ = shake(*handshakes())
    _, listener = handshakes(ephemerals=(b"\1" * 32, b"\3" * 32))
    listener.answer(read(listener, greeting))
    with pytest.raises(ProtocolError, match="replayed"):
        listener.unseal(read(listener, request))


def test_another_version_is_named():
    dialler, listener = handshakes()
    greeting = dialler.greet()
    with pytest.raises(Refused, match="versions 1 and 2") as caught:
        read(listener, greeting[:4] + b"\2" + greeting[5:])
    with pytest.raises(Refused, match="different wire versions"):
        read(dialler, caught.value.reply)


def test_later_releases_may_add_fields_and_features():
    later = Hello.from_wire(HELLO.to_wire() | {"features": 6, "colour": "blue", "window": 2048})
    assert HELLO.agree(later) == replace(HELLO, window=2048)


@given(st.integers(0, 3), st.data())
def test_a_mangled_handshake_raises_only_protocol_errors(step, data):
    def meddle(number, message):
        return data.draw(mutations(message) | st.binary(max_size=99)) if number == step else message

    try:
        wire = shake(*handshakes(), meddle)
    except ProtocolError:
        return
    assert wire in (None, shake(*handshakes()))


@given(st.sampled_from(list(HELLO.to_wire())), VALUES)
def test_a_hello_with_any_field_is_sound_or_refused(key, value):
    try:
        terms = HELLO.agree(Hello.from_wire(HELLO.to_wire() | {key: value}))
    except ProtocolError:
        return
    assert terms.name.isprintable() and terms.window >= 1024 and terms.max_depth >= 1
