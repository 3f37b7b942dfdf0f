import functools
import logging
from dataclasses import dataclass

import pytest
import trio

import messenger
from messenger import rpc
from messenger.protocols import features
from messenger.rpc._failures import FailureReporter

from .. import support
from ..support import simulated
from .rig import MIB, connected, served

PADDING = pytest.mark.parametrize("padding", [0, MIB])


def failing_service():
    service = rpc.Service()

    @service.method
    def coded(details, _=None):
        raise rpc.Error("not_found", "no such key", details=details)

    @service.method
    async def crash(_=None):
        raise OSError("the password is hunter2")

    @service.method
    async def own(value, _=None):
        return value + "text"

    @service.method
    def unsendable(size):
        raise rpc.Error("conflict", "it changed", details=bytes(size) if size else object())

    def injecting(injected, value):
        return len(value)

    service.method(functools.wraps(injecting)(lambda value: injecting(None, value)))
    return service


async def error_of(call):
    with pytest.raises(rpc.RemoteError) as caught:
        await call
    error = caught.value
    return error.type, error.code, error.message, error.details


@PADDING
@simulated
async def test_a_code_and_its_details_survive_a_second_hop(fabric, padding):
    front = rpc.Service()
    async with served(fabric, failing_service()) as rig:

        @front.method
        async def relay(*args):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(rig.client.call, *args)

        await rig.nursery.start(rpc.serve, rig.ours, front)
        async with rpc.open_client(rig.theirs) as client:
            args = "coded", {"key": b"k"}, bytes(padding)
            expected = "Error", "not_found", "no such key", {"key": b"k"}
            assert await error_of(rig.client.call(*args)) == expected
            assert await error_of(client.call("relay", *args)) == expected
            # The relay's own mistake is not its caller's.
            assert (await error_of(client.call("relay", "nope")))[:2] == ("RemoteError", "unknown")


@pytest.mark.parametrize(
    ("args", "kind", "code"),
    [
        (["own"], "TypeError", "invalid_argument"),
        (["own", 1, 2, 3], "TypeError", "invalid_argument"),
        (["coded"], "TypeError", "invalid_argument"),
        (["own", 1], "TypeError", "unknown"),
        (["own", 1, bytes(MIB)], "TypeError", "unknown"),
        (["injecting", 1], "TypeError", "unknown"),
        (["nope"], "UnknownMethod", "unimplemented"),
    ],
    ids=range(7),
)
@simulated
async def test_wrong_arguments_are_told_from_a_handler_s_own_type_error(fabric, args, kind, code):
    async with served(fabric, failing_service()) as rig:
        assert (await error_of(rig.client.call(*args)))[:2] == (kind, code)


@PADDING
@simulated
async def test_a_server_may_keep_unexpected_exceptions_to_itself(fabric, padding, caplog):
    async with connected(fabric) as rig, rpc.open_client(rig.ours) as client:
        serve = functools.partial(rpc.serve, rig.theirs, failing_service(), hide_errors=True)
        await rig.nursery.start(serve)
        error = await error_of(client.call("crash", bytes(padding)))
        assert error[:2] == ("Exception", "unknown") and "hunter2" not in repr(error)
        assert (await error_of(client.call("coded", 1)))[1:] == ("not_found", "no such key", 1)
        assert "argument" in (await error_of(client.call("own")))[2]
    (record,) = [each for each in caplog.records if "hunter2" in each.getMessage()]
    assert record.levelno == logging.WARNING


@pytest.mark.parametrize("size", [0, MIB])
@simulated
async def test_details_that_cannot_be_sent_leave_the_code_and_say_so(fabric, size):
    async with served(fabric, failing_service()) as rig:
        _, code, message, details = await error_of(rig.client.call("unsendable", size))
        assert (code, details) == ("conflict", None) and "details cannot be sent" in message


@simulated
async def test_a_peer_of_release_1_gets_the_code_as_text(fabric, monkeypatch):
    monkeypatch.setattr(features, "ALL", features.ALL & ~features.CALLS)
    async with served(fabric, failing_service()) as rig:
        error = await error_of(rig.client.call("coded", 1))
        assert error == ("Error", "unknown", "not_found: no such key", None)


@pytest.mark.parametrize("code", ["", 404, "a\nb", "x" * 65])
def test_a_code_is_short_text(code):
    with pytest.raises(messenger.ConfigError, match="not_found"):
        rpc.Error(code, "why")


@simulated
async def test_a_subclass_of_error_need_not_call_its_init(fabric):
    @dataclass
    class NotFound(rpc.Error):
        key: str
        code = "not_found"

    def fail():
        raise NotFound("k")

    service = rpc.Service()
    service.method(fail)
    async with served(fabric, service) as rig:
        assert await error_of(rig.client.call("fail")) == ("Error", "not_found", "", None)


@pytest.mark.parametrize("method", ["coded", "crash"])
@simulated
async def test_no_memory_for_an_answer_ends_only_that_connection(fabric, method, monkeypatch):
    def report(*_):
        raise MemoryError

    monkeypatch.setattr(FailureReporter, "report", report)
    async with support.connected(fabric) as link, trio.open_nursery() as nursery:
        await nursery.start(rpc.serve, link.b, failing_service())
        async with rpc.open_client(await link.a.connect("b:6800")) as client:
            with pytest.raises(rpc.CallLost, match="no_memory"):
                await client.call(method, 1)
        async with rpc.open_client(await link.a.connect("b:6800")) as client:
            assert await client.call("own", "") == "text"
        nursery.cancel_scope.cancel()


@simulated
async def test_a_fan_out_in_which_all_fail_on_purpose_keeps_the_code(fabric):
    service = rpc.Service()

    @service.method
    def fan_out(is_mixed):
        other = KeyError() if is_mixed else ExceptionGroup("", [rpc.Error("gone")])
        raise ExceptionGroup("", [rpc.Error("not_found"), other])

    async with served(fabric, service) as rig:
        assert (await error_of(rig.client.call("fan_out", False)))[1] == "not_found"
        assert (await error_of(rig.client.call("fan_out", True)))[1] == "unknown"
