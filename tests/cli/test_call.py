"""`messenger call` against a typed service."""

import enum
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import numpy as np
import pytest
import trio
from numpy.typing import NDArray

from messenger import open_messenger, rpc
from messenger._runtime.tasks import open_background
from messenger._typed import Converter
from messenger.cli.values import to_json


class Level(enum.Enum):
    LOW = "low"


@dataclass
class Event:
    level: Level
    at: datetime
    readings: list[float]


class Sample:
    async def echo(self, event: Event) -> Event:
        return event

    async def transpose(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        return array.T

    async def invert(self, places: dict[int, tuple[int, int]]) -> dict[tuple[int, int], int]:
        return {place: number for number, place in places.items()}

    async def total(self, numbers: AsyncIterator[int], start: int) -> int:
        return sum([number async for number in numbers], start)

    async def fail(self) -> AsyncIterator[int]:
        yield 1
        raise rpc.Error("not_found", "no such key", {"key": "\x1b"})


@pytest.fixture
async def call(run):
    async with open_messenger("s", listen="127.0.0.1:0") as m, open_background() as nursery:
        await nursery.start(rpc.serve, m, rpc.Service.of(Sample, Sample()))

        async def call(line, *more, status=0):
            command = partial(run, f"call {m.address} {line}", *more, status=status)
            return await trio.to_thread.run_sync(command)

        yield call


async def test_what_is_printed_can_be_sent(call):
    event = {"level": "low", "at": "2030-01-02T03:04:05+01:00", "readings": [{"$float": "-inf"}]}
    result = await call("echo --json", json.dumps([event]))
    assert (json.loads(result.stdout), result.stderr) == (event, "")
    assert (await call("invert", "[[[1, [2, 3]]]]")).stdout == "[[[2, 3], 1]]\n"
    wrong = await call("echo", json.dumps([event | {"level": "high"}]), status=1)
    assert "event.level" in wrong.stderr


async def test_arrays_are_numbers_unless_raw(call):
    assert (await call("transpose", "[[[1, 2], [3, 4]]]")).stdout == "[[1.0, 3.0], [2.0, 4.0]]\n"
    raw = (await call("transpose --raw --json", "[[[1, 2], [3, 4]]]")).stdout
    assert json.loads(raw)["dtype"] == "<f4"
    assert (await call("transpose", f"[{raw}]")).stdout == "[[1.0, 2.0], [3.0, 4.0]]\n"


async def test_a_method_that_takes_a_stream_gets_an_empty_one(call):
    assert (await call("total 7 --timeout 10")).stdout == "7\n"


async def test_an_error_has_its_code_and_details(call):
    result = await call("fail", status=1)
    assert result.stdout == "1\n"
    assert result.stderr == 'Error: not_found: no such key\nDetails: {"key": "\\u001b"}\n'


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", ">i2", "<u4", "<i8", "<f2", ">f4", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_arrays_read_as_numpy_has_them(dtype, order):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    wire = Converter(np.ndarray, "array").dump(array)
    wire |= {"shape": list(wire["shape"]), "data": wire["data"].tobytes()}
    assert to_json(wire) == array.tolist()


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "<c8"},
        {"shape": [2]},
        {"shape": ["1"]},
        {"shape": [-1, -1]},
        {"shape": [1] * 5000},
        {"shape": [1 << 60, 0], "data": b""},
        {"other": 1},
    ],
)
def test_what_is_no_array_of_numbers_is_left_as_it_came(change):
    wire = {"dtype": "<f8", "shape": [1], "data": bytes(8)} | change
    assert to_json(wire) == to_json(wire, raw=True)


def test_no_key_is_lost():
    assert to_json({1: "a", 2: "b"}) == {"1": "a", "2": "b"}
    assert to_json({1: "a", "1": "b"}) == [[1, "a"], ["1", "b"]]
