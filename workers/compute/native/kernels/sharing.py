"""A loop whose turns are shared among a team's threads. ``team.py`` describes their board.

A loop is posted as the arguments of ``share``: the board, a kernel, the number of turns, the number
of that kernel's arguments, their values in the first turn, and what each turn adds to them.
"""

from __future__ import annotations

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.table import MAX_WORDS
from trilane.workers.compute.native.team import CLAIMED, FINISHED, FIRST, LIMIT, LOOP, RUN
from trilane.workers.compute.native.vector import atomics
from trilane.workers.compute.native.vector.control import call, loop, repeat, when
from trilane.workers.compute.native.vector.memory import (
    Pointer,
    all_arguments,
    argument,
    on_stack,
    pointer,
    pointer_at,
)
from trilane.workers.compute.native.vector.values import INDEX


@kernel
def share() -> None:
    """Post a loop, take part in it, and wait for the turns that helpers have claimed."""
    posted = all_arguments()
    board = pointer_at(posted[0], INDEX)
    first = board[LIMIT]
    board[LOOP], board[FIRST] = posted.address(), first
    atomics.store(board + LIMIT, first + posted[2])
    with repeat([]) as keep_going:
        keep_going(atomics.load(board + FINISHED) < first + posted[2])
        _take_a_turn(board)


@kernel
def assist() -> None:
    """Take turns of whatever loop is posted, until the run is over."""
    board = pointer("board", INDEX)
    with repeat([]) as keep_going:
        keep_going(atomics.load(board + RUN).equals(argument("run")))
        _take_a_turn(board)


def _take_a_turn(board: Pointer) -> None:
    """Claim and run one turn, if any is left.

    The loop is read after the claim, since it cannot change while one of its turns is unfinished.
    """
    words, ticket = on_stack(INDEX, MAX_WORDS), atomics.load(board + CLAIMED)
    is_open = ticket < atomics.load(board + LIMIT)
    with when(~is_open):
        atomics.pause()
    with when(is_open), when(atomics.swap_if(board + CLAIMED, ticket, ticket + 1)):
        posted, turn = pointer_at(board[LOOP], INDEX), ticket - board[FIRST]
        starts, strides = posted + 4, posted + 4 + posted[3]
        for word in loop(0, posted[3]):
            words[word] = starts[word] + turn * strides[word]
        call(pointer_at(posted[1], INDEX), words)
        atomics.add(board + FINISHED, 1)
