"""Two network namespaces whose cards eth1 and eth2 have RDMA devices on the stand-in."""

from contextlib import contextmanager

from ..namespaces import SUBNETS, two_hosts


@contextmanager
def hosts_with_cards(fabric, *, infiniband=False, sanitize=False, **options):
    with two_hosts() as hosts:
        for number, (name, host) in enumerate(zip("ab", hosts, strict=True), 1):
            host.env = fabric.environment(name, sanitize=sanitize)
            host.cards = [fabric.add_card(name, f"mlx5_{n}", **options) for n in (1, 2)]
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
