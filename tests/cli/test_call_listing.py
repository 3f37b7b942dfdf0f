"""How `messenger call` lists a service's methods."""

import pytest

from messenger.cli.call import _print_methods
from messenger.rpc._interface import methods_of

from ..rpc.test_interface import Store


@pytest.fixture
def listing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(methods):
        _print_methods(methods, as_json=False)
        return capsys.readouterr().out.splitlines()

    return show


def test_each_type_is_shown_once_under_the_methods(listing):
    lines = listing({name: each.describe() for name, each in methods_of(Store).items()})
    assert lines[:3] == [
        "get(key: str, token: str = ...) -> Item | None  (idempotent)",
        "    Find one.",
        "scan() -> AsyncIterator[Item]  (stream)",
    ]
    assert lines[-3:] == ["", "Item = {key: str, kind: Kind = ...}", "Kind = 'file' | 'link'"]
    assert max(map(len, lines)) <= 80


def test_a_long_type_is_folded_between_its_fields(listing):
    fields = [f"field_{number}: int = ..." for number in range(100)]
    lines = listing({"get": {"signature": "()", "types": {"Wide": ", ".join(fields)}}})
    assert max(map(len, lines)) <= 80
    assert all(any(field in line for line in lines) for field in fields)


def test_a_released_server_sends_no_types(listing):
    methods = {"get": {"signature": "(key)", "summary": "", "stream": False}}
    assert listing(methods) == ["get(key)"]


@pytest.mark.parametrize("types", [{"\x1b[2J": "[red]\n" + "x" * 200, 1: None}, [1], "text", None])
def test_a_peer_s_text_is_only_text(listing, types):
    lines = listing({"\x1b": {"signature": 1, "summary": ["\a"], "types": types}})
    assert all(line.isprintable() and len(line) <= 80 for line in lines)
