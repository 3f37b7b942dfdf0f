"""Nothing is swallowed, and no run hangs."""

import math
import socket
import threading
from dataclasses import dataclass

import pytest
import trio
import trio.testing

import messenger
from messenger import rpc
from messenger.dispatch import message
from messenger.testing import Fabric, Fault, Stuck

from ..support import MIB, connected, transfer
from .rig import Note, answers, dial, dispatchers, echo, said


def plain(*_):
    raise AssertionError("mine")


async def waiting(*_):
    await trio.sleep(0.1)
    plain()


async def in_a_task(*_):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(waiting)


async def streaming(*_):
    yield 1
    plain()


def note_to(target, handler, **options):
    async def main(fabric):
        async with dispatchers(fabric, "ab", **options) as all_:
            all_[target].handler(Note)(handler)
            await all_["a"].send(target, Note(0))
            await trio.sleep(100)

    return main


def call_of(handler, how="call", **options):
    async def main(fabric):
        service = rpc.Service()
        service.method(handler)
        async with connected(fabric) as link, trio.open_nursery() as nursery:
            await nursery.start(lambda **kw: rpc.serve(link.ba, service, **options, **kw))
            async with rpc.open_client(link.ab) as client:
                try:
                    if how == "stream":
                        async with client.stream(handler.__name__) as stream:
                            await trio.sleep(1)
                            await stream.receive()
                    else:
                        await getattr(client, how)(handler.__name__)
                except rpc.RemoteError:
                    pass
            await trio.sleep(100)
            nursery.cancel_scope.cancel()

    return main


async def admitting(fabric):
    async with fabric.host("b").open_messenger("b", listen="0.0.0.0:1", admit=plain):
        async with fabric.host("a").open_messenger("a") as m:
            with pytest.raises(messenger.ConnectError):
                await m.connect("b:1")


ASSERTING = {
    "dispatch": note_to("b", plain),
    "dispatch, in a task": note_to("b", in_a_task),
    "dispatch, to itself": note_to("a", waiting),
    "dispatch, with on_error": note_to("b", plain, on_error=lambda *_: None),
    "in on_error": note_to("b", lambda *_: 1 / 0, on_error=plain),
    "in a callback": note_to("b", lambda *_: None, on_connect=plain),
    "a plain call": call_of(plain),
    "a call, in a task": call_of(in_a_task),
    "a hidden error": call_of(waiting, hide_errors=True),
    "a notification": call_of(waiting, "notify"),
    "a stream": call_of(streaming, "stream"),
    "admit": admitting,
}


@pytest.mark.parametrize("name", ASSERTING)
def test_an_assertion_in_a_handler_fails_the_run_at_once(name):
    fabric = Fabric()
    with pytest.raises(AssertionError, match=r"^mine"):
        fabric.run(ASSERTING[name], fabric)
    assert float(fabric.trace[-1].split()[0]) < 1


def test_it_does_so_under_trio_s_own_run_too():
    with pytest.raises(AssertionError, match="mine"):
        trio.run(
            ASSERTING["dispatch"], Fabric(), clock=trio.testing.MockClock(autojump_threshold=0)
        )


def test_other_exceptions_of_handlers_go_where_they_would_on_a_real_host(caplog):
    def wrong():
        raise KeyError("mine")

    for main in note_to("b", lambda *_: wrong()), call_of(wrong):
        fabric = Fabric()
        fabric.run(main, fabric)
        assert [line for line in said(fabric) if line.endswith(": KeyError('mine')")]
    assert "KeyError" in caplog.text


def stuck(fabric, main, **options):
    with pytest.raises(Stuck) as caught:
        fabric.run(main, **options)
    return str(caught.value)


def test_past_its_limit_a_run_says_where_each_task_waits():
    async def main():
        async with fabric.host("a").open_messenger("a") as m:
            channel = await dial(m, "b")
            fabric.host("b").pause()
            await channel.receive()

    fabric = Fabric()
    fabric.host("b").start(echo)
    text = stuck(fabric, main, limit=5)
    assert text.startswith("at 5 s the run is past its limit of 5 s\nA task in main:")
    assert "in main\n    await channel.receive()\n  waits in Channel.receive\n" in text
    assert "A task on b, which is paused:" in text and "in echo\n    async for connection" in text
    assert "_driver" not in text


def test_a_run_may_use_all_of_its_limit():
    fabric = Fabric()
    fabric.run(trio.sleep, 5, limit=5)
    assert fabric.trace[-1].split() == ["5.000000", "main", "returns", "None"]
    with pytest.raises(messenger.ConfigError, match="limit"):
        fabric.run(trio.sleep, 5, limit="5s")


def test_a_deadlock_needs_no_limit():
    async def take(first, second):
        async with first:
            await trio.sleep(1)
            await second.acquire()

    async def main():
        locks = trio.Lock(), trio.Lock()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(take, *locks)
            nursery.start_soon(take, *reversed(locks))

    text = stuck(Fabric(), main)
    assert text.startswith("at 1 s the run is a deadlock") and "2 tasks in main:" in text


def test_heartbeats_and_polling_do_not_hide_a_deadlock():
    async def on_note(sender, note):
        await trio.Event().wait()

    async def main():
        async with dispatchers(fabric, "ab") as all_:
            all_["b"].handler(Note)(on_note)
            for _ in range(2):
                await all_["a"].send("b", Note(0))
            await all_["a"].flush("b")

    fabric = Fabric()
    text = stuck(fabric, main)
    assert "a deadlock" in text and "in on_note" in text and "waits in Dispatcher.flush" in text


@pytest.mark.parametrize("is_shielded", [False, True])
def test_a_livelock_in_which_no_time_passes_ends(is_shielded, monkeypatch):
    async def spin():
        with trio.CancelScope(shield=is_shielded):
            while True:
                await trio.lowlevel.checkpoint()

    monkeypatch.setattr("messenger.testing._watchdog._MAX_STEPS", 2000)
    text = stuck(Fabric(), spin)
    assert "a livelock" in text and "in spin" in text


@pytest.mark.parametrize("seconds", [math.inf, 1], ids=["still", "busy"])
def test_cleanup_that_never_ends_does_not_hide_a_failure(seconds):
    async def stubborn(host):
        with trio.CancelScope(shield=True):
            while True:  # noqa: ASYNC110
                await trio.sleep(seconds)

    fabric = Fabric()
    fabric.host("a").start(stubborn)
    with pytest.raises(AssertionError, match=r"^mine"):
        fabric.run(waiting)


async def a_distant_deadline(fabric):
    async with connected(fabric), trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, 700)


async def a_distant_fault(fabric):
    async with connected(fabric) as link, trio.open_nursery() as nursery:
        nursery.start_soon(fabric.play, [Fault(700, "partition", "a", lasting=100)])
        await link.ab.wait_closed()


async def a_long_timeout(fabric):
    async with connected(fabric, reconnect_timeout=900) as link:
        fabric.partition(["a"], ["b"])
        await link.ab.wait_closed()


async def a_slow_transfer(fabric):
    async with connected(fabric) as link:
        fabric.host("a").cards[0].slow(10_000)
        await transfer(link.x, link.y, [bytes(8 * MIB)])


async def a_long_ttl(fabric):
    @message(2, ttl=900)
    @dataclass
    class Patient:
        pass

    async with dispatchers(fabric, "ab") as all_:
        fabric.partition(["a"], ["b"])
        await all_["a"].send("b", Patient())
        await all_["a"].flush("b")


async def a_slow_conversation(fabric):
    async def on_note(sender, note):
        await sender.reply(Note(note.text - 1)) if note.text else done.set()

    done, fabric._network.latency = trio.Event(), 0.8
    async with dispatchers(fabric, "ab") as all_:
        for each in all_.values():
            each.handler(Note)(on_note)
        await all_["a"].send("b", Note(900))
        await done.wait()


async def a_slow_handler(fabric):
    async def work():
        await trio.sleep(700)

    await call_of(work)(fabric)


async def a_system_task(fabric):
    async def wake():
        await trio.sleep(701)
        done.set()

    done = trio.Event()
    trio.lowlevel.spawn_system_task(wake)
    async with connected(fabric):
        await done.wait()


@pytest.mark.parametrize(
    "main",
    [
        *(a_distant_deadline, a_distant_fault, a_long_timeout, a_slow_transfer),
        *(a_long_ttl, a_slow_conversation, a_slow_handler, a_system_task),
    ],
)
def test_a_long_wait_that_will_end_is_no_deadlock(main):
    fabric = Fabric(networks=["tcp"])
    fabric.run(main, fabric)
    assert float(fabric.trace[-1].split()[0]) > 700


@pytest.mark.parametrize("is_trio_s", [True, False])
def test_nor_is_a_wait_for_a_thread(is_trio_s):
    class Count(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            passes.append(None)
            if len(passes) == 5000:
                enough.set()

    async def main():
        trio.lowlevel.add_instrument(Count())
        if is_trio_s:
            return await trio.to_thread.run_sync(enough.wait)
        token, done = trio.lowlevel.current_trio_token(), trio.Event()
        threading.Thread(target=lambda: enough.wait() and token.run_sync_soon(done.set)).start()
        await done.wait()
        return True

    passes, enough = [], threading.Event()
    assert Fabric().run(main)


@pytest.mark.parametrize(
    "clock",
    [lambda: None, lambda: trio.testing.MockClock(autojump_threshold=0.0001)],
    ids=["real", "patient"],
)
def test_links_work_under_other_clocks(clock):
    async def main():
        async with trio.open_nursery() as nursery, fabric.host("a").open_messenger("a") as m:
            nursery.start_soon(echo, fabric.host("b"))
            assert await answers(await dial(m, "b"), 60)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()

    fabric = Fabric()
    trio.run(main, clock=clock())


def test_the_clock_waits_for_real_input_that_is_ready():
    async def main():
        async with connected(fabric) as link:
            for _ in range(20):
                await link.x.send("so that the simulator has work to do")
                began, done = trio.current_time(), trio.Event()
                await trio.lowlevel.wait_readable(ours)
                trio.lowlevel.current_trio_token().run_sync_soon(done.set)
                await done.wait()
                assert trio.current_time() == began
                await link.y.receive()

    fabric, (ours, theirs) = Fabric(), socket.socketpair()
    with ours, theirs:
        theirs.send(b"ready")
        fabric.run(main)


@pytest.mark.parametrize("kind", [pytest.fail.Exception, KeyboardInterrupt])
def test_any_exception_of_a_program_ends_the_run_though_another_host_is_paused(kind):
    async def program(host):
        await trio.sleep(1)
        fabric.host("b").pause()
        await trio.sleep(1)
        raise kind("mine")

    fabric = Fabric()
    fabric.host("a").start(program)
    fabric.host("b").start(echo)
    with pytest.raises(kind, match="mine"):
        fabric.run(trio.sleep, 100)
    assert fabric.trace[-1].split()[0] == "2.000000"


def test_a_deadlock_shows_the_rpc_handler_that_waits():
    async def guilty():
        await trio.Event().wait()

    fabric = Fabric()
    assert "in guilty\n" in stuck(fabric, lambda: call_of(guilty)(fabric))


def test_a_daemon_that_keeps_sending_to_itself_is_soon_stopped(monkeypatch):
    async def again(sender, note):
        await sender.reply(note)

    monkeypatch.setattr("messenger.testing._watchdog._MAX_STEPS", 5000)
    fabric = Fabric()
    assert "a livelock" in stuck(fabric, lambda: note_to("a", again)(fabric))
    assert len(fabric.trace) < 100_000


def test_a_host_that_is_down_is_named():
    fabric = Fabric()
    fabric.host("b").crash()
    text = stuck(fabric, lambda: echo(fabric.host("b")))
    assert "Host b is down." in text and "waits in Host.open_messenger" in text
