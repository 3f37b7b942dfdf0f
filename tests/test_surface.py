"""What is public stays public, so nothing may become so by accident."""

import importlib
import re
from pathlib import Path

import pytest

import messenger

from .source import MODULES

DOCS = Path(__file__).parents[1] / "docs"
NAMES = {
    "messenger": """AccessError Buffer BufferMismatch Channel ChannelBroken ChannelStatistics
        CloseTimeout ClosedError ConfigError ConnectError Connection ConnectionLost
        ConnectionStatistics DecodeError EncodeError Messenger MessengerError MessengerStatistics
        Peer PeerRestarted ProtocolError RailEvent RailStatistics Reason Region RemoteRegion
        dispatch open_messenger rpc""",
    "messenger.rpc": """Call CallLost Client Error RemoteError Request Server Service Stream connect
        current_call idempotent metadata open_client serve""",
    "messenger.dispatch": "Deadlock Dispatcher PeerStatus Policy Sender UnknownPeer message",
    "messenger.metrics": "Collector",
    "messenger.testing": "Card Fabric Fault Host Stuck check_determinism",
    "messenger.testing.strategies": "NETWORK_FAULTS fault_schedules frames messages",
    "messenger.testing.stateful": "FabricMachine",
}
PAGES = {
    "messenger": "api.md",
    "messenger.rpc": "rpc.md",
    "messenger.dispatch": "dispatch.md",
    "messenger.metrics": "operating.md",
    "messenger.testing": "testing.md",
    "messenger.testing.strategies": "testing.md",
    "messenger.testing.stateful": "testing.md",
}
MEMBERS = {
    messenger.Messenger: """accept address addresses allocate connect drain incarnation name
        rail_events register restore statistics""",
    messenger.Connection: """accept_channel aclose open_channel peer rail_events share
        statistics wait_closed""",
    messenger.Region: "close size",
    messenger.RemoteRegion: "read size write",
    messenger.Channel: """aclose as_stream flush name priority receive receive_into send send_eof
        send_from statistics""",
    messenger.RailStatistics: """bytes_received bytes_sent device gid_index local mtu netdev port
        rate reason remote roce rtt state step transport vlan""",
}


def is_documented(name, page):
    """Whether the page has that very name as code, and not as part of a longer name or in prose."""
    blocks = re.findall(r"^```.*?^```", page, re.M | re.S)
    spans = re.findall(r"`[^`\n]+`", re.sub(r"^```.*?^```", "", page, flags=re.M | re.S))
    return name in re.findall(r"\w+", " ".join(blocks + spans))


def test_a_name_is_not_documented_by_a_longer_one_or_by_prose():
    page = "A Peer may call `ChannelBroken` or `m.serve()`.\n```\nFault()\n```\nThe Host is `up`."
    names = ["Peer", "Channel", "Host", "ChannelBroken", "serve", "Fault"]
    assert [name for name in names if is_documented(name, page)] == names[3:]


@pytest.mark.parametrize("module", NAMES)
def test_the_public_names(module):
    loaded = importlib.import_module(module)
    assert sorted(loaded.__all__) == NAMES[module].split()
    page = (DOCS / PAGES[module]).read_text()
    for name in loaded.__all__:
        value = getattr(loaded, name)
        assert is_documented(name, page), f"{PAGES[module]} does not describe {name}"
        if isinstance(value, type) and issubclass(value, Exception):
            assert issubclass(value, messenger.MessengerError)


@pytest.mark.parametrize("cls", MEMBERS)
def test_the_public_members(cls):
    assert [name for name in dir(cls) if not name.startswith("_")] == MEMBERS[cls].split()


def test_troubleshooting_has_every_reason_code_and_no_other():
    source = "".join(module.text for module in MODULES.values())
    cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"\w+", "".join(cells))) == set(re.findall(r'Reason\(\s*"(\w+)"', source))
