"""The root of our errors, and the reasons that they carry."""

from __future__ import annotations

from dataclasses import dataclass


class MessengerError(Exception):
    """The base of every error that this library raises."""


class ProtocolError(MessengerError):
    """The peer broke the wire protocol, or speaks another."""


class OutOfMemory(MemoryError):
    """A message does not fit in memory now. Nothing has changed, so the call may be repeated."""


@dataclass(frozen=True, slots=True)
class Reason:
    """Why a path was refused, failed or returned, or why a connection ended."""

    code: str
    """A stable name for programs. docs/troubleshooting.md lists them all."""
    detail: str
    """What happened, for people."""
    remedy: str = ""
    """What to do about it. Each line that begins with `$ ` is a command."""

    def __str__(self) -> str:
        remedy = " ".join(self.remedy.splitlines())
        return f"{self.detail} [{self.code}]" + (f". {remedy}" if remedy else "")

    def to_wire(self) -> list[str]:
        return [self.code, self.detail[:_MAX_TEXT], self.remedy[:_MAX_TEXT]]

    @classmethod
    def from_wire(cls, value: object) -> Reason:
        match value:
            case [str(code), str(detail), str(remedy), *_]:
                lines = remedy[:_MAX_TEXT].split("\n")
                return cls(printable(code, 64), printable(detail), "\n".join(map(printable, lines)))
        raise ProtocolError("the peer sent a malformed reason")


NO_MEMORY = Reason(
    "no_memory", "the process ran out of memory", "Give it more, or lower max_message_size."
)
_MAX_TEXT = 2000


def printable(text: str, limit: int = _MAX_TEXT) -> str:
    """A peer's text, made safe for logs and terminals."""
    text = text[:limit]
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
