import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger._bytes import crc32c, crc32c_portable
from messenger.protocols.connection.reader import RecordReader
from messenger.protocols.errors import ProtocolError
from messenger.protocols.records import ChecksumSeal, Damaged, Seal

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


class SlowSeal(Seal):
    """Reads every record in Python, as only large ones otherwise are."""

    def decode_small(self, data, count):
        return [], 0


class SlowChecksumSeal(SlowSeal, ChecksumSeal):
    def encode(self, header, body):
        head = struct.pack("<HHIQQQI", *header, crc32c(body))
        return head + struct.pack("<I", crc32c(head)), body


def read_all(seal, data, step):
    reader, records = RecordReader(seal, memoryview(bytearray(1 << 15)), lambda *_: None), []
    try:
        while data:
            count = min(len(data), len(reader.room), step)
            reader.room[:count], data = data[:count], data[count:]
            records += [(header, bytes(body)) for header, body in reader.advance(count)]
    except (Damaged, ProtocolError) as error:
        records.append(str(error))
    return records


@given(
    st.sampled_from([(Seal, SlowSeal), (ChecksumSeal, SlowChecksumSeal)]),
    st.lists(
        st.tuples(
            *[st.integers(0, 2**16 - 1)] * 2,
            st.integers(0, 99) | st.integers(4090, 4100),
            *[st.integers(0, 2**64 - 1)] * 3,
        ),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 300) | st.just(1 << 15),
    st.data(),
)
def test_the_quick_seals_agree_with_the_plain_ones(seals, headers, step, data):
    records = [(header, bytes(DATA[: header[2]])) for header in headers]
    quick, plain = (b"".join(b"".join(seal().encode(*each)) for each in records) for seal in seals)
    assert quick == plain
    assert read_all(seals[0](), quick, step) == records
    damaged = bytearray(quick)
    damaged[data.draw(st.integers(0, min(len(quick) - 1, 300)))] ^= data.draw(st.integers(1, 255))
    assert read_all(seals[0](), damaged, step) == read_all(seals[1](), damaged, step)


@pytest.mark.slow
def test_the_c_that_needs_no_rdma_passes_under_the_sanitizers():
    tests = ["tests/test_native.py", "tests/protocols/test_fuzz.py", "tests/test_messages.py"]
    chosen = (
        "crc32c or quick or walker or decoding or buffers_of_any or objects_arrive or cannot_go"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", chosen]
    environment = os.environ | sanitizer_environment()
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
