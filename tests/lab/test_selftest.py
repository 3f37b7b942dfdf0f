"""`selftest` on real verbs, with Debian's pyverbs and without."""

import json

from ..puppet import PORT
from ..selftest import ALL_PASS, checks, payload, rails, statuses, zero_copy

SYSTEM_PACKAGES = "/usr/lib/python3/dist-packages"


def selftest(lab, address, *flags):
    """TCP rails are left out, and so are large sizes, which take too long here."""
    lab.b.cli("serve", "--listen", f"0.0.0.0:{PORT}", *flags).wait_for_output(str(PORT))
    ours = "--max-size=256KiB", "--seconds=0", "--timeout=90", "--rdma=require"
    job = lab.a.cli("selftest", f"{address}:{PORT}", *flags, *ours, "--json", "-o/dev/null")
    assert job.result(timeout=600) == 0, job.stdout
    return json.loads(job.stdout)


def test_it_passes_with_pyverbs_which_blames_a_broken_pair_on_the_fabric(lab):
    lab.fabric("ipv6-only", reuse=True)
    lab.sh("umask 077; echo correct horse battery staple >/tmp/selftest.key")
    report = selftest(lab, "198.51.100.2", "--secret-file=/tmp/selftest.key")
    (rail,) = [each for each in report["rails"] if each["rail"]["state"] == "active"]
    assert {statuses(rail)[name] for name in ("encryption", "write", "read")} == {"passed"}
    broken, working = report["pairs"]
    assert "2001:db8:1::1" in working["local"] and not (working["messenger"] or working["pyverbs"])
    assert (broken["messenger"]["code"], broken["blame"]) == ("roce_filtered", "fabric")
    for host in report["hosts"].values():
        assert host["software"]["pyverbs"].startswith(SYSTEM_PACKAGES)
        assert host["modules"]["rdma_rxe"] == host["software"]["kernel"]


def test_two_rails_pass_without_pyverbs(lab):
    lab.fabric("vlans", reuse=True)
    lab.sh(f"mount -t tmpfs empty {SYSTEM_PACKAGES}")
    try:
        report = selftest(lab, "192.0.2.2", "--insecure")
    finally:
        lab.sh(f"umount {SYSTEM_PACKAGES}")
    assert checks(report)["pyverbs"]["reason"]["detail"] == "pyverbs is not installed"
    rdma = rails(report, "rdma")
    assert rdma.keys() == {"rxe1", "rxe2"}
    for device, rail in rdma.items():
        assert statuses(rail) == ALL_PASS and rail["port_bits_per_s"]
        assert [zero_copy(rail, name) for name in ("zero_copy", "write", "read")] == [{1}] * 3
        for end, way in ("peer", "sent"), ("local", "received"):
            assert report["counters"][end][f"{device}:1"]["rcvd_pkts"] * 4096 > payload(rail, way)
