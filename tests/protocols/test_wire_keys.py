"""The keys and defaults of wire version 1's maps. A field may be renamed, but never its key."""

from dataclasses import fields, replace

import pytest

from messenger.protocols.endpoint import Endpoint
from messenger.protocols.errors import Reason
from messenger.protocols.handshake import Hello
from messenger.protocols.offer import Offer

BARE = Endpoint("tcp", "192.0.2.9")
FULL = Endpoint(
    *("roce2", "192.0.2.1", 24, "eth0.100", 100, "02:00:00:00:00:01", "mlx5_0", 1, 3, 4096),
    *(7, 0x8001, 104, 5, "mlx5_0:1", 2, True, True, ("198.51.100.0/24",), ("eth1",)),
    members=2,
    tunnel=True,
    ipoib=("203.0.113.0/24",),
)
BARE_ON_WIRE = {"kind": "tcp", "address": "192.0.2.9"}
FULL_ON_WIRE = {
    "kind": "roce2",
    "address": "192.0.2.1",
    "prefix": 24,
    "netdev": "eth0.100",
    "vlan": 100,
    "mac": "02:00:00:00:00:01",
    "device": "mlx5_0",
    "port": 1,
    "gid_index": 3,
    "mtu": 4096,
    "lid": 7,
    "pkey": 0x8001,
    "traffic_class": 104,
    "sl": 5,
    "slot": "mlx5_0:1",
    "rail": 2,
    "forced": True,
    "reserve": True,
    "routes": ["198.51.100.0/24"],
    "rivals": ["eth1"],
    "members": 2,
    "tunnel": True,
    "ipoib": ["203.0.113.0/24"],
}
SAMPLES = {
    "endpoint": (FULL, FULL_ON_WIRE),
    "endpoint of defaults": (BARE, BARE_ON_WIRE),
    "offer": (
        Offer((BARE,), Reason("code", "detail", "remedy"), "host", "a", (FULL,), ("192.0.2.9",)),
        {
            "endpoints": [BARE_ON_WIRE],
            "reason": ["code", "detail", "remedy"],
            "host_id": "host",
            "name": "a",
            "spare": [FULL_ON_WIRE],
            "addresses": ["192.0.2.9"],
        },
    ),
    "offer that was cut": (
        Offer(more=("192.0.2.9",)),
        Offer().to_wire() | {"more": ["192.0.2.9"]},
    ),
    "hello": (
        Hello("a", 1, 2, True, False, True, 4096, 5, 6, 7),
        {
            "name": "a",
            "incarnation": 1,
            "features": 2,
            "encrypt": True,
            "require_rdma": False,
            "rails_only": True,
            "window": 4096,
            "max_message_size": 5,
            "max_depth": 6,
            "max_elements": 7,
        },
    ),
}
SAMPLES["hello with later keys"] = (
    replace(SAMPLES["hello"][0], visitor=True, max_channels=8),
    SAMPLES["hello"][1] | {"visitor": True, "max_channels": 8},
)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_map_is_written_and_read_as_version_1_has_it(name):
    value, on_wire = SAMPLES[name]
    assert value.to_wire() == on_wire
    assert type(value).from_wire(on_wire | {"a later key": 1}) == value


def test_the_samples_leave_out_no_field():
    assert len(fields(Endpoint)) == len(FULL_ON_WIRE)
    assert len(fields(Hello)) == len(SAMPLES["hello with later keys"][1])


def test_an_endpoint_s_defaults_are_those_of_version_1():
    assert Endpoint.from_wire(BARE_ON_WIRE) == Endpoint(
        "tcp", "192.0.2.9", 0, *[None] * 9, 0, 0, "", 0, False, False, None, ()
    )
