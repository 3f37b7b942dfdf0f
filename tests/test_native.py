import os
import subprocess
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from messenger._bytes import crc32c, crc32c_portable

from .standin.build import sanitizer_environment
from .support import noise

DATA = memoryview(noise(70_000))


def test_crc32c_gives_the_published_values():
    # The check value of CRC-32/ISCSI, and the first two of RFC 3720, B.4.
    for data, value in (
        (b"123456789", 0xE3069283),
        (bytes(32), 0x8A9136AA),
        (b"\xff" * 32, 0x62A8AB43),
    ):
        assert crc32c(data) == crc32c_portable(data) == value


@given(st.integers(0, 64), st.integers(0, 4200) | st.integers(0, 69_000))
def test_the_processor_s_crc32c_agrees_with_the_portable_one(start, size):
    view = DATA[start : start + size]
    assert crc32c(view) == crc32c_portable(view)


def test_the_c_that_needs_no_rdma_passes_under_the_sanitizers():
    tests = ["tests/test_native.py", "tests/protocols/test_fuzz.py", "tests/test_messages.py"]
    chosen = "crc32c or walker or decoding or buffers_of_any or objects_arrive or cannot_go"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", chosen]
    environment = os.environ | sanitizer_environment()
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
