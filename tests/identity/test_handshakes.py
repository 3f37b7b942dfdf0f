"""A certificate proves a name, on every rail and every resumption, and `admit` has its say."""

from dataclasses import replace

import pytest
import trio
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

import messenger
from messenger._paths.dialler import identify
from messenger._paths.handshake import LinkHandshake
from messenger.fabric.address import parse_address
from messenger.protocols.handshake import Handshake, Refused
from messenger.protocols.paths import UNKNOWN_CONNECTION

from ..authority import DAY, HOUR, Authority
from ..relay import Relay
from ..support import SECRET, active, connected, mixed, reset, simulated, transfer

LISTEN = "0.0.0.0:6800"


async def refusal(fabric, a, b):
    async with (
        fabric.host("b").open_messenger("b", listen=LISTEN, **b) as listener,
        fabric.host("a").open_messenger("a", **a) as dialler,
    ):
        with pytest.raises(messenger.ConnectError) as caught:
            await dialler.connect("b:6800")
        await trio.sleep(0.1)
        assert not listener.statistics().connections
        return caught.value.reason


@pytest.mark.parametrize("encrypt", [True, False])
@simulated
async def test_a_connection_is_verified_uses_every_rail_and_resumes(fabric, ends, encrypt, caplog):
    async with connected(fabric, **ends, encrypt=encrypt) as link:
        assert link.ab.peer == messenger.Peer("b", link.b.incarnation, verified=True)
        assert link.ba.peer == messenger.Peer("a", link.a.incarnation, verified=True)
        assert await identify(link.a._runtime, parse_address("b:6800")) == link.ab.peer
        assert link.ab.statistics().encrypted == encrypt
        await active(link.ab, "rdma", 2)
        assert not caplog.records
        reset(fabric)
        await transfer(link.x, link.y, mixed(8))
        await active(link.ab, "rdma", 2)


async def test_on_real_sockets_the_wire_shows_no_name_or_payload(nursery, ca, tmp_path):
    relay, name = Relay(nursery), "a-telling-name"
    async with (
        messenger.open_messenger("b", listen="127.0.0.1:0", **ca.files(tmp_path, "b")) as b,
        messenger.open_messenger(name, **ca.files(tmp_path, name)) as a,
    ):
        x = await (await a.connect(await relay.to(b.address))).open_channel("data")
        y = await (await b.accept()).accept_channel()
        for _ in range(2):
            await transfer(x, y, [name])
            relay.reset()
        await transfer(x, y, [name])
    assert len(relay.recordings) >= 3
    assert not any(name.encode() in there for there, _ in relay.recordings)


def faulty(ca, folder, name, fault):
    def files(issuer=ca, **terms):
        return issuer.files(folder, name, trusts=[ca], **terms)

    match fault:
        case "expired":
            return files(starts=-HOUR, lasts=-60)
        case "expired intermediate":
            return files(Authority("intermediate", ca, lasts=-60))
        case "not_yet_valid":
            return files(starts=HOUR)
        case "foreign":
            return files(Authority("another"))
        case "foreign with our authority's name":
            return files(Authority())
        case "wrong_name":
            return ca.files(folder, "osd.1", holder=name)
        case "wrong_name in spite of its common name" | "wrong_name by a wildcard":
            dns = x509.DNSName("*" if "wildcard" in fault else "other")
            return files(extensions=[x509.SubjectAlternativeName([dns])])
        case "invalid use":
            return files(extensions=[x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CODE_SIGNING])])
        case "invalid issuer, which is a mere daemon":
            daemon = Authority("daemon", ca)
            daemon.intermediates = (ca.sign(daemon.subject, daemon.key, [], -60, DAY),)
            return files(daemon)
        case "revoked" | "revoked intermediate":
            issuer = Authority("intermediate", ca) if "intermediate" in fault else ca
            options = files(issuer)
            ca.revoke(name if issuer is ca else issuer.certificate)
            return options


@pytest.mark.parametrize(
    "fault",
    [
        *("expired", "expired intermediate", "not_yet_valid", "revoked", "revoked intermediate"),
        *("foreign", "foreign with our authority's name", "wrong_name", "wrong_name by a wildcard"),
        *("wrong_name in spite of its common name", "invalid use"),
        "invalid issuer, which is a mere daemon",
    ],
)
@pytest.mark.parametrize(("bad", "good"), ["ab", "ba"])
@simulated
async def test_both_ends_learn_what_is_wrong_and_the_secret_is_no_way_round(
    fabric, ca, tmp_path, fault, bad, good, caplog
):
    options = {bad: faulty(ca, tmp_path, bad, fault), good: ca.files(tmp_path, good)}
    reason = await refusal(fabric, *(options[name] | {"secret": SECRET} for name in "ab"))
    assert reason.code == f"certificate_{fault.split()[0]}" and reason.remedy
    assert f"b: {'refused' if bad == 'a' else 'was refused by'} 10.0.0.2: {reason}" in caplog.text
    if "foreign" in fault:
        assert all(f"the ca_file of {good}" in each for each in (reason.detail, reason.remedy))
    if "revoked" not in fault:  # its own list is older
        assert f"{bad}: {reason}".replace(f"the ca_file of {good}", "ca_file") in caplog.messages


@pytest.mark.parametrize(
    ("extension", "name"),
    [
        (x509.UniformResourceIdentifier("spiffe://ceph/osd.0"), "spiffe://ceph/osd.0"),
        (x509.UniformResourceIdentifier("spiffe://ceph/osd.0"), "common"),
        (x509.DNSName("osd.0"), "osd.0"),
    ],
)
@simulated
async def test_where_a_name_may_stand(fabric, ca, ends, tmp_path, extension, name):
    files = ca.files(tmp_path, "common", extensions=[x509.SubjectAlternativeName([extension])])
    async with (
        connected(fabric, **ends) as link,
        fabric.host("c").open_messenger(name, **files) as c,
    ):
        await c.connect("b:6800")
        assert (await link.b.accept()).peer == messenger.Peer(name, c.incarnation, True)


@simulated
async def test_a_stranger_s_subject_stays_text(fabric, ca, ends, tmp_path, caplog):
    evil = Authority("x\n\x1b[2Jforged")
    files = evil.files(tmp_path, "y\n\x1b[2J", holder="a", trusts=[ca], extensions=[])
    await refusal(fabric, files, ends["b"])
    assert "forged" in caplog.text and all(each.isprintable() for each in caplog.messages)


KINDS = ["none", "secret", "certificate", "both"]
OUTCOMES = """
none                secret_missing      certificate_missing secret_missing
secret_missing      secret              certificate_missing secret
certificate_missing certificate_missing verified            verified
secret_missing      secret              verified            verified
"""


@pytest.mark.parametrize("dialler", KINDS)
@pytest.mark.parametrize("listener", KINDS)
@simulated
async def test_who_may_talk_to_whom(fabric, ends, dialler, listener, caplog):
    def options(name, kind):
        files = ends[name] if kind in ("certificate", "both") else {}
        return files | {"insecure": True, "secret": SECRET if kind in ("secret", "both") else None}

    a, b = options("a", dialler), options("b", listener)
    outcome = OUTCOMES.split()[4 * KINDS.index(dialler) + KINDS.index(listener)]
    if outcome.endswith("missing"):
        assert (reason := await refusal(fabric, a, b)).code == outcome
        if outcome == "certificate_missing":
            lacking = "listener" if dialler == "certificate" else "dialler"
            assert f"the {lacking} has no certificate" in reason.detail
            assert reason.detail in caplog.text
        return
    async with connected(fabric, a=a, b=b) as link:
        assert link.ab.peer.verified == link.ba.peer.verified == (outcome == "verified")
        await active(link.ab, "rdma", 2)
        reset(fabric)
        await transfer(link.x, link.y, [b"resumed"])


async def test_loopback_is_no_exception(ends):
    async with (
        messenger.open_messenger("b", listen="127.0.0.1:0", **ends["b"]) as b,
        messenger.open_messenger("a") as a,
    ):
        with pytest.raises(messenger.ConnectError, match="certificate_missing"):
            await a.connect(b.address)


@pytest.mark.parametrize("careless", ["dialler", "acceptor"])
async def test_a_forged_refusal_does_not_downgrade(nursery, ends, careless, monkeypatch):
    """The relay puts the refusal of a listener with no certificates in place of its flight."""

    def forge(data):
        is_server_hello = data.startswith(b"MSGR\1\0\3\0") and data[17] == 2
        return b"MSGR\1\0\2\0\x0e\0\0\0secret_missing" if is_server_hello else data

    relay = Relay(nursery)
    relay.tamper = forge
    monkeypatch.setattr(f"messenger._paths.{careless}.check_not_downgraded", lambda *_: None)
    async with (
        messenger.open_messenger("b", listen="127.0.0.1:0", secret=SECRET, **ends["b"]) as b,
        messenger.open_messenger("a", secret=SECRET, **ends["a"]) as a,
    ):
        with pytest.raises(messenger.ConnectError, match=r"\[downgrade\]"):
            await a.connect(await relay.to(b.address))
        assert len(relay.recordings) == 2 and not b.statistics().connections


@pytest.mark.parametrize("proof", ["secret", "another name", "the same name"])
@simulated
async def test_even_with_the_ticket_a_rail_needs_the_name(fabric, ca, ends, tmp_path, proof):
    name = "c" if proof == "another name" else "a"
    files = {} if proof == "secret" else ca.files(tmp_path, name, holder="c")
    async with (
        connected(fabric, **ends, secret=SECRET) as link,
        fabric.host("c").open_messenger(name, secret=SECRET, **files) as other,
    ):
        runtime, ticket = other._runtime, link.ab._paths._agreement.ticket
        runtime.hello = replace(runtime.hello, incarnation=link.a.incarnation)
        socket = await runtime.platform.dialled.dial("b", 6800)
        handshake = LinkHandshake(runtime, socket, runtime.credentials.keys, tls=bool(files))
        await handshake.begin()
        mac = handshake.state.proof(ticket, dialler=True)
        request = {"rail": 99, "connection": ticket[:16], "proof": mac}
        if proof == "the same name":
            assert "proof" in await handshake.request(request)
        else:
            with pytest.raises(Refused, match="unknown_connection"):
                await handshake.request(request)
        socket.close()


@pytest.mark.parametrize("same_incarnation", [False, True])
@pytest.mark.parametrize("successor", ["secret", "another name", "foreign", "the same name"])
@simulated(networks=["tcp"])
async def test_only_the_same_name_can_end_a_verified_connection(
    fabric, ca, ends, tmp_path, successor, same_incarnation
):
    name = "c" if successor == "another name" else "b"
    issuer = Authority() if successor == "foreign" else ca
    files = {} if successor == "secret" else issuer.files(tmp_path, name, holder="c", trusts=[ca])
    host = fabric.host("b")
    options = ends["a"] | {"secret": SECRET, "reconnect_timeout": 5}
    async with fabric.host("a").open_messenger("a", **options) as a:
        async with host.open_messenger("b", listen=LISTEN, **ends["b"]):
            connection = await a.connect("b:6800")
            host.restart()
            await trio.sleep_forever()
        async with host.open_messenger(name, listen=LISTEN, secret=SECRET, **files) as other:
            if same_incarnation:  # so that it answers with an authentic unknown_connection
                hello = other._runtime.hello
                other._runtime.hello = replace(hello, incarnation=connection.peer.incarnation)
            reason = await connection.wait_closed()
    if successor == "the same name":
        assert reason.code == (UNKNOWN_CONNECTION.code if same_incarnation else "peer_restarted")
    else:
        assert reason.code == "reconnect_timeout"


@pytest.mark.parametrize("secret", [SECRET, None])
@simulated
async def test_a_peer_that_restarts_with_a_certificate_is_seen_to_restart(fabric, ends, secret):
    host = fabric.host("b")
    async with fabric.host("a").open_messenger("a", secret=SECRET, **ends["a"]) as a:
        async with host.open_messenger("b", listen=LISTEN, secret=SECRET):
            connection = await a.connect("b:6800")
            host.restart()
            await trio.sleep_forever()
        async with host.open_messenger("b", listen=LISTEN, secret=secret, **ends["b"]):
            assert (await connection.wait_closed()).code == "peer_restarted"
            assert (await a.connect("b:6800")).peer.verified


@simulated
async def test_a_crowd_is_served_and_strangers_who_begin_tls_make_way(fabric, ends):
    async with connected(fabric, **ends, max_handshakes=4, rdma="off") as link:
        runtime, idle = link.a._runtime, []
        for _ in range(12):
            idle.append(await runtime.platform.dialled.dial("b", 6800))
            idle[-1].send(LinkHandshake(runtime, idle[-1], [], tls=True).state.greet(), b"")
        with trio.fail_after(1):
            async with trio.open_nursery() as nursery:
                for _ in range(12):
                    nursery.start_soon(link.a.connect, "b:6800")
        assert len(link.a.statistics().connections) == 13


# admit


@pytest.mark.parametrize("is_async", [False, True])
@simulated
async def test_admit_is_asked_once_at_each_end_and_tells_peers_apart(fabric, ends, is_async):
    seen = []

    def admit(peer):
        seen.append(peer)
        return peer.verified or peer.name.startswith("client.")

    async def admit_slowly(peer):
        await trio.sleep(1)
        return admit(peer)

    options = {"secret": SECRET, "admit": admit_slowly if is_async else admit}
    async with connected(fabric, **ends, **options) as link:
        await active(link.ab, "rdma", 2)
        reset(fabric)
        await transfer(link.x, link.y, [b"resumed"])
        await identify(link.a._runtime, parse_address("b:6800"))
        assert seen == [link.ab.peer, link.ba.peer]
        async with fabric.host("c").open_messenger("client.1", secret=SECRET) as client:
            assert not (await client.connect("b:6800")).peer.verified
        async with fabric.host("c").open_messenger("a", secret=SECRET) as impostor:
            with pytest.raises(
                messenger.ConnectError, match=r"no certificate proves.*not_admitted"
            ):
                await impostor.connect("b:6800")


def raises(peer):
    raise KeyError("a private matter")


async def says_no(peer):
    return False


@pytest.mark.parametrize("admit", [raises, says_no, lambda peer: None])
@pytest.mark.parametrize("end", "ab")
@simulated
async def test_a_peer_that_is_not_admitted_learns_that_and_no_more(
    fabric, ends, end, admit, caplog, monkeypatch
):
    offered, seal = [], Handshake.seal

    def spy(self, fields, *rest):
        offered.extend([self._hello.name] * ("offer" in fields))
        return seal(self, fields, *rest)

    monkeypatch.setattr(Handshake, "seal", spy)
    ends[end]["admit"] = admit
    reason = await refusal(fabric, **ends)
    assert reason.code == "not_admitted" and "private" not in str(reason)
    assert str(reason) in caplog.text and ("a private matter" in caplog.text) == (admit is raises)
    assert end not in offered and (end == "a" or offered == ["a"])


async def test_admit_on_a_real_host_needs_no_certificates():
    with pytest.raises(messenger.ConnectError, match="not_admitted"):
        async with connected(b={"admit": lambda peer: peer.name != "a"}):
            pass
    with pytest.raises(messenger.ConfigError, match="admit takes a function"):
        async with messenger.open_messenger("a", admit=["b"]):
            pass
