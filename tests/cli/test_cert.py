"""`messenger cert`, with OpenSSL as the judge of what it writes."""

import errno
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from messenger.cli.cert import signing
from messenger.cli.cert.authority import create_authority, open_authority

LONG = ".".join(["a" * 40] * 3)


@pytest.fixture(autouse=True)
def _authority(_own_directory, run):
    run("cert init pki")


def verdict(file, *, ca="pki/ca.crt", crl="pki/ca.crl", purpose="sslclient"):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = f"openssl verify -x509_strict -crl_check -CAfile {ca} -CRLfile {crl} -purpose"
    done = subprocess.run([*command.split(), purpose, file], capture_output=True, text=True)
    if "certificate revoked" in done.stderr:
        return "revoked"
    return done.stderr if done.returncode else "ok"


def read(file):
    return x509.load_pem_x509_certificate(Path(file).read_bytes())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def said(result):
    return " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("name", "dns", "common"),
    [
        ("osd.0", True, True),
        ("client_1 é", False, True),
        ("*.osd", False, True),
        ("issued", True, True),
        (LONG, True, False),
    ],
)
def test_a_certificate_holds_its_name_for_both_roles(name, dns, common):
    with open_authority(Path("pki")) as authority:
        authority.issue(name, authority.expiry)
    file = f"pki/{name}.crt"
    assert verdict(file) == verdict(file, purpose="sslserver") == "ok"
    certificate = read(file)
    values = [each.value for each in certificate.extensions]
    names = [each.value for v in values if isinstance(v, x509.SubjectAlternativeName) for each in v]
    assert names == [name] * dns
    assert [each.value for each in certificate.subject] == [name] * common
    key = load_pem_private_key(Path(f"pki/{name}.key").read_bytes(), None)
    assert key.public_key() == certificate.public_key()


@pytest.mark.parametrize("umask", [0, 0o077])
def test_keys_are_private_and_the_rest_is_not(run, umask):
    former = os.umask(umask)
    try:
        run("cert init new/pki")
        run("cert issue new/pki a")
    finally:
        os.umask(former)
    modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in Path("new/pki").glob("[!.]*.*")}
    public = dict.fromkeys(["ca.crt", "ca.crl", "a.crt"], 0o644)
    assert modes == public | {"ca.key": 0o600, "a.key": 0o600}


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_a_renewed_key_keeps_its_owner(run):
    run("cert issue pki a")
    os.chown("pki/a.key", 1234, 1234)
    run("cert issue pki a")
    assert Path("pki/a.key").stat().st_uid == 1234


@pytest.mark.parametrize("kept", ["ca.crt", "ca.key", "ca.crl"])
def test_no_part_of_an_authority_is_overwritten(run, kept):
    for path in set(Path("pki").glob("ca.*")) - {Path("pki", kept)}:
        path.unlink()
    before = contents()
    assert f"{kept} already exists" in said(run("cert init pki", status=2))
    assert contents() == before


@pytest.mark.parametrize("command", ["issue", "revoke"])
@pytest.mark.parametrize("name", ["ca", "CA", "../x", "a/b", "", " ", "..", "\x1b[2J", "_" * 65])
def test_a_bad_name_changes_nothing(run, command, name):
    run("cert issue pki good")
    before = contents()
    assert "\x1b" not in run(f"cert {command} pki good", name, status=2).output
    assert contents() == before


def test_the_lifetime_is_backdated_and_ends_with_the_authority(run, monkeypatch):
    assert not run("cert issue pki a --days 2").stderr
    now, certificate = datetime.now(UTC), read("pki/a.crt")
    assert certificate.not_valid_before_utc < now - timedelta(minutes=5)
    assert abs(certificate.not_valid_after_utc - now - timedelta(2)) < timedelta(minutes=1)
    assert "the authority expires" in said(run("cert issue pki a --days 9999"))
    assert read("pki/a.crt").not_valid_after_utc == read("pki/ca.crt").not_valid_after_utc
    with monkeypatch.context() as patch:
        patch.setattr(signing, "now", lambda: now - timedelta(3))
        create_authority(Path("old"), timedelta(1))
    assert "expired on" in said(run("cert issue old a", status=2))


def test_revoking_covers_every_renewal_and_spares_the_next(run):
    run("cert issue pki a b c")
    shutil.copy("pki/a.crt", "first.crt")
    run("cert issue pki a")
    assert read("first.crt").public_key() != read("pki/a.crt").public_key()
    assert verdict("first.crt") == "ok"
    assert "2 certificates" in run("cert revoke pki a").stdout
    assert "already" in run("cert revoke pki a").stdout
    shutil.copy("pki/a.crt", "second.crt")
    run("cert issue pki a")
    run("cert revoke pki b")
    assert {verdict(each) for each in ("first.crt", "second.crt", "pki/b.crt")} == {"revoked"}
    assert verdict("pki/a.crt") == verdict("pki/c.crt") == "ok"


@pytest.mark.parametrize(
    "lose", [lambda: os.unlink("pki/ca.crl"), lambda: shutil.rmtree("pki/issued")]
)
def test_a_revocation_outlives_the_list_or_the_record(run, lose):
    run("cert issue pki a b")
    run("cert revoke pki a")
    lose()
    run("cert revoke pki b")
    assert verdict("pki/a.crt") == verdict("pki/b.crt") == "revoked"


def test_concurrent_revocations_all_count(run):
    def revoke(name):
        with open_authority(Path("pki")) as authority:
            authority.revoke([name])

    names = [f"osd.{number}" for number in range(12)]
    run("cert issue pki", *names)
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(revoke, names))
    revoked = x509.load_pem_x509_crl(Path("pki/ca.crl").read_bytes())
    expected = {read(f"pki/{name}.crt").serial_number for name in names}
    assert {entry.serial_number for entry in revoked} == expected


def test_two_authorities_can_share_their_files(run):
    run("cert init new")
    assert read("new/ca.crt").subject != read("pki/ca.crt").subject
    run("cert issue pki a b")
    run("cert issue new a")
    run("cert revoke pki b")
    for name in "ca.crt", "ca.crl":
        Path(name).write_text(Path("new", name).read_text() + Path("pki", name).read_text())
    files = "pki/a.crt", "new/a.crt", "pki/b.crt"
    assert [verdict(each, ca="ca.crt", crl="ca.crl") for each in files] == ["ok", "ok", "revoked"]
    shutil.copy("ca.crt", "pki/ca.crt")
    run("cert issue pki c")
    assert verdict("pki/c.crt") == "ok"


def test_a_full_disk_leaves_the_former_pair(run, monkeypatch):
    def fsync(descriptor):
        if next(calls):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run("cert issue pki a")
    before, calls = contents(), iter([0, 0, 1])  # the record, the key, the certificate
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space" in said(run("cert issue pki a", status=2))
    assert before.items() <= contents().items()
    assert [path.name for path in Path("pki").glob(".*")] == [".lock"]


@pytest.mark.parametrize(
    ("damage", "line", "says"),
    [
        ("true", "revoke pki osd.O", "Did you mean 'osd.0'?"),
        ("true", "issue typo a", "$ messenger cert init typo"),
        ("true", "init pki/ca.crt", "cannot use pki/ca.crt"),
        ("rm pki/ca.key", "issue pki a", "where the authority was made"),
        ("cp other/ca.key pki", "issue pki a", "is not the key of"),
        ("echo > pki/ca.key", "issue pki a", "not an unencrypted key"),
        ("echo > pki/ca.crl", "revoke pki osd.0", "Move it away"),
        ("cp other/ca.crl pki", "revoke pki osd.0", "another authority's"),
        ("cat other/ca.crl >> pki/ca.crl", "revoke pki osd.0", "another authority's"),
        ("cp other/ca.crt pki/x.crt", "revoke pki x", "issued nothing"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, damage, line, says):
    run("cert init other")
    run("cert issue pki osd.0")
    subprocess.run(damage, shell=True, check=True)
    before = contents()
    assert says in said(run(f"cert {line}", status=2))
    assert contents() == before
