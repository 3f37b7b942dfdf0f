"""daemons.py ADDRESS NAMESPACE...: a daemon in each, which never accepts a connection.

They are forked, which costs far less than starting each. Each prints its address, logs its
warnings, and runs until its input ends.
"""

import ctypes
import os
import sys

import trio

import messenger


async def daemon(name, address):
    async with messenger.open_messenger(name, listen=address, insecure=True, status=False) as m:
        os.write(1, f"{m.address}\n".encode())
        await trio.lowlevel.wait_readable(0)


def main(address, *namespaces):
    for number, namespace in enumerate(namespaces, 1):
        if not os.fork():
            assert not ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0)
            return trio.run(daemon, f"osd.{number}", address)
    for _ in namespaces:
        os.wait()
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
