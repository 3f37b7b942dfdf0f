"""New files take effect with no restart and no loss, and bad ones change nothing."""

import itertools
import logging
import shutil
import ssl
import threading
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

import messenger
from messenger._config.certificates import PemFile
from messenger._config.secrets import generate
from messenger.protocols.renewal import Renewal
from messenger.testing._platform import SimulatedPlatform

from ..authority import DAY, HOUR, Authority, pem, write
from ..support import SECRET, active, connected, reset, simulated, transfer
from ..test_metrics import total, watch

READ = 2.1  # two polls


@asynccontextmanager
async def flowing(link):
    """Messages cross throughout, and none is lost."""

    async def exchange():
        for number in itertools.count():
            await transfer(link.x, link.y, [number])
            await transfer(link.y, link.x, [number])
            if done:
                return
            await trio.sleep(0.5)

    done = False
    async with trio.open_nursery() as nursery:
        nursery.start_soon(exchange)
        yield
        done = True


def shown(m):
    return m._runtime.credentials.identity.chain[0]


async def check_cut_off(link, code, within=10):
    with trio.fail_after(within):
        assert {(await each.wait_closed()).code for each in (link.ab, link.ba)} == {code}


@pytest.mark.parametrize("renewing", ["a", "b", "ab"])
@simulated(networks=["rdma"])
async def test_renewal_outlasts_expiry_and_revocation_of_the_old(fabric, ca, tmp_path, renewing):
    ends = {n: ca.files(tmp_path, n, lasts=20 if n in renewing else DAY) for n in "ab"}
    async with connected(fabric, **ends) as link, flowing(link):
        await trio.sleep(1)  # until every rail is up
        events, old = link.ab.rail_events(), [ca.issued[name] for name in renewing]
        for name in renewing:
            ca.files(tmp_path, name)
        await trio.sleep(30)
        for certificate, files in itertools.product(old, ends.values()):
            write(files["crl_file"], pem(ca.revoke(certificate)))
        await trio.sleep(10)
        assert not events.events
        reset(fabric)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("order", ["ab", "ba"])
@simulated(networks=["rdma"])
async def test_the_whole_authority_changes(fabric, ca, ends, tmp_path, overlap, order):
    new = Authority()  # of the same name
    async with connected(fabric, **ends) as link, flowing(link):
        steps = [(ca, [ca, new]), (new, [ca, new])] * overlap + [(new, [new])]
        for (issuer, trusts), name in itertools.product(steps, order):
            issuer.files(tmp_path, name, trusts=trusts)
            await trio.sleep(10 if overlap else 3)
        await trio.sleep(10)
        assert shown(link.a) == new.issued["a"] and shown(link.b) == new.issued["b"]
        reset(fabric)


@pytest.mark.parametrize("state", ["idle", "railless", "frozen"])
@pytest.mark.parametrize(("judge", "revoked"), ["ab", "ba"])
@simulated
async def test_a_revoked_peer_is_cut_off_in_10_s(fabric, ca, ends, judge, revoked, state):
    async with connected(fabric, **ends, secret=SECRET) as link:
        await active(link.ab, "rdma", 2)
        ours, theirs = (link.ab, link.ba) if judge == "a" else (link.ba, link.ab)
        if state == "frozen":
            fabric.host(revoked).slow(15)
        for card in fabric.host(revoked).cards * (state == "railless"):
            card.cut()
        write(ends[judge]["crl_file"], pem(ca.revoke(revoked)))
        with trio.fail_after(7.1):
            assert (await ours.wait_closed()).code == "certificate_revoked"
        fabric.heal()
        fabric.host(revoked).slow(0)
        can_learn = state != "railless" or revoked == "a"  # a listener cannot dial to find out
        code = "certificate_revoked" if can_learn else "reconnect_timeout"
        assert (await theirs.wait_closed()).code == code
        with pytest.raises(messenger.ConnectError, match="certificate_revoked"):
            await link.a.connect("b:6800")


@simulated
async def test_a_revoked_peer_that_renews_in_time_stays_though_it_had_no_rail(
    fabric, ca, ends, tmp_path
):
    async with connected(fabric, **ends) as link, flowing(link):
        write(ends["b"]["crl_file"], pem(ca.revoke("a")))
        await trio.sleep(READ)
        reset(fabric)
        ca.files(tmp_path, "a")
        await trio.sleep(15)


@simulated
async def test_revocation_during_a_slow_admit_earns_no_grace(fabric, ca, ends):
    async def admit(peer):
        write(ends["b"]["crl_file"], pem(ca.revoke("a")))
        await trio.sleep(9)
        return True

    host = fabric.host("b")
    async with (
        host.open_messenger("b", listen="0.0.0.0:6800", admit=admit, **ends["b"]) as b,
        fabric.host("a").open_messenger("a", **ends["a"]) as a,
    ):
        connection = await a.connect("b:6800")
        assert not b.statistics().connections
        assert (await connection.wait_closed()).code == "certificate_revoked"


@simulated
async def test_an_authority_that_is_removed_takes_its_peers_along(fabric, ends):
    async with connected(fabric, **ends) as link:
        write(ends["b"]["ca_file"], pem(Authority("another").certificate))
        await check_cut_off(link, "certificate_foreign")
        assert "the ca_file of b" in (await link.ab.wait_closed()).detail


@simulated
async def test_expiry_is_warned_of_once_and_then_ends_connections(fabric, ca, tmp_path, caplog):
    ends = {"a": ca.files(tmp_path, "a", starts=-50, lasts=50), "b": ca.files(tmp_path, "b")}
    async with connected(fabric, **ends) as link:
        registry = watch(link.a)
        end = total(registry, "expiry_timestamp_seconds", file="certificate_file")
        assert end == ca.issued["a"].not_valid_after_utc.timestamp()
        await trio.sleep(20)  # past two thirds, when cert-manager renews
        assert not caplog.records and not total(registry, "certificate_problems")
        await trio.sleep(12)
        assert caplog.text.count("[certificate_expiring]") == 1
        assert total(registry, "certificate_problems", reason="certificate_expiring") == 1
        await transfer(link.x, link.y, [b"still valid"])
        await check_cut_off(link, "certificate_expired", 25)


@simulated
async def test_a_certificate_from_a_fast_clock_waits_its_time(fabric, ca, ends, tmp_path, caplog):
    async with connected(fabric, **ends) as link, flowing(link):
        ca.files(tmp_path, "a", starts=15)
        await trio.sleep(5)
        assert shown(link.a) != ca.issued["a"] and "not_yet_valid" in caplog.text
        await trio.sleep(12)
        assert shown(link.a) == ca.issued["a"]


@simulated
async def test_a_peer_s_old_certificate_serves_until_we_trust_its_new(
    fabric, ca, ends, tmp_path, caplog
):
    new = Authority("new")
    async with connected(fabric, **ends) as link, flowing(link):
        new.files(tmp_path, "a", trusts=[ca, new])
        await trio.sleep(15)
        assert "b: goes on with the former certificate of a" in caplog.text
        new.files(tmp_path, "b")
        await trio.sleep(15)


@simulated
async def test_a_peer_whose_clock_is_ahead_renews(fabric, ca, ends, tmp_path):
    ca.files(tmp_path, "a", lasts=20)
    platform = fabric.host("a")._platform
    platform.wall_clock = lambda clock=platform.wall_clock: clock() + HOUR
    async with connected(fabric, **ends) as link, flowing(link):
        ca.files(tmp_path, "a", starts=21)  # for b, only within the grace
        await trio.sleep(35)


@simulated
async def test_a_renewal_must_keep_the_name(fabric, ca, ends, tmp_path):
    async with connected(fabric, **ends) as link:
        link.a._runtime.credentials._reloader._name = "c"  # so that it takes the files
        write(ends["b"]["crl_file"], pem(ca.revoke("a")))
        ca.files(tmp_path, "c", holder="a")
        await check_cut_off(link, "certificate_wrong_name")


def spoil(how, issuer, files):
    setting, _, manner = how.partition(" ")
    path, key_file = files[setting], files["key_file"]
    data = path.read_bytes()
    match manner:
        case "missing":
            path.unlink()
        case "empty":
            path.write_bytes(b"")
        case "half":
            path.write_bytes(data[: len(data) // 4])
        case "last block cut":
            path.write_bytes(data + data[:100])
        case "last block barely begun":
            path.write_bytes(data + data[:7])
        case "damaged":
            path.write_bytes(data[:40] + data[48:])
        case "that only OpenSSL rejects":  # its name is a VisibleString
            der = issuer.root.certificate.public_bytes(Encoding.DER)
            der = der.replace(b"\x0c\x09authority", b"\x1a\x09authority")
            path.write_text(ssl.DER_cert_to_PEM_cert(der))
        case "mismatched":
            path.write_bytes(pem(issuer.issue("b")[1]))
        case "a daemon's":
            path.write_bytes(pem(issuer.issued["b"]))
        case "all expired":
            path.write_bytes(pem(Authority(lasts=-60).certificate))
        case "a stranger's":
            path.write_bytes(pem(Authority().crl()))
        case _:
            terms = {"starts": -HOUR, "lasts": -60} if manner == "expired" else {}
            chain, key = issuer.issue("c" if manner == "wrong name" else "b", **terms)
            path.write_bytes(pem(*chain[: 1 if manner == "no intermediate" else None]))
            key_file.write_bytes(pem(key))


SPOILED = {
    **{
        f"{setting}_file {manner}": "bad_file"
        for setting in ("certificate", "key", "ca", "crl")
        for manner in ("missing", "empty", "half", "last block cut", "damaged")
    },
    "ca_file last block barely begun": "bad_file",
    "ca_file that only OpenSSL rejects": "bad_file",
    "ca_file a daemon's": "bad_file",
    "ca_file all expired": "certificate_expired",
    "crl_file a stranger's": "bad_file",
    "key_file mismatched": "key_mismatch",
    "certificate_file expired": "certificate_expired",
    "certificate_file wrong name": "certificate_wrong_name",
    "certificate_file no intermediate": "certificate_foreign",
}


@pytest.mark.parametrize("how", SPOILED)
@simulated(networks=["tcp"])
async def test_a_bad_file_is_reported_once_and_the_old_stays(fabric, ca, tmp_path, how, caplog):
    issuer = Authority("intermediate", ca)
    ends = {name: issuer.files(tmp_path, name) for name in "ab"}
    label = how.split()[0].replace("key", "certificate")
    async with connected(fabric, **ends, rdma="off") as link:
        registry, before = watch(link.b), link.b._runtime.credentials.certificates
        spoil(how, issuer, ends["b"])
        await trio.sleep(8)
        (message,) = caplog.messages
        assert f"b: keeps what {label} held" in message and f"[{SPOILED[how]}]" in message
        assert total(registry, "bad_file") == total(registry, "bad_file", file=label) == 1
        assert link.b._runtime.credentials.certificates == before
        assert (await link.a.connect("b:6800")).peer.verified
        issuer.files(tmp_path, "b")
        await trio.sleep(READ)
        assert total(registry, "bad_file") == 0 and shown(link.b) == issuer.issued["b"]
        await transfer(link.x, link.y, [b"unharmed"])


@simulated
async def test_what_one_poll_alone_sees_is_neither_used_nor_reported(fabric, ca, ends, caplog):
    async with connected(fabric, **ends) as link:
        before, path = link.b._runtime.credentials.certificates, ends["b"]["ca_file"]
        for data in b"-----BEGIN", pem(Authority().certificate), path.read_bytes():
            await trio.sleep(0.5)
            path.write_bytes(data)
            await trio.sleep(0.5)
            assert link.b._runtime.credentials.certificates == before
        await trio.sleep(READ)
        assert not caplog.records


@simulated
async def test_a_bad_key_does_not_hold_up_a_revocation(fabric, ca, ends):
    async with connected(fabric, **ends) as link:
        ends["b"]["key_file"].write_bytes(b"")
        write(ends["b"]["crl_file"], pem(ca.revoke("a")))
        await check_cut_off(link, "certificate_revoked")


@simulated
async def test_a_list_may_be_absent_at_first_and_stale_when_it_comes(fabric, ca, ends, caplog):
    ends["b"]["crl_file"].unlink()
    async with connected(fabric, **ends) as link:
        await trio.sleep(5)
        assert caplog.text.count("[crl_missing]") == len(caplog.records) == 1
        write(ends["b"]["crl_file"], pem(ca.crl(lasts=-60)))
        await trio.sleep(10)
        assert "[crl_stale]" in caplog.text and (await link.a.connect("b:6800")).peer.verified
        ca.revoke("a")
        write(ends["b"]["crl_file"], pem(ca.crl(lasts=-60)))
        await check_cut_off(link, "certificate_revoked")


@pytest.mark.parametrize("how", ["number", "date", "same second", "cut bundle", "intermediate's"])
@simulated(networks=["tcp"])
async def test_an_older_or_lost_list_undoes_no_revocation(fabric, ca, tmp_path, how, caplog):
    other = Authority("other")
    issuer = Authority("intermediate", ca) if how == "intermediate's" else ca
    ends = {name: ca.files(tmp_path, name, trusts=[ca, other]) for name in "ab"}
    files, path = issuer.files(tmp_path, "c"), ends["b"]["crl_file"]
    now, then = {
        "number": ({"number": 2, "starts": -DAY}, {"number": 1, "starts": -HOUR}),
        "same second": ({"number": 1}, {"number": 1}),
    }.get(how, ({"starts": -HOUR}, {}))
    older = pem(other.crl()) + pem(issuer.crl(**then)) * (how != "cut bundle")
    issuer.revoke("c")
    write(path, pem(other.crl(), issuer.crl(**now)))
    async with (
        connected(fabric, **ends, rdma="off") as link,
        fabric.host("c").open_messenger("c", rdma="off", **files) as c,
    ):
        write(path, older)
        await trio.sleep(5)
        assert caplog.text.count("b: keeps what crl_file held") == 1
        with pytest.raises(messenger.ConnectError, match="certificate_revoked"):
            await c.connect("b:6800")
        issuer.issue("another")
        issuer.revoke("another")
        write(path, pem(other.crl(), issuer.crl(number=3, starts=-60)))
        await trio.sleep(READ)
        assert total(watch(link.b), "bad_file") == 0


@pytest.mark.parametrize("last", [("ca_file", "crl_file"), ("crl_file", "ca_file")])
@simulated(networks=["tcp"])
async def test_an_authority_that_has_revoked_can_be_replaced(fabric, ca, ends, tmp_path, last):
    new = Authority()  # of the same name, and its numbers begin again
    ca.issue("c")
    ca.revoke("c")
    steps = [
        ("crl_file", pem(ca.crl(number=9), new.crl(number=1))),
        ("ca_file", pem(ca.certificate, new.certificate)),
    ]
    final = {"ca_file": pem(new.certificate), "crl_file": pem(new.crl(number=1))}

    async def copy(steps):
        for (setting, data), files in itertools.product(steps, ends.values()):
            write(files[setting], data)
            await trio.sleep(READ)

    async with connected(fabric, **ends, rdma="off") as link, flowing(link):
        await copy(steps)
        for name, files in ends.items():
            chain, key = new.issue(name)
            write(files["certificate_file"], pem(*chain))
            write(files["key_file"], pem(key))
        await copy((setting, final[setting]) for setting in last)
        await trio.sleep(10)
        assert total(watch(link.b), "bad_file") == 0
        assert len(link.b._runtime.credentials.certificates.trust.crls) == 1


@pytest.mark.parametrize("limits", [{}, {"window": 1024, "max_message_size": 64}])
@simulated(networks=["rdma"])
async def test_files_written_seconds_apart_cost_no_rail(fabric, ca, tmp_path, limits):
    (secret := tmp_path / "secret").write_text(generate())
    ends = {name: ca.files(tmp_path, name, lasts=25) for name in "ab"}
    options = limits | {"secret_file": secret, "reconnect_timeout": 0}
    async with connected(fabric, **ends, **options) as link, flowing(link):
        await trio.sleep(1)  # until every rail is up
        events = link.ab.rail_events()
        for name, files in ends.items():
            names = [x509.DNSName(each) for each in [name] + ["x" * 60] * 900]  # near 64 KiB
            chain, key = ca.issue(name, extensions=[x509.SubjectAlternativeName(names)])
            for path, data in (files["certificate_file"], chain[0]), (files["key_file"], key):
                write(path, pem(data))
                secret.write_text(generate())
                await trio.sleep(4)
        await trio.sleep(20)
        assert not events.events


@pytest.mark.parametrize("renewing", "ab")
@simulated(networks=["tcp"])
async def test_many_connections_renew_a_few_at_a_time(
    fabric, ca, ends, tmp_path, renewing, monkeypatch
):
    times, start = [], Renewal.start

    def note(*arguments):
        times.append(trio.current_time())
        return start(*arguments)

    monkeypatch.setattr(Renewal, "start", note)
    async with connected(fabric, **ends, rdma="off") as link:
        for _ in range(39):
            await link.a.connect("b:6800")
        ca.files(tmp_path, renewing)
        await trio.sleep(READ + 0.1)
    assert len(times) >= 40 and max(times) - min(times) > 0.04


@simulated
async def test_ends_with_an_authority_each_can_renew(fabric, tmp_path):
    ours, theirs = Authority("ours"), Authority("theirs")
    a, b = ours.files(tmp_path, "a", trusts=[theirs]), theirs.files(tmp_path, "b", trusts=[ours])
    async with connected(fabric, a=a, b=b) as link:
        ours.files(tmp_path, "a", trusts=[theirs])
        await trio.sleep(READ)
        assert shown(link.a) == ours.issued["a"]


@simulated
async def test_kubernetes_swaps_a_link_and_the_daemon_changes_directory(
    fabric, ca, ends, tmp_path, monkeypatch
):
    def publish(version):
        ca.files(tmp_path, "b", holder=version)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..1")
    for path in ends["b"].values():
        (tmp_path / path.name).symlink_to(f"..data/{path.name}")
    monkeypatch.chdir(tmp_path)
    b = {setting: path.name for setting, path in ends["b"].items()}
    async with connected(fabric, a=ends["a"], b=b) as link:
        monkeypatch.chdir("/")
        publish("..2")
        shutil.rmtree(tmp_path / "..1")
        await trio.sleep(READ)
        assert shown(link.b) == ca.issued["b"]


async def test_a_hung_file_system_stops_neither_messages_nor_closing(ends, monkeypatch, caplog):
    monkeypatch.setattr("messenger._runtime.credentials._POLL", 0.001)
    reported, released, read = trio.Event(), threading.Event(), PemFile.read

    def hang(*arguments):
        released.wait()
        return read(*arguments)

    def note(record):
        if "Check their file system" in record.getMessage():
            reported.set()
        return True

    monkeypatch.setattr(logging.getLogger("messenger"), "filters", [note])
    try:
        async with connected(**ends) as link:
            monkeypatch.setattr(PemFile, "read", hang)
            await reported.wait()
            await transfer(link.x, link.y, [b"meanwhile"])
    finally:
        released.set()


@simulated
async def test_with_no_files_nothing_is_polled(fabric, monkeypatch):
    polls = []
    monkeypatch.setattr(SimulatedPlatform, "run_blocking", polls.append)
    async with connected(fabric, secret=SECRET):
        await trio.sleep(5)
    assert not polls


# Secrets


@pytest.mark.parametrize("order", ["ab", "ba"])
@simulated
async def test_a_secret_rotates_with_no_restart(fabric, tmp_path, order):
    old, new = generate(), generate()
    files = {name: [tmp_path / f"{name}.{n}" for n in (1, 2)] for name in "ab"}
    for path in *files["a"], *files["b"]:
        path.write_text(old)
    async with connected(fabric, **{name: {"secret_file": files[name]} for name in "ab"}) as link:
        for index, name in itertools.product([0, 1], order):
            files[name][index].write_text(new)
            await trio.sleep(READ)
            reset(fabric)
            with trio.fail_after(20):
                await transfer(link.x, link.y, [b"resumed"])
                await active(link.ab, "rdma", 2)
        async with fabric.host("c").open_messenger("c", secret=old) as c:
            with pytest.raises(messenger.ConnectError, match="wrong_secret"):
                await c.connect("b:6800")


@pytest.mark.parametrize("data", [None, "", "short", "0123456789abcdef" * 2])
@simulated
async def test_a_bad_secret_file_is_reported_once(fabric, tmp_path, data, caplog):
    (path := tmp_path / "secret").write_text(secret := generate())
    async with connected(fabric, a={"secret": secret}, b={"secret_file": path}) as link:
        path.unlink() if data is None else path.write_text(data)
        await trio.sleep(8)
        await link.a.connect("b:6800")
        assert total(watch(link.b), "bad_file", file="secret_file") == 1
    (message,) = caplog.messages
    assert "keeps what secret_file held" in message and "0123456789" not in message
