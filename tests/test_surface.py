"""What is public stays public, so nothing may become so by accident."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import messenger

PACKAGE = Path(messenger.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"
NAMES = {
    "messenger": """Buffer BufferMismatch Channel ChannelBroken ChannelStatistics CloseTimeout
        ClosedError ConfigError ConnectError Connection ConnectionLost ConnectionStatistics
        DecodeError EncodeError Messenger MessengerError MessengerStatistics Peer PeerRestarted
        ProtocolError RailEvent RailStatistics Reason dispatch open_messenger rpc""",
    "messenger.rpc": """Call CallLost Client RemoteError Service Stream current_call open_client
        serve""",
    "messenger.dispatch": "Dispatcher Policy Sender UnknownPeer message",
    "messenger.metrics": "Collector",
    "messenger.testing": "Card Fabric Fault Host",
    "messenger.testing.strategies": "fault_schedules frames messages",
}
MEMBERS = {
    messenger.Messenger: """accept address allocate connect drain incarnation name rail_events
        restore statistics""",
    messenger.Connection: """accept_channel aclose open_channel peer rail_events statistics
        wait_closed""",
    messenger.Channel: """aclose as_stream flush name priority receive receive_into send send_eof
        send_from statistics""",
    messenger.RailStatistics: """bytes_received bytes_sent device gid_index local mtu netdev port
        rate reason remote roce rtt state step transport vlan""",
}
LAYERS = [
    ["protocols"],
    ["fabric", "transports"],
    [""],
    ["rpc", "dispatch", "testing", "metrics"],
    ["cli"],
]
BENEATH_ALL = {"_errors", "_native", "_bytes", "_verbs"}


def sources():
    return {*PACKAGE.rglob("*.py"), *(PACKAGE / "protocols").glob("*.py")}


@pytest.mark.parametrize("module", NAMES)
def test_the_public_names(module):
    loaded = importlib.import_module(module)
    assert sorted(loaded.__all__) == NAMES[module].split()
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    for name in loaded.__all__:
        value = getattr(loaded, name)
        assert name in manual
        if isinstance(value, type) and issubclass(value, Exception):
            assert issubclass(value, messenger.MessengerError)


@pytest.mark.parametrize("cls", MEMBERS)
def test_the_public_members(cls):
    assert [name for name in dir(cls) if not name.startswith("_")] == MEMBERS[cls].split()


def layer(parts):
    name = parts[0] if parts else ""
    if name in BENEATH_ALL:
        return 0.5
    return next(
        (n for n, names in enumerate(LAYERS) if name in names), 4 if name == "__main__" else 2
    )


def test_imports_point_one_way():
    for path in sources() - {PACKAGE / "__init__.py"}:
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = (*parts[: -node.level], *(node.module or node.names[0].name).split("."))
                assert layer(target) <= layer(parts), f"{path} imports {target}"
        if parts[0] == "protocols":
            impure = r"^\s*(import|from) (trio|socket|select|threading|time|os)\b"
            assert not re.search(impure, path.read_text(), re.MULTILINE), path


def test_troubleshooting_has_every_reason_code_and_no_other():
    source = "".join(path.read_text() for path in sources())
    cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"\w+", "".join(cells))) == set(re.findall(r'Reason\(\s*"(\w+)"', source))
