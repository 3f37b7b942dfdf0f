"""Whatever a peer sends in a handshake with certificates or in a renewal, and in whatever state,
it proves nothing false, and the only error is ProtocolError.
"""

import ssl
import time
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given, settings
from hypothesis import strategies as st
from OpenSSL import SSL

from messenger.protocols import frames
from messenger.protocols.control import Flight, Renew
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.handshake import ENVELOPE, Refused, key_of
from messenger.protocols.tls import Identity, Tls
from messenger.protocols.trust import MALFORMED

from ..authority import Authority
from .certified import AUTHORITY, IDENTITIES, MESSAGES, TRUST, Party, renew, shake
from .test_fuzz import VALUES, mutations

CHAINS = {name: identity.chain for name, identity in IDENTITIES.items()}
RECORDING = shake(Party("a"), Party("b"))
RENEWAL, _ = renew()


def is_done(step, change):
    """Whether both ends finish, though one message is changed."""
    a, b = Party("a"), Party("b", keys=[key_of(b"also a secret")])
    with suppress(ProtocolError):
        shake(a, b, lambda number, data: change(data) if number == step else data)
    assert not a.state.chains or a.state.chains.theirs == CHAINS["b"]
    assert not b.state.chains or b.state.chains.theirs == CHAINS["a"]
    return a.is_done and b.is_done


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def test_each_handshake_has_its_own_key_for_links():
    keys = set()
    for a, b in [(Party("a"), Party("b")) for _ in range(2)]:
        assert len(shake(a, b)) == MESSAGES and a.is_done and b.is_done
        assert a.state.chains == (CHAINS["a"], CHAINS["b"]) == b.state.chains[::-1]
        keys |= {*a.state.link_keys, *b.state.link_keys}
    assert len(keys) == 2


def test_release_1_can_read_the_first_message_and_so_refuse_it_plainly():
    assert RECORDING[0].startswith(b"MSGR\1\0\3\0") and len(RECORDING[0]) < 4096


@pytest.mark.parametrize("step", range(MESSAGES))
def test_no_bit_can_be_changed(step):
    """All of the framing, some of which TLS ignores, and a sample of the rest."""
    size = len(RECORDING[step])
    for at in *range(20), *Random(step).sample(range(20, size), 15), size - 1:
        assert not is_done(step, lambda data, at=at: flip(data, at)), f"byte {at}"


@pytest.mark.parametrize("step", range(MESSAGES))
def test_no_message_of_a_recording_is_of_use_anywhere(step):
    assert not any(is_done(step, lambda _, old=old: old) for old in RECORDING)


@settings(max_examples=200)
@given(st.integers(0, MESSAGES - 1), st.integers(0, 4), st.booleans(), st.data())
def test_a_mangled_handshake_raises_only_protocol_errors(step, flag, is_framed, data):
    # Drawn for the recording and not the message, whose bytes differ in each run.
    other = data.draw(st.binary(max_size=99) | mutations(RECORDING[step][12:]))
    cut = data.draw(st.integers(0, len(RECORDING[step]) - 13))

    def change(message):
        body = message[12 : 12 + cut] + other + b"!" * (len(other) + cut + 12 == len(message))
        return (ENVELOPE.pack(b"MSGR", 1, flag, len(body)) if is_framed else b"") + body

    assert not is_done(step, change)


@settings(max_examples=50)
@given(st.sampled_from(["refused", "final", "name", "seen", "features"]), VALUES)
def test_a_verified_listener_s_answer_may_have_any_field(key, value):
    a, b = Party("a"), Party("b")
    hello, pack = b.hello.to_wire() | {"features": 1}, frames.pack
    with pytest.MonkeyPatch.context() as patch, suppress(ProtocolError):
        patch.setattr(frames, "pack", lambda v: pack(hello | {key: value} if "name" in v else v))
        shake(a, b)
    assert not a.state.chains or key != "name" or value == "b"


def test_a_stranger_gets_no_further_than_the_answer():
    a, b = Party("a", Identity(*Authority().issue("a"))), Party("b")
    with pytest.raises(Refused, match="certificate_foreign") as caught:
        shake(a, b)
    assert not b.state.has_keys
    a.feed(caught.value.reply)
    assert a.state.refusal.authentic and a.state.refusal.reason == caught.value.reason


@pytest.mark.parametrize("lack", ["a certificate", "TLS 1.3"])
def test_a_dialler_must_have(lack):
    identity = Identity(*Authority().issue("a"))
    identity.context = SSL.Context(SSL.TLS_METHOD)
    if lack == "TLS 1.3":
        identity.context.set_max_proto_version(SSL.TLS1_2_VERSION)
    expected = "unsupported protocol" if lack == "TLS 1.3" else "did not return a certificate"
    with pytest.raises(Refused, match=rf"{expected} \[tls_failed\]"):
        shake(Party("a", identity), Party("b"))


def test_another_openssl_may_ask_for_another_key_share(tmp_path):
    files, context = AUTHORITY.files(tmp_path, "b"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files["certificate_file"], files["key_file"])
    context.load_verify_locations(files["ca_file"])
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_ecdh_curve("secp521r1")
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    theirs = context.wrap_bio(incoming, outgoing, server_side=True)
    ours, flights = Tls(IDENTITIES["a"], dialler=True), 0
    while not ours.is_done:
        incoming.write(ours.advance(outgoing.read()))
        flights += 1
        with suppress(ssl.SSLWantReadError):
            theirs.do_handshake()
    assert flights == 3 and ours.peer[0] == AUTHORITY.issued["b"]
    assert theirs.getpeercert()["subjectAltName"] == (("DNS", "a"),)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of odd serial numbers and names
def test_no_bit_of_a_certificate_can_be_changed():
    leaf, *rest = CHAINS["a"]
    der, judged = leaf.public_bytes(Encoding.DER), 0
    for at in range(len(der)):
        try:
            forged = x509.load_der_x509_certificate(flip(der, at))
        except MALFORMED:
            continue
        reason, judged = TRUST.verify((forged, *rest), "a", time.time()), judged + 1
        assert isinstance(reason, Reason) and str(reason).isprintable()
    assert judged > 100


# Renewal


@pytest.mark.parametrize(("starters", "rounds"), [("a", 1), ("b", 1), ("ab", 2), ("aaabb", 2)])
def test_a_renewal_shows_each_end_the_other_s_chain(starters, rounds):
    _, learnt = renew(starters=starters)
    assert learnt == {"a": [CHAINS["b"]] * rounds, "b": [CHAINS["a"]] * rounds}


def test_a_renewal_of_another_connection_proves_nothing():
    with pytest.raises(ProtocolError, match="not of this connection"):
        renew(tickets=(b"ours", b"another"))


def test_a_proof_cannot_be_reflected():
    proofs = []

    def reflect(step, message):
        proofs.append(getattr(message, "proof", b""))
        return replace(message, proof=proofs[3]) if step == 4 else message

    with pytest.raises(ProtocolError, match="not of this connection"):
        renew(reflect)


@pytest.mark.parametrize("step", range(1, len(RENEWAL)))
def test_no_renewal_survives_a_changed_bit_or_a_replay(step):
    def changes(field):
        size = len(getattr(RENEWAL[step], field))
        for at in {*range(min(size, 8)), *Random(step).sample(range(size), min(size, 12))}:
            yield lambda m, at=at: replace(m, **{field: flip(getattr(m, field), at)})

    replays = [lambda _, old=old: old for old in RENEWAL[1:]]
    for change in *changes("data"), *changes("proof"), *replays:
        with pytest.raises(ProtocolError):
            renew(lambda n, message, change=change: change(message) if n == step else message)


@given(
    st.integers(0, len(RENEWAL) - 1),
    st.just(Renew())
    | st.builds(
        Flight,
        st.binary(max_size=99) | st.sampled_from(RENEWAL[1:4]).flatmap(lambda m: mutations(m.data)),
        st.binary(max_size=32),
    ),
)
def test_any_message_in_a_renewal_raises_only_protocol_errors(step, other):
    with suppress(ProtocolError):
        _, learnt = renew(lambda number, message: other if number == step else message)
        assert set(learnt["a"]) <= {CHAINS["b"]} and set(learnt["b"]) <= {CHAINS["a"]}


def test_tls_takes_no_more_once_it_is_done():
    a, b = Tls(IDENTITIES["a"], dialler=True), Tls(IDENTITIES["b"], dialler=False)
    assert b.advance(a.advance(b.advance(a.advance(b"")))) == b""  # and so no session ticket
    with pytest.raises(ProtocolError, match="too much"):
        b.advance(b"more")
