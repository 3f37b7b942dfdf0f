"""Interrupts the library at each place in its code, one place in each run of a scenario."""

import ast
import dis
import functools
import random
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import messenger

from .source import MODULES

_PACKAGE = str(Path(messenger.__file__).parent)
_SIMULATOR = f"{_PACKAGE}/testing"
_ALLOCATING = ("CALL", "BUILD_", "BINARY_OP", "BINARY_SLICE", "FORMAT_", "LIST_", "MAKE_FUNCTION")
_NOT_ALLOCATING = {"clear", "close", "discard", "isinstance", "leave", "len", "pop", "type"}


@functools.cache
def _calls_that_free(path):
    """Where each ends. Any allocation inside one of our own is found there."""
    return {
        (node.end_lineno, node.end_col_offset)
        for node in ast.walk(ast.parse(Path(path).read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", getattr(node.func, "id", None)) in _NOT_ALLOCATING
    }


@functools.cache
def allocations(code):
    """Where it builds an object or calls anything that may, other than to leave a `with` block."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    spared = _calls_that_free(code.co_filename)
    return {
        step.offset
        for number, step in enumerate(steps)
        if step.opname.startswith(_ALLOCATING)
        and (step.positions.end_lineno, step.positions.end_col_offset) not in spared
        and [(e.opname, e.argval) for e in steps[number - 3 : number]] != [("LOAD_CONST", None)] * 3
    }


@functools.cache
def lines(code):
    return {offset for offset, _ in dis.findlinestarts(code)}


def run_out_of_memory(frame):
    raise MemoryError


def press_ctrl_c(frame):
    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)


def _is_ours(code):
    return code.co_filename.startswith(_PACKAGE) and not code.co_filename.startswith(_SIMULATOR)


def _is_for_the_simulator(frame):
    while frame.f_code.co_filename.endswith("trio_internals.py"):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_SIMULATOR)


def _is_finalizing(frame):
    """Python ignores an exception there."""
    return frame is not None and (frame.f_code.co_name == "__del__" or _is_finalizing(frame.f_back))


class Sweep:
    """Its first runs note which of the `places` they come by. Each later one interrupts one.

    A place has a turn for each of the first `visits` times that a run comes by it. Only a `share`
    of the turns are taken. The package's source seeds the draw, so a failure can be repeated, and
    each change tries other places.
    """

    def __init__(self, places, interrupt, visits=1, share=1):
        self._places, self._interrupt, self._visits = places, interrupt, visits
        self._surveys, self._turns, self._share = 3, {}, share
        self.interrupted = 0
        self.where = None
        """Where the last run was interrupted, if it was."""

    def __bool__(self):
        return bool(self._surveys or self._turns)

    @contextmanager
    def run(self):
        target = None if self._surveys else self._turns.popitem()[0]
        self._surveys -= target is None
        seen, self.where = Counter(), None

        def enter(frame, event, argument):
            if frame.f_code is target[0] if target else _is_ours(frame.f_code):
                frame.f_trace_lines, frame.f_trace_opcodes = False, True
                return step
            frame.f_trace = None
            return None

        def step(frame, event, argument):
            code, offset = frame.f_code, frame.f_lasti
            if event == "opcode" and offset in self._places(code) and not self.where:
                seen[code, offset] += 1
                turn = code, offset, seen[code, offset]
                if turn[2] > self._visits or _is_finalizing(frame) or _is_for_the_simulator(frame):
                    pass
                elif not target:
                    self._turns[turn] = None
                elif turn == target:
                    self.where = f"{code.co_filename}:{frame.f_lineno}, visit {turn[2]}"
                    self.interrupted += 1
                    sys.settrace(None)
                    self._interrupt(frame)
            return step

        former = sys.gettrace()
        sys.settrace(enter)
        try:
            yield
        finally:
            sys.settrace(former)
        if not (target or self._surveys):
            self._draw()

    def _draw(self):
        chance = random.Random("".join(module.text for module in MODULES.values()))
        turns = sorted(self._turns, key=lambda t: (t[0].co_filename, t[0].co_firstlineno, *t[1:]))
        drawn = set(chance.sample(turns, round(len(turns) * self._share)))
        self._turns = {turn: None for turn in self._turns if turn in drawn}

    @contextmanager
    def explained(self):
        try:
            yield
        except BaseException as error:
            error.add_note(f"It was interrupted at {self.where}")
            raise
