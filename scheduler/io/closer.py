"""Closing descriptors away from the broker's loop."""

from __future__ import annotations

import os
import queue
import threading

from trilane.runtime.system.shm import Fd

_unwanted: queue.SimpleQueue[int] = queue.SimpleQueue()


class SlowToCloseFd(Fd):
    """A descriptor that is closed on another thread.

    The last close of a memfd frees its pages, at some 0.1 s a GiB, which is too long for the loop.
    """

    __slots__ = ()

    def __del__(self, _close: object = _unwanted.put) -> None:
        super().__del__(_close)


def start_closer() -> None:
    """Start the thread that closes the descriptors that connections have received."""

    def close_unwanted() -> None:
        while True:
            os.close(_unwanted.get())

    threading.Thread(target=close_unwanted, name="trilane-closer", daemon=True).start()
