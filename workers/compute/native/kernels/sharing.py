"""How threads share a phase. ``team/board.py`` and ``team/phases.py`` describe the words.

A thread claims tasks by compare-and-swap on a range, and reads the phase only after that. So a
helper that was held up for any length of time either claims a task of the present phase or nothing.
It enters a model's code only while it holds a claim, and the owner waits for nothing else.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from trilane.runtime.system.linux import FUTEX_WAIT, FUTEX_WAKE
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.team import board as at
from trilane.workers.compute.native.team.phases import Head
from trilane.workers.compute.native.vector import atomics
from trilane.workers.compute.native.vector.control import call, loop, repeat, when
from trilane.workers.compute.native.vector.memory import (
    Pointer,
    all_arguments,
    argument,
    on_stack,
    pointer_at,
)
from trilane.workers.compute.native.vector.values import BOOL, INDEX, Value, constant, where

_IDLE_NS = 200_000
"""A helper that has found no task for this long falls asleep. That is longer than a task."""
_YIELD_NS = 150_000
"""Between tasks, a helper offers its CPU to other threads this often, so that none waits long."""
_WAIT_NS = 40_000
"""While the owner waits for helpers, it calls back at this interval."""
_LOWER_HALF = (1 << 32) - 1


class LoadedHead(NamedTuple):
    """A phase's ``Head``, as the running code sees it."""

    mark: Value
    cycles: Value
    tasks: Value
    batch: Value
    depth: Value
    body: Value
    end: Value


def head_of(phase: Pointer) -> LoadedHead:
    return LoadedHead(**{name: phase[place] for place, name in enumerate(Head._fields)})


def share(
    board: Pointer, phase: Pointer, counters: Pointer, cycles: Value, poll: Callable[[int], Value]
) -> tuple[Value, Value]:
    """Post a phase, take part in it, and wait for the tasks that helpers have claimed.

    It takes the cycles since the last checkpoint. Return those anew, and whether a poll has asked
    to stop.
    """
    head, seat = head_of(phase), board + at.SEATS
    claims = (head.tasks + head.batch - 1) // head.batch
    each, stops = head.cycles // claims, [constant(False, BOOL)]
    with when(atomics.load(board + at.DOZING).differs(0), stops):
        stops[0] = poll(at.ROUSE)
    _post(board, phase, counters, claims)
    state = [cycles, stops[0]]
    with repeat(state) as keep_going:
        keep_going(_claim(board, seat))
        board[at.ISSUED] -= 1
        with when(~state[1], state):
            _perform(board, seat)
            state[0] += each
            with when(state[0] >= argument("interval"), state):
                state[:] = constant(0, INDEX), poll(at.CHECK)
        with when(state[1]):
            _withdraw(board)
    with when(_is_unfinished(board), state):
        waiting = [_now(board), state[1]]
        with repeat(waiting) as keep_going:
            keep_going(_is_unfinished(board))
            atomics.pause()
            with when(_now(board) - waiting[0] > _WAIT_NS, waiting):
                stop = poll(at.WAIT)
                waiting[:] = _now(board), waiting[1] | stop
        state[1] = waiting[1]
    return state[0], state[1]


def _post(board: Pointer, phase: Pointer, counters: Pointer, claims: Value) -> None:
    serial, parts = board[at.SERIAL] + 1, board[at.MEMBERS]
    board[at.SERIAL], board[at.PHASE] = serial, phase.address()
    board[at.PERFORM] = argument("perform")
    board[at.ISSUED] += claims
    atomics.store(board + at.PARTS, parts)
    for level in loop(0, head_of(phase).depth):
        (board + at.COUNTERS)[level] = counters[level]
    for part in loop(0, parts):
        first, end = ((claims * rank + parts - 1) // parts for rank in (part, part + 1))
        atomics.store(_range(board, part), end << 32 | first)
    atomics.store(board + at.POSTED, serial)


def _withdraw(board: Pointer) -> None:
    """Empty the ranges, so that only the tasks that are under way remain."""
    for part in loop(0, board[at.PARTS]):
        left = atomics.swap(_range(board, part), 0)
        board[at.ISSUED] -= (left >> 32) - (left & _LOWER_HALF)


def _is_unfinished(board: Pointer) -> Value:
    return atomics.load(board + at.FINISHED).differs(board[at.ISSUED])


def _range(board: Pointer, part: Value) -> Pointer:
    return board + at.RANGES + part * at.LINE


def _claim(board: Pointer, seat: Pointer) -> Value:
    """Claim from the thread's own range or else from the next ones, and say whether that worked."""
    parts, rank = atomics.load(board + at.PARTS), atomics.load(seat + at.RANK)
    state = [constant(0, INDEX), constant(False, BOOL)]
    with repeat(state) as keep_going:
        tried, found = state
        keep_going((tried < parts) & ~found)
        place = _range(board, rank + tried - (rank + tried) // parts * parts)
        word = atomics.load(place)
        is_open = word & _LOWER_HALF < word >> 32
        with when(is_open, state):
            seat[at.CLAIM] = word & _LOWER_HALF
            atomics.store(seat + at.HOLDING, constant(1, INDEX))
            state[1] = atomics.swap_if(place, word, word + 1)
            atomics.store(seat + at.HOLDING, state[1].to(INDEX))
        state[0] = where(is_open, tried, tried + 1)
    return state[1]


def _perform(board: Pointer, seat: Pointer) -> None:
    failed = call(pointer_at(board[at.PERFORM], INDEX), seat)
    with when(failed.differs(0)):
        atomics.store(board + at.FAILED, failed)


def _now(board: Pointer) -> Value:
    """Read the monotonic clock, in nanoseconds."""
    reading = on_stack(INDEX, 2)
    call(pointer_at(board[at.CLOCK], INDEX), time.CLOCK_MONOTONIC, reading)
    return reading[0] * 10**9 + reading[1]


@kernel
def assist() -> None:
    """Be a helper for good: take tasks while there is a loan and work, and otherwise sleep.

    Its argument is its seat. A wake-up that comes before it is asleep is not lost, since the kernel
    does not let it sleep once ``CALLS`` has changed.
    """
    seat = all_arguments()
    board = pointer_at(seat[at.BOARD], INDEX)
    futex = pointer_at(board[at.SYSCALL], INDEX), board[at.FUTEX]
    with repeat([]) as keep_going:
        keep_going(constant(True, BOOL))
        calls = atomics.load(seat + at.CALLS)
        _take_tasks(board, seat)
        atomics.store(seat + at.SLEPT, calls)
        atomics.store(board + at.DOZING, constant(1, INDEX))
        call(*futex, seat + at.SLEPT, FUTEX_WAKE, 1)  # An owner may be waiting, in ``pull``.
        call(*futex, seat + at.CALLS, FUTEX_WAIT, calls, 0)


def _take_tasks(board: Pointer, seat: Pointer) -> None:
    """Work until the loan is gone, or until no phase has been posted for a while."""
    state = [constant(0, INDEX), _now(board), constant(True, BOOL), _now(board)]
    with repeat(state) as keep_going:
        exhausted, idle_since, is_needed, yielded_at = state
        with when(_now(board) - yielded_at > _YIELD_NS, state):
            call(pointer_at(board[at.YIELD], INDEX))
            state[3] = _now(board)
        loan = atomics.load(pointer_at(atomics.load(seat + at.LOAN_AT), INDEX))
        keep_going(is_needed & loan.equals(atomics.load(seat + at.LOAN)))
        posted = atomics.load(board + at.POSTED)
        with when(posted.equals(exhausted), state):
            atomics.pause()
            state[2] = _now(board) - idle_since < _IDLE_NS
        with when(posted.differs(exhausted), state):
            found = _claim(board, seat)
            with when(found):
                _perform(board, seat)
                atomics.add(board + at.FINISHED, 1)
                atomics.store(seat + at.HOLDING, constant(0, INDEX))
            with when(~found, state):
                state[:2] = posted, _now(board)
