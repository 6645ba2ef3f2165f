"""The broker's side of the loan table, from which helpers learn where they may run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from trilane.runtime.protocol.loan_table import CHANGES, FIRST_CPU, loan_number
from trilane.runtime.system import shm

_WORD_BYTES = 8


class LoanTable:
    """Writes the table, and counts how long each core has been lent."""

    def __init__(self, cpus: Mapping[int, Sequence[int]]) -> None:
        self._cpus = cpus
        words = FIRST_CPU + max(map(max, cpus.values())) + 1
        self.file = shm.allocate("loans", words * _WORD_BYTES)
        self._words = memoryview(shm.map_writable(self.file)).cast("q")
        self._serials = itertools.count()
        self._lent_s = defaultdict[int, float](float)
        self._lent_at: dict[int, float] = {}

    def change(self, worker: int, old: Collection[int], new: Collection[int], now: float) -> None:
        """Show that a worker's helpers had some cores, and now have others."""
        for core in set(old).difference(new):
            self._lent_s[core] += now - self._lent_at.pop(core)
            self._write(core, 0)
        for core in set(new).difference(old):
            self._lent_at[core] = now
            self._write(core, loan_number(worker, next(self._serials)))
        self._words[CHANGES] += 1

    def take_lent_times(self, now: float) -> dict[int, float]:
        """Return how long cores have been lent since the last call."""
        lent_s, self._lent_s = self._lent_s, defaultdict(float)
        for core, since in self._lent_at.items():
            lent_s[core] += now - since
            self._lent_at[core] = now
        return lent_s

    def _write(self, core: int, word: int) -> None:
        for cpu in self._cpus[core]:
            self._words[FIRST_CPU + cpu] = word
