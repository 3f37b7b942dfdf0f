"""The lab itself: its jobs, and that each fabric can follow another in one boot."""

import signal

import pytest

from . import guest
from .machine import JobError

# A link's flags, and not its operational state, which the kernel sets up to a second later.
STATE = """{ ip -br addr; ip -br link; } | awk '{ $2 = ""; print }'
    ip rule; ip route show table all; rdma link; nft list ruleset"""


async def double():
    print("listening")
    while True:
        guest.send(2 * await guest.receive())


def divide(a, b):
    return a / b


def test_jobs_talk_return_raise_and_die(lab):
    job = lab.a.start(double)
    job.wait_for_output("listening")
    job.send(b"x" * 100_000)
    assert job.receive() == b"x" * 200_000
    job.signal(signal.SIGINT)
    with pytest.raises(JobError, match="KeyboardInterrupt"):
        job.result()
    assert lab.b.run(divide, 1, 4) == 0.25
    with pytest.raises(JobError, match="ZeroDivisionError"):
        lab.b.run(divide, 1, 0)
    with pytest.raises(JobError, match="status 1"):
        lab.a.sh("false; true")


def test_the_command_runs_in_a_guest(lab):
    lab.fabric("vlans", reuse=True)
    job = lab.a.cli("gids", "--json")
    assert job.result() == 0
    assert "198.51.100.1" in job.stdout


def test_each_fabric_passes_packets_and_leaves_nothing_behind(lab):
    lab.fabric("vlans")
    before = [sorted(state.splitlines()) for state in lab.sh(STATE)]
    for name, peer in [
        ("routed", "203.0.113.2"),
        ("ipv6-only", "2001:db8:1::2"),
        ("one-subnet", "198.51.100.21"),
    ]:
        lab.fabric(name)
        lab.a.sh(f"ping -c1 -w10 {peer}")
    lab.sh("source_routing")
    lab.fabric("vlans", reuse=True)
    assert [sorted(state.splitlines()) for state in lab.sh(STATE)] == before


def test_a_card_keeps_sending_when_packets_come_just_as_its_queue_empties(lab):
    lab.fabric("vlans")
    lab.b.sh("ip link set eth1 down")
    # The gap that matters, in nanoseconds, depends on the machine.
    lab.a.sh("""modprobe pktgen; cd /proc/net/pktgen; echo add_device eth1 > kpktgend_0
        for line in 'count 0' 'pkt_size 64' 'dst 198.51.100.2' 'dst_mac 02:00:00:00:0b:01'; do
            echo $line > eth1
        done
        for gap in 20000 25000; do
            echo delay $gap > eth1
            timeout 8 sh -c 'echo start > pgctrl' || true
        done
        cd /; rmmod pktgen""")
    lab.b.sh("ip link set eth1 up")
    assert "bytes from" in lab.a.sh("ping -c1 -w10 198.51.100.2", check=False)
