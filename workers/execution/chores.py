"""Work that a worker does in short turns, so that no request waits for it."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Iterator

log = logging.getLogger("trilane")

_TURN_S, _PAUSE_S = 0.0004, 0.004


class Chores:
    """A queue of chores. Each is an iterator that does a little work for each item.

    The worker's own thread does them, for about a tenth of its time, since its core may be running
    another lane's request. A thread of low priority could hold up the worker for far longer, if it
    lost its core while it had the GIL or the kernel's lock on the address space.
    """

    def __init__(self) -> None:
        self.due_at = math.inf
        """When the next turn may begin."""
        self._queue: deque[Iterator[None]] = deque()

    def add(self, chore: Iterator[None]) -> None:
        self._queue.append(chore)
        self.due_at = min(self.due_at, time.monotonic() + _PAUSE_S)

    def take_turn(self) -> None:
        """Work for a fraction of a millisecond, if a turn is due."""
        if (started := time.monotonic()) >= self.due_at:
            while self._step() and time.monotonic() < started + _TURN_S:
                pass
            self.due_at = time.monotonic() + _PAUSE_S if self._queue else math.inf

    def hurry(self, steps: int | None = None) -> None:
        """Take this many steps at once, or else all that are left."""
        for _ in itertools.islice(iter(self._step, False), steps):
            pass
        if not self._queue:
            self.due_at = math.inf

    def _step(self) -> bool:
        """Take one step, and return whether there was one to take."""
        if not self._queue:
            return False
        try:
            next(self._queue[0])
        except StopIteration:
            self._queue.popleft()
        except Exception:
            log.exception("trilane: a backend failed to give back memory")
        return True
