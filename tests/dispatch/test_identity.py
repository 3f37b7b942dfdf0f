"""Names that certificates have proved, in a cluster that also has a secret."""

import pytest
import trio

from messenger import dispatch

from ..authority import Authority, pem, write
from ..support import SECRET, simulated
from .rig import Note, greet, open_cluster, send_all, taking


@pytest.fixture
def ca():
    return Authority()


@pytest.mark.parametrize("mapped", [True, False], ids=["in the map", "a client"])
@pytest.mark.parametrize("state", ["alive", "dead"])
@simulated
async def test_the_secret_never_displaces_a_certificate(
    fabric, ca, tmp_path, state, mapped, caplog
):
    policies = {"b": dispatch.Policy()}
    async with open_cluster(fabric, secret=SECRET) as cluster:
        a = await cluster.start("a", policies=policies, **ca.files(tmp_path, "a"))
        b = await cluster.start("b", mapped=mapped, **ca.files(tmp_path, "b"))
        await greet(b, a)
        if state == "dead":
            b.host.restart()
            await trio.sleep(30)
        other = await cluster.start("b", host="b" if state == "dead" else "laptop", mapped=False)
        await other.send("a", Note(1))
        await a.send("b", Note(2))
        await trio.sleep(30)
        assert (a.notes("b"), other.heard("a")) == ([-1], [])
        assert a.peer("b").verified and "[name_unverified]" in caplog.text

        other.host.restart()
        if state == "dead":
            b = await cluster.start("b", mapped=mapped, **ca.files(tmp_path, "b"))
            await greet(b, a)
        await a.flush("b")
        assert b.notes("a") == [2]


@pytest.mark.parametrize("mapped", [True, False], ids=["in the map", "a client"])
@simulated
async def test_a_certificate_displaces_the_secret(fabric, ca, tmp_path, mapped):
    async def note_proof(sender, note):
        proofs.append(sender.verified)

    proofs = []
    async with open_cluster(fabric, secret=SECRET) as cluster:
        a = await cluster.start("a", **ca.files(tmp_path, "a"))
        a.after_note, other = note_proof, await cluster.start("b", mapped=mapped)
        await greet(other, a)
        b = await cluster.start("b", host="real", mapped=False, **ca.files(tmp_path, "b"))
        await greet(b, a)
        await other.send("a", Note(0))
        await trio.sleep(30)
        await greet(a, b, 1)
        await greet(a, a)
        assert (b.notes("a"), other.notes("a"), proofs) == ([1], [], [False, True, True])


@simulated
async def test_a_revoked_daemon_is_down_and_resumes_with_a_new_certificate(fabric, ca, tmp_path):
    async with open_cluster(fabric) as cluster:
        files = ca.files(tmp_path, "a")
        a, b = (
            await cluster.start("a", **files),
            await cluster.start("b", **ca.files(tmp_path, "b")),
        )
        b.after_note = taking(1)
        await send_all(a, "b", range(30))
        await trio.sleep(1)
        write(files["crl_file"], pem(ca.revoke("b")))
        await trio.sleep(10)
        assert (a.downs, a.connections) == (["b"], 0)
        await send_all(a, "b", range(30, 35))
        await trio.sleep(60)
        assert 30 not in b.notes("a")
        ca.files(tmp_path, "b")
        await a.flush("b")
        assert b.heard("a") == ["connect", *range(35)]
