"""What a chain proves when its authorities are limited or revoked."""

import itertools
import time

import pytest
from cryptography import x509

from messenger.protocols.trust import Trust, Validity

from ..authority import Authority

DNS, URI = x509.DNSName, x509.UniformResourceIdentifier
ONLY_CLIENTS = x509.NameConstraints([DNS("client")], None)
NOT_THE_MONITOR = x509.NameConstraints(None, [DNS("mon")])
ONLY_GUESTS = x509.NameConstraints([URI("guests")], None)
NO_MAIL = x509.NameConstraints(None, [x509.RFC822Name("example.com")])


@pytest.mark.parametrize(
    ("constraints", "kind", "name", "is_proved"),
    [
        (ONLY_CLIENTS, DNS, "one.client", True),
        (ONLY_CLIENTS, DNS, "osd.0", False),
        (ONLY_CLIENTS, URI, "osd.0", False),
        (ONLY_CLIENTS, URI, "spiffe://ceph/osd.0", False),
        (ONLY_CLIENTS, None, "osd.0", False),
        (ONLY_CLIENTS, None, "mon", False),
        (NOT_THE_MONITOR, DNS, "osd.0", True),
        (NOT_THE_MONITOR, URI, "mon", False),
        (NOT_THE_MONITOR, None, "mon", False),
        (ONLY_GUESTS, URI, "spiffe://guests/one", True),
        (ONLY_GUESTS, DNS, "spiffe://ceph/osd.0", False),
        (ONLY_GUESTS, None, "spiffe://ceph/osd.0", False),
        (NO_MAIL, None, "mon", True),
    ],
)
@pytest.mark.parametrize("anchor", ["root", "limited"])
def test_another_kind_of_name_is_no_way_round_constraints(
    constraints, kind, name, is_proved, anchor
):
    limited = Authority("limited", root := Authority(), more=[constraints])
    extensions = [x509.SubjectAlternativeName([kind(name)])] if kind else []
    chain, _ = limited.issue("holder" if kind else name, extensions=extensions)
    trust = Trust([(root if anchor == "root" else limited).certificate])
    trust.verify(chain, None, time.time())  # as a listener does before it hears the name
    assert isinstance(trust.verify(chain, name, time.time()), Validity) == is_proved


def test_a_revocation_reaches_down_through_every_authority_in_ca_file():
    root = Authority()
    middle = Authority("middle", root)
    issuer = Authority("issuer", middle)
    chain, _ = issuer.issue("a")
    crls = [root.revoke(middle.certificate)]
    for order in itertools.permutations([root, middle, issuer]):
        trust = Trust([each.certificate for each in order], crls)
        for shown in chain, chain[:1]:
            assert trust.verify(shown, "a", time.time()).code == "certificate_revoked"
