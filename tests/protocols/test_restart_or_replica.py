"""Whether another incarnation listens where the peer did."""

import pytest

from messenger.protocols.handshake import Place
from messenger.protocols.offer import Offer
from messenger.protocols.paths import Contact
from messenger.protocols.paths.peer import is_same_place

OWN, SECOND, OTHER, SHARED = "192.0.2.1", "198.51.100.1", "192.0.2.2", "192.0.2.99"


def met(reached, host=None, address=None, port=1, boot="first"):
    return Contact((reached, 1), host and Place(host, boot, address or reached, port))


CASES = {
    "restarted": (met(OWN, "h"), met(OWN, "h"), [OWN], True),
    "restarted, at its second address": (met(OWN, "h"), met(SECOND, "h"), [OWN, SECOND], True),
    "restarted behind a balancer": (met(SHARED, "h", OWN), met(SHARED, "h", OWN), [], True),
    "rebooted": (met(OWN, "h"), met(OWN, "h", boot="second"), [OWN, SECOND], True),
    "sidecars of one name": (met(SHARED, "h", "::1"), met(SHARED, "h", "::1", boot="x"), [], False),
    "a new container at its address": (met(OWN, "h"), met(OWN, "new"), [OWN], True),
    "another address of the name": (met(OWN, "h"), met(OTHER, "h"), [OWN], False),
    "another port behind a balancer": (met(OWN, "h", port=2), met(OWN, "h", port=3), [], False),
    "a sidecar on each host": (met(SHARED, "h", "::1"), met(SHARED, "i", "::1"), [OWN], False),
    "an address that each host has": (met(SHARED, "h"), met(SHARED, "i"), [OWN, SHARED], False),
    "release 1, restarted": (met(OWN), met(OWN), [OWN], True),
    "release 1, restarted on loopback": (met("::1"), met("::1"), [], True),
    "release 1, another address": (met(OWN), met(OTHER), [OWN], False),
    "release 1, behind a balancer": (met(SHARED), met(SHARED), [OWN], False),
}


@pytest.mark.parametrize(("first", "now", "offered", "expected"), CASES.values(), ids=CASES)
def test_only_the_peer_s_own_place_shows_a_restart(first, now, offered, expected):
    offer, ports = Offer(addresses=tuple(offered)), dict.fromkeys(offered, 1)
    is_known = now.reached == first.reached
    assert is_same_place(first, now, offer, ports, is_known_path=is_known) == expected
