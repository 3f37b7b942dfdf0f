"""Find a planted bug in a toy replication protocol, and shrink it to a short story.

A primary answers a write once its backup has it. If the backup restarts, the primary reconnects
and sends its log again. The bug: it sends only the writes that were not yet confirmed, though a
backup that has restarted holds none of them. Run with --fixed to see the search come up empty.
"""

import logging
import sys

import trio
from hypothesis import Phase, given, settings

import messenger
from messenger.testing import Fabric, strategies

WRITES = 5
FIXED = "--fixed" in sys.argv


async def backup(host, copy):
    while True:  # each turn is one life of the host
        async with host.open_messenger("backup", listen="0.0.0.0:6800") as m:
            channel = await (await m.accept()).accept_channel()
            copy.clear()
            async for key, value in channel:
                copy[key] = value
                await channel.send("stored")
            return


async def primary(host, log):
    confirmed = 0
    async with host.open_messenger("primary") as m:
        while confirmed < WRITES:
            try:
                channel = await (await m.connect("backup:6800")).open_channel("log")
                for entry in log[0 if FIXED else confirmed :]:
                    await trio.sleep(0.1)
                    await channel.send(entry)
                    await channel.receive()
                    confirmed = entry[0] + 1
            except (messenger.ConnectError, messenger.ConnectionLost):
                await trio.sleep(0.1)


KINDS = ["reset", "cut", "blackhole", "restart"]


@settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate, Phase.shrink])
@given(strategies.fault_schedules(["backup"], seconds=1, kinds=KINDS, max_faults=4))
def test_the_backup_holds_every_confirmed_write(faults):
    fabric, log, copy = Fabric(), [(n, f"value {n}") for n in range(WRITES)], {}

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(backup, fabric.host("backup"), copy)
            nursery.start_soon(fabric.play, faults)
            await primary(fabric.host("primary"), log)
            nursery.cancel_scope.cancel()

    fabric.run(main)
    assert copy == dict(log), f"the backup holds only {sorted(copy)}"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    try:
        test_the_backup_holds_every_confirmed_write()
    except AssertionError as error:
        print(f"Found a bug: {error}", *error.__notes__, sep="\n")
        sys.exit(1)
    print("No bug found.")
