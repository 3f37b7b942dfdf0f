"""Changes one field of an input, and mends the sizes around it, which chance would seldom do."""

import struct
from contextlib import suppress

import msgpack

from messenger._bytes import FrameCursor
from messenger.protocols import frames, records

from .target import PARSER, STEP

HEADER, FRAME = struct.Struct("<HHIQQQ"), struct.Struct("<BQI")
EDGES = [(1 << bits) + by for bits in (0, 15, 16, 20, 31, 32, 61, 62, 63) for by in (-1, 0, 1)]
EDGES += [2**64 - 1]
VALUES = [*EDGES, -1, -(2**63), None, True, 1.5, float("nan"), "", b"", [], [[]], {}]


def changed(value, random):
    if isinstance(value, list) and random.random() < 0.9:
        at = random.randrange(len(value) + 1)
        value[at : at + 1] = [changed(value[at] if at < len(value) else None, random)]
    elif isinstance(value, dict) and value and random.random() < 0.9:
        key = random.choice(list(value))
        value[key] = changed(value[key], random)
    elif isinstance(value, bytes) and len(value) >= 8 and random.random() < 0.9:
        at = 8 * random.randrange(len(value) // 8)  # a word of some pieces or targets
        return value[:at] + random.choice(EDGES).to_bytes(8, "little") + value[at + 8 :]
    else:
        return random.choice(VALUES)
    return value


def changed_payload(payload, random):
    with suppress(ValueError, TypeError):
        return msgpack.packb(changed(msgpack.unpackb(payload), random))
    return msgpack.packb([random.choice(VALUES)])


def changed_segment(body, random):
    cursor, found = FrameCursor(body), []
    while cursor.advance():
        found.append([cursor.kind, cursor.channel % 2**64, cursor.payload()])
    if not found or random.random() < 0.2:
        found.append([random.randrange(frames.WRITE + 1), random.randint(0, 2), b"\x91\x01"])
    frame = random.choice(found)
    if random.random() < 0.1:
        frame[1] = random.choice(EDGES)
    else:
        frame[2] = changed_payload(frame[2], random)
    return b"".join(FRAME.pack(kind, channel, len(data)) + data for kind, channel, data in found)


def mutate(data, random):
    steps, at = [], 1
    while at + STEP.size <= len(data):
        action, manner, given, head = STEP.unpack_from(data, at)
        at += STEP.size + given
        steps.append([action, manner, head, data[at - given : at]])
    if not steps or data[0] & PARSER:
        return data
    step = random.choice([each for each in steps if each[3]] or steps)
    fields = list(HEADER.unpack(step[2]))
    if random.random() < 0.2 or fields[2] > 1024:
        at = random.randrange(len(fields))
        fields[at] = random.choice(EDGES) % 256 ** struct.calcsize(HEADER.format[1 + at])
    else:
        change = changed_segment if fields[0] == records.SEGMENT else changed_payload
        step[3] = change(step[3].ljust(fields[2], b"\0"), random)
        fields[2] = len(step[3])
    step[2] = HEADER.pack(*fields)
    return data[:1] + b"".join(
        STEP.pack(*how, len(body), head) + body for *how, head, body in steps
    )
