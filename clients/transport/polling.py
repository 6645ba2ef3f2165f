"""Waiting by staying awake and checking, for requests whose ``notimode`` is POLLING."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from trilane.runtime.constraints import Priority
from trilane.runtime.system import linux

_CONTENDED_S = 0.0005


def poll_once(priority: Priority) -> bool:
    """Offer the core to others, and say whether to go on polling.

    LOW workers give way to every other task, so a caller that polled on their core would starve
    its own request. It stops as soon as it sees that another task wants the core.
    """
    before = time.monotonic()
    linux.yield_core()
    return priority is not Priority.LOW or time.monotonic() - before < _CONTENDED_S


def poll(ready: Callable[[], object], priority: Priority, until: float = math.inf) -> None:
    """Stay awake until ``ready`` is true. This may give up early, so the caller then waits too."""
    while not ready() and time.monotonic() < until and poll_once(priority):
        pass
