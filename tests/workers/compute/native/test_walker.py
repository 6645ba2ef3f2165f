"""The walk of a table, on every instruction set: its loops, its stops and its helpers."""

import itertools
import struct

import numpy as np
import pytest

from tests.workers.compute.native.support import launcher
from tests.workers.compute.native.support.guarded import GuardedLibrary, GuardedTable
from tests.workers.compute.native.support.machines import FLOAT_MACHINES, named
from tests.workers.compute.native.support.region import SIDES, Region
from trilane.workers.compute.executor.runner import WORKSPACE
from trilane.workers.compute.native.assembler import assemble
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.sharing import assist
from trilane.workers.compute.native.kernels.walker import perform, walk
from trilane.workers.compute.native.library import ASSIST, INTERRUPTED, PERFORM, WALK
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team import board as at
from trilane.workers.compute.native.vector.control import call, leave_if
from trilane.workers.compute.native.vector.memory import argument, pointer, pointer_at
from trilane.workers.compute.native.vector.values import BOOL, INDEX, constant

pytestmark = pytest.mark.parametrize("machine", named(FLOAT_MACHINES))

_NOTE, (_GO_ON, _STOP, _EXIT, _RECALL) = 1, range(PERFORM + 1, PERFORM + 5)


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
def _recall():
    pointer("loan", INDEX)[0] = 0


@kernel
def _exit(number):
    call(pointer_at(constant(launcher.SYSTEM_CALL, INDEX), INDEX), *[0] * 6, number)


def _recorded(machine, record, members=1):
    """Give a table and its notes. ``record`` gets the table and a function that adds a note."""
    kernels = [walk(), _note(), assist(), perform(), _answer(False), _answer(True)]
    kernels += _exit(launcher.ABIS[machine.target.machine].exit), _recall()
    library = GuardedLibrary(assemble(kernels, machine.target), machine, Region(SIDES[0]), members)
    table = GuardedTable(library, WORKSPACE.temporaries)
    notes = table.scratch(np.dtype(np.int64), 100)
    notes[0] = 0
    record(table, lambda number: table.call(_NOTE, 10_000, notes=address_of(notes), number=number))
    return table, notes


def _walk(machine, record, poll=_GO_ON, interval=0, members=1):
    """Give the status and the notes."""
    table, notes = _recorded(machine, record, members)
    library, (begin, count) = table.library, table.words.buffer_info()
    library.polling = {"poll": library.kernels[poll][0], "interval": interval}
    given = {"begin": begin, "end": begin + 8 * count, "perform": library.kernels[PERFORM][0]}
    names = library.kernels[WALK][1]
    status = library.walk(struct.pack(f"{len(names)}q", *(given.get(name, 0) for name in names)))
    assert library.board[at.ISSUED] == 0, "a helper could still claim a task"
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


def _phase(table, note):
    """Two blocks of three tasks, each block with a preparation, and then a task of two calls."""
    with table.shared(100_000):
        for block in table.loop(2):
            with table.prepared():
                note(-1 - block)
                for turn in table.loop(3):
                    note(10 * block + turn)
        with table.task():
            for turn in table.loop(2):
                note(20 + turn)


@pytest.mark.parametrize(
    ("members", "expected"),
    [(1, [-1, 0, 1, 2, -2, 10, 11, 12, 20, 21]), (2, [-2, 11, 12, 20, 21, -1, 0, 1, 2, -2, 10])],
)
def test_each_task_of_a_phase_is_done_once_and_after_its_preparation(machine, members, expected):
    assert _walk(machine, _phase, members=members) == (0, expected)


def test_a_stop_withdraws_the_tasks_that_nobody_has_claimed(machine):
    assert _walk(machine, _phase, _STOP, interval=20_000, members=2) == (INTERRUPTED, [-2, 11, 12])


@pytest.mark.parametrize(("loan", "expected"), [(5, [6, 7, 1, 2, 3]), (6, [])])
def test_a_helper_takes_open_tasks_until_its_loan_is_gone_and_then_sleeps(machine, loan, expected):
    def record(table, note):
        with table.shared(100_000):
            for number in range(8):
                with table.task():
                    note(number)
                    if number == 3:
                        table.call(_RECALL, 0, loan=address_of(table.library.board[-1:]))

    table, notes = _recorded(machine, record)
    region, board = table.library.region, table.library.board
    kernels = [address for address, _ in table.library.kernels]
    phase = address_of(region.copy("the table", np.array(table.words)))
    board[[at.POSTED, at.SERIAL, at.PHASE, at.PERFORM, at.PARTS]] = 1, 1, phase, kernels[PERFORM], 2
    board[[at.RANGES, at.RANGES + at.LINE]] = 5 << 32 | 1, 8 << 32 | 6
    board[[at.SYSCALL, at.CLOCK]] = kernels[_EXIT], kernels[_GO_ON]
    seat, word = board[at.SEATS + at.SEAT_WORDS :], board[-1:]
    word[0] = 5
    seat[[at.BOARD, at.RANK, at.LOAN_AT, at.LOAN]] = address_of(board), 1, address_of(word), loan
    region.call(machine, kernels[ASSIST], address_of(seat))
    assert notes[1 : 1 + notes[0]].tolist() == expected
    assert (board[at.FINISHED], board[at.DOZING], seat[at.HOLDING]) == (len(expected), 1, 0)
