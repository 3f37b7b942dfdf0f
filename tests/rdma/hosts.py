"""Two network namespaces whose cards from eth1 on have RDMA devices on the stand-in."""

from contextlib import contextmanager

from ..namespaces import SUBNETS, two_hosts


@contextmanager
def hosts_with_cards(fabric, *, count=2, infiniband=False, sanitize=False, **options):
    with two_hosts(1 + count) as hosts:
        for number, (name, host) in enumerate(zip("ab", hosts, strict=True), 1):
            host.env = fabric.environment(name, sanitize=sanitize)
            host.cards = [
                fabric.add_card(name, f"mlx5_{n}", **options) for n in range(1, 1 + count)
            ]
            for n, card in enumerate(host.cards, 1):
                if infiniband:
                    gid, lid = f"fe80::2:c903:{n}:{number}", 10 * n + number
                    card.port.make_infiniband(
                        gid, lid=lid, pkeys=(0xFFFF, 0x8012)[:: 3 - 2 * number]
                    )
                else:
                    index = int(host.sh(f"cat /sys/class/net/eth{n}/ifindex"))
                    card.port.add_address(f"{SUBNETS[n]}.{number}", ifindex=index, network=n)
        yield hosts
