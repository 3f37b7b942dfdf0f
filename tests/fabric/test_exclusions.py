"""Selectors that begin with `^`."""

from dataclasses import replace

import pytest
import trio

from messenger._config.sources import load
from messenger._errors import ConfigError
from messenger.fabric.offer import check_selectors
from messenger.fabric.pairing import rank
from messenger.fabric.plan import make_plan
from messenger.fabric.selectors import parse_rails
from messenger.testing import Fabric

from .hosts import cards, host, infiniband, ipoib, nic, offer, roce
from .test_offer import LAPTOP, netdevs, warnings

BIG = host(
    nic("eno1", "192.0.2.1/24"),
    roce("mlx5_0", nic("eth0", "10.0.0.1/24")),
    roce("mlx5_0", nic("eth2", "10.0.2.1/24"), port=2),
    roce("mlx5_1", nic("eth1"), nic("eth1.5", "10.0.1.1/24")),
    roce("mlx5_10", nic("eth10", "10.0.10.1/24")),
)
ALL = "eth0 eth2 eth1.5 eth10"


@pytest.mark.parametrize(
    ("rails", "rdma", "tcp", "codes"),
    [
        ("^mlx5_0", "eth1.5 eth10", "eth1.5 eth10 eno1", ""),
        ("^mlx5_0:2", "eth0 eth1.5 eth10", "eth0 eth1.5 eth10 eno1", ""),
        ("^mlx5_1", "eth0 eth2", "eth0 eth2 eno1", "wide_exclusion"),
        ("^=mlx5_1", "eth0 eth2 eth10", "eth0 eth2 eth10 eno1", ""),
        ("^=mlx5_0,mlx5_1", "eth10", "eth10 eno1", ""),
        ("^port=1", "eth2", "eth2 eno1", ""),
        ("^=eth1", "eth0 eth2 eth10", "eth0 eth2 eth10 eno1", ""),
        ("^en", ALL, ALL, ""),
        ("^vlan=none", "eth1.5", "eth1.5", ""),
        ("^10.0.0.0/22", "eth10", "eth10 eno1", ""),
        ("^10.0.10.1", "eth0 eth2 eth1.5", "eth0 eth2 eth1.5 eno1", ""),
        ("^tcp", ALL, "", ""),
        ("^rdma", "", f"{ALL} eno1", ""),
        ("^gid_index=0", ALL, f"{ALL} eno1", ""),
        ("10.0.0.0/22; ^mlx5_0:1", "eth2 eth1.5", "eth2 eth1.5", ""),
        ("mlx5_1,mlx5_10; ^mlx5_10", "eth1.5", "eth1.5", ""),
        # One list serves hosts that differ.
        ("^mlx5_7,mlx5_bond_0,docker,mlx5_0:3", ALL, f"{ALL} eno1", "nothing_excluded " * 4),
        ("^=mlx5,^vlan=9", ALL, f"{ALL} eno1", "nothing_excluded " * 2),
    ],
)
def test_what_is_left(rails, rdma, tcp, codes):
    made = offer(BIG, rails)
    assert (netdevs(made, "rdma"), netdevs(made, "tcp")) == (rdma.split(), tcp.split())
    assert warnings(BIG, rails) == codes.split()


def test_exclusions_alone_leave_the_choice_automatic():
    made = offer(BIG, "^mlx5_0", bound="10.0.10.1")
    assert made.endpoints == offer(BIG, bound="10.0.10.1").endpoints


def test_a_query_and_the_configuration_exclude_from_each_other():
    for configured, query in ("^mlx5_0:1", "mlx5_0"), ("mlx5_0", "^mlx5_0:1"):
        assert netdevs(offer(BIG, configured, narrow=parse_rails([query])), "rdma") == ["eth2"]


def test_settings_beside_an_exclusion_go_to_the_other_cards():
    made = offer(BIG, "^mlx5_1,dscp=26")
    assert {(end.device, end.traffic_class) for end in made.endpoints} == {
        ("mlx5_0", 104),
        (None, 104),
    }


@pytest.mark.parametrize(
    ("rails", "left"),
    [("^ib0", [0xFFFF]), ("^ib0.8001", [0xFFFF, 0x8002, 0xFFFF]), ("^family=6", None)],
)
def test_on_infiniband(rails, left):
    inventory = host(
        infiniband("rdma0", 1, 0xFFFF, 0x8001, 0x8002),
        infiniband("rdma1", 2, 0xFFFF),
        ipoib("ib0", 1, "10.0.0.1/24", pkey=0xFFFF),
        ipoib("ib0.8001", 1, "10.1.0.1/24", pkey=0x8001, parent="ib0"),
    )
    pkeys = [end.pkey for end in offer(inventory, rails).endpoints if end.on_port]
    assert pkeys == (left or [0xFFFF, 0x8001, 0x8002, 0xFFFF])


@pytest.mark.parametrize(
    ("rails", "rdma", "advice"),
    [
        ("^mxl5_1", "prefer", "Did you mean 'mlx5_1'"),
        ("^=MLX5_0:1", "prefer", "Did you mean 'mlx5_0'"),
        ("^mlx5", "prefer", r"(?s)'\^mlx5' leaves no GID row.*rdma='off'.*mlx5_10:1#1"),
        ("^family=4", "prefer", "leaves no GID row"),
        ("vlan=5; ^mlx5_1", "prefer", "leaves no GID row"),
        ("^rdma", "require", "leaves no GID row"),
        ("^e", "off", "leaves no address"),
        ("^rdma,tcp", "prefer", "leaves no address"),
    ],
)
def test_a_misspelt_name_or_nothing_left_is_an_error(rails, rdma, advice):
    with pytest.raises(ConfigError, match=advice):
        check_selectors(BIG, parse_rails([rails]), rdma=rdma)


def test_a_host_whose_other_card_is_down_or_that_has_none_still_opens():
    first, second = cards("10.0.0.1/24", "10.0.1.1/24").ports
    down = host(first, replace(second, active=False, gids=()), nic("eth0", "10.0.0.1/24"))
    assert warnings(down, "^rdma0") == []
    assert warnings(LAPTOP, "^mlx5_2") == ["nothing_excluded"]


@pytest.mark.parametrize(
    ("rails", "remedy"), [("^mlx5_7", ""), ("^mlx_1", "Did you mean 'mlx5_1'?")]
)
def test_another_card_is_never_suggested_for_an_absent_one(rails, remedy):
    assert [each.remedy for each in check_selectors(BIG, parse_rails([rails]), rdma="prefer")] == [
        remedy
    ]


def test_the_plan_and_the_peer_name_what_was_excluded():
    rejected = make_plan(BIG, parse_rails(["^=mlx5_1"])).rejected
    assert {end.device for end, why in rejected if why.code == "excluded"} == {"mlx5_1"}
    ours, theirs = offer(cards("10.0.0.1/24", "fd00::1/64"), "^rdma0"), offer(cards("10.0.0.2/24"))
    assert "should use rdma0" in rank(ours, theirs).reason.remedy


def test_a_variable_and_a_file_can_exclude(monkeypatch, tmp_path):
    (tmp_path / "m.toml").write_text('insecure = true\nrails = ["^=mlx5_0,mlx5_5"]')
    assert load("a", tmp_path / "m.toml", {}).settings.rails == parse_rails(["^=mlx5_0; ^=mlx5_5"])
    monkeypatch.setenv("MESSENGER_RAILS", "^mlx5_2")
    assert load("a", tmp_path / "m.toml", {}).settings.rails == parse_rails(["^mlx5_2"])


def test_a_connection_keeps_off_the_cards_that_either_end_excludes():
    fabric = Fabric(networks=["tcp", "rdma", "rdma", "rdma"])
    a, b = fabric.host("a"), fabric.host("b")

    async def main():
        async with (
            b.open_messenger("b", listen="0.0.0.0:1", rails=f"^{b.cards[1].device}"),
            a.open_messenger("a") as here,
        ):
            connection = await here.connect(f"msgr://b:1?^={a.cards[2].device}")
            await trio.sleep(60)
            return {(r.transport, r.netdev) for r in connection.statistics().rails if r.rtt}

    first, last = a.cards[0].name, a.cards[3].name
    assert fabric.run(main) == {("tcp", first), ("tcp", last), ("rdma", last)}
