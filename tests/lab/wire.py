"""Pickles over a stream, between the test, the agents and their jobs."""

import os
import pickle
import struct

_LENGTH = struct.Struct("<I")


def write(fd, value):
    data = pickle.dumps(value)
    view = memoryview(_LENGTH.pack(len(data)) + data)
    while view:
        view = view[os.write(fd, view) :]


def read(fd):
    (length,) = _LENGTH.unpack(_read_exactly(fd, _LENGTH.size))
    return pickle.loads(_read_exactly(fd, length))


def _read_exactly(fd, size):
    data = bytearray()
    while len(data) < size:
        if not (part := os.read(fd, size - len(data))):
            raise EOFError
        data += part
    return data
