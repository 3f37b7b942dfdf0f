"""A cable with delay between two network namespaces, for kernels that have no netem."""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000
_MTU = 60_000  # so that Python has few packets to carry


class Cable:
    def __init__(self, taps, delay):
        self.delay, self.is_open = delay, True
        self._other_end = dict(zip(taps, reversed(taps), strict=True))

    def carry(self):
        packets = deque()
        while self.is_open:
            wait = max(packets[0][0] - time.monotonic(), 0) if packets else 0.1
            for tap in select.select(self._other_end, [], [], wait)[0]:
                packet = os.read(tap, 1 << 16)
                packets.append((time.monotonic() + self.delay, self._other_end[tap], packet))
            while packets and packets[0][0] <= time.monotonic():
                _, tap, packet = packets.popleft()
                try:
                    os.write(tap, packet)
                except OSError:  # that card is down
                    pass


@contextmanager
def delayed_cable(hosts, card, subnet, delay):
    """Give each host that card, at .1 and .2 of the subnet. `delay` is one way, and may change."""
    with ExitStack() as stack:
        taps = []
        for number, host in enumerate(hosts, 1):
            taps.append(tap := os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, tap)
            name = f"msgr{os.getpid()}-{number}"
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name.encode(), _IFF_TAP | _IFF_NO_PI))
            subprocess.run(["ip", "link", "set", name, "netns", host.name], check=True)
            host.sh(f"""ip link set {name} name {card} mtu {_MTU}
                ip addr add {subnet}.{number}/24 dev {card}; ip link set {card} up""")
        cable = Cable(taps, delay)
        thread = threading.Thread(target=cable.carry)
        thread.start()
        try:
            yield cable
        finally:
            cable.is_open = False
            thread.join()
