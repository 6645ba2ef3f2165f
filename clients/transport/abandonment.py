"""Waits that end as soon as nobody wants their result any more.

The asyncio client runs blocking calls on threads. Cancelling a task cannot stop a thread, and a
process does not exit while one is left. So whatever may wait long on such a thread calls ``wait``
or ``check``, which raise ``CancelledError`` once the task is gone. Elsewhere they never raise.
"""

from __future__ import annotations

import threading
from concurrent import futures
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future
from contextvars import ContextVar
from typing import Any

ABANDONED: ContextVar[Future[None] | None] = ContextVar("abandoned", default=None)
"""On such a thread, a future that is done once the task no longer waits."""
_SLICES = 4


def check() -> None:
    if (abandoned := ABANDONED.get()) and abandoned.done():
        raise CancelledError


def wait(future: Future[Any], timeout_s: float | None = None) -> bool:
    """Wait for a future, and return whether it is done."""
    timeout_s = timeout_s and min(timeout_s, threading.TIMEOUT_MAX)
    futures.wait({future, ABANDONED.get() or future}, timeout_s, FIRST_COMPLETED)
    check()
    return future.done()


def wait_while_awake(future: Future[Any], timeout_s: float) -> bool:
    """Do as ``wait``, in slices, so that a suspension of this process uses up only one of them."""
    return future.done() or any(wait(future, timeout_s / _SLICES) for _ in range(_SLICES))
