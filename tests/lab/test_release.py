"""This code against the release, on real verbs."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from ..puppet import PORT
from ..support import MIB


def run_peer(site, *arguments):
    """In a guest. With a site, this process forgets our package and imports the one there."""
    if site:
        sys.path.insert(0, site)
        for name in [name for name in sys.modules if name.partition(".")[0] == "messenger"]:
            del sys.modules[name]
    sys.argv = ["peer.py", *arguments]
    runpy.run_module("tests.release.peer", run_name="__main__")


@pytest.mark.parametrize("released", ["listener", "dialler"])
def test_it_talks_to_the_release_over_rdma(release, lab, released):
    lab.fabric("vlans", reuse=True)
    options = json.dumps({"insecure": True, "rdma": "require", "rails": ["vlan=100", "vlan=200"]})

    def start(host, role, address):
        site = str(release.site) if role == released else None
        return host.start(run_peer, site, role, "rails", f"{address}:{PORT}", options)

    jobs = {"listener": start(lab.b, "listener", "0.0.0.0")}
    jobs["listener"].wait_for_output(str(PORT))
    jobs["dialler"] = start(lab.a, "dialler", "192.0.2.2")
    for role, job in jobs.items():
        job.result()
        report = json.loads(job.stdout.splitlines()[-1])
        assert (Path(report["code"]).parents[1] == release.site) == (role == released)
        assert report["by_rdma"] > 6 * MIB and report["end"] == "closed"
