import math
import os
import re
import traceback
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import messenger
from messenger import ConfigError
from messenger._config.settings import PARSERS, Options, Settings, resolve
from messenger._config.sources import load

SECRET = "correct-horse-battery-staple"
CLUSTER = """\
rdma = "off"
window = "4MiB"
heartbeat = "500ms"
encrypt = false

[messenger."osd.0"]
window = "1MiB"

[messenger."osd.*"]
window = "2MiB"
rails = ["vlan=100", "vlan=200"]
listen = "0.0.0.0:6800"
"""


@pytest.fixture
def write(tmp_path):
    def write(content, name="cluster.toml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def test_every_setting_is_typed_parsed_and_documented_with_its_default():
    names = {field.name for field in fields(Settings)} | {"secret_file"}
    assert names == set(PARSERS) == set(Options.__annotations__)
    manual = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", manual, re.MULTILINE))
    assert set(rows) == names
    literal = {key: text.strip("`") for key, text in rows.items() if text.startswith("`")}
    files = "secret_file", "certificate_file", "key_file", "ca_file", "crl_file"
    assert names - set(literal) == {"listen", "rails", "secret", "status_dir", *files}
    assert resolve(literal) == Settings()


@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        ("window", " 16 mib ", 16 << 20),
        ("window", "1.5KiB", 1536),
        ("window", "16MB", 16_000_000),
        ("window", 1e6, 1_000_000),
        ("heartbeat", "500MS", 0.5),
        ("heartbeat", "2min", 120),
        ("spin", "50\N{MICRO SIGN}s", 50e-6),
        ("spin", 1e-05, 1e-05),
        ("spin", 0, 0),
        ("reconnect_timeout", 0, 0),
        ("reconnect_timeout", math.inf, math.inf),
        ("rdma", "Require", "require"),
        ("insecure", "false", False),
        ("max_depth", "500", 500),
    ],
)
def test_values(key, given, value):
    assert getattr(resolve({key: given}), key) == value


@pytest.mark.parametrize(
    ("key", "given", "says"),
    [
        ("windw", 1, "Did you mean 'window'"),
        ("window", 1023, "least is 1KiB"),
        ("window", "16M", "16MiB"),
        ("window", "1,024", "not a size"),
        ("window", True, "not a size"),
        ("max_depth", 501, "most is 500"),
        ("backlog", "1.000", "whole number"),
        ("heartbeat", 0, "more than 0"),
        ("heartbeat", "1,5s", "not a time"),
        ("heartbeat", math.inf, "too long"),
        ("reconnect_timeout", math.nan, "not a time"),
        ("reconnect_timeout", -1, "0 or more"),
        ("rdma", "required", "Did you mean 'require'"),
        ("insecure", "maybe", "true or false"),
        ("rails", 100, "vlan=100"),
        ("secret", b"", "empty"),
        ("secret", "", "empty"),
        ("secret", [], "empty"),
        ("secret", [SECRET, "short"], "16 bytes"),
        ("secret", 5, "bytes or text"),
        ("secret_file", "", "empty"),
        ("secret_file", [], "empty"),
    ],
)
def test_a_bad_value_is_refused_with_its_cure(key, given, says):
    with pytest.raises(ConfigError, match=says):
        resolve({key: given})


@given(
    st.sampled_from(sorted(PARSERS.keys() - {"secret_file"})),
    st.text() | st.binary() | st.integers() | st.floats() | st.lists(st.text() | st.none()),
)
def test_no_value_raises_anything_else(key, value):
    try:
        resolve({key: value})
    except ConfigError as error:
        assert str(error)


def test_one_rail_needs_no_list():
    assert resolve({"rails": "vlan=100"}) == resolve({"rails": ["vlan=100"]}) != Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n", " \n\n"])
def test_a_secret_file_gives_the_key_of_its_text(write, encoding, end):
    path = write((SECRET + end).encode(encoding), "key")
    assert resolve({"secret_file": path}).secret == (SECRET.encode(),)
    assert resolve({"secret": [SECRET, path.read_bytes()]}).secret == (SECRET.encode(),) * 2


@given(st.binary(min_size=15, max_size=40), st.binary(min_size=1, max_size=1))
def test_any_16_random_bytes_are_a_secret_with_or_without_a_newline(middle, last):
    secret = b"\x80" + middle[1:] + last
    assert resolve({"secret": secret}) == resolve({"secret": secret + b"\r\n"})


def test_no_error_or_repr_shows_a_secret(write, monkeypatch):
    assert SECRET not in repr(load("a", None, {"secret": SECRET}))
    key = "0123456789abcdef" * 4
    for config, options in [
        (None, {"secret": [SECRET, SECRET[:15]]}),
        (None, {"secrte": SECRET}),
        (None, {"secret": SECRET + "\ud800"}),
        (None, {"secret_file": SECRET.encode()}),
        (None, {"secret_file": key}),
        (write(f'secret = "{SECRET}', "a"), {}),
        (write(f"secret = {{ a = '{SECRET}' }}", "b"), {}),
        (write(SECRET.encode() + b"\xff", "c"), {}),
        (write(key, "d"), {}),
    ]:
        with pytest.raises(ConfigError) as caught:
            load("a", config, options)
        text = "".join(traceback.format_exception(caught.value))
        assert SECRET[:15] not in text
        assert key not in text


def test_one_file_serves_a_cluster(write):
    mon, first, second = (load(n, write(CLUSTER), {}) for n in ("mon.a", "osd.0", "osd.1"))
    assert [each.settings.window >> 20 for each in (mon, first, second)] == [4, 1, 2]
    assert (len(mon.settings.rails), len(first.settings.rails)) == (0, 2)
    assert first.sources["window"] == '[messenger."osd.0"]'


def test_arguments_override_variables_which_override_the_file(write, monkeypatch):
    monkeypatch.setenv("MESSENGER_CONFIG", str(write(CLUSTER)))
    monkeypatch.setenv("MESSENGER_WINDOW", "8MiB")
    monkeypatch.setenv("MESSENGER_HEARTBEAT", "3s")
    monkeypatch.setenv("MESSENGER_RDMA", "")
    settings = load("osd.0", None, {"heartbeat": 7, "listen": None, "rails": None}).settings
    assert (settings.rdma, settings.window, settings.heartbeat) == ("off", 8 << 20, 7)
    assert (settings.listen, len(settings.rails)) == (None, 2)
    assert resolve({}) == Settings()


def test_a_secret_replaces_a_secret_file_from_below(write, monkeypatch):
    config = write('secret_file = ["new", "old"]')
    assert load("a", config, {"secret": SECRET}).settings.secret == (SECRET.encode(),)
    paths = write("n" * 16, "new"), write("o" * 16, "old")
    assert load("a", config, {"secret": None}).settings.secret == (b"n" * 16, b"o" * 16)
    monkeypatch.setenv("MESSENGER_SECRET_FILE", os.pathsep.join(map(str, reversed(paths))))
    assert load("a", config, {}).settings.secret == (b"o" * 16, b"n" * 16)
    monkeypatch.setenv("MESSENGER_SECRET", "")
    with pytest.raises(ConfigError, match="MESSENGER_SECRET: a secret is empty"):
        load("a", config, {})


def test_an_unknown_variable_is_a_warning(monkeypatch, caplog):
    monkeypatch.delenv("MESSENGER_STATUS_DIR", raising=False)
    monkeypatch.setenv("MESSENGER_WINDWO", SECRET)
    assert load("a", None, {}).settings == Settings()
    assert re.search("MESSENGER_WINDWO.*Did you mean 'MESSENGER_WINDOW'", caplog.text)
    assert SECRET not in caplog.text


def service_variables(service, ip):
    """What a Service with three ports gives a pod, and a Docker link gives a container."""
    name, host = service.upper().replace("-", "_"), f"[{ip}]" if ":" in ip else ip
    found = {"SERVICE_HOST": ip, "SERVICE_PORT": "6800", "PORT": f"tcp://{host}:6800"}
    for label, port, protocol in ("DATA", 6800, "tcp"), ("ROCE_V2", 4791, "udp"), ("S1", 9, "sctp"):
        stem, url = f"PORT_{port}_{protocol.upper()}", f"{protocol}://{host}:{port}"
        found |= {f"SERVICE_PORT_{label}": str(port), f"{stem}_ADDR": ip, f"{stem}_PROTO": protocol}
        for end in "", "_START", "_END":
            found |= {stem + end: url, f"{stem}_PORT{end}": str(port)}
    found |= {"NAME": f"/web/{service}", "ENV_LANG": "C", "ENV_MESSENGER_WINDOW": "1MiB"}
    return {f"{name}_{key}": value for key, value in found.items()}


@pytest.mark.parametrize("ip", ["192.0.2.1", "2001:db8::a"])
def test_a_service_of_our_name_sets_nothing_and_causes_no_warning(monkeypatch, caplog, ip):
    monkeypatch.setattr("messenger._config.sources._warned", set())
    monkeypatch.delenv("MESSENGER_STATUS_DIR", raising=False)
    # A Service may be named after any setting, or after the start of one.
    words = [key.split("_") for key in (*PARSERS, "config", "0", "env", "service_port")]
    for each in {("messenger", *word[:count]) for word in words for count in range(len(word) + 1)}:
        for variable, value in service_variables("-".join(each), ip).items():
            monkeypatch.setenv(variable, value)
    monkeypatch.setenv("MESSENGER_RDMA", "off")
    assert load("a", None, {}).settings == Settings(rdma="off")
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("MESSENGER_PORT", "6800"),
        ("MESSENGER_LISTEN_PORT", "192.0.2.1:6800"),
        ("MESSENGER_NAME", "osd.0"),
        ("MESSENGER_HOST", "192.0.2.1"),
        ("MESSENGER_ENV_FILE", "/etc/messenger"),
        ("MESSENGER_RDMA_MODE", "off"),
        ("MESSENGER_LISTN", "tcp://192.0.2.1:6800"),
    ],
)
def test_a_mistake_beside_a_service_is_still_a_warning(monkeypatch, caplog, variable, value):
    monkeypatch.setattr("messenger._config.sources._warned", set())
    for name, text in (
        service_variables("messenger-rdma", "192.0.2.1") | {variable: value}
    ).items():
        monkeypatch.setenv(name, text)
    load("a", None, {})
    assert re.findall(r"'(\w+)' is unknown", caplog.text) == [variable]


@pytest.mark.parametrize(
    "saved",
    [
        CLUSTER.encode("utf-8-sig"),
        CLUSTER.replace("\n", "\r\n").encode("utf-16"),
        CLUSTER.replace("\n", "\r"),
        CLUSTER.replace(" = ", "\N{NO-BREAK SPACE}=\t").replace("\n", "  \n "),
        CLUSTER.replace('"off"', '" OFF "').replace("false", "False").replace("MiB", " mib"),
        CLUSTER.replace('"500ms"', "500ms # half").replace('"1MiB"', "1MiB"),
    ],
    ids=["bom", "utf-16", "cr", "spaces", "case", "unquoted"],
)
def test_a_file_as_people_save_it(write, saved):
    assert load("osd.0", write(saved), {}) == load("osd.0", write(CLUSTER), {})


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("windw = 1", "Did you mean 'window'"),
        ('[messenger.other]\nwindow = "1M"', r'\[messenger."other"\]: window=.* is ambiguous'),
        ("[messenger.osd.0]\nbacklog = 1", r'write \[messenger."osd.0"\]'),
        ("[messenger]\nbacklog = 1", "above the first table"),
        ("[mesenger.a]\nbacklog = 1", "Did you mean"),
        ("backlog = 1\nBacklog = 2", "set twice"),
        ("\nbacklog = 1,000", "line 2"),
        (f'secret = "{SECRET}"\nsecret_file = "key"', "both set"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(write, text, says):
    with pytest.raises(ConfigError, match=f"cluster.toml: .*{says}"):
        load("a", write(text), {})


async def test_secrets_rotate_through_a_file(write):
    write("n" * 16 + "\n", "new"), write(SECRET + "\r\n", "old")
    config = write('secret_file = ["new", "old"]\n[messenger.osd]\nlisten = "127.0.0.1:0"')
    async with messenger.open_messenger("osd", config=config) as server:
        for secret in SECRET, b"n" * 16:
            async with messenger.open_messenger("client", secret=secret) as client:
                assert (await client.connect(server.address)).statistics().encrypted
