"""examples/kv.py, and `messenger call` against it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from messenger.cli import main

KV = Path(__file__).parents[2] / "examples" / "kv.py"


def test_the_example_runs():
    output = subprocess.check_output([sys.executable, KV], text=True, timeout=60)
    assert output.splitlines()[1:] == [
        "nut/pecan is 9",
        "scanned fruit/apple 11",
        "scanned fruit/pear 10",
        "the server raised KeyError",
    ]


@pytest.fixture(scope="module")
def call():
    command = [sys.executable, KV, "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            yield lambda *arguments: CliRunner().invoke(main, ["call", address, *arguments])
        finally:
            server.kill()


def test_methods_are_listed(call):
    assert "get(key: str) -> object\n    Return a value" in call().stdout
    methods = json.loads(call("--json").stdout)
    assert {name: each["stream"] for name, each in methods.items()} == {
        "put": False,
        "get": False,
        "scan": True,
    }


def test_arguments_keywords_bytes_and_streams(call):
    assert call("put", '["a", {"$base64": "/wA="}]').stdout == "null\n"
    assert call("put", '{"key": "b", "value": "\\u001b"}').exit_code == 0
    assert call("get", '"a"').stdout == '{"$base64": "/wA="}\n'
    assert call("scan").stdout == '["a", {"$base64": "/wA="}]\n["b", "\\u001b"]\n'


def test_failures_have_their_exit_status(call):
    missing = call("get", '"missing"', "--json")
    assert missing.exit_code == 1
    assert json.loads(missing.stdout) == {
        "error": {"type": "KeyError", "message": "'missing'", "code": "unknown", "details": None}
    }
    assert "UnknownMethod" in call("nope").stderr
    assert call("get", "unquoted").exit_code == 2
    late = call("get", '"a"', "--timeout", "0.000001")
    assert (late.exit_code, "call_timeout" in late.stderr) == (1, True)
