"""The loan table: shared memory in which the broker shows whose helper may run on each CPU.

It is an array of 64-bit words, which only the broker writes. The word ``CHANGES`` counts those
writes, and the word of CPU ``n`` is at ``FIRST_CPU + n``. That holds 0, or the number of a loan,
whose upper bits are the id of the borrowing worker. No two loans in a row have the same number, so
a helper runs for as long as its CPU's word keeps the value for which it was woken.
"""

from __future__ import annotations

CHANGES, FIRST_CPU = 0, 1
SERIAL_BITS = 24


def loan_number(worker: int, serial: int) -> int:
    return worker << SERIAL_BITS | serial % (1 << SERIAL_BITS)
