"""Handshakes and renewals with certificates, joined back to back."""

import time
from dataclasses import replace

from messenger.protocols.errors import Reason
from messenger.protocols.handshake import Handshake
from messenger.protocols.renewal import Renewal
from messenger.protocols.tls import Identity
from messenger.protocols.trust import Trust

from ..authority import Authority
from .pair import HELLO

AUTHORITY = Authority("intermediate", Authority())
TRUST = Trust([AUTHORITY.root.certificate])
IDENTITIES = {name: Identity(*AUTHORITY.issue(name)) for name in "abc"}
MESSAGES = 7  # three flights, two of Noise, the request and the verdict


class Verifier:
    def __init__(self, identity):
        self.identity = identity

    def check(self, chain, name):
        outcome = TRUST.verify(chain, name, time.time())
        return outcome if isinstance(outcome, Reason) else None

    def was_cut_off(self, chain):
        return False


class Party:
    """One end, which takes the steps that `LinkHandshake` does."""

    def __init__(self, name, identity=None, keys=()):
        verifier, self.hello = Verifier(identity or IDENTITIES[name]), replace(HELLO, name=name)
        self.state = Handshake(self.hello, keys, name.encode() * 32, 1 << 16, verifier)
        self.is_dialler, self.is_done = False, False

    def greet(self):
        self.is_dialler = True
        return self.state.greet()

    def feed(self, data):
        answer = b""
        while data and not self.is_done:
            piece, data = data[: self.state.wanted], data[self.state.wanted :]
            if (message := self.state.feed(piece)) is not None:
                answer += self.step(message)
        return answer

    def step(self, message):
        state = self.state
        if state.is_in_tls:
            return state.answer_flight(message)
        if not state.has_keys and not self.is_dialler:
            return state.answer(message)
        if not state.has_keys:
            state.read_answer(message)
            return state.seal({"hello": self.hello.to_wire()})
        fields = state.unseal(message)
        if not self.is_dialler:
            state.read_hello(fields.get("hello"))
        self.is_done = True
        return b"" if self.is_dialler else state.seal({"ticket": b"t"})


def envelopes(data):
    while data:
        size = 12 + int.from_bytes(data[8:12], "little")
        yield data[:size]
        data = data[size:]


def shake(dialler, listener, meddle=lambda step, data: data):
    """Run it until both are quiet, and return the envelopes as they were sent."""
    wire, data, reader = [], dialler.greet(), listener
    while data:
        answer = b""
        for envelope in envelopes(data):
            wire.append(envelope)
            answer += reader.feed(meddle(len(wire) - 1, envelope))
        data, reader = answer, dialler if reader is listener else listener
    return wire


def renew(meddle=lambda step, message: message, tickets=(b"ticket", b"ticket"), starters="b"):
    """Returns the messages, and the chains that each end has learnt."""
    ends = {"a": Renewal(tickets[0], dialler=True), "b": Renewal(tickets[1], dialler=False)}
    other, learnt = {"a": "b", "b": "a"}, {"a": [], "b": []}
    wire = [(other[n], each) for n in starters for each in ends[n].start(IDENTITIES[n])]
    for step, (name, message) in enumerate(wire):  # which grows
        answers, chain = ends[name].receive(meddle(step, message), IDENTITIES[name])
        wire += [(other[name], each) for each in answers]
        learnt[name] += [chain] * bool(chain)
    return [message for _, message in wire], learnt
