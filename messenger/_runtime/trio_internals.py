"""Every use of trio's private names. Each is tested, and has a way to do without."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import trio


class _PublicRunQueue:
    def __len__(self) -> int:
        return trio.lowlevel.current_statistics().tasks_runnable


def run_queue() -> Sized:
    """Return a live view of the tasks that are waiting to run.

    The public way to count them takes time in proportion to the open descriptors.
    """
    task: Any = trio.lowlevel.current_task()
    try:
        queue: Sized = task._runner.runq
    except AttributeError:
        return _PublicRunQueue()
    return queue


def _cancellation_test() -> Callable[[], object]:
    library: Any = trio

    def read_flags() -> object:
        try:
            task = context.task
        except AttributeError:  # outside trio, for which it has an error of its own
            return True
        task._cancel_points += 1  # for trio.testing.assert_checkpoints
        return task._cancel_status.effectively_cancelled or task._runner.ki_pending

    try:
        core = library._core._run
        context = core.GLOBAL_RUN_CONTEXT
        attrgetter("_cancel_points", "_cancel_status", "_runner")(core.Task)
        attrgetter("CancelStatus.effectively_cancelled", "Runner.ki_pending")(core)
    except AttributeError:
        return lambda: True
    return read_flags


may_be_cancelled = _cancellation_test()
"""False only if `checkpoint_if_cancelled` would do nothing. It costs a third as much as that."""


@contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """Draw the order of trio's tasks from a seed, as pytest-trio does. There is no public way."""
    library: Any = trio
    try:
        scheduler = library._core._run
        saved = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
    except AttributeError:
        scheduler = None
    if scheduler is None:
        text = f"trio {trio.__version__} cannot be seeded, so this run may not repeat."
        warnings.warn(f"{text} Upgrade messenger, or use an earlier trio.", stacklevel=4)
        yield
        return
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = saved[0]
        scheduler._r.setstate(saved[1])
