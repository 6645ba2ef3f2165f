"""The loop that walks a table of calls. ``table.py`` describes the records."""

from __future__ import annotations

from trilane.workers.compute.native import table
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.vector.control import call, leave_if, loop, repeat, when
from trilane.workers.compute.native.vector.memory import (
    Pointer,
    Span,
    argument,
    on_stack,
    pointer,
    pointer_at,
)
from trilane.workers.compute.native.vector.values import INDEX, Value, constant, where


@kernel
def walk() -> None:
    """Return 0 at the end, ``INTERRUPTED`` if ``poll`` asks, or the address of a failed call."""
    counters, words = on_stack(INDEX, table.MAX_DEPTH), on_stack(INDEX, table.MAX_WORDS)
    counters[Span(0, table.MAX_DEPTH)] = 0
    state = [argument("begin"), constant(0, INDEX)]
    with repeat(state) as keep_going:
        address, cycles = state
        keep_going(address < argument("end"))
        record = pointer_at(address, INDEX)
        is_call = record[0].differs(0)
        with when(is_call, state):
            due = cycles >= argument("interval")
            with when(due):
                leave_if(call(pointer("poll", INDEX), words).differs(0), table.INTERRUPTED)
            following = _gather_arguments(record, counters, words)
            leave_if(call(pointer_at(record[0], INDEX), words).differs(0), address)
            state[:] = following, where(due, 0, cycles) + record[1]
        with when(~is_call, state):
            level, count, length = record[1], record[2], record[3]
            turn = counters[level] + 1
            counters[level] = where(turn < count, turn, 0)
            state[0] = (record + where(turn < count, -length, 4)).address()


def _gather_arguments(record: Pointer, counters: Pointer, words: Pointer) -> Value:
    """Fill in a call's arguments for this turn of its loops, and give the next record's address."""
    count, strides = record[2], record + 4 + record[2]
    for first in loop(0, count, table.WORD_GROUP):
        words[Span(first, table.WORD_GROUP)] = (record + 4)[Span(first, table.WORD_GROUP)]
    length = record[3]
    for place in loop(0, length, 3):
        word, level, stride = ((strides + place)[field] for field in range(3))
        words[word] += counters[level] * stride
    return (strides + length).address()
