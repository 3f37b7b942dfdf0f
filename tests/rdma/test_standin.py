"""The stand-in has teeth."""

import signal
import subprocess
from pathlib import Path

import pytest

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
}


@pytest.fixture(scope="module")
def program(rdma_headers, tmp_path_factory):
    path = tmp_path_factory.mktemp("misuse") / "misuse"
    library = library_folder(False) / "libibverbs.so.1"
    subprocess.run([*CC, "-o", path, Path(__file__).with_name("misuse.c"), library], check=True)
    return path


def run(program, fabric, mistake):
    fabric.add_card("a", "card0").port.make_infiniband("fe80::1", lid=1)
    environment = fabric.environment("a")
    return subprocess.run([program, mistake], env=environment, cwd=fabric.folder).returncode


def test_a_correct_program_passes_and_sees_late_completions(program, fabric):
    assert run(program, fabric, "none") == 0


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_fatal_and_named(program, fabric, mistake):
    assert run(program, fabric, mistake) == -signal.SIGABRT
    (violation,) = fabric.violations()
    assert MISTAKES[mistake] in violation
    (fabric.folder / "violations").unlink()
