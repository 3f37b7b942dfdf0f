"""`selftest` on the stand-in, whose cards count what they carry."""

import json
import os
import subprocess
import sys

import pytest

from .. import namespaces
from ..namespaces import MANAGEMENT
from ..selftest import ALL_PASS, checks, payload, rails, statuses, zero_copy
from ..standin import with_memlock
from ..support import MIB
from .hosts import hosts_with_cards

pytestmark = [
    pytest.mark.standin,
    pytest.mark.netns,
    pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root"),
]


def selftest(hosts, *, status=0):
    def start(host, *arguments):
        command = [*host.prefix, sys.executable, "-m", "messenger", *arguments, "--insecure"]
        return subprocess.Popen(command, env=os.environ | host.env, stdout=subprocess.PIPE)

    flags = "--rdma=require", "--max-size=9MiB", "--seconds=0", "--json", "--output=/dev/null"
    with start(hosts[1], "serve", "--listen=0.0.0.0:6800") as server:
        try:
            server.stdout.readline()
            with start(hosts[0], "selftest", f"{MANAGEMENT}:6800", *flags) as client:
                report = json.load(client.stdout)
        finally:
            server.terminate()
    assert (client.returncode, server.returncode) == (status, 0), report
    return report


def test_each_card_carries_what_the_report_says(fabric):
    device = fabric.folder / "class/infiniband/mlx5_1"
    (device / "ports/1").mkdir(parents=True)
    (device / "fw_ver").write_text("28.39.1002\n")
    (device / "ports/1/rate").write_text("400 Gb/sec (4X NDR)\n")
    with hosts_with_cards(fabric, infiniband=True) as hosts:
        for host in hosts:
            host.cards[1].windows = False
        report = selftest(hosts)
        rdma = rails(report, "rdma")
        for host, way in zip(hosts, ["sent", "received"], strict=True):
            for card in host.cards:
                rail, port = rdma[card.name.decode()], card.port
                assert statuses(rail) == ALL_PASS and zero_copy(rail) == {1}
                assert port.bytes_sent + port.bytes_written > payload(rail, way)
                assert port.bytes_written > checks(rail)["zero_copy"][way] * 0.9
    assert [rail["port_bits_per_s"] for rail in rdma.values()] == [400 * 10**9, None]
    assert [h["devices"]["mlx5_1"]["firmware"] for h in report["hosts"].values()] == [
        "28.39.1002"
    ] * 2


def test_with_the_usual_memlock_zero_copy_is_proved_at_a_smaller_size(fabric):
    with hosts_with_cards(fabric, count=1) as hosts:
        for name, host in zip("ab", hosts, strict=True):
            host.env = fabric.environment(name, memlock=8 * MIB)
            host.prefix += with_memlock(8 * MIB, [])
        (rail,) = rails(selftest(hosts), "rdma").values()
    assert statuses(rail) == ALL_PASS | {"drain": "skipped"}
    for name in "zero_copy", "write", "read":
        assert zero_copy(rail, name) == {1}
        assert {rate["size"] for rate in checks(rail)[name]["rates"].values()} == {MIB}
        assert "ulimit -l" in checks(rail)[name]["reason"]["remedy"]


def test_a_card_that_refuses_writes_fails(fabric):
    with hosts_with_cards(fabric, count=1, windows=False, ignores_iova=True) as hosts:
        (rail,) = rails(selftest(hosts, status=1), "rdma").values()
    assert "access" in checks(rail)["messages"]["reason"]["detail"]
    assert statuses(rail)["zero_copy"] == "failed"
