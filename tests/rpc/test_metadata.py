"""Metadata, and the client's hook."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import pytest
import trio

import messenger
from messenger import rpc
from messenger.protocols import features

from ..support import simulated
from .cluster import Ledger, open_cluster
from .rig import MIB, served


class Mirror(Protocol):
    async def show(self, padding: bytes = b"") -> dict[str, object]: ...
    def show_each(self, fail: bool = False) -> AsyncIterator[dict[str, object]]: ...


class Glass:
    def __init__(self):
        self.seen = []

    def show(self, padding):
        self.seen.append(rpc.current_call().metadata)
        return self.seen[-1]

    async def show_each(self, fail):
        yield self.show(b"")
        if fail:
            raise rpc.Error("cracked")


@simulated
async def test_it_goes_with_every_kind_of_call_in_its_block(fabric):
    glass, expected = Glass(), {"a": 1, "b": b"inner", "x-id": "7"}
    async with served(fabric, rpc.Service.of(Mirror, glass)) as rig:
        stub = rig.client.stub(Mirror)
        with rpc.metadata(a=1, b="outer"):
            with rpc.metadata({"x-id": "7"}, b=b"inner"):
                await rig.client.notify("show")
                await stub.show()
                await stub.show(bytes(MIB))
                async with rig.client.stream("show_each") as items:
                    await items.receive()
                later = stub.show_each()
            assert await anext(later) == expected
            assert await stub.show() == {"a": 1, "b": "outer"}
        assert await stub.show() == {}
    assert glass.seen[:5] == [expected] * 5


@simulated
async def test_a_handler_does_not_pass_it_on_unasked(fabric):
    service = rpc.Service.of(Mirror, Glass())
    async with served(fabric, service) as rig:

        @service.method
        async def relay():
            return await rig.client.call("show")

        with rpc.metadata(token="secret"):
            assert await rig.client.call("relay") == {}


@simulated
async def test_a_server_of_release_1_cannot_be_sent_any(fabric, monkeypatch):
    monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    async with served(fabric, rpc.Service.of(Mirror, Glass())) as rig:
        with rpc.metadata(a=1), pytest.raises(messenger.EncodeError, match="too old"):
            await rig.client.call("show")


@simulated
async def test_the_client_s_hook_sees_changes_and_refuses_every_kind_of_call(fabric):
    outcomes = []

    @asynccontextmanager
    async def around(request):
        if request.args == [b"forbidden"]:
            raise PermissionError
        request.metadata["method"] = request.method
        try:
            with rpc.metadata(nested=True):
                yield
        except rpc.RemoteError as error:
            outcomes.append(error.code)
            raise
        outcomes.append(request.method)

    glass = Glass()
    async with (
        served(fabric, rpc.Service.of(Mirror, glass)) as rig,
        rpc.open_client(rig.ours, around=around) as client,
    ):
        stub = client.stub(Mirror)
        assert await stub.show() == {"method": "show", "nested": True}
        await client.notify("show")
        assert [each["method"] async for each in stub.show_each()] == ["show_each"]
        async with client.stream("show_each") as items:
            assert (await items.receive())["nested"]
        with pytest.raises(rpc.RemoteError, match="cracked"):
            [each async for each in stub.show_each(True)]
        with pytest.raises(PermissionError):
            await stub.show(b"forbidden")
    assert outcomes == ["show", "show", "show_each", "show_each", "cracked"]
    assert len(glass.seen) == 5


@simulated
async def test_the_hook_sees_a_repeated_call_once(fabric):
    entered = []

    @asynccontextmanager
    async def around(request):
        entered.append(request.method)
        yield

    async def kill():
        await trio.sleep(0.1)
        await cluster.kill(cluster.runs[1][0])

    async with (
        open_cluster(fabric, "ab") as cluster,
        rpc.connect(cluster.messenger, ["a:1", "b:1"], around=around) as client,
    ):
        cluster.nursery.start_soon(kill)
        await client.stub(Ledger).read(1, 1)
    assert entered == ["read"] and len(cluster.runs[1]) == 2


@simulated
async def test_a_hook_cannot_make_a_failed_stream_look_whole(fabric):
    @asynccontextmanager
    async def around(_):
        with suppress(rpc.RemoteError):
            yield

    async with (
        served(fabric, rpc.Service.of(Mirror, Glass())) as rig,
        rpc.open_client(rig.ours, around=around) as client,
    ):
        with pytest.raises(rpc.RemoteError, match="cracked"):
            [each async for each in client.stub(Mirror).show_each(True)]


@simulated
async def test_the_server_s_hook_refuses_before_any_argument_is_checked(fabric):
    @asynccontextmanager
    async def around(call):
        if not call.metadata:
            raise rpc.Error("unauthenticated")
        yield

    async with served(fabric, rpc.Service.of(Mirror, Glass(), around=around)) as rig:
        with pytest.raises(rpc.RemoteError, match="unauthenticated"):
            await rig.client.call("show", 1)
        with rpc.metadata(token=1):
            assert await rig.client.call("show") == {"token": 1}
            with pytest.raises(rpc.RemoteError, match="padding"):
                await rig.client.call("show", 1)
