"""The helper threads of a worker that has several cores. They share the turns of a loop."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import numpy as np

from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.workspace import aligned_empty

RUN, LOOP, FIRST, LIMIT, CLAIMED, FINISHED = 0, 1, 2, 3, 8, 16
"""The words of a team's board, which is the memory through which its threads coordinate.

``RUN`` counts the runs, and ``LOOP`` is the address of the posted loop. Each turn of that loop has
a ticket, from ``FIRST`` up to ``LIMIT``. ``CLAIMED`` and ``FINISHED`` count the tickets taken and
done, and have cache lines of their own because helpers write them. Tickets only ever count up, so a
helper that is late can claim nothing of a loop that is over.
"""


class Team:
    """A model's helper threads, which sleep between runs and spin in ``assist`` during one."""

    def __init__(self, size: int, assist: Callable[[int, int], object]) -> None:
        self.size, self._assist = size, assist
        self._board = aligned_empty((FINISHED + 8,), np.dtype(np.int64))
        self._board.fill(0)
        self.address = address_of(self._board)
        self._runs: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._helpers = [threading.Thread(target=self._help, daemon=True) for _ in range(size - 1)]
        for helper in self._helpers:
            helper.start()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the helpers spinning for the length of a run."""
        for _ in self._helpers:
            self._runs.put(int(self._board[RUN]))
        try:
            yield
        finally:
            self._board[RUN] += 1

    def close(self) -> None:
        for _ in self._helpers:
            self._runs.put(None)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        while (run := self._runs.get()) is not None:
            self._assist(self.address, run)
