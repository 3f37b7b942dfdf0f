import os
import struct
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

import messenger
from messenger._bytes import FrameCursor, Header, batch_frame, crc32c, crc32c_portable
from messenger.protocols.connection.reader import RecordReader
from messenger.protocols.records import ChecksumSeal, Cipher, Damaged, Seal

from .source import compiled_sources
from .standin.build import PYTEST, ROOT, sanitizer_environment
from .support import noise

DATA = memoryview(noise(70_000))
FIELDS = "kind", "unit", "size", "number", "confirmed", "acknowledged"
SANITIZED_TESTS = {
    "native": ["tests/test_native.py", "tests/fuzz"],
    "fuzz": ["tests/protocols/test_fuzz.py"],
    "messages": ["tests/test_messages.py", "-k", "buffers_of_any or objects_arrive or cannot_go"],
}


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
    assert crc32c(view) == crc32c_portable(bytes(view))


def read_all(seal, data, step):
    reader, records = RecordReader(seal, memoryview(bytearray(1 << 15)), lambda *_: None), []
    while data:
        count = min(len(data), len(reader.room), step)
        reader.room[:count], data = data[:count], data[count:]
        reader.feed(count)
        while (body := reader.next_body()) is not None:
            records.append((tuple(getattr(reader.header, name) for name in FIELDS), bytes(body)))
    return records


@given(
    st.booleans(),
    st.lists(
        st.tuples(
            *[st.integers(0, 2**16 - 1)] * 2,
            st.integers(0, 99) | st.integers(1020, 1030),
            *[st.integers(0, 2**63 - 1)] * 3,
        ),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 300) | st.just(1 << 15),
    st.data(),
)
def test_records_are_laid_out_as_the_manual_says(checked, headers, step, data):
    records, ours, expected = [(each, bytes(DATA[: each[2]])) for each in headers], b"", b""
    seal = ChecksumSeal() if checked else Seal()
    for fields, body in records:
        header, head = Header(), struct.pack("<HHIQQQ", *fields)
        for name, value in zip(FIELDS, fields, strict=True):
            setattr(header, name, value)
        ours += b"".join(seal.encode(header, [body[:7], memoryview(body)[7:]]))
        if checked:
            head += struct.pack("<I", crc32c(body))
            head += struct.pack("<I", crc32c(head))
        expected += head + body
    assert ours == expected and read_all(seal, ours, step) == records
    if checked:
        damaged = bytearray(ours)
        damaged[data.draw(st.integers(0, len(ours) - 1))] ^= data.draw(st.integers(1, 255))
        with pytest.raises(Damaged):
            read_all(seal, damaged, step)


@given(st.lists(st.integers(0, 3) | st.integers(254, 258) | st.integers(0, 1500), max_size=40))
def test_a_batch_is_what_msgpack_would_make(sizes):
    batch = [bytes(DATA[size : 2 * size]) for size in sizes]
    cursor = FrameCursor(batch_frame(2, 7, batch))
    assert cursor.advance() and (cursor.kind, cursor.channel, cursor.left) == (2, 7, 0)
    assert cursor.payload() == msgpack.packb(batch) and not cursor.advance()


@given(st.integers(0, 60), st.lists(st.integers(0, 70), max_size=6))
def test_a_body_that_is_encrypted_in_pieces_is_the_same(size, rooms):
    plain, sealed = DATA[:size], b""
    encryption = Cipher(bytes(32)).encrypt_later(plain)
    for room in map(bytearray, rooms):
        if encryption.left:
            sealed += room[: encryption.fill(memoryview(room))]
    sealed += encryption.rest() if encryption.left else b""
    assert sealed == Cipher(bytes(32)).encrypt(plain)


def under_the_sanitizers(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_compiled_module_is_imported_with_the_sanitizers():
    names = ["messenger._native", "messenger._bytes", "messenger._runtime.primitives"]
    package = Path(messenger.__file__).parents[1]
    names += [".".join(p.relative_to(package).with_suffix("").parts) for p in compiled_sources()]
    script = (
        "import importlib as i, sys; [print(i.import_module(n).__file__) for n in sys.argv[1:]]"
    )
    paths = under_the_sanitizers("-c", script, *names).splitlines()
    for name, path in zip(names, paths, strict=True):
        code = Path(path).read_bytes()
        assert b"__asan_report_load" in code and b"__ubsan_handle_" in code, name


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("tests", SANITIZED_TESTS)
def test_what_needs_no_rdma_passes_under_the_sanitizers(tests):
    # A sanitizer's report would be lost with the output that pytest captures.
    options = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-m", "not slow"]
    output = under_the_sanitizers("-c", PYTEST, *options, *SANITIZED_TESTS[tests])
    assert Path(output.splitlines()[0]).is_relative_to(ROOT / "build/sanitized")
