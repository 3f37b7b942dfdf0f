"""Several listening addresses, and the one that is advertised."""

import socket

import pytest
import trio

import messenger
from messenger._config.settings import resolve

from .support import active, rails, simulated, transfer


async def test_each_address_accepts():
    listen = ["127.0.0.1:0", "127.0.0.2:0"]
    async with (
        messenger.open_messenger("b", listen=listen) as b,
        messenger.open_messenger("a") as a,
    ):
        assert [each.partition(":")[0] for each in b.addresses] == ["127.0.0.1", "127.0.0.2"]
        assert (b.address, a.address, a.addresses) == (b.addresses[0], None, ())
        for address in b.addresses:
            x = await (await a.connect(address)).open_channel("x")
            await transfer(x, await (await b.accept()).accept_channel(), [address])


@simulated
async def test_each_address_offers_its_own_card(fabric):
    listen = [f"{card.address}:1" for card in fabric.host("b").cards[1:]]
    async with (
        fabric.host("b").open_messenger("b", listen=listen) as b,
        fabric.host("a").open_messenger("a") as a,
    ):
        for address, netdev in zip(b.addresses, ["eth1", "eth2"], strict=True):
            connection = await a.connect(address)
            await active(connection, "rdma", 1)
            for card in fabric.host("a").cards:
                card.reset()
            await trio.sleep(5)
            assert [rail.netdev for rail in rails(connection, state="active")] == [netdev]


async def test_if_one_address_fails_none_stays_bound():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(messenger.ConfigError, match=f"cannot listen on 127.0.0.1:{port}"):
            listen = [f"127.0.0.2:{port}", f"127.0.0.1:{port}"]
            async with messenger.open_messenger("b", listen=listen):
                pass
        socket.create_server(("127.0.0.2", port)).close()


@simulated
async def test_any_address_beyond_loopback_needs_a_secret(fabric):
    with pytest.raises(messenger.ConfigError, match=r"listening on 0\.0\.0\.0:2"):
        listen = ["127.0.0.1:1", "0.0.0.0:2"]
        async with fabric.host("a").open_messenger("a", listen=listen, insecure=False):
            pass


@pytest.mark.parametrize(
    ("advertise", "expected"),
    [
        ("gateway.example:7000", "gateway.example:7000"),
        ("[2001:db8::1]:0", "[2001:db8::1]:6800"),
        ("msgr://192.0.2.1:0?vlan=100", "msgr://192.0.2.1:6800?vlan=100"),
    ],
)
@simulated
async def test_the_advertised_address_is_the_one_to_give_peers(fabric, advertise, expected):
    async with fabric.host("b").open_messenger("b", listen="*:6800", advertise=advertise) as b:
        assert (b.address, b.addresses) == (expected, ("0.0.0.0:6800",))


@pytest.mark.parametrize("advertise", ["0.0.0.0:1", ":1", "[::]:1"])
def test_a_wildcard_cannot_be_advertised(advertise):
    with pytest.raises(messenger.ConfigError, match="no address that a peer can dial"):
        resolve({"advertise": advertise})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:1,b:2", ["a:1", "b:2"]),
        (" a:1 ; [::1]:2 ", ["a:1", "[::1]:2"]),
        ("a:1, b:2,", ["a:1", "b:2"]),
        ("a:1 b:2", ["a:1", "b:2"]),
        ("msgr://a:1?vlan=1,roce=2;mlx5_0:1", ["msgr://a:1?roce=2,vlan=1;mlx5_0:1"]),
        ("a:1?vlan=1; msgr://b:2?vlan=2", ["msgr://a:1?vlan=1", "msgr://b:2?vlan=2"]),
    ],
)
def test_one_text_may_hold_several_addresses(text, expected):
    assert resolve({"listen": text}).listen == resolve({"listen": expected}).listen
