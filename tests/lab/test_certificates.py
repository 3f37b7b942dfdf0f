"""A verified connection on real verbs."""

import time

from ..authority import Authority, pem
from ..puppet import carry, pair
from ..support import KIB, MIB

VLANS = ["vlan=100", "vlan=200"]
MIXED = [0, 100, MIB, 5000, 70 * KIB]
RDMA = {("rdma", "eth1.100"), ("rdma", "eth2.200")}


def put(host, setting, data):
    path = f"/tmp/{setting}.pem"
    host.sh(f"printf %s '{data.decode()}' > {path}.new && mv {path}.new {path}")
    return path


async def is_verified(puppet):
    return puppet.connection.peer.verified


async def wait_closed(puppet):
    return (await puppet.connection.wait_closed()).code


def test_it_uses_rdma_resumes_and_is_cut_off_by_revocation(lab, tmp_path):
    lab.fabric("vlans")
    ca, options = Authority(), {}
    for name, host in ("a", lab.a), ("b", lab.b):
        files = ca.files(tmp_path, name, starts=-1800)  # a guest's clock may be behind
        options[name] = {key: put(host, key, path.read_bytes()) for key, path in files.items()}
    a, b = pair(lab.a, lab.b, "192.0.2.2", rails=VLANS, **options)
    for end in a, b:
        end.until("rdma", "active", 2)
        assert end.apply(is_verified)
    assert carry(a, b, MIXED, 30).keys() == RDMA

    lab.a.sh("for card in eth0 eth1 eth2; do ip link set $card down; done")
    a.until(None, "active", 0)
    lab.a.sh("for card in eth0 eth1 eth2; do ip link set $card up; done")
    for end in a, b:
        end.until("rdma", "active", 2)
    assert carry(a, b, MIXED, 30).keys() == RDMA

    put(lab.a, "crl_file", pem(ca.revoke("b")))
    began = time.monotonic()
    assert a.apply(wait_closed) == "certificate_revoked"
    assert time.monotonic() - began < 10
