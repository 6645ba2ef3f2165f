"""The broker's event loop: epoll and timers."""

from __future__ import annotations

import itertools
import math
import select
import time
from collections.abc import Callable

from trilane.runtime.system import linux
from trilane.scheduler.heap import IdHeap

_LONGEST_WAIT_S = 86400.0  # epoll takes a 32-bit count of milliseconds.
_SHORT_WAIT_S = 0.25
"""A wait below this uses ppoll as well, since epoll rounds a wait up to a whole millisecond."""


class Loop:
    """Calls handlers of descriptors, and timers.

    A handler gets epoll's event mask, and may be called when there is nothing to read.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._timers = IdHeap()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._timer_ids = itertools.count()

    def watch(self, fd: int, handler: Callable[[int], object]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def watch_writes(self, fd: int, wanted: bool) -> None:
        if fd in self._handlers:
            self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unwatch(self, fd: int) -> bool:
        """Stop watching a descriptor, and return whether it was being watched."""
        if self._handlers.pop(fd, None) is None:
            return False
        self._epoll.unregister(fd)
        return True

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> int:
        timer = next(self._timer_ids)
        self._timers.put(timer, time.monotonic() + delay_s)
        self._callbacks[timer] = callback
        return timer

    def cancel(self, timer: int) -> None:
        self._timers.discard(timer)
        self._callbacks.pop(timer, None)

    def turn(self, wake_at: float = math.inf) -> None:
        """Sleep until there is something to do, or until ``wake_at``; then do it."""
        if self._callbacks:
            wake_at = min(wake_at, self._timers.lowest)
        left_s = wake_at - time.monotonic()
        if left_s > _LONGEST_WAIT_S:
            left_s = -1 if left_s == math.inf else _LONGEST_WAIT_S
        elif left_s < _SHORT_WAIT_S:
            if left_s > 0:
                linux.wait_readable(self._epoll.fileno(), left_s)
            left_s = 0
        for fd, mask in self._epoll.poll(left_s, 64):
            if handler := self._handlers.get(fd):
                handler(mask)
        if self._callbacks:
            self._fire_timers()

    def _fire_timers(self) -> None:
        now = time.monotonic()
        while self._timers.lowest <= now and (timer := self._timers.first()) is not None:
            self._timers.discard(timer)
            self._callbacks.pop(timer)()

    def close(self) -> None:
        self._handlers.clear()
        self._epoll.close()
