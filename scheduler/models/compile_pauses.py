"""Suspending the compilers for a moment, while MID or HIGH requests run.

Niceness is not enough. The kernel gives even the nicest process a whole tick now and then, and that
doubles the time of a short request.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection

from trilane.scheduler.io.loop import Loop
from trilane.scheduler.processes.forkserver import Child

_SHORTEST_S, _LONGEST_S = 0.01, 0.05


class CompilePauses:
    """Suspends the compilers while ``is_wanted`` says so, but for at most half of the time.

    They pay for a pause by running for as long, so no load starves.
    """

    def __init__(
        self, loop: Loop, compilers: Collection[Child], is_wanted: Callable[[], bool]
    ) -> None:
        self._loop, self._compilers, self._is_wanted = loop, compilers, is_wanted
        self._credit_s = self._counted_at = 0.0
        self._timer: int | None = None  # It ends the pause, and exists only during one.

    def update(self) -> None:
        """Call this when a request has got or lost a core, while there are compilers."""
        if self._timer is not None:
            if not self._is_wanted():
                self._resume()
        elif self._is_wanted() and self._count(+1) >= _SHORTEST_S:
            self._timer = self._loop.call_later(self._credit_s, self._resume)
            for compiler in self._compilers:
                compiler.suspend()

    def _resume(self) -> None:
        assert self._timer is not None
        self._loop.cancel(self._timer)
        self._timer = None
        self._count(-1)
        for compiler in self._compilers:
            compiler.signal(signal.SIGCONT)

    def _count(self, sign: int) -> float:
        now = time.monotonic()
        self._credit_s = min(self._credit_s + sign * (now - self._counted_at), _LONGEST_S)
        self._counted_at = now
        return self._credit_s
