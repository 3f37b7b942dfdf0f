"""Control messages and requests, as wire version 1 has them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger.protocols import control, frames
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.offer import Offer
from messenger.protocols.requests import ConnectAnswer, ConnectRequest, JoinAnswer, JoinRequest

from .test_fuzz import NUMBERS, VALUES
from .test_wire_keys import BARE, BARE_ON_WIRE, FULL, FULL_ON_WIRE

REASON, WHY = Reason("code", "detail", "remedy"), ["code", "detail", "remedy"]
OFFER, PORTS = Offer((BARE,)), {"192.0.2.9": 6800}
ENDS = [FULL_ON_WIRE, BARE_ON_WIRE]
DIALLER, LISTENER, EITHER = [True], [False], [True, False]
MESSAGES = [
    (EITHER, control.RailStalled(2), ["stalled", 2]),
    (EITHER, control.RailDown(2, REASON), ["down", 2, WHY]),
    (EITHER, control.Close(), ["close"]),
    (EITHER, control.Drain(2, True), ["drain", 2, True]),
    (DIALLER, control.NewOffer(OFFER), ["offer", OFFER.to_wire()]),
    (LISTENER, control.NewOffer(OFFER, PORTS), ["offer", OFFER.to_wire(), PORTS]),
    (DIALLER, control.LinkRequest(2, FULL, BARE, 1024, {}), ["rdma", 2, *ENDS, 1024, {}]),
    (LISTENER, control.LinkReady(2, {"qp": 1}), ["ready", 2, {"qp": 1}]),
    (LISTENER, control.LinkRefused(2, REASON), ["refused", 2, WHY]),
    (DIALLER, control.ProbeFailed(2, FULL, BARE, REASON, "mtu"), ["failed", 2, *ENDS, WHY, "mtu"]),
    (LISTENER, control.Renew(), ["renew"]),
    (EITHER, control.Flight(b"data", b"proof"), ["tls", b"data", b"proof"]),
]


def decode(items, from_dialler):
    return control.decode(frames.pack(items), from_dialler=from_dialler)


@pytest.mark.parametrize(("senders", "message", "items"), MESSAGES)
def test_a_message_has_its_form_and_is_heard_only_from_its_sender(senders, message, items):
    assert control.encode(message) == frames.pack(items)
    for sender in EITHER:
        assert (decode(items, sender) == message) == (sender in senders)
    for sender in senders:
        assert decode([*items, "added by a later release"], sender) == message


def test_what_a_later_release_may_send_is_ignored():
    assert decode(["new", 1], True) is None
    assert decode(["failed", 2, *ENDS, WHY, "a new step"], True).step is None
    with pytest.raises(ProtocolError):
        decode({"not": "a list"}, True)


@given(st.sampled_from(MESSAGES), st.integers(1, 6), VALUES | NUMBERS, st.booleans())
def test_any_field_gives_a_message_that_can_be_sent_again_or_none(sample, at, value, sender):
    items = sample[2].copy()
    items[at : at + 1] = [value]
    try:
        message = decode(items, sender)
    except ProtocolError:
        return
    assert (
        message is None or control.decode(control.encode(message), from_dialler=sender) == message
    )


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        (ConnectRequest(1, OFFER), {"rail": 1, "offer": OFFER.to_wire()}),
        (
            ConnectAnswer(bytes(48), OFFER, PORTS),
            {"ticket": bytes(48), "offer": OFFER.to_wire(), "doors": PORTS},
        ),
        (
            JoinRequest(2, b"id", b"p", (FULL, BARE)),
            {"rail": 2, "connection": b"id", "proof": b"p", "path": ENDS},
        ),
        (
            JoinRequest(2, b"id", b"p", None),
            {"rail": 2, "connection": b"id", "proof": b"p", "path": None},
        ),
        (JoinAnswer(b"p"), {"proof": b"p"}),
    ],
)
def test_a_request_or_answer_has_its_keys(value, fields):
    assert value.to_wire() == fields
    assert type(value).from_wire(fields | {"a later key": 1}) == value
