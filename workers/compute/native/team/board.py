"""The board: the 64-bit words through which a team's threads coordinate.

Words that different threads write, or that are written at different times, lie ``LINE`` apart, so
that they do not share a cache line.
"""

from __future__ import annotations

MAX_THREADS, MAX_DEPTH, LINE = 64, 64, 16
PRIVATE_BYTES = 2 << 20
"""The size of each helper's private scratch space."""

LEAST, MEMBERS, ISSUED, SYSCALL, FUTEX, CLOCK, YIELD = range(7)
"""The owner posts the phases of at least ``LEAST`` cycles, cut into ``MEMBERS`` ranges, and does
the others alone. ``ISSUED`` counts the claims that it has left to helpers. ``SYSCALL``,
``CLOCK`` and ``YIELD`` are the C library's ``syscall``, ``clock_gettime`` and ``sched_yield``, and
``FUTEX`` is a call's number."""
DOZING, FAILED = range(LINE, LINE + 2)
"""A helper sets the first when it falls asleep, and the second to the address of a failed call."""
FINISHED = 2 * LINE
"""It counts the claims that helpers have finished, so a phase is over when it equals ``ISSUED``."""
POSTED = 3 * LINE
"""It takes the value of ``SERIAL`` once a phase's ranges are filled. Idle helpers spin on it."""
SERIAL, PHASE, PERFORM, PARTS, COUNTERS = range(4 * LINE, 4 * LINE + 5)
"""The posted phase: its number, its record, its model's kernel ``perform``, how many ranges it has,
and the counters of the loops around it. They cannot change while a claim is unfinished."""
RANGES = 5 * LINE + MAX_DEPTH
"""A line for each member. Its first word has the next claim's number in its lower half, and the
range's end in its upper half. A thread works through its own range, and then through the others."""
SEATS = RANGES + MAX_THREADS * LINE
"""Two lines for each thread, with the words below. The owner has the first seat."""
SEAT_WORDS = 2 * LINE
WORDS = SEATS + MAX_THREADS * SEAT_WORDS

BOARD, PRIVATE, RANK, CALLS, LOAN_AT, LOAN = range(6)
"""The owner writes these. ``PRIVATE`` is the address of a helper's scratch space, ``RANK`` the
number of its range, and ``CALLS`` counts the times that it was woken. It may claim for as long as
the word at the address ``LOAN_AT`` equals ``LOAN``."""
SLEPT, HOLDING, DONE, CLAIM, PREPARED = range(LINE, LINE + 5)
"""The seat's own thread writes these. It is asleep if ``SLEPT`` equals ``CALLS``. ``HOLDING`` is
set from just before a claim to its end, and ``CLAIM`` is that claim's number. ``DONE`` sums the
cycles of its tasks, and ``PREPARED`` says what the private scratch space holds."""

CHECK, ROUSE, WAIT = range(3)
"""Why the owner calls back into Python: to call the checkpoint, to wake helpers that have fallen
asleep, or because it is waiting for a helper."""
