"""Stubs against typed services. tests/test_typed_values.py has the values."""

import gc
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pytest
import trio

import messenger
from messenger import rpc

from ..support import simulated
from .rig import MIB, served


@dataclass
class Point:
    x: int
    y: int


class Shapes(Protocol):
    async def flip(self, point: Point, times: int = 1) -> Point: ...
    async def double(self, array: np.ndarray) -> np.ndarray: ...
    async def lie(self) -> Point: ...
    def line(self, count: int) -> AsyncIterator[Point]: ...
    async def listed(self, count: int) -> AsyncIterator[Point]: ...
    async def total(self, points: AsyncIterable[Point], start: int = 0) -> int: ...
    def flip_all(self, points: AsyncIterable[Point]) -> AsyncIterator[Point]: ...


class Geometry:
    def __init__(self):
        self.ended = []

    def flip(self, point, times):
        return Point(point.y, point.x) if times % 2 else point

    async def double(self, array):
        array *= 2
        return array

    async def lie(self):
        return Point("one", 2)

    async def line(self, count):
        try:
            for number in range(count):
                yield Point(number, 1 // (number - 7))
                await trio.sleep(1)
        finally:
            self.ended.append("line")

    async def listed(self, count):
        return self.line(count)

    async def total(self, points, start):
        try:
            return start + sum([point.x async for point in points])
        except BaseException:
            self.ended.append("total")
            raise

    async def flip_all(self, points):
        async for point in points:
            yield self.flip(point, 1)


async def points(*numbers):
    for number in numbers:
        yield number if isinstance(number, Point) else Point(10 // number, 0)


def shapes(fabric, geometry=None, **options):
    return served(fabric, rpc.Service.of(Shapes, geometry or Geometry()), **options)


@simulated
async def test_values_arrive_as_declared(fabric):
    async with shapes(fabric) as rig:
        stub = rig.client.stub(Shapes)
        assert await stub.flip(Point(1, 2)) == Point(2, 1)
        assert await stub.flip(times=2, point=Point(1, 2)) == Point(1, 2)
        assert await rig.client.call("flip", {"x": 1, "y": 2}) == {"x": 2, "y": 1}
        for rows in 2, MIB:
            array = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
            doubled = await stub.double(array)
            assert doubled.dtype == np.float32 and doubled.flags.writeable
            assert np.array_equal(doubled, 2 * array)


@simulated
async def test_a_mismatch_names_the_field_and_whose_fault_it_is(fabric):
    async with shapes(fabric) as rig:
        stub = rig.client.stub(Shapes)
        with pytest.raises(rpc.RemoteError, match=r"point\.y") as caught:
            await rig.client.call("flip", {"x": 1, "y": "2"})
        assert caught.value.code == "invalid_argument"
        with pytest.raises(rpc.RemoteError, match=r"points\.x") as caught:
            await stub.total(points(Point(1.5, 0)))
        assert caught.value.code == "invalid_argument"
        with pytest.raises(messenger.DecodeError, match=r"lie.*result\.x"):
            await stub.lie()
        with pytest.raises(messenger.EncodeError, match="colour"):
            await stub.flip(Point(1, 2), colour=1)
        with pytest.raises(messenger.EncodeError, match="async iterable"):
            await stub.total([Point(1, 2)])


@dataclass
class NewPoint:
    x: int
    y: int
    tags: list[str] = field(default_factory=list)


class NewShapes(Protocol):
    async def flip(self, point: NewPoint, times: int = 1, tag: str = "new") -> NewPoint: ...


class NewGeometry:
    async def flip(self, point, times, tag):
        return NewPoint(point.y, point.x, [*point.tags, tag])


@simulated
async def test_each_end_tolerates_the_other_s_added_fields(fabric):
    async with served(fabric, rpc.Service.of(NewShapes, NewGeometry())) as rig:
        assert await rig.client.stub(Shapes).flip(Point(1, 2)) == Point(2, 1)
    async with shapes(fabric) as rig:
        assert await rig.client.stub(NewShapes).flip(NewPoint(1, 2, ["a"])) == NewPoint(2, 1)


@simulated
async def test_streams_of_every_shape(fabric):
    async with shapes(fabric) as rig:
        stub = rig.client.stub(Shapes)
        assert [point.x async for point in stub.line(3)] == [0, 1, 2]
        assert [point.x async for point in await stub.listed(2)] == [0, 1]
        assert await stub.total(points(1, 2), start=100) == 115
        assert [each async for each in stub.flip_all(points(1, 2))] == [Point(0, 10), Point(0, 5)]
        failing = stub.line(9)
        assert [(await anext(failing)).x for _ in range(7)] == list(range(7))
        for _ in range(2):
            with pytest.raises(rpc.RemoteError, match="ZeroDivisionError"):
                await anext(failing)
        await trio.sleep(1)
        assert rig.ours.statistics().channels == 1


@pytest.mark.parametrize("how", ["break", "aclose", "cancel", "deadline"])
@simulated
async def test_leaving_a_stream_cancels_its_handler(fabric, how):
    geometry = Geometry()
    async with shapes(fabric, geometry) as rig:
        stub = rig.client.stub(Shapes)
        gc.disable()
        try:
            if how == "break":
                async for _ in stub.line(6):
                    break
            elif how == "aclose":
                async with aclosing(stub.line(6)) as line:
                    await anext(line)
            elif how == "cancel":
                await anext(line := stub.line(6))
                with trio.move_on_after(0.1):
                    await anext(line)
            else:
                with trio.move_on_after(0.1):
                    await anext(line := stub.line(6))
            await trio.sleep(0.2)
        finally:
            gc.enable()
        assert geometry.ended == ["line"]
        if how != "break":  # and what was cut short never looks whole
            with pytest.raises((messenger.ClosedError, rpc.RemoteError)):
                await anext(line)


@simulated
async def test_a_source_that_fails_cancels_the_handler_and_raises_at_the_caller(fabric):
    geometry = Geometry()
    async with shapes(fabric, geometry) as rig:
        with pytest.raises(ZeroDivisionError):
            await rig.client.stub(Shapes).total(points(1, 0))
        await trio.sleep(1)
        assert geometry.ended == ["total"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lie": None}, r"no Broken\.lie"),
        ({"flip": lambda self, point: point}, "does not take what"),
        ({"double": Geometry.line}, "yields"),
    ],
)
def test_an_implementation_must_fit_its_interface(changes, words):
    with pytest.raises(messenger.ConfigError, match=words):
        rpc.Service.of(Shapes, type("Broken", (Geometry,), changes)())
    with pytest.raises(messenger.ConfigError, match="instance"):
        rpc.Service.of(Shapes, Geometry)
