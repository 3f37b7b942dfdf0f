"""examples/kv.py, `messenger call` against it, and examples/tracing.py."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from messenger import open_messenger, rpc
from messenger.cli import main

ROOT = Path(__file__).parents[2]
KV, TRACING = ROOT / "examples" / "kv.py", ROOT / "examples" / "tracing.py"


def lines_of(example):
    return subprocess.check_output([sys.executable, example], text=True, timeout=60).splitlines()


def test_the_example_runs():
    assert lines_of(KV)[1:] == [
        "got Item(key='nut/pecan', value='brown', version=1)",
        "scanned fruit/apple red",
        "scanned fruit/pear green",
        "failed with not_found {'key': 'nut/acorn'}",
    ]


def test_one_trace_crosses_both_hops():
    tree, traces = zip(*(line.split(" trace ") for line in lines_of(TRACING)), strict=True)
    assert [line.rstrip() for line in tree] == [
        "checkout",
        "  call total",
        "    serve total",
        "      call price",
        "        serve price",
        "      call price",
        "        serve price",
    ]
    assert len(set(traces)) == 1


@contextmanager
def serving():
    command = [sys.executable, KV, "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().removeprefix("serving on ").strip()
        finally:
            server.kill()


async def test_sigterm_lets_a_scan_finish():
    keys = [f"{number:02}" for number in range(32)]
    with serving() as (server, address):
        async with open_messenger("client") as m:
            async with rpc.open_client(await m.connect(address)) as client:
                for key in keys:
                    await client.call("put", key, "x" * (1 << 20))  # in all, more than a window
                async with client.stream("scan") as items:
                    first = await items.receive()
                    server.terminate()
                    assert [first["key"], *[item["key"] async for item in items]] == keys
        assert server.wait(20) == 0


@pytest.fixture(scope="module")
def call():
    with serving() as (_, address):
        yield lambda *arguments: CliRunner().invoke(main, ["call", address, *arguments])


def test_methods_are_listed(call):
    assert "get(key: str) -> Item  (idempotent)\n    Return an item" in call().stdout
    methods = json.loads(call("--json").stdout)
    assert {name: each["stream"] for name, each in methods.items()} == {
        "put": False,
        "get": False,
        "scan": True,
    }


def test_arguments_keywords_and_streams(call):
    a = '{"key": "a", "value": "red", "version": 1}\n'
    b = '{"key": "b", "value": "\\u001b", "version": 1}\n'
    assert call("put", '["a", "red"]').stdout == a
    assert call("put", '{"key": "b", "value": "\\u001b"}').stdout == b
    assert call("get", '"a"').stdout == a
    assert call("scan").stdout == a + b


def test_failures_have_their_exit_status(call):
    missing = call("get", '"missing"', "--json")
    assert missing.exit_code == 1
    assert json.loads(missing.stdout)["error"] == {
        "type": "Error",
        "message": "no such key",
        "code": "not_found",
        "details": {"key": "missing"},
    }
    assert "UnknownMethod" in call("nope").stderr
    assert call("get", "unquoted").exit_code == 2
    late = call("get", '"a"', "--timeout", "0.000001")
    assert (late.exit_code, "call_timeout" in late.stderr) == (1, True)
