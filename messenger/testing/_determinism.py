"""Checks that a seed repeats a run."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import ParamSpec, TypeVar

import outcome
import trio

from .._errors import ConfigError
from ._stacks import place_of
from ._trace import Recorder, copy_to, format_line

P = ParamSpec("P")
T = TypeVar("T")
_CONTEXT = 8  # lines


def check_determinism(test: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function twice, which makes a `Fabric` and runs it. Return what it returns.

    If the runs differ, in their traces or in when and where a task of the user's wakes, this raises
    `AssertionError` with the first difference.
    """

    def run() -> tuple[outcome.Outcome[T], list[str]]:
        lines: list[str] = []
        token = copy_to.set(lines)
        try:
            return outcome.Value(test(*args, **kwargs)), lines
        except Exception as error:
            return outcome.Error(error), lines
        finally:
            copy_to.reset(token)

    (result, first), (repeated, second) = run(), run()
    for number, (one, other) in enumerate(zip_longest(first, second, fillvalue="(the end)")):
        if one != other:
            same = first[max(number - _CONTEXT, 0) : number]
            raise AssertionError(
                "two runs of one seed differ. Look for a real clock, chance that is not from "
                "host.random, or state that outlives a run.\n"
                + "".join(f"  both: {line}\n" for line in same)
                + f" first: {one}\nsecond: {other}"
            )
    value = result.unwrap()
    repeated.unwrap()
    if not first:
        raise ConfigError("check_determinism takes a function that makes a Fabric and runs it")
    return value


class _StepRecorder(trio.abc.Instrument):
    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if place := place_of(task):
            self._lines.append(format_line(trio.current_time(), "a task wakes in", place))


def step_recorders(recorder: Recorder) -> list[trio.abc.Instrument]:
    """The instruments for a run, which has one only within `check_determinism`."""
    return [] if recorder.copy is None else [_StepRecorder(recorder.copy)]
