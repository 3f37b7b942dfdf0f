"""Reads and writes of memory that one end has shared with the other.

A transfer is cut into *parts*, each of which crosses as one granted block. Whoever asked for it,
the end where a part lands is its *sink* and the other its *source*. A part ends in one of two ways:

- The sink has every byte, has taken back its loan, and sends DONE.
- The source sends RESET, of its own accord or in answer to the sink's STOP, once none of its
  writes is under way. Only then can the sink take back a loan without breaking a rail.

Frames for a part that has ended are ignored. Each share and transfer is a *job*, which holds the
user's memory until `JobEnded`.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Final

from ..._pieces import Pieces, unpack_pieces
from .. import frames
from ..errors import ProtocolError, Reason
from ..frames import BLOCK, PUSHED, TRANSFERS, Frame, frame
from .block import Block
from .events import Event, JobEnded, SourceReleased
from .outbound import Grant, Outbound, parse_loans
from .reassembly import Reassembly
from .scheduler import Scheduler

MAX_OPEN_PARTS: Final = 256
"""How many an end may have asked for and not seen the end of."""
MAX_PIECES: Final = 2048
"""Of the shared memory, in one part."""

_NOT_SHARED = Reason(
    "no_access",
    "the region is not shared with this connection, or is no longer",
    "Keep the owner's `share` block open until the peer has finished.",
)
_FORBIDDEN = Reason("no_access", "that is outside the region, or beyond the access that was given")
_CANCELLED = Reason("no_access", "the transfer was cancelled")


class MemoryJob:
    """A share or a transfer."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.parts: dict[Part, None] = {}
        """Those that may still touch its memory."""
        self.is_open = True
        """Whether more may begin."""
        self.failure: Reason | None = None


class Share(MemoryJob):
    def __init__(self, number: int, token: bytes, memory: memoryview, access: str) -> None:
        super().__init__(number)
        self.token, self.memory, self.access = token, memory, access


class Transfer(MemoryJob):
    def __init__(
        self, number: int, token: bytes, local: Pieces, remote: Pieces, read: bool
    ) -> None:
        super().__init__(number)
        self.token, self.read = token, read
        self.local, self.remote = local, remote
        """What has yet to be asked for."""


class Part:
    """One block of a job. At the sink it has a `block`, and at the source in time a `grant`."""

    def __init__(self, number: int, job: MemoryJob, pieces: Pieces) -> None:
        self.number, self.job, self.pieces = number, job, pieces
        self.block: Block | None = None
        self.grant: Grant | None = None
        self.stopped: Reason | None = None


class TransferTable:
    """A connection's shares and transfers. For the core alone."""

    def __init__(
        self, scheduler: Scheduler, reassembly: Reassembly, events: deque[Event], *, dialler: bool
    ) -> None:
        self._scheduler, self._reassembly, self._events = scheduler, reassembly, events
        self._urgent: deque[Frame] = scheduler.urgent
        self._outbound = Outbound(TRANSFERS, 0, frames.Sizes(0, 0, 0), deque(), events)
        self._jobs: dict[int, MemoryJob] = {}
        self._shares: dict[bytes, Share] = {}
        self._waiting: dict[Transfer, None] = {}  # which take turns
        self._ours: dict[int, Part] = {}
        self._theirs: dict[int, Part] = {}
        self._landing: dict[Block, Part] = {}
        self._writing: dict[int, Part] = {}  # by source, until its writes have finished
        self._jobs_numbered = self._ahead = 0
        self._next_part = 1 if dialler else 2

    # From the user

    def share(self, token: bytes, memory: memoryview, access: str) -> int:
        self._jobs_numbered = number = self._jobs_numbered + 1
        self._jobs[number] = self._shares[token] = Share(number, token, memory, access)
        return number

    def start(self, token: bytes, local: Pieces, remote: Pieces, read: bool) -> int:
        self._jobs_numbered = number = self._jobs_numbered + 1
        self._jobs[number] = transfer = Transfer(number, token, local, remote, read)
        self._waiting[transfer] = None
        self._start_parts()
        return number

    def stop(self, number: int) -> None:
        if job := self._jobs.get(number):
            self._stop_job(job, _NOT_SHARED if isinstance(job, Share) else _CANCELLED)
            self._start_parts()

    def is_in_use(self) -> bool:
        return bool(self._jobs)

    def rails_in_use(self, number: int) -> set[int]:
        """Those whose cards may touch a job's memory."""
        rails = set()
        for part in self._jobs[number].parts if number in self._jobs else ():
            if part.block and part.block.is_lent():
                rails.add(part.block.rail)
            elif part.grant and part.grant.source:
                rails.update(part.grant.loans)
        return rails

    def _start_parts(self) -> None:
        waiting, most = self._waiting, self._reassembly.grant_ahead()
        while waiting and self._ahead < most and len(self._ours) < MAX_OPEN_PARTS:
            transfer = next(iter(waiting))
            del waiting[transfer]
            local, remote = transfer.local, transfer.remote
            size = min(remote.size_of_first(MAX_PIECES), BLOCK)
            transfer.local, transfer.remote = local[size:], remote[size:]
            if transfer.local:
                waiting[transfer] = None
            else:
                transfer.is_open = False
            self._ask(transfer, local[:size], remote[:size].pack())

    def _ask(self, transfer: Transfer, local: Pieces, remote: bytes) -> None:
        part = self._ours[self._next_part] = Part(self._next_part, transfer, local)
        self._next_part += 2
        self._ahead += len(local)
        transfer.parts[part] = None
        if transfer.read:
            self._open_block(part, frames.READ, (transfer.token, remote))
        else:
            self._urgent.append(frame(frames.WRITE, TRANSFERS, part.number, transfer.token, remote))

    def _open_block(self, part: Part, kind: int, fields: tuple[bytes, ...]) -> None:
        # A peer that may write anywhere in a share can be lent what lies between the pieces.
        with_gaps = isinstance(part.job, Share)
        part.block = self._reassembly.open_part(part.number, part.pieces, kind, fields, with_gaps)
        self._landing[part.block] = part

    # From the peer

    def on_frame(self, kind: int, fields: Any) -> None:
        match kind, fields:
            case frames.READ, [
                int(block),
                int(number),
                list(loans),
                bytes(token),
                bytes(where),
                *_,
            ]:
                if part := self._admit(number, token, where, "r", frames.RESET):
                    self._open_grant(part, block, loans)
            case frames.WRITE, [int(number), bytes(token), bytes(where), *_]:
                if part := self._admit(number, token, where, "w", frames.STOP):
                    self._open_block(part, frames.GRANT, ())
            case frames.GRANT, [int(block), int(number), list(loans), *_]:
                if part := self._find(number, at_sink=False):
                    self._open_grant(part, block, loans)
            case frames.DONE, [int(number), *_]:
                if part := self._find(number, at_sink=False):
                    self._on_done(part)
            case frames.STOP | frames.RESET, [int(number), reason, *_]:
                if part := self._find(number, at_sink=kind == frames.RESET):
                    self._on_stopped(part, Reason.from_wire(reason))
            case _:
                raise ProtocolError(f"the peer sent a malformed frame of kind {kind}")
        self._start_parts()

    def _find(self, number: int, *, at_sink: bool) -> Part | None:
        part = self._ours.get(number) or self._theirs.get(number)
        if part and bool(part.block) != at_sink:
            raise ProtocolError("the peer mistook the direction of a transfer")
        return part

    def _admit(self, number: int, token: bytes, where: bytes, need: str, no: int) -> Part | None:
        """Check a part that the peer asks for. If it may not have it, answer with a frame `no`."""
        if number in self._theirs or number % 2 == self._next_part % 2 or not 0 < number < PUSHED:
            raise ProtocolError("the peer numbered a transfer out of turn")
        if len(self._theirs) >= MAX_OPEN_PARTS:
            raise ProtocolError("the peer has too many transfers under way")
        share, pieces = self._shares.get(token), None
        try:
            if share and need in share.access:
                pieces = unpack_pieces(share.memory, where)
        except IndexError:
            pass
        except ValueError as error:
            raise ProtocolError(f"the peer asked for a malformed transfer: {error}") from None
        if share is None or pieces is None:
            reason = _FORBIDDEN if share else _NOT_SHARED
            self._urgent.append(frame(no, TRANSFERS, number, reason.to_wire()))
            return None
        if not 0 < len(pieces) <= BLOCK or pieces.count() > MAX_PIECES:
            raise ProtocolError("the peer asked for a transfer that is over the limit")
        part = self._theirs[number] = Part(number, share, pieces)
        share.parts[part] = None
        return part

    def _open_grant(self, part: Part, block: int, loans: list[object]) -> None:
        if part.grant or not 0 < block < PUSHED:
            raise ProtocolError("the peer granted a block that was not announced")
        part.grant = Grant(block, None, part.pieces, parse_loans(loans, len(part.pieces)), 0)
        self._outbound.uncut.append(part.grant)
        self._scheduler.add(self._outbound)

    def _on_done(self, part: Part) -> None:
        if part.grant is None or part.grant.cut < part.grant.size:
            raise ProtocolError("the peer claims a block that was not sent")
        self._forget(part)
        if not part.stopped:
            self._release_source(part, is_whole=True)

    def _on_stopped(self, part: Part, reason: Reason) -> None:
        """A sink has had RESET, or a source STOP."""
        if isinstance(part.job, Transfer):
            part.job.failure = part.job.failure or reason
        if part.block:  # even if it is whole: the peer has forgotten it, and may be writing anew
            part.stopped = reason
            self._forget(part)
            self._reassembly.close_part(part.block)
            self._release_unless_lent(part)
        else:
            self._stop_part(part, _CANCELLED)  # the peer knows its own reason, which may be long
        if isinstance(part.job, Transfer):
            self._stop_job(part.job, reason)

    # From the core

    def on_block(self, block: Block) -> None:
        """A part's block is not lent, and is whole or has just been taken back."""
        if (part := self._landing.get(block)) is None:
            return
        if not block.missing and not part.stopped:
            self._forget(part)
            self._urgent.append(frame(frames.DONE, TRANSFERS, part.number))
        if part.stopped or not block.missing:
            self._release_unless_lent(part)
            self._start_parts()

    def on_source_returned(self, source: int) -> None:
        if part := self._writing.pop(source, None):
            self._finish_source(part)
            self._start_parts()

    def clear(self) -> None:
        """The connection has ended, and with it every job."""
        for job in self._jobs.values():
            job.parts.clear()  # which point back at it, and would hold its memory in a cycle
        for held in self._jobs, self._shares, self._waiting, self._ours, self._theirs:
            held.clear()
        for more in self._landing, self._writing, self._outbound.uncut:
            more.clear()

    # Ending

    def _stop_job(self, job: MemoryJob, reason: Reason) -> None:
        job.is_open, job.failure = False, job.failure or reason
        if isinstance(job, Share):
            self._shares.pop(job.token, None)
        elif isinstance(job, Transfer):
            self._waiting.pop(job, None)
        for part in list(job.parts):
            self._stop_part(part, reason)
        self._end_if_idle(job)

    def _stop_part(self, part: Part, reason: Reason) -> None:
        if part.stopped or not self._is_open(part) or (part.block and not part.block.missing):
            return
        part.stopped = reason
        if part.block is None:
            self._release_source(part, is_whole=False)
            return
        was_granted = self._reassembly.stop_part(part.block)
        if was_granted or part.number in self._theirs:
            self._urgent.append(frame(frames.STOP, TRANSFERS, part.number, reason.to_wire()))
        else:
            self._forget(part)  # the peer never heard of it
        self._release_unless_lent(part)

    def _release_source(self, part: Part, *, is_whole: bool) -> None:
        if grant := part.grant:
            grant.view = None
            if grant.cut < grant.size:
                self._outbound.uncut.remove(grant)
                self._scheduler.on_stop(self._outbound)
            if grant.source:
                self._writing[grant.source] = part
                self._events.append(SourceReleased(grant.source, is_whole))
                return
        self._finish_source(part)

    def _finish_source(self, part: Part) -> None:
        if part.stopped and self._is_open(part):
            self._forget(part)
            self._urgent.append(frame(frames.RESET, TRANSFERS, part.number, part.stopped.to_wire()))
        self._release(part)

    def _release_unless_lent(self, part: Part) -> None:
        if part.block and not part.block.is_lent() and part.block in self._landing:
            del self._landing[part.block]
            self._release(part)

    def _release(self, part: Part) -> None:
        """It will not touch its job's memory again."""
        del part.job.parts[part]
        self._end_if_idle(part.job)

    def _end_if_idle(self, job: MemoryJob) -> None:
        if not job.is_open and not job.parts and job.number in self._jobs:
            del self._jobs[job.number]
            self._events.append(JobEnded(job.number, job.failure))

    def _is_open(self, part: Part) -> bool:
        return (self._ours.get(part.number) or self._theirs.get(part.number)) is part

    def _forget(self, part: Part) -> None:
        """No more frames are due for it."""
        if self._ours.pop(part.number, None):
            self._ahead -= len(part.pieces)
        else:
            del self._theirs[part.number]
