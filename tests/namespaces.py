"""Hosts on this machine: network namespaces joined by veth cables."""

import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager

from .puppet import Process

MANAGEMENT = "192.0.2.2"
SUBNETS = ["192.0.2", "198.51.100", "203.0.113", *(f"198.18.{n}" for n in range(3, 17))]


def available():
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "nft", "tc")))


class Namespace(Process):
    def __init__(self, name):
        super().__init__(name)
        self.name = name

    def sh(self, script):
        command = ["ip", "netns", "exec", self.name, "sh", "-ec", script]
        return subprocess.check_output(command, text=True)

    def sent(self, card):
        return int(self.sh(f"cat /sys/class/net/{card}/statistics/tx_bytes"))

    def drop(self, match, verdict="drop"):
        """Silently lose the packets that arrive and match."""
        self.sh(f"""nft 'add table inet faults
            add chain inet faults in {{ type filter hook prerouting priority 0; }}
            add rule inet faults in {match} {verdict}'""")

    def heal(self):
        self.sh("nft delete table inet faults")

    def limit(self, card, rate):
        self.sh(f"tc qdisc replace dev {card} root tbf rate {rate} burst 128k latency 50ms")


@contextmanager
def _namespaces(names):
    hosts = [Namespace(f"messenger-{name}-{uuid.uuid4().hex[:8]}") for name in names]
    try:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.name], check=True)
        yield hosts
    finally:
        for host in hosts:
            host.kill_jobs()
            subprocess.run(["ip", "netns", "delete", host.name], check=False)


def _give_addresses(hosts, count):
    for number, host in enumerate(hosts, 1):
        cards = (
            f"ip addr add {subnet}.{number}/24 dev eth{n}; ip link set eth{n} up"
            for n, subnet in enumerate(SUBNETS[:count])
        )
        host.sh("; ".join(["ip link set lo up", *cards]))


@contextmanager
def two_hosts(count=3):
    """So many cards, from eth0, are in `SUBNETS`. Host a is .1 and host b is .2."""
    with _namespaces("ab") as hosts:
        for n in range(count):
            hosts[0].sh(f"ip link add eth{n} type veth peer name eth{n} netns {hosts[1].name}")
        _give_addresses(hosts, count)
        yield hosts


@contextmanager
def switched_hosts(size, count=3):
    """As `two_hosts`, but from .1 to .`size`, with a switch for each subnet."""
    with _namespaces(["switch", *range(1, size + 1)]) as (switch, *hosts):
        for n in range(count):
            cables = (
                f"ip link add p{n}h{number} up master br{n} type veth peer eth{n} netns {host.name}"
                for number, host in enumerate(hosts, 1)
            )
            switch.sh("; ".join([f"ip link add br{n} up type bridge", *cables]))
        _give_addresses(hosts, count)
        yield hosts
