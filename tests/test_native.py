from hypothesis import given
from hypothesis import strategies as st

from messenger._memory import crc32c
from messenger._native import ffi, lib

from .support import noise

DATA = memoryview(noise(70_000))


def test_crc32c_gives_the_published_values():
    # The check value of CRC-32/ISCSI, and the first two of RFC 3720, B.4.
    for data, value in (
        (b"123456789", 0xE3069283),
        (bytes(32), 0x8A9136AA),
        (b"\xff" * 32, 0x62A8AB43),
    ):
        assert crc32c(data) == lib.msgr_crc32c_portable(data, len(data)) == value


@given(st.integers(0, 64), st.integers(0, 4200) | st.integers(0, 69_000))
def test_the_processor_s_crc32c_agrees_with_the_portable_one(start, size):
    view = DATA[start : start + size]
    assert crc32c(view) == lib.msgr_crc32c_portable(ffi.from_buffer(view), size)
