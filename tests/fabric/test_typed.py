"""Selectors and addresses, as people type them."""

import pytest

from messenger._errors import ConfigError
from messenger.fabric.address import is_loopback, parse_address
from messenger.fabric.selectors import parse_rails


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("vlan=100 roce=2", "vlan=100,roce=2"),
        ("\u201cvlan=100\u201d\r\n", "vlan=100"),
        ("vlan=0100", "vlan=100"),
        ("VLAN=None", "vlan=none"),
        ("vlan=100; vlan=200", "vlan=100 vlan=200"),
        ("roce=RoCE v2", "roce=2"),
        ("roce=RoCEv1", "roce=1"),
        ("gid-index=3", "gid_index=3"),
        ("family=IPv6", "family=6"),
        ("family=inet", "family=4"),
        ("device=mlx5_0:2", "device=mlx5_0,port=2"),
        ("=mlx5_0:1,mlx5_1", "device=mlx5_0,port=1 mlx5_1"),
        ("mlx5_0,mlx5_1,roce=2", "mlx5_0,roce=2 mlx5_1,roce=2"),
        ("eth0.100@eth0:", "eth0.100"),
        ("192.0.2.7/24", "subnet=192.0.2.0/24"),
        ("subnet=192.0.2.0/255.255.255.0", "subnet=192.0.2.0/24"),
        ("::ffff:192.0.2.0/120", "subnet=192.0.2.0/24"),
        ("2001:DB8::/32", "subnet=2001:db8::/32"),
        ("192.0.2.1", "gid=192.0.2.1"),
        ("[2001:db8::1]", "gid=2001:db8::1"),
        ("fe80::1%eth0", "netdev=eth0,gid=fe80::1"),
        ("00000000000000000000ffffc0000201", "gid=192.0.2.1"),
        ("GID[  3]:\t\t::ffff:192.0.2.1, RoCE v2", "gid=192.0.2.1,roce=2"),
        (" GID: 254:128:00:00:00:00:00:00:00:00:00:00:00:00:00:17", "gid=fe80::11"),
        ("gid=32:01:13:184:00:00:00:00:00:00:00:00:00:00:00:01", "gid=2001:db8::1"),
        ("gid=00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01", "gid=192.0.2.1"),
        ("pkey=0x8001,sl=3", "pkey=0x8001,sl=3"),
        ("pkey=FFFF", "pkey=0xffff"),
        ("dscp=AF31,mtu=1024", "mtu=1024,dscp=26"),
        ("dscp=26,traffic_class=106", "dscp=26,traffic_class=106"),
        ("^mlx5_0,mlx5_1:2", "^mlx5_0 ^mlx5_1:2"),
        (" ^ = mlx5_0, mlx5_1:2,", "^=mlx5_0 ^=mlx5_1:2"),
        ("=^mlx5_0", "^=mlx5_0"),
        ("^mlx5_0; mlx5_1", "^mlx5_0 mlx5_1"),
        ("mlx5_0,^=mlx5_0:2,roce=2", "mlx5_0,roce=2 ^=mlx5_0:2"),
        ("^vlan=100,^RoCE v1,^device=mlx5_0", "^vlan=100 ^roce=1 ^device=mlx5_0"),
        ("^192.0.2.7/24,fe80::1%eth0,tcp", "^subnet=192.0.2.0/24 ^gid=fe80::1%eth0 ^transport=tcp"),
    ],
)
def test_selector(typed, meant):
    selectors = parse_rails([typed])
    assert " ".join(map(str, selectors)) == meant
    assert parse_rails(map(str, selectors)) == selectors


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("", "empty"),
        ("gidindex=3", "Did you mean 'gid_index'"),
        ("tos=104", "Did you mean 'traffic_class'"),
        ("vlan=", "no value"),
        ("vlan:100", "write vlan=100"),
        ("vlan=0", "or none"),
        ("vlan=100,200", "vlan=200"),
        ("vlan=100,vlan=200", "two selectors"),
        ("^", "needs something to exclude"),
        ("^=", "needs something to exclude"),
        ("^dscp=26", "is a setting"),
        ("^vlna=100", "Did you mean 'vlan'"),
        ("^^mlx5_0", "not the name"),
        ("!mlx5_0", r"write \^mlx5_0"),
        ("vlan!=100", r"write \^vlan=100"),
        ("mlx5_*", "no wildcards"),
        ("gid_index=-1", "0 to 255"),
        ("mtu=9000", "mtu=4096"),
        ("dscp=106", "traffic_class"),
        ("dscp=1,traffic_class=106", "disagree"),
        ("subnet=192.0.2.0", "192.0.2.0/24"),
        ("transport=tcp,roce=2", "no meaning"),
        (100, "is text"),
    ],
)
def test_bad_selector(typed, advice):
    with pytest.raises(ConfigError, match=advice):
        parse_rails([typed])


@pytest.mark.parametrize(
    ("typed", "meant", "selectors"),
    [
        (" osd-1.example:6800\n", "osd-1.example:6800", []),
        ("[2001:DB8::1]:6800", "[2001:db8::1]:6800", []),
        ("msgr://[fe80::1%25eth0]:1/", "[fe80::1%eth0]:1", []),
        ("MSGR://h:1?vlan=100&roce=2", "h:1", ["vlan=100,roce=2"]),
        ("msgr://h:1/?subnet=10.0.0.0%2F8", "h:1", ["subnet=10.0.0.0/8"]),
        ("msgr://h:1?vlan=1;vlan=2", "h:1", ["vlan=1", "vlan=2"]),
        ("msgr://h:1?^=mlx5_0,mlx5_5&vlan=1", "h:1", ["vlan=1", "^=mlx5_0", "^=mlx5_5"]),
        ("msgr://h:1?%5Emlx5_2", "h:1", ["^mlx5_2"]),
    ],
)
def test_address(typed, meant, selectors):
    address = parse_address(typed)
    assert (str(address), list(map(str, address.selectors))) == (meant, selectors)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("host", "host:PORT"),
        ("2001:db8::1:6800", "brackets"),
        ("[::1]", "no port"),
        ("host:65536", "1 to 65535"),
        ("host:0", "cannot be dialled"),
        (":6800", "no host"),
        ("192.0.2:6800", "not an IP address"),
        ("tcp://host:1", "msgr://host:1"),
        ("msgr://host:1?vlna=1", "'vlan'"),
    ],
)
def test_bad_address(typed, advice):
    with pytest.raises(ConfigError, match=advice):
        parse_address(typed)


@pytest.mark.parametrize("typed", [":0", "*:0", "0.0.0.0:0"])
def test_a_listener_may_leave_host_and_port_open(typed):
    assert str(parse_address(typed, listening=True)) == "0.0.0.0:0"


def test_is_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "192.0.2.1", "localhost"]))
