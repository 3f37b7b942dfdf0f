"""The deadline of one probe.

A step that gets nowhere is given up, though not for the fault of a peer that is busy. So before a
probe blames its path, it waits for the peer to confirm something on another rail. The same question
tells a peer that has restarted from another messenger at one of its addresses.

With no rail to ask on, a busy peer and a stuck path look alike. So one probe is left to wait for
the first, while others are made in case it is the second.
"""

from __future__ import annotations

import math
from enum import Enum, auto

from ..control import Step
from ..errors import Reason
from .actions import AbortAttempt, Action, EndConnection, PingRails
from .path import Path
from .retry import RetryState

_POLL = 0.05


class _Awaiting(Enum):
    STEP = auto()
    """For the step to pass."""
    PEER = auto()
    """For the peer to show that it is not merely busy."""
    LAST_CHANCE = auto()
    """For the step again, now that it has."""
    BUSY_PEER = auto()
    """For the step, with the patience that a busy peer is owed."""
    KNOWN_PEER = auto()
    """For the peer to show that it lives, though another incarnation has answered the probe."""


class Probe:
    """One attempt by the dialler to make a rail of a path. It belongs to a `PathMachine`."""

    def __init__(
        self,
        number: int,
        path: Path | None,
        mtu: int | None,
        retry: RetryState,
        step_time: float,
    ) -> None:
        self.number, self.path, self.mtu, self.retry = number, path, mtu, retry
        self.step: Step = "connect"
        self.superseded = False
        """Whether its path has gone on without it, so that its failure would be no news."""
        self.deadline = math.inf
        self._step_time, self._patience = step_time, 0.0
        self._if_alive: Action | None = None
        self._if_gone: Action | None = None

    def begin(self, now: float) -> None:
        self._began = self._asked = now
        self._watch_step(now)

    @property
    def has_timed_out(self) -> bool:
        return self._awaiting is _Awaiting.LAST_CHANCE and self.deadline == math.inf

    def wait_for_busy_peer(self, patience: float, now: float) -> None:
        self.superseded, self._patience = True, patience
        self._watch_step(now)

    def _watch_step(self, now: float) -> None:
        self._watched = self.step
        if self._patience:
            self._wait(_Awaiting.BUSY_PEER, now + self._patience)
        elif self.step != "connect":
            self._wait(_Awaiting.STEP, now + self._step_time)
        elif self.mtu:
            self._wait(_Awaiting.STEP, now + 3 * self._step_time)
        else:  # the peer's kernel answers this, however busy the peer is
            self._wait(_Awaiting.LAST_CHANCE, now + 1.2 * self._step_time)

    def _wait(self, awaiting: _Awaiting, deadline: float) -> None:
        self._awaiting, self.deadline = awaiting, deadline

    def on_other_incarnation(self, stranger: Reason, restarted: Reason, now: float) -> None:
        self._if_alive = AbortAttempt(self.number, stranger)
        self._if_gone = EndConnection(restarted)
        self._asked = now
        self._wait(_Awaiting.KNOWN_PEER, now)

    def tick(self, now: float, answered: float | None) -> Action | None:
        """Call at `deadline`, with what `PathMachine.tick` was given."""
        if self._awaiting is _Awaiting.STEP:
            self._awaiting, self._asked = _Awaiting.PEER, now
        alive = answered is not None and answered >= self._asked
        if self._awaiting in (_Awaiting.LAST_CHANCE, _Awaiting.BUSY_PEER):
            if self.step != self._watched:
                self._watch_step(now)
                return None
            self.deadline = math.inf
            detail = f"no answer came in {now - self._began:.1f} s"
            return AbortAttempt(self.number, Reason("probe_timeout", detail))
        if self._awaiting is _Awaiting.PEER:
            if alive or answered is None:
                # With no rail to ask on, each failure earns the next probe a little more time.
                extra = 0 if alive else min(self.retry.failures, 4)
                self._wait(_Awaiting.LAST_CHANCE, now + (1 + extra) * self._step_time / 2)
                return None
        elif alive or answered is None or now >= self._asked + self._step_time:
            self.deadline = math.inf
            return self._if_alive if alive else self._if_gone
        self.deadline = now + _POLL
        return PingRails()
