"""Arbitrary input raises only our own errors, and any two hosts pair by the rules."""

import copy
import json
from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from messenger._errors import ConfigError
from messenger.fabric import snapshot
from messenger.fabric.address import parse_address
from messenger.fabric.diagnosis import explain
from messenger.fabric.doctor import examine
from messenger.fabric.inventory import Route
from messenger.fabric.pairing import rank
from messenger.fabric.plan import make_plan
from messenger.fabric.selectors import parse_rails
from messenger.protocols.errors import ProtocolError, Reason
from messenger.protocols.offer import Offer
from messenger.protocols.paths import first_choices

from .hosts import host, infiniband, iwarp, nic, offer, roce, routed

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)

WORDS = "vlan gid roce subnet device pkey dscp mtu = = , : :: / % ; [ ] ? & 1 2 0x 100 fe80 eth0"
WORDS += " 192.0.2.1 msgr:// none v @ ^ ^= . \u0663 \u00b2"
typed = st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=2), max_size=7).map("".join)
plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70000)
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["ib", "tcp", "iwarp", "infiniband", "fd00::1", "10.0.0.1", "::/0", "eth0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


def sample(n):
    inventory = host(
        roce("rdma0", nic("eth0"), nic("eth0.5", f"10.0.0.{n}/24")),
        iwarp("siw0", nic("eth1", f"10.0.0.1{n}/24")),
        infiniband("ib0", n, 0xFFFF),
    )
    return routed(inventory, Route("0.0.0.0/0", "eth1", "10.0.0.254"))


@st.composite
def damaged(draw, value):
    """`value` with one part replaced or removed."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    value = copy.deepcopy(value)
    node, key = draw(st.sampled_from(list(places(value))))
    if draw(st.integers(0, 4)):
        node[key] = draw(plain)
    else:
        del node[key]
    return value


@quick
@given(typed)
def test_a_selector_is_refused_or_survives_printing(text):
    try:
        selectors = parse_rails([text])
    except ConfigError:
        return
    assert parse_rails(map(str, selectors)) == selectors
    offer(sample(1), text)


@quick
@given(typed, st.booleans())
def test_an_address_is_refused_or_survives_printing(text, listening):
    for candidate in text, f"{text}:1", f"[{text}]:1":
        try:
            address = parse_address(candidate, listening=listening)
        except ConfigError:
            continue
        again = parse_address(str(address), listening=listening)
        assert (again.host, again.port) == (address.host, address.port)


@quick
@given(damaged(snapshot.to_dict(sample(1))) | plain)
def test_a_snapshot_is_refused_or_usable(value):
    with suppress(ConfigError):
        inventory = snapshot.from_json(json.dumps(value))
        make_plan(inventory, (), sample(2))
        examine(inventory)


@quick
@given(damaged(offer(sample(2), "vlan=5", "siw0", "ib0").to_wire()) | plain)
def test_an_offer_is_refused_or_usable(value):
    try:
        remote = Offer.from_wire(value)
    except ProtocolError:
        return
    local = offer(sample(1))
    for path in rank(local, remote).paths:
        explain(path, Reason("no_neighbour", ""), "connect", local, remote, sample(1))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\xff\xfe\xfa", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"version": 1, "interfaces": [', "not JSON"),
        (b'{"name": "left-pad", "version": "1.3.0"}', "not a messenger snapshot"),
        (b'{"version": 2}', "version 2"),
        (b'{"version": 1, "interfaces": [], "ports": [{}]}', r"ports\[0\] has no 'device'"),
        (b'{"version": 1, "interfaces": [], "ports": [{"device": "a"}]}', "has no 'port'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_snapshot_says_what_is_wrong(data, words):
    with pytest.raises(ConfigError, match=words):
        snapshot.from_json(data)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_snapshot_saved_on_windows_is_read(encoding):
    inventory = sample(1)
    text = snapshot.to_json(inventory).replace("\n", "\r\n")
    assert snapshot.from_json(text.encode(encoding)) == inventory


@st.composite
def offers(draw, h):
    ports = []
    for n in range(draw(st.integers(0, 3))):
        subnets = st.sets(st.sampled_from(["10.0.0.{}/24", "10.0.1.{}/24", "fd00::{}/64"]))
        addresses = [subnet.format(f"{h}{n}") for subnet in sorted(draw(subnets))]
        types = draw(st.sampled_from([("roce1",), ("roce2",), ("roce1", "roce2")]))
        ports.append(roce(f"rdma{n}", nic(f"eth{n}", *addresses), types=types))
    inventory = routed(host(*ports)) if draw(st.booleans()) else host(*ports)
    rails = st.sampled_from(["rdma0", "eth1", "roce=1", "family=6", "gid_index=0", "10.0.0.0/24"])
    return offer(inventory, *draw(st.lists(rails, max_size=2)))


@quick
@given(offers(1), offers(2))
def test_pairing_keeps_its_rules(local, remote):
    assert Offer.from_wire(msgpack.unpackb(msgpack.packb(local.to_wire()))).spare == local.spare
    ranking = rank(local, remote)
    assert len({path.key for path in ranking.paths}) == len(ranking.paths)
    for path in ranking.paths:
        ours, theirs = path.local, path.remote
        assert ours in local.endpoints
        assert theirs in remote.endpoints
        assert (ours.kind, ours.family) == (theirs.kind, theirs.family)
        assert ours.link_local == theirs.link_local
        assert ours.forced or theirs.forced or not (ours.reserve or theirs.reserve)
    rdma = [path for path in first_choices(ranking.paths) if path.transport == "rdma"]
    assert bool(rdma) == (ranking.reason is None) == (rank(remote, local).reason is None)
    assert [path.reversed() for path in rank(remote, local).paths] == list(ranking.paths)
    assert [path.distance for path in rdma] == sorted(path.distance for path in rdma)
