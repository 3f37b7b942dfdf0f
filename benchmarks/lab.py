"""Beside perftest, on Soft-RoCE between two emulated guests. This says nothing of real cards."""

import re
import statistics
import time

from tests.lab import guest
from tests.lab.machine import open_lab
from tests.puppet import pair

from .report import ratio

SIZE = 4 << 20
ADDRESS = "198.51.100"


def perftest(lab, tool, arguments, column):
    def command(number):
        return f"timeout 120 {tool} -d rxe1 -x $(gid_index rxe1 {ADDRESS}.{number}) -F {arguments}"

    server = lab.b.start(guest.shell, command(2))
    lab.b.sh("timeout 20 sh -c 'until ss -Hltn sport = 18515 | grep -q .; do sleep 0.1; done'")
    output = lab.a.sh(f"{command(1)} 192.0.2.2")
    lab.b.finish_sh(server)
    return float(re.findall(r"^\s*\d+\s+\d+\s.*", output, re.MULTILINE)[-1].split()[column])


async def send(puppet, count, zero_copy):
    channel = puppet.bench = await puppet.connection.open_channel("bench")
    buffer = puppet.m.allocate(SIZE) if zero_copy else bytes(SIZE)
    for measured in 2, count:
        began = time.perf_counter()
        for _ in range(measured):
            await (channel.send_from if zero_copy else channel.send)(buffer)
        await channel.flush()
    return count * SIZE / (time.perf_counter() - began) / 1e6


async def receive(puppet, count, zero_copy):
    channel, buffer = await puppet.connection.accept_channel(), puppet.m.allocate(SIZE)
    for _ in range(2 + count):
        if zero_copy:
            await channel.receive_into(buffer)
        else:
            await channel.receive()


def ours(lab, count, zero_copy):
    a, b = pair(lab.a, lab.b, "192.0.2.2", rails=["vlan=100"], rdma="require")
    b.job.send(("apply", (receive, count, zero_copy), {}))
    speed = a.apply(send, count, zero_copy)
    lab.kill_jobs()
    return speed


def run(options):
    count = int(20 * options.seconds) + 5
    contestants = {
        # The better of polling and sleeping, which perftest reports in MiB/s.
        "ib_send_bw": lambda: (
            1.048576
            * max(
                perftest(lab, "ib_send_bw", f"-s {SIZE} -n {count} {how}", 3) for how in ("", "-e")
            )
        ),
        "ib_write_bw": lambda: 1.048576 * perftest(lab, "ib_write_bw", f"-s {SIZE} -n {count}", 3),
        "send and receive": lambda: ours(lab, count, False),
        "send_from and receive_into": lambda: ours(lab, count, True),
    }
    with open_lab([__name__]) as lab:
        lab.fabric("vlans")
        rounds = [[measure() for measure in contestants.values()] for _ in range(options.repeat)]
    speeds = list(zip(contestants, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for name, speed in speeds[2:]:
        for tool, theirs in speeds[:2]:
            yield ratio(f"4 MiB messages on one rail, {name}", speed, tool, theirs, "MB/s", 0.8)
