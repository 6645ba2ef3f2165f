"""The walk of a table, on every instruction set: its loops, its stops and its helpers."""

import itertools
import struct

import numpy as np
import pytest

from tests.workers.compute.native.support.guarded import AbsentTeam, GuardedLibrary, GuardedTable
from tests.workers.compute.native.support.machines import FLOAT_MACHINES, named
from tests.workers.compute.native.support.region import SIDES, WRITE, Region
from trilane.workers.compute.executor.runner import WORKSPACE
from trilane.workers.compute.native.assembler import assemble
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.sharing import assist
from trilane.workers.compute.native.kernels.walker import walk
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.table import INTERRUPTED
from trilane.workers.compute.native.team import CLAIMED, FINISHED, FIRST, LIMIT, LOOP, RUN
from trilane.workers.compute.native.vector.control import leave_if
from trilane.workers.compute.native.vector.memory import argument, pointer
from trilane.workers.compute.native.vector.values import BOOL, INDEX, constant

pytestmark = pytest.mark.parametrize("machine", named(FLOAT_MACHINES))

_NOTE, _GO_ON, _STOP = 1, 2, 3


@kernel
def _note():
    """Append the argument to a list whose first word is its length."""
    notes = pointer("notes", INDEX)
    notes[0] += 1
    notes[notes[0]] = argument("number")


@kernel
def _answer(stop):
    leave_if(constant(stop, BOOL), 1)


@kernel
def _mark_and_end():
    """Count a visit to a place, and end the team's run on the last turn."""
    pointer("place", INDEX)[0] += 1
    pointer("board", INDEX)[RUN] = argument("turn") // 3


def _walk(machine, record, poll=_GO_ON, interval=0):
    """Give the status and the notes. ``record`` gets the table and a function that adds a note."""
    code = assemble([walk(), _note(), _answer(False), _answer(True)], machine.target)
    library = GuardedLibrary(code, machine, Region(SIDES[0]))
    table = GuardedTable(library, WORKSPACE.temporaries)
    notes = table.scratch(np.dtype(np.int64), 100)
    notes[0] = 0
    record(table, lambda number: table.call(_NOTE, 10_000, notes=address_of(notes), number=number))
    library.polling = {"poll": library.kernels[poll][0], "interval": interval}
    begin, count = table.words.buffer_info()
    given = {"begin": begin, "end": begin + 8 * count} | library.polling
    names = library.kernels[0][1]
    status = library.walk(struct.pack(f"{len(names)}q", *(given[name] for name in names)))
    return status, notes[1 : 1 + notes[0]].tolist()


def _nest(loop, note):
    for i, count in itertools.product(range(2), (0, 1, 3)):
        for j in loop(2):
            note(i - 7 * j)
            for k in loop(count):
                for m in loop(2):
                    note(-(2**62) + 2**40 * j - 5 * k + m)


def test_recorded_loops_make_the_calls_that_plain_ones_would(machine):
    expected = []
    _nest(range, expected.append)
    assert _walk(machine, lambda table, note: _nest(table.loop, note)) == (0, expected)


def test_a_stop_is_seen_once_the_calls_have_cost_the_interval(machine):
    def record(table, note):
        for turn in table.loop(9):
            note(turn)

    assert _walk(machine, record, _STOP, interval=25_000) == (INTERRUPTED, [0, 1, 2])


def test_a_helper_takes_each_open_turn_once_and_leaves_when_the_run_is_over(machine):
    region = Region(SIDES[0])
    library = GuardedLibrary(assemble([assist(), _mark_and_end()], machine.target), machine, region)
    (helper, helper_names), (function, names) = library.kernels
    team, visits = AbsentTeam(region), region.copy("the visits", np.zeros(4, np.int64), WRITE)
    firsts = {"place": address_of(visits), "board": team.address, "turn": 0}
    strides = {"place": 8, "board": 0, "turn": 1}
    words = [
        team.address,
        function,
        4,
        len(names),
        *map(firsts.get, names),
        *map(strides.get, names),
    ]
    posted = address_of(region.copy("the posted loop", np.array(words)))
    team.board[[LOOP, FIRST, LIMIT, CLAIMED, FINISHED]] = posted, 10, 14, 11, 11
    given = [{"board": team.address, "run": 0}[name] for name in helper_names]
    region.call(machine, helper, address_of(region.copy("the arguments", np.array(given))))
    assert (visits.tolist(), team.board[FINISHED]) == ([0, 1, 1, 1], 14)
