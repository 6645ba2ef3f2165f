"""Runs a compiled program with all that its kernels touch in a guarded region."""

import ctypes
import struct
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.workers.compute.native.support.region import EXECUTE, WRITE, Region, contains
from trilane.workers.compute.executor import schedule
from trilane.workers.compute.executor.runner import WORKSPACE, Runner
from trilane.workers.compute.executor.schedule import BoundStep, Schedule
from trilane.workers.compute.native.library import INTERRUPTED, PERFORM, WALK
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.native.team import board as at
from trilane.workers.compute.workspace import never_interrupt

_NEVER = 1 << 62


def board_in(region, members):
    """A team's board. No helper comes, so the owner takes the tasks of every member's range."""
    board = region.copy("the board", np.zeros(at.WORDS, np.int64), WRITE)
    board[[at.LEAST, at.MEMBERS]] = 0 if members > 1 else _NEVER, members
    # With the last rank, it takes the tasks in another order than it would alone.
    board[[at.SEATS + at.BOARD, at.SEATS + at.RANK]] = address_of(board), members - 1
    return board


class GuardedLibrary:
    """It stands in for a ``Library``, and has the launcher do the walk."""

    def __init__(self, code, machine, region, members=1):
        text = np.frombuffer(code.text, np.uint8)
        start = address_of(region.copy("the code", text, EXECUTE, at_start=True))
        self.kernels = [(start + offset, arguments) for offset, arguments in code.entries]
        self.machine, self.region, self.held = machine, region, []
        self.board = board_in(region, members)
        self.polling = {"interval": _NEVER}
        """The launcher cannot call back into Python, so by default it never polls."""

    def walk(self, packed):
        function, names = self.kernels[0]
        given = dict(zip(names, struct.unpack(f"{len(names)}q", packed), strict=True))
        begin, size = given["begin"], given["end"] - given["begin"]
        words = self._relocated(np.frombuffer(ctypes.string_at(begin, size), np.int64))
        start = address_of(self.region.copy("the table", words))
        given |= {"begin": start, "end": start + size, "board": address_of(self.board)}
        given |= self.polling
        arguments = self.region.copy("the arguments", np.array([given[name] for name in names]))
        status = self.region.call(self.machine, function, address_of(arguments))
        return status if status in (0, INTERRUPTED) else status - start + begin

    def _relocated(self, words):
        """Move each held array into the region, along with the words that point into it."""
        owners = (x.base if isinstance(x.base, np.ndarray) else x for x in self.held)
        moved = words
        for low, high in sorted({byte_bounds(owner) for owner in owners if owner.size}):
            if not contains(low):
                content = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
                shift = address_of(self.region.copy("a held array", content)) - low
                moved = np.where((low <= words) & (words < high), words + shift, moved)
        return moved


class GuardedTable(Table):
    def __init__(self, library, temporaries, **options):
        super().__init__(library, temporaries, **options)
        library.held = self.held

    def scratch(self, dtype, *shape):
        return self.library.region.empty(f"the {dtype} scratch array {shape}", shape, dtype)


def run_guarded(program, inputs, machine, side):
    """Give the program's outputs, and the numbers of the kernels that its tables call."""
    called = {WALK}
    perform = partial(_perform, program.code, machine, side, called)
    results = Runner(replace(program, code=None)).run(inputs, never_interrupt, perform)
    return [np.array(result) for result in results], called


def _perform(code, machine, side, called, planned, checkpoint):
    """Record a stage anew on guarded tensors, run it, and copy its results back to the plan's."""
    for step, _ in planned.steps:
        assert isinstance(step.op, Native), f"{step.op.name} was left to numpy"
    region = Region(side)
    library = GuardedLibrary(code, machine, region, side.members)
    steps = _guard(planned.steps, region)
    with mock.patch.object(schedule, "Table", GuardedTable):
        recorded = Schedule(steps, library, WORKSPACE)
    words = set(recorded.table.words)
    called.update(number for number, (start, _) in enumerate(library.kernels) if start in words)
    for action in recorded.actions:
        action(checkpoint)
    called.update([PERFORM] if library.board[at.POSTED] else [])
    for (step, plain), (_, guarded) in zip(planned.steps, steps, strict=True):
        for target, result in zip(plain[: len(step.outputs)], guarded, strict=False):
            target[...] = result


def _guard(steps, region):
    """Give each tensor pages of its own. Those that no step writes are read-only."""
    homes, guarded = {}, []
    for step, arrays in steps:
        count, placed = len(step.outputs), []
        for position, array in enumerate(arrays):
            key = array is not None and (address_of(array), array.nbytes, array.dtype)
            if position < count:
                name = f"result {position} of {step.op.name}"
                homes[key] = region.empty(name, array.shape, array.dtype)
            elif key and key not in homes:
                homes[key] = region.copy(f"operand {position - count} of {step.op.name}", array)
            placed.append(homes[key].reshape(array.shape) if key else None)
        guarded.append(BoundStep(step, tuple(placed)))
    return guarded
