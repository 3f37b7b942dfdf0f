"""Lists of hosts as people keep them."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger import ConfigError
from messenger.cli.hostlist import Target, fold, is_one_address, read_targets

THREE = ["gpu01:6800", "gpu02:6800", "gpu03:6800"]


def read(content, port=6800):
    Path("hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_targets([], ["hosts"], port)


def addresses(targets):
    return [target.address for target in targets]


@pytest.mark.parametrize(
    "content",
    [
        "gpu01\ngpu02\ngpu03",
        "# rack 1\n\ngpu01  # new\r\n\tgpu02:6800\r\n#gpu09\rgpu03\n\n",
        "gpu01\r\ngpu02\r\ngpu03\r\n".encode("utf-16"),
        "gpu01\ngpu02\n".encode("utf-8-sig") + "gpu03\n".encode("utf-8-sig"),
        "gpu01, gpu02;gpu03,\n",
        "gpu01 gpu02\N{NO-BREAK SPACE}gpu03\N{ZERO WIDTH SPACE}",
        "gpu01\ngpu01\ngpu02\nGPU01:6800\ngpu03\n",
        "gpu01 slots=8\ngpu02 slots = 8 max_slots=16\nroot@gpu03 port=2222\n",
        "gpu01:8\ngpu02:8\ngpu03:128 binding=user:0,2\n",
        "gpu[01-03]",
        "gpu[01,02],gpu[03]:6800",
        "gpu0[1-3]:6800",
        "; hosts\n[a]\ngpu[01:02] ansible_port=22 motd='a b' ; old\n[b]\ngpu03:2222\ngpu01\n"
        "[all:vars]\nntp=ntp1\n[c:children]\na\nb\n",
        "gpu01:2222 ; in no group\n[a]\ngpu02:2222\ngpu03\n",
        '"Host name"\r\n"gpu01"\r\n"gpu02"\r\n""\r\n"gpu03"\r\n',
        "sep=;\nHost;;\ngpu01;;\ngpu02;;\n;;\ngpu03;;\n",
        ";IP Address\n;gpu01\n;gpu02\n;gpu03\n",
        "hostname\ngpu01\ngpu02\nhostname\ngpu03\n",
    ],
)
def test_each_form_gives_the_same_hosts(content):
    assert addresses(read(content)) == THREE


def test_a_host_with_another_name_is_dialled_once_by_its_address():
    hosts = """127.0.0.1 localhost\n127.0.1.1 me\n::1 localhost ip6-loopback\nff02::1 ip6-allnodes
        192.0.2.1\tgpu01.example gpu01\n2001:db8::2 gpu02"""
    assert read(hosts) == [
        Target("gpu01.example", "192.0.2.1:6800"),
        Target("gpu02", "[2001:db8::2]:6800"),
    ]
    inventory = '[mons]\ngpu01\n[osds]\ngpu01 ansible_host="192.0.2.1"\n[rgws]\ngpu01\n'
    assert read(inventory) == [Target("gpu01", "192.0.2.1:6800")]
    both = read("192.0.2.1 gpu01\n2001:db8::1 gpu01")
    assert [target.name for target in both] == addresses(both)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("192.0.2.1 192.0.2.2:6801", "192.0.2.1:6800 192.0.2.2:6801"),
        ("[::1]\n[2001:db8::1]:6801", "[::1]:6800 [2001:db8::1]:6801"),
        ("192.0.2.[9-10]", "192.0.2.9:6800 192.0.2.10:6800"),
        ("r[1-2]n[08-09]-ib", "r1n08-ib:6800 r1n09-ib:6800 r2n08-ib:6800 r2n09-ib:6800"),
        ("n[1:5:2]", "n1:6800 n3:6800 n5:6800"),
        ("a:[6801-6802]", "a:6801 a:6802"),
        ("msgr://a:80?roce=2,mlx5_0, msgr://b", "msgr://a:80?roce=2,mlx5_0 msgr://b:6800"),
        ("msgr://n[1-2]?vlan=7", "msgr://n1:6800?vlan=7 msgr://n2:6800?vlan=7"),
    ],
)
def test_addresses_and_ranges(content, expected):
    assert addresses(read(content)) == expected.split()


def test_a_range_may_outgrow_its_padding_as_slurm_s_do():
    assert addresses(read("n[08-101]")) == [f"n{number:02}:6800" for number in range(8, 102)]


def test_a_guess_is_told(caplog):
    read("server\ngpu01:8\ngpu02:8")
    heading, count = caplog.messages
    assert "line 1: 'server' is taken for a heading" in heading
    assert "line 2: the :8 of 'gpu01:8' is taken for a count of processes" in count


@pytest.mark.parametrize(
    ("content", "port", "says"),
    [
        ("a:6800\nb\n", None, "hosts, line 2: 'b' has no port. Write b:PORT, or give --port"),
        ("a:8", None, "line 1: the :8 of 'a:8' may be a count of processes"),
        ("a\n\nb 6800", 1, "line 3: '6800' is not a host. Write HOST:PORT"),
        ("Our cluster\n\nHost\na", 1, "line 3: 'Host' may be a heading, or a host"),
        ("all:\n  hosts:\n    a:", 1, "line 1: it is YAML or JSON"),
        ("# ours\n---\n- a", 1, "line 2: it is YAML or JSON"),
        ('["a:6800","b:6800"]', None, "line 1: it is YAML or JSON"),
        ('{"hosts": ["a"]}', 1, "line 1: it is YAML or JSON"),
        ("- a", 1, "'-' is not a host"),
        ("host,rack\na,r1", 1, "line 1: it heads a table of 2 columns"),
        ("192.0.2.1,gpu01", 1, "'gpu01' may be a name of 192.0.2.1, or another host"),
        ("gpu01\t192.0.2.1", 1, "'gpu01' may be a name of 192.0.2.1, or another host"),
        ("a b slots=8", 1, "settings, and 2 hosts"),
        ("192.0.2.300", 1, "is not an IP address"),
        ("a:99999", 1, "from 1 to 65535"),
        ("gpu[16-01]", 1, "bad range, '16-01'"),
        ("db-[a:f]", 1, "bad range, 'a:f'"),
        ("gpu[1-004]", 1, "padding"),
        ("gpu[1-4", 1, "line 1: 'gpu[1-4' is not a host"),
        ("gpu[1-4]!gpu2", 1, "line 1: 'gpu1!gpu2' is not a host"),
        ("a\x1b[2J", 1, "line 1: 'a\\x1b[2J' is not a host"),
        ("n[1-999999999999]", 1, "over 10,000 hosts"),
        ("a[1-999]b[1-999]c[1-999]", 1, "over 10,000 hosts"),
        ("# none\n", 1, "hosts names no host"),
        ("a\n# caf\xe9".encode("latin-1"), 1, "Save it as UTF-8"),
        ("a\n".encode("utf-16-le"), 1, "Save it as UTF-8"),
    ],
)
def test_a_mistake_names_its_line_and_cure(content, port, says):
    with pytest.raises(ConfigError) as caught:
        read(content, port)
    assert says in str(caught.value)


def test_a_file_without_end_is_refused():
    with pytest.raises(ConfigError, match="over 4 MiB"):
        read_targets(["/dev/zero"], [], 1)


def test_an_argument_is_a_file_or_hosts():
    Path("more").write_text("gpu03")
    assert addresses(read_targets(["gpu01,gpu02 gpu01", "more"], [], 6800)) == THREE
    assert not any(map(is_one_address, ["more", "-", "a:1,b:1", "a[1]:1"]))
    for whole in "a:1", "[::1]:1", "msgr://a:1?vlan=1, roce=2":
        assert is_one_address(whole) and addresses(read_targets([whole], [], None)) == [whole]
    with pytest.raises(ConfigError, match="'' is not a host"):
        read_targets([""], [], 1)


def test_a_missing_file_is_not_taken_for_a_host():
    with pytest.raises(ConfigError, match=r"cannot read hosts\.txt: No such file"):
        read_targets(["hosts.txt"], [], 1)


PASSPHRASE = "correct-horse-battery-staple"


@pytest.mark.parametrize(
    ("name", "mode", "secret"),
    [("k", 0o644, "5a" * 32), ("k", 0o600, PASSPHRASE), ("old.key", 0o644, PASSPHRASE)],
)
@pytest.mark.parametrize("port", [None, 1])
def test_a_secret_s_file_is_neither_shown_nor_looked_up(name, mode, secret, port):
    """`--secret-file *.key` makes an argument of the second."""
    Path(name).touch(mode)
    Path(name).write_text(secret + "\n")
    with pytest.raises(ConfigError, match="--secret-file") as caught:
        read_targets([name], [], port)
    assert secret[:8] not in str(caught.value)


def test_a_private_list_of_hosts_is_read():
    Path("hosts").touch(0o600)
    assert addresses(read("gpu01.cluster.example")) == ["gpu01.cluster.example:6800"]
    Path("hosts").write_text("gpu01:6800\ngpu02:6800\ngpu03:6800\n")
    assert addresses(read_targets(["hosts"], [], None)) == THREE


def test_closed_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(ConfigError, match="standard input is closed"):
        read_targets(["-"], [], 1)


def test_standard_input(start):
    process = start("doctor - --rdma off --json", stdin=subprocess.PIPE)
    _, errors = process.communicate("127.0.0.1:6800\noops\n")
    assert process.returncode == 2 and "standard input, line 2" in errors


@given(st.text("ab019.:,;-[]=?#@'\" \n/%!", max_size=24))
def test_any_text_is_read_or_refused(text):
    try:
        assert read(text)
    except ConfigError as error:
        assert str(error).startswith("hosts")


HOSTS = ["gpu9", "gpu09", "gpu10", "gpu11", "r1n1", "r2n1", "192.0.2.1", "192.0.2.2", "[::1]"]


@given(st.sets(st.sampled_from([f"{host}:{port}" for host in HOSTS for port in (6800, 6801)])))
def test_folded_names_can_be_given_again(names):
    assert set(addresses(read_targets(list(fold(names)), [], None))) == names
