"""The connecting commands, with certificates and no secret."""

import json
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import trio
from cryptography import x509

from messenger import open_messenger, rpc
from messenger._runtime.tasks import open_background
from messenger.cli import doctor
from messenger.cli.cert.authority import open_authority

from ..authority import DAY, Authority
from ..selftest import QUICK


@pytest.fixture(autouse=True)
def _authority(_own_directory, run, monkeypatch):
    monkeypatch.setattr(doctor, "_examine_host", lambda settings: [])
    monkeypatch.setenv("MESSENGER_RDMA", "off")
    run("cert init pki")
    run("cert issue pki osd.0 admin")


def files(name, **others):
    own = {"certificate_file": f"pki/{name}.crt", "key_file": f"pki/{name}.key"}
    return own | {"ca_file": "pki/ca.crt", "crl_file": "pki/ca.crl"} | others


def flags(settings):
    return " ".join(f"--{key.replace('_', '-')}={path}" for key, path in settings.items())


def codes(result, key="findings"):
    return [each["code"] for each in json.loads(result.stdout)[key]]


ADMIN = flags(files("admin"))


def test_every_command_works_and_shows_that_the_peer_is_verified(run, start):
    server = start(f"serve --listen 127.0.0.1:0 --no-encrypt --json {flags(files('osd.0'))}")
    name, address = json.loads(server.stdout.readline()).values()
    assert name == "osd.0"
    for line in "ping -c1", "doctor", "bench --seconds 10ms":
        assert "verified" in run(f"{line} {address} {ADMIN}").stdout.splitlines()[0]
        assert json.loads(run(f"{line} {address} {ADMIN} --json").stdout)["verified"] is True
    text = run(f"selftest {address} {ADMIN} --no-encrypt --json", *QUICK).stdout
    report = json.loads(text)
    assert report["hosts"]["local"]["name"] == "admin"
    statuses = {each["name"]: each["status"] for each in report["rails"][0]["checks"]}
    assert statuses["encryption"] == "passed"
    assert "pki" not in text
    assert Path("pki/admin.key").read_text().splitlines()[1] not in text


def test_bench_s_own_peer_takes_the_flags_and_the_table(run):
    Path("c.toml").write_text('[messenger.bench]\nca_file = "pki/ca.crt"')
    own = "--certificate-file pki/admin.crt --key-file pki/admin.key"
    report = json.loads(run(f"bench --seconds 10ms --config c.toml {own} --json").stdout)
    assert (report["peer"], report["verified"]) == ("admin", True)


async def test_a_command_goes_by_a_name_that_its_certificate_holds(run):
    class Names:
        async def mine(self) -> str:
            return rpc.current_call().connection.peer.name

    async def name_of(names, more=""):
        held = [x509.SubjectAlternativeName(map(x509.DNSName, names))]
        own = flags(authority.files(".", "client", extensions=held))
        result = await trio.to_thread.run_sync(run, f"call {server.address} mine {own} {more}")
        return json.loads(result.stdout)

    authority = Authority()
    async with (
        open_messenger("s", listen="127.0.0.1:0", **authority.files(".", "s")) as server,
        open_background() as nursery,
    ):
        await nursery.start(rpc.serve, server, rpc.Service.of(Names, Names()))
        assert await name_of(["a", "b"]) == "a"
        assert await name_of(["a", "b"], "--name b") == "b"
        assert await name_of(["a", "call"]) == "call"


async def test_status_and_doctor_tell_verified_peers_from_the_rest(run):
    async def output(line):
        return (await trio.to_thread.run_sync(run, line)).stdout

    run("keygen key")
    listening = partial(open_messenger, listen="127.0.0.1:0", secret_file="key")
    async with (
        listening("osd.0", **files("osd.0")) as new,
        listening("old") as old,
        open_messenger("admin", **files("admin")) as admin,
    ):
        for client in old, admin:
            await client.connect(new.address)
        status = await output("status osd.0")
        assert "Peer admin: 0 channels, verified, encrypted" in status
        assert "Peer old: 0 channels, encrypted" in status
        overview = await output(f"doctor {new.address} {old.address} --secret-file key {ADMIN}")
        assert f"Verified by a certificate: 1.\nNot verified: {old.address}\n" in overview


@pytest.mark.parametrize(
    ("code", "more"),
    [
        ("bad_file", "--ca-file missing"),
        ("bad_file", "--certificate-file pki/admin.key"),
        ("key_mismatch", "--key-file pki/osd.0.key"),
        ("certificate_wrong_name", "--name osd.0"),
        ("certificate_foreign", "--ca-file other/ca.crt"),
        ("certificate_revoked", "--crl-file later/ca.crl"),
    ],
)
def test_doctor_finds_a_fault_in_the_files(run, monkeypatch, tmp_path_factory, code, more):
    # It prints whole paths, and the name of this test's own folder would not fit on a line.
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("d"), dirs_exist_ok=True))
    run("cert init other")
    shutil.copytree("pki", "later")
    run("cert revoke later admin")
    assert codes(run(f"doctor {ADMIN} {more} --json", status=1)) == [code]
    assert run(f"doctor {ADMIN} {more}", status=1).stdout.startswith(f"{code}:")


@pytest.mark.parametrize("addresses", ["127.0.0.1:1", "127.0.0.1:1 127.0.0.2:1"])
def test_doctor_dials_nobody_with_files_that_cannot_be_used(run, monkeypatch, addresses):
    monkeypatch.delattr(doctor, "open_here")
    result = run(f"doctor {addresses} {ADMIN} --key-file missing --json", status=1)
    assert codes(result) == ["bad_file"]
    assert "no peer is tried" in result.stderr


async def test_doctor_warns_once_before_expiry_and_fails_after(run):
    authority = Authority()
    soon = flags(authority.files(".", "soon", starts=-80 * DAY, lasts=DAY))
    async with open_messenger("s", listen="127.0.0.1:0", **authority.files(".", "s")) as server:
        result = await trio.to_thread.run_sync(run, f"doctor {server.address} {soon} --json")
    assert (codes(result), codes(result, "warnings")) == ([], ["certificate_expiring"])
    assert result.stderr.count("certificate_expiring") == 1
    late = flags(authority.files(".", "late", starts=-80 * DAY, lasts=-DAY))
    assert codes(run(f"doctor {late} --json", status=1)) == ["certificate_expired"]


def test_a_bad_file_stops_another_command_with_its_reason(run):
    result = run(f"serve --listen 127.0.0.1:0 {ADMIN} --key-file pki/osd.0.key --json", status=2)
    assert json.loads(result.stdout)["error"]["code"] == "key_mismatch"


@pytest.mark.parametrize("name", ["client_1 é", ".".join(["a" * 40] * 3)])
def test_a_name_that_is_only_a_common_or_only_a_dns_name_is_sound(run, name):
    with open_authority(Path("pki")) as authority:
        authority.issue(name, authority.expiry)
    own = f"--certificate-file=pki/{name}.crt", f"--key-file=pki/{name}.key", f"--name={name}"
    assert codes(run(f"doctor {ADMIN} --json", *own)) == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_manual_s_file_and_openssl_recipe_give_sound_files(run):
    page = (Path(__file__).parents[2] / "docs/certificates.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S))
    run("cert issue pki client.admin")
    Path("cluster.toml").write_text(blocks["toml"])
    subprocess.run(["sh", "-ec", blocks["sh"]], check=True, capture_output=True)
    recipe = "--name osd.0 --certificate-file osd.0.crt --key-file osd.0.key --ca-file ca.crt"
    for line in "--config cluster.toml", "--config cluster.toml --name osd.0", recipe:
        result = run(f"doctor {line} --json")
        assert codes(result) == codes(result, "warnings") == []


def test_config_shows_the_paths(run):
    Path("pki/c.toml").write_text('ca_file = "ca.crt"\n[messenger.admin]\nkey_file = "admin.key"')
    rows = [line.split()[:2] for line in run("config pki/c.toml --name admin").stdout.splitlines()]
    for row in ["ca_file", "pki/ca.crt"], ["key_file", "pki/admin.key"], ["crl_file", "none"]:
        assert row in rows
