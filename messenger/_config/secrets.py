"""Secrets, from arguments and from files. No message here ever holds one."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .._errors import ConfigError
from .units import KIB, decode

MIN_SIZE = 16
_MAX_FILE_SIZE = 64 * KIB
_CURE = "`messenger keygen FILE` makes a good one"


def generate() -> str:
    return os.urandom(32).hex()


def parse_secrets(value: object) -> tuple[bytes, ...]:
    secrets = value if isinstance(value, list | tuple) else [value]
    if not secrets:
        raise ConfigError("secret is an empty list. To run with no secret, leave it out.")
    return tuple(_normalise(secret, "a secret") for secret in secrets)


def read_secret(path: Path, replacing: bytes = b"") -> bytes:
    if re.fullmatch("[0-9a-f]{64}", path.name) and not os.path.exists(path):
        raise ConfigError("secret_file looks like a secret itself. Give the path of its file.")
    name = f"the secret file {str(path)!r}"
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
    except OSError as error:
        cure = "Check the path and its permissions, or make it with `messenger keygen FILE`."
        raise ConfigError(f"cannot read {name}: {error.strerror}. {cure}") from None
    if len(data) > _MAX_FILE_SIZE:
        raise ConfigError(f"{name} is over 64 KiB, so it is some other file. {_CURE}.")
    # Only the length of a secret can show that it is half written, and we know only keygen's.
    if re.fullmatch(b"[0-9a-f]{64}", replacing) and re.fullmatch(b"[0-9a-f]{16,63}", data):
        raise ConfigError(f"{name} looks cut short. If it is whole, end it with a newline.")
    return _normalise(data, name)


def _normalise(secret: object, name: str) -> bytes:
    """The secret without what editors and shells add, so that every route gives one key."""
    if isinstance(secret, str):
        try:
            secret = secret.encode(errors="surrogateescape")  # a variable may hold any bytes
        except UnicodeError:
            raise ConfigError(f"{name} is not valid text. Pass it as bytes.") from None
    if not isinstance(secret, bytes | bytearray | memoryview):
        raise ConfigError(f"{name} is bytes or text, not {type(secret).__name__}")
    data = _as_text(bytes(secret))
    if len(data) < MIN_SIZE:
        fault = "too short" if data else "empty"
        raise ConfigError(f"{name} is {fault}: it needs {MIN_SIZE} bytes or more. {_CURE}.")
    # After the check, because random bytes may end in a newline by chance.
    return data.rstrip(b"\r\n")


def _as_text(data: bytes) -> bytes:
    """Text as trimmed UTF-8, and anything else as it is."""
    try:
        text = decode(data).strip()
    except UnicodeError:
        return data
    # Random bytes that begin like UTF-16 nearly always decode, but never to ASCII.
    plausible = text.isascii() or data[0] < 0xFE
    return text.encode() if plausible and "".join(text.split()).isprintable() else data
