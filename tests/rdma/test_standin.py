"""The stand-in has teeth."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.standin import Wire
from tests.standin.build import CC, library_folder

pytestmark = pytest.mark.standin

MISTAKES = {
    "small-cq": "overrun",
    "endless-retry": "retry for ever",
    "wrong-key": "not registered",
    "no-receive": "no receive posted",
    "unpolled-sends": "send queue has overflowed",
    "early-reuse": "reused before",
    "unacked-event": "wait for ever",
    "wrong-order": "while in use",
    "leak": "closed with 1 objects",
    "no-such-vector": "no vector 4",
    "window-iova": "modulo 2^31",
    "window-source-gone": "before its completion",
    "window-no-bind-flag": "needs MW_BIND",
    "window-other-pd": "share a protection domain",
    "window-foreign-key": "not its window's",
    "window-too-long": "outside its region",
    "window-bound-twice": "not free",
    "window-no-fence": "without a fence",
    "window-stale-key": "current key",
    "window-other-qp": "queue pair that bound",
    "window-left-bound": "under a bound window",
    "window-outlives-pd": "before its windows",
}
# The statuses before and after the queue pair is stopped. 5: flushed, 6: bind, 10: remote access.
WINDOWS = {
    "window": "0 0 0 stop written",
    "window-freed-bound": "0 0 stop written",
    "window-write-past-end": "0 10 5 stop untouched",
    "window-write-old-key": "0 10 5 stop untouched",
    "window-write-other-qp": "0 0 10 stop untouched",
    "window-write-late": "0 0 0 10 stop written",
}


@pytest.fixture(scope="module")
def program(rdma_headers, tmp_path_factory):
    path = tmp_path_factory.mktemp("misuse") / "misuse"
    library = library_folder(False) / "libibverbs.so.1"
    subprocess.run([*CC, "-o", path, Path(__file__).with_name("misuse.c"), library], check=True)
    return path


@pytest.fixture
def card(fabric):
    card = fabric.add_card("a", "card0")
    card.port.make_infiniband("fe80::1", lid=1)
    return card


@pytest.fixture
def run(program, fabric, card):
    options = {"env": fabric.environment("a"), "cwd": fabric.folder, "stdout": subprocess.PIPE}
    return lambda mistake: subprocess.run([program, mistake], text=True, **options)


def test_a_correct_program_passes_and_sees_late_completions(run, card):
    assert run("none").returncode == 0
    assert card.vectors_used == {3}


@pytest.mark.parametrize("use", WINDOWS)
def test_a_window_admits_only_its_key_range_and_queue_pair(run, use):
    result = run(use)
    assert (result.returncode, result.stdout) == (0, WINDOWS[use])


def test_an_invalidation_waits_behind_a_stuck_write(run, card):
    card.port.wire = Wire.SILENT
    assert run("window").stdout == "0 stop 5 5 untouched"
    assert (card.binds, card.invalidations) == (1, 0)


def test_a_card_may_fail_binds_or_have_no_windows(run, card):
    card.bind_fails = True
    assert run("window").stdout == "6 5 5 stop untouched"
    card.windows = False
    assert run("window").returncode == 3


def test_commands_are_counted_and_charged(run, card):
    run("window")
    assert (card.registrations, card.relaxed_registrations) == (2, 1)
    assert (card.registered_bytes, card.pinned_bytes) == (8192, 0)
    assert (card.commands, card.binds, card.invalidations) == (19, 1, 1)
    assert card.charged_ns == pytest.approx(19 * 16_000 + 8192 * 0.08, abs=4)
    assert card.copy_ns > 0


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_fatal_and_named(run, fabric, mistake):
    assert run(mistake).returncode == -signal.SIGABRT
    (violation,) = fabric.violations()
    assert MISTAKES[mistake] in violation
    (fabric.folder / "violations").unlink()
