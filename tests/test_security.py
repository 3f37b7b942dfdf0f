import errno
import logging
import os
import resource
import ssl
from dataclasses import replace
from unittest.mock import patch

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import messenger
from messenger._paths.handshake import LinkHandshake
from messenger.protocols import control, frames, records
from messenger.protocols.handshake import Refused
from messenger.testing import Fabric, Fault

from .protocols.test_fuzz import NUMBERS, VALUES
from .relay import Relay
from .support import MIB, SECRET, active, connected, mixed, noise, rails, simulated, transfer

OLD, NEW = b"the old secret, 16+", b"the new secret, 16+"


async def raw_socket(m):
    return await trio.open_tcp_stream("127.0.0.1", int(m.address.rpartition(":")[2]))


@pytest.mark.parametrize(
    ("ours", "theirs", "code"),
    [(OLD, NEW, "wrong_secret"), (None, NEW, "secret_missing"), (OLD, None, "secret_missing")],
)
async def test_both_ends_must_hold_the_secret(ours, theirs, code, caplog):
    async with (
        messenger.open_messenger("b", listen="127.0.0.1:0", secret=theirs) as b,
        messenger.open_messenger("a", secret=ours) as a,
    ):
        with pytest.raises(messenger.ConnectError) as caught:
            await a.connect(b.address)
        assert caught.value.reason.code == code
        assert not b.statistics().connections
    assert f"[{code}]" in caplog.text


@pytest.mark.parametrize(
    ("ours", "theirs"), [([OLD], [NEW, OLD]), ([NEW, OLD], [OLD]), ([OLD, NEW], [NEW])]
)
@simulated
async def test_secrets_rotate_with_no_downtime(fabric, ours, theirs, caplog):
    caplog.set_level(logging.DEBUG)
    async with connected(fabric, a={"secret": ours}, b={"secret": theirs}) as link:
        await active(link.ab, "rdma", 2)
        for card in fabric.host("a").cards:
            card.reset()
        await transfer(link.x, link.y, [b"resumed"])
        shown = (
            caplog.text + repr(link) + repr(link.a.statistics()) + repr(link.a._runtime.settings)
        )
        assert "secret, 16+" not in shown


@simulated
async def test_beyond_loopback_needs_a_secret(fabric):
    for doing in "listening", "dialling":
        with pytest.raises(messenger.ConfigError, match=f"{doing}.*secret=.*insecure=True"):
            listen = "0.0.0.0:1" if doing == "listening" else None
            async with fabric.host("a").open_messenger("a", listen=listen, insecure=False) as a:
                await a.connect("a:1")


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (1, 0), (0, 1), (0, 0)])
async def test_the_wire_shows_payload_only_if_both_ends_decline_encryption(nursery, ours, theirs):
    relay, text = Relay(nursery), b"attack at dawn; "
    options = {"a": {"encrypt": bool(ours)}, "b": {"encrypt": bool(theirs)}}
    async with connected(secret=SECRET, via=relay.to, **options) as link:
        await transfer(link.x, link.y, [text, text * 10_000])
        assert link.ab.statistics().encrypted == bool(ours or theirs)
    there, _ = relay.recordings[0]
    assert (text in there) == (b"data" in there[:2000]) == (not ours and not theirs)
    assert SECRET not in there


@simulated
async def test_no_nonce_repeats_across_rails_directions_or_resending(fabric, monkeypatch):
    used, real = [], records.AESGCM

    class Spy:
        def __init__(self, key):
            self.key, self.decrypt = key, real(key).decrypt
            self.decrypt_into = real(key).decrypt_into

        def encrypt_into(self, nonce, *rest):
            used.append((self.key, nonce))
            return real(self.key).encrypt_into(nonce, *rest)

        def encrypt(self, nonce, *rest):
            used.append((self.key, nonce))
            return real(self.key).encrypt(nonce, *rest)

    def stream(algorithm, mode):
        used.append((algorithm.key, mode.initialization_vector))
        return real_stream(algorithm, mode)

    real_stream = records.ciphers.Cipher
    monkeypatch.setattr(records, "AESGCM", Spy)
    monkeypatch.setattr(records.ciphers, "Cipher", stream)
    async with connected(fabric, secret=SECRET) as link, trio.open_nursery() as nursery:
        nursery.start_soon(fabric.play, [Fault(n / 500, "reset", "a", n % 3) for n in range(9)])
        nursery.start_soon(transfer, link.x, link.y, mixed(24))
        nursery.start_soon(transfer, link.y, link.x, mixed(24))
    assert len(used) == len(set(used)) > 300


@pytest.mark.parametrize("secret", [None, SECRET])
@pytest.mark.parametrize("size", [3000, 3 * MIB])
async def test_damage_drops_the_rail_and_the_data_is_sent_again(nursery, secret, size, caplog):
    relay = Relay(nursery)

    def once(data):
        if len(data) < 3000:
            return data
        relay.tamper = lambda data: data
        return data[:2000] + bytes([data[2000] ^ 4]) + data[2001:]

    async with connected(secret=secret, via=relay.to) as link:
        relay.tamper = once
        await transfer(link.x, link.y, [noise(size), b"after"])
    assert "[damaged]" in caplog.text


async def test_a_recorded_rail_cannot_be_played_again(nursery):
    relay = Relay(nursery)
    async with connected(secret=SECRET, via=relay.to) as link:
        relay.reset()
        await transfer(link.x, link.y, [b"pay once"])
        for there, _ in relay.recordings[:2]:  # the first rail, and the one that resumed
            async with await raw_socket(link.b) as replay:
                await replay.send_all(bytes(there))
                try:
                    assert len(b"".join([data async for data in replay])) < 400
                except trio.BrokenResourceError as error:
                    assert error.__cause__.errno == errno.ECONNRESET
        await transfer(link.x, link.y, [b"and only once"])
        assert len(link.b.statistics().connections) == len(rails(link.ba)) == 1


@simulated
async def test_the_secret_alone_does_not_join_another_s_connection(fabric):
    async with (
        connected(fabric, secret=SECRET) as link,
        fabric.host("c").open_messenger("a", secret=SECRET) as other,
    ):
        runtime = other._runtime
        runtime.hello = replace(runtime.hello, incarnation=link.a.incarnation)
        handshake = LinkHandshake(
            runtime, await runtime.platform.dialled.dial("b", 6800), runtime.credentials.keys
        )
        await handshake.begin()
        request = {
            "rail": 99,
            "connection": link.ab._paths._agreement.ticket[:16],
            "proof": bytes(32),
        }
        with pytest.raises(Refused, match="unknown_connection"):
            await handshake.request(request)


@pytest.mark.parametrize(
    ("limit", "code"), [("max_connections", "too_many_connections"), ("backlog", "backlog_full")]
)
@simulated
async def test_one_connection_too_many_is_refused_alone(fabric, limit, code):
    async with connected(fabric, b={limit: 2}) as link:
        with trio.fail_after(1), pytest.raises(messenger.ConnectError) as caught:
            for _ in range(3):
                await link.a.connect("b:6800")
        assert caught.value.reason.code == code
        await transfer(link.x, link.y, [b"unharmed"])


@simulated
async def test_handshakes_are_limited_in_time_and_size(fabric, caplog):
    async with connected(fabric, handshake_timeout=3) as link:
        for start in b"MSGR", b"MSGR\1\0\0\0\xff\xff\xff\x7f":
            idle = await link.a._runtime.platform.dialled.dial("b", 6800)
            idle.send(start, b"")
            with trio.fail_after(3.1 if start == b"MSGR" else 0.1):
                await idle.wait_readable()
            idle.close()
    assert "[handshake_timeout]" in caplog.text and "[handshake_too_large]" in caplog.text


async def test_idle_sockets_cannot_lock_out_a_real_peer():
    async with connected(max_handshakes=8) as link:
        idle = [await raw_socket(link.b) for _ in range(50)]
        assert (await link.a.connect(link.b.address)).peer.name == "b"
        assert (await idle[0].receive_some()).endswith(b"handshake_timeout")
        for stream in idle:
            await stream.aclose()


async def test_running_out_of_descriptors_does_not_end_the_listener():
    noticed, handler = trio.Event(), logging.Handler()
    handler.emit = lambda record: "no_descriptors" in record.getMessage() and noticed.set()
    limits, hoard = resource.getrlimit(resource.RLIMIT_NOFILE), []
    async with connected() as link:
        with trio.socket.socket() as knock:
            logging.getLogger("messenger").addHandler(handler)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(512, limits[0]), limits[1]))
            try:
                with pytest.raises(OSError, match="Too many open files"):
                    for _ in range(512):
                        hoard.append(os.dup(knock.fileno()))
                await knock.connect(("127.0.0.1", int(link.b.address.rpartition(":")[2])))
                await noticed.wait()
            finally:
                list(map(os.close, hoard))
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                logging.getLogger("messenger").removeHandler(handler)
        assert (await link.a.connect(link.b.address)).peer.name == "b"


async def test_another_protocol_on_our_port_is_named(caplog):
    async with connected() as link:
        async with await raw_socket(link.b) as http:
            await http.send_all(b"GET / HTTP/1.1\r\nHost: b\r\n\r\n")
            assert b"speaks messenger, not HTTP" in await http.receive_some()
        tls = trio.SSLStream(
            await raw_socket(link.b), ssl.create_default_context(), server_hostname="b"
        )
        with pytest.raises(trio.BrokenResourceError):
            await tls.do_handshake()
        await trio.aclose_forcefully(tls)
    assert "speaks HTTP" in caplog.text and "speaks TLS" in caplog.text


async def test_dialling_another_protocol_says_so(nursery):
    async def web(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, web, [listener])
    async with messenger.open_messenger("a") as a:
        with pytest.raises(messenger.ConnectError, match="speaks HTTP"):
            await a.connect(f"127.0.0.1:{listener.socket.getsockname()[1]}")


@simulated
async def test_a_peer_s_text_is_escaped(fabric, caplog):
    nasty = "\x1b[2J\nforged line"
    async with connected(fabric) as link:
        link.a._runtime.hello = replace(link.a._runtime.hello, name=nasty)
        ours, theirs = await link.a.connect("b:6800"), await link.b.accept()
        ours._open(nasty)
        names = [theirs.peer.name, (await theirs.accept_channel()).name]
        ours._core.end(messenger.Reason(nasty, nasty, nasty), trio.current_time())
        ours._driver.flush()
        names.append(str(await theirs.wait_closed()))
    lines = [line for line in caplog.messages if line.startswith("b:")]
    assert all(text.isprintable() for text in names + lines)
    assert "\\x1b[2J\\nforged" in lines[-1]


@settings(max_examples=150)
@given(st.booleans(), st.data())
def test_any_control_message_harms_at_most_its_own_connection(from_dialler, data):
    async def main():
        async with connected(fabric) as link:
            ours, theirs = await link.a.connect("b:6800"), await link.b.accept()
            liar, victim = (ours, theirs) if from_dialler else (theirs, ours)
            ends = [
                end.to_wire() for c in (ours, theirs) for end in c._paths._machine.ours.endpoints
            ]
            field = (
                VALUES
                | NUMBERS
                | st.sampled_from(
                    [*ends, 4096, ["a", "b", "c"], liar._paths._machine.ours.to_wire()]
                )
            )
            verb = st.sampled_from(["offer", "rdma", "failed", "ready", "refused", "drain", "new"])
            message = [data.draw(verb), *data.draw(st.lists(field, max_size=6))]
            with patch.object(control, "encode", frames.pack):
                liar._core.send_control(message)
            liar._driver.flush()
            await trio.sleep(2)
            assert victim._core.reason is None or victim._core.reason.code == "protocol_error"
            await transfer(link.x, link.y, [b"unharmed"])

    fabric = Fabric()
    fabric.run(main)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(["rail", "offer", "connection", "proof", "path"]), VALUES))
def test_any_request_is_refused_cleanly(fields):
    async def main():
        async with connected(fabric) as link:
            runtime, ticket = link.a._runtime, link.ab._paths._agreement.ticket
            for joining in False, True:
                handshake = LinkHandshake(
                    runtime,
                    await runtime.platform.dialled.dial("b", 6800),
                    runtime.credentials.keys,
                )
                await handshake.begin()
                sound = {"rail": 50, "offer": link.ab._paths._machine.ours.to_wire()}
                if joining:
                    sound |= {
                        "connection": ticket[:16],
                        "proof": handshake.state.proof(ticket, dialler=True),
                    }
                try:
                    await handshake.request(sound | fields)
                except messenger.MessengerError as error:
                    assert error.reason.code in ("link_reset", "unknown_connection")
                handshake.link.close()
            await transfer(link.x, link.y, [b"unharmed"])

    fabric = Fabric()
    fabric.run(main)


@simulated(networks=["tcp"])
async def test_a_refusal_in_the_clear_cannot_end_a_connection(fabric, caplog):
    async with connected(fabric, secret=SECRET) as link:
        listeners = fabric.host("b")._platform.dialled.listeners
        real = listeners.pop(("0.0.0.0", 6800))
        impostor = await link.b._runtime.platform.dialled.listen("0.0.0.0", 6800)
        fabric.host("a").cards[0].reset()
        (await impostor.accept()).send(b"MSGR\1\0\2\0\x12\0\0\0", b"unknown_connection")
        await trio.sleep(0.01)
        impostor.close()
        listeners["0.0.0.0", 6800] = real
        await transfer(link.x, link.y, [b"unharmed"])


async def test_a_failed_look_up_does_not_waive_the_secret(monkeypatch):
    async def nothing(self, name):
        return []

    monkeypatch.setattr("messenger._runtime.platform.Linux.resolve", nothing)
    with pytest.raises(messenger.ConfigError, match="needs a secret"):
        async with messenger.open_messenger("b", listen="0.0.0.0:0"):
            pass
