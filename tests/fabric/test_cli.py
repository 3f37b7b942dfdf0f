import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from messenger.cli import doctor, main
from messenger.fabric import scan, snapshot
from messenger.fabric.inventory import Sysctls
from messenger.protocols.errors import Reason

from .hosts import cards, host, nic, roce, routed

CASES = [
    json.loads(line)
    for file in sorted((Path(__file__).parent / "cases").glob("*.jsonl"))
    for line in file.read_text().splitlines()
]


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def live(monkeypatch):
    """Make an inventory the one that the commands find."""
    monkeypatch.setattr(doctor, "memlock_limit", lambda inventory: None)
    monkeypatch.setenv("COLUMNS", "80")
    return lambda inventory: monkeypatch.setattr(scan, "scan", lambda **_: inventory)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, tmp_path):
    arguments = ["plan", *(f"--rail={rail}" for rail in case["rails"])]
    for side in filter(case.get, ("local", "peer")):
        (tmp_path / side).write_text(json.dumps(case[side]))
        arguments.append(tmp_path / side)
    result = run(*arguments, "--json")
    assert run(*arguments).exit_code == result.exit_code

    if isinstance(case["expect"], dict):
        assert result.exit_code == 2
        assert all(word in result.stderr.lower() for word in case["expect"]["error"])
        return
    plan = json.loads(result.stdout)
    paths = [
        " ".join("{device}:{port}#{gid_index}".format(**end) for end in path.values())
        for path in plan["paths"]
    ]
    assert sorted(paths) == sorted(case["expect"])
    assert result.exit_code == (0 if paths else 1)
    rows = sum(len(port["gids"]) for port in case["local"]["ports"])
    assert len(plan["rejected"]) == rows - len(paths)


def test_plan_with_no_path_exits_1_and_says_why(tmp_path):
    (tmp_path / "a").write_text(snapshot.to_json(cards("10.0.0.1/24")))
    (tmp_path / "b").write_text(snapshot.to_json(cards("fd00::2/64")))
    result = run("plan", tmp_path / "a", tmp_path / "b", "--json")
    plan = json.loads(result.stdout)
    assert (result.exit_code, plan["paths"], plan["reason"]["code"]) == (1, [], "no_common_path")


def test_plan_reads_what_snapshot_writes(live, tmp_path):
    inventory = routed(cards("10.0.0.1/24 fd00::1/64"))
    live(inventory)
    (tmp_path / "a").write_text(run("snapshot").stdout)
    assert snapshot.read(tmp_path / "a") == inventory
    assert "rdma0:1#1" in run("plan", tmp_path / "a").stdout


def test_a_missing_file_is_an_error_without_a_traceback(tmp_path):
    command = [sys.executable, "-m", "messenger", "plan", tmp_path / "absent.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: cannot read")


def test_gids_marks_the_row_in_use_and_fits_a_terminal(live):
    address = "2001:db8:1111:2222:3333:4444:5555:6666"
    live(host(roce("mlx5_0", nic("[red]eth"), nic("enp65s0f0np0.100", f"{address}/64"))))
    rows = json.loads(run("gids", "--json").stdout)["gids"]
    assert [(row["vlan"], row["used"]) for row in rows] == [(None, False), (100, True)]
    assert rows[0]["reason"]["code"] == "link_local"
    text = run("gids").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "[red]eth" in text
    assert "\x1b" not in text


def test_gids_says_why_there_are_none(live):
    live(host(problems=(Reason("no_library", "libibverbs is missing"),)))
    assert "libibverbs is missing" in run("gids").stdout


def test_doctor_exits_0_on_a_healthy_host(live):
    live(routed(cards("10.0.0.1/24", "10.0.1.1/24")))
    result = run("doctor", "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"findings": []})


def test_doctor_only_warns_of_an_exclusion_that_is_meant_for_other_hosts(live):
    live(routed(cards("10.0.0.1/24", "10.0.1.1/24")))
    result = run("doctor", "--rail", "^docker")
    assert result.exit_code == 0 and "excludes nothing" in result.stderr


def test_doctor_never_wraps_a_command(live, monkeypatch):
    inventory = routed(cards("10.0.0.1/24", "10.0.0.2/24"))
    interfaces = tuple(replace(each, sysctls=Sysctls()) for each in inventory.interfaces)
    live(replace(inventory, interfaces=interfaces))
    monkeypatch.setenv("COLUMNS", "30")
    result = run("doctor")
    assert result.exit_code == 1
    assert "  $ ip route replace 10.0.0.0/24 dev eth1 src 10.0.0.2 table 102\n" in result.stdout
