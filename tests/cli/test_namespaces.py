"""`doctor` on many daemons in network namespaces, with real cards, switches and filters."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from .. import namespaces
from ..rdma.conftest import fabric, rdma_headers  # noqa: F401
from ..rdma.hosts import hosts_with_cards
from ..standin import with_memlock

pytestmark = [
    pytest.mark.netns,
    pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root"),
]


@contextmanager
def daemons(hosts):
    """One on port 6800 of each. None may log a warning."""
    command = [sys.executable, Path(__file__).with_name("daemons.py"), "0.0.0.0:6800"]
    command += [host.name for host in hosts]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | hosts[0].env, **pipes) as process:
        assert all(process.stdout.readline() for _ in hosts)
        yield
        assert process.communicate() == (b"", b"")


def test_doctor_picks_the_one_bad_host_out_of_twenty():
    Path("hosts").write_text("".join(f"192.0.2.{n + 1} gpu{n:02}\n" for n in range(1, 21)))
    with namespaces.switched_hosts(21) as (here, *hosts):

        def doctor(*flags):
            command = [*here.prefix, sys.executable, "-m", "messenger", "doctor", "hosts", *flags]
            command += ["--port=6800", "--insecure", "--rdma=off", "--rail=eth1", "--rail=eth2"]
            done = subprocess.run(command, capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (1, ""), done.stdout
            return done.stdout

        with daemons(hosts):
            hosts[6].drop("iifname eth2")
            report = json.loads(doctor("--json"))
            assert report["odd"] == ["gpu07"]
            assert [(c["hosts"], c["cards"]) for c in report["causes"]] == [(["gpu07"], ["eth2"])]
            assert [host["peer"] for host in report["hosts"]] == [f"osd.{n}" for n in range(1, 21)]
            hosts[6].heal()

            hosts[12].sh("ip link set eth1 mtu 1400")
            odd = doctor().splitlines()[-1]
            assert odd == "Odd host: gpu13 has MTU 1400 on eth1, where most have MTU 1500."


@pytest.mark.standin
def test_more_hosts_than_memlock_and_descriptors_allow_at_once(fabric):  # noqa: F811
    with hosts_with_cards(fabric) as (a, b):
        b.sh("for n in $(seq 10 39); do ip addr add 192.0.2.$n/32 dev lo; done")
        command = [sys.executable, "-m", "messenger", "doctor", "192.0.2.[10-39]:6800", "--json"]
        command = [*a.prefix, "prlimit", "--nofile=200", *with_memlock(4 << 20, command)]
        env = os.environ | fabric.environment("a", memlock=4 << 20) | {"MESSENGER_INSECURE": "1"}
        with daemons([b]):
            report = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE).stdout)
    assert (report["causes"], report["odd"], len(report["hosts"])) == ([], [], 30)
    for host in report["hosts"]:
        active = [rail["transport"] for rail in host["rails"] if rail["state"] == "active"]
        assert active == ["rdma", "rdma"]
