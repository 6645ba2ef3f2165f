"""The loops that walk a table of calls. ``table.py`` describes the records."""

from __future__ import annotations

from trilane.workers.compute.native import table
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.sharing import head_of, share
from trilane.workers.compute.native.library import INTERRUPTED
from trilane.workers.compute.native.team import board as at
from trilane.workers.compute.native.team.phases import PHASE_MARK, Entry, Head
from trilane.workers.compute.native.vector.control import call, leave_if, loop, repeat, when
from trilane.workers.compute.native.vector.memory import (
    Pointer,
    Span,
    all_arguments,
    argument,
    on_stack,
    pointer,
    pointer_at,
)
from trilane.workers.compute.native.vector.values import (
    INDEX,
    Value,
    at_most,
    constant,
    where,
)


@kernel
def walk() -> None:
    """Return 0 at the end, ``INTERRUPTED`` if ``poll`` asks, or the address of a failed call."""
    counters, words = on_stack(INDEX, at.MAX_DEPTH), on_stack(INDEX, table.MAX_WORDS)
    counters[Span(0, at.MAX_DEPTH)] = 0
    state = [argument("begin"), constant(0, INDEX)]
    with repeat(state) as keep_going:
        address, cycles = state
        keep_going(address < argument("end"))
        record = pointer_at(address, INDEX)
        kind = record[0]
        with when(kind > PHASE_MARK, state):
            due = cycles >= argument("interval")
            with when(due):
                leave_if(_poll(at.CHECK), INTERRUPTED)
            state[:] = _make_call(record, counters, words), where(due, 0, cycles) + record[1]
        with when(kind.equals(0), state):
            state[0] = _end_turn(record, counters)
        with when(kind.equals(PHASE_MARK), state):
            board, head = pointer("board", INDEX), head_of(record)
            state[0] = (record + head.body).address()
            with when(board[at.LEAST] <= head.cycles, state):
                board[at.FAILED] = 0
                cycles, stops = share(board, record, counters, cycles, _poll)
                leave_if(stops, INTERRUPTED)
                leave_if(board[at.FAILED].differs(0), board[at.FAILED])
                state[:] = (record + head.end).address(), cycles


def _poll(reason: int) -> Value:
    return call(pointer("poll", INDEX), reason).differs(0)


@kernel
def perform() -> None:
    """Do the tasks of one claim. Return 0, or the address of a failed call.

    Its argument is the seat of the thread that holds the claim.
    """
    counters, words = on_stack(INDEX, at.MAX_DEPTH), on_stack(INDEX, table.MAX_WORDS)
    seat = all_arguments()
    board = pointer_at(seat[at.BOARD], INDEX)
    phase = pointer_at(board[at.PHASE], INDEX)
    head = head_of(phase)
    first = seat[at.CLAIM] * head.batch
    seat[at.DONE] += head.batch * (head.cycles // head.tasks)
    for task in loop(first, at_most(first + head.batch, head.tasks)):
        counters[Span(0, at.MAX_DEPTH)] = 0
        for level in loop(table.FIRST_LEVEL, head.depth):
            counters[level] = (board + at.COUNTERS)[level]
        counters[0], counters[1] = seat[at.PRIVATE], seat[at.PRIVATE].differs(0).to(INDEX)
        _descend(phase, task, board[at.SERIAL], seat, counters, words)


def _descend(
    phase: Pointer, task: Value, serial: Value, seat: Pointer, counters: Pointer, words: Pointer
) -> None:
    """Go down the index to a task, and set the counters and walk the records on the way.

    A preparation is known by its phase and its first task. It is skipped if the thread's last task
    had the same.
    """
    body, size = phase + head_of(phase).body, len(Entry._fields)
    state = [(phase + len(Head._fields)).address(), task, constant(0, INDEX)]
    with repeat(state) as keep_going:
        address, number, _ = state
        keep_going(number >= 0)
        node = pointer_at(address, INDEX)
        tasks, length, level, turn, begin, end = (node[field] for field in range(size))
        state[:2] = (node + length).address(), number - tasks
        with when(number < tasks, state):
            is_task, key = length.equals(size), serial << 32 | task - number
            prepares = ~is_task & (begin < end)
            state[:] = (node + size).address(), where(is_task, -1, number), state[2]
            state[2] = where(prepares, key, state[2])
            with when(level > 0, state):
                counters[level] = turns = number // turn
                state[1] = number - turns * turn
            with when(is_task | key.differs(seat[at.PREPARED])):
                _walk_alone((body + begin).address(), (body + end).address(), counters, words)
    seat[at.PREPARED] = state[2]


def _walk_alone(begin: Value, end: Value, counters: Pointer, words: Pointer) -> None:
    """Walk records that hold no phase, without polling."""
    state = [begin]
    with repeat(state) as keep_going:
        keep_going(state[0] < end)
        record = pointer_at(state[0], INDEX)
        is_call = record[0].differs(0)
        with when(is_call, state):
            state[0] = _make_call(record, counters, words)
        with when(~is_call, state):
            state[0] = _end_turn(record, counters)


def _end_turn(record: Pointer, counters: Pointer) -> Value:
    """Count a turn of a loop, and give the next record's address."""
    level, count, length = record[1], record[2], record[3]
    turn = counters[level] + 1
    counters[level] = where(turn < count, turn, 0)
    return (record + where(turn < count, -length, 4)).address()


def _make_call(record: Pointer, counters: Pointer, words: Pointer) -> Value:
    """Make a call with the arguments for this turn of its loops. Give the next record's address."""
    count, strides = record[2], record + 4 + record[2]
    for first in loop(0, count, table.WORD_GROUP):
        words[Span(first, table.WORD_GROUP)] = (record + 4)[Span(first, table.WORD_GROUP)]
    length = record[3]
    for place in loop(0, length, 3):
        word, level, stride = ((strides + place)[field] for field in range(3))
        words[word] += counters[level] * stride
    leave_if(call(pointer_at(record[0], INDEX), words).differs(0), record.address())
    return (strides + length).address()
