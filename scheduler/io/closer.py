"""Closing descriptors away from the broker's loop, and away from the cores that requests use."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import struct
import threading
import time
from collections.abc import Callable

from trilane.runtime.system.shm import Fd

_LARGE_BYTES = 2**20
_PATIENCE_S = 1.0
"""A descriptor waits this long for an idle core, so that a full machine cannot pile them up."""

_libc = ctypes.CDLL(None)
_unwanted: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()


def _close_later(
    number: int,
    _put: Callable[[tuple[int, float]], None] = _unwanted.put,
    _now: Callable[[], float] = time.monotonic,
) -> None:
    _put((number, _now()))  # At exit, this module's names may be gone already.


class SlowToCloseFd(Fd):
    """A descriptor that is closed on another thread.

    The last close of a memfd frees its pages, at some 0.1 s a GiB, which is too long for the loop.
    """

    __slots__ = ()

    def __del__(self, _close: object = _close_later) -> None:
        super().__del__(_close)


def start_closer() -> None:
    """Start the thread that closes the descriptors that connections have received."""

    def close_unwanted() -> None:
        while True:
            number, since = _unwanted.get()
            patience_s = since + _PATIENCE_S - time.monotonic()
            with contextlib.suppress(OSError):  # A client's file may be on a failing disk.
                if not (patience_s > 0 and _is_large(number) and _close_idly(number, patience_s)):
                    os.close(number)

    threading.Thread(target=close_unwanted, name="trilane-closer", daemon=True).start()


def _is_large(number: int) -> bool:
    with contextlib.suppress(OSError):
        return os.fstat(number).st_blocks * 512 >= _LARGE_BYTES
    return False


def _close_idly(number: int, patience_s: float) -> bool:
    """Close a descriptor on a SCHED_IDLE thread, and wait for that for at most ``patience_s``.

    The thread runs the C library's ``close`` and nothing else. A Python thread could lose its core
    while it held the GIL, and so stop the loop. Returns ``False`` if no thread can be started.
    """
    thread = ctypes.c_void_p()
    if _libc.pthread_create(ctypes.byref(thread), None, _libc.close, ctypes.c_void_p(number)):
        return False
    _libc.pthread_setschedparam(thread, os.SCHED_IDLE, bytes(64))
    deadline = struct.pack("ll", *divmod(int((time.time() + patience_s) * 1e9), 10**9))
    if _libc.pthread_timedjoin_np(thread, None, deadline):
        _libc.pthread_detach(thread)
    return True
