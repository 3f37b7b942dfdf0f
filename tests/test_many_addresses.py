"""Real hosts with more addresses than an offer holds."""

import pytest

from . import namespaces
from .puppet import pair

pytestmark = [
    pytest.mark.netns,
    pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root"),
]


@pytest.mark.parametrize("crowded", [0, 1], ids=["dialler", "listener"])
def test_the_one_subnet_that_they_share_gets_a_rail_though_it_comes_last(crowded):
    with namespaces.two_hosts(2) as hosts:
        hosts[crowded].sh("""ip addr flush dev eth1
            for n in $(seq 300); do echo addr add 10.1.$((n / 200)).$((n % 200))/32 dev eth1; done |
                ip -batch -""")
        hosts[crowded].sh(f"ip addr add 198.51.100.{crowded + 1}/24 dev eth1")
        for end in pair(*hosts, namespaces.MANAGEMENT):
            rails = end.until("tcp", "active", 2)
            assert {rail.local[:-2] for rail in rails} == {"192.0.2", "198.51.100"}
