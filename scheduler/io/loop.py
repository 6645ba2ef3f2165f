"""The broker's event loop: epoll and timers."""

from __future__ import annotations

import itertools
import math
import os
import select
import time
from collections.abc import Callable, Iterator

from trilane.runtime.system import linux
from trilane.scheduler.heap import IdHeap

_NEVER = 2.0**32  # A later time, in seconds, would overflow the kernel's.
SLICE_S = 0.0002
"""Work that is spread takes about this long in each turn, and urgent input waits as long."""
_STRETCH_S, _NAP_S = 0.0007, 0.00007
"""After such a stretch of work the loop naps, unless there is input. Nothing preempts the broker
between the kernel's ticks, so the threads that carry requests to it could not run on its CPU."""


class Loop:
    """Calls handlers of descriptors, and timers.

    A handler gets epoll's event mask, and may be called when there is nothing to read.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._urgent = select.epoll()
        self._hurried: set[int] = set()
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._timers = IdHeap()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._timer_ids = itertools.count()
        self._clock = linux.timer_create()
        """It ends a sleep. It is set again only for an earlier time, so most turns leave it be."""
        self._rings_at = _NEVER
        self._due_since = self._was_due_at = 0.0
        self.watch(self._clock, self._on_ring)

    def watch(self, fd: int, handler: Callable[[int], object]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def hurry(self, fd: int) -> None:
        """Let a watched descriptor's input go ahead of the rest of a long turn."""
        if fd in self._handlers and fd not in self._hurried:
            self._hurried.add(fd)
            self._urgent.register(fd, select.EPOLLIN)

    def watch_writes(self, fd: int, wanted: bool) -> None:
        if fd in self._handlers:
            self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unwatch(self, fd: int) -> bool:
        """Stop watching a descriptor, and return whether it was being watched."""
        if self._handlers.pop(fd, None) is None:
            return False
        self._epoll.unregister(fd)
        if fd in self._hurried:
            self._hurried.remove(fd)
            self._urgent.unregister(fd)
        return True

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> int:
        timer = next(self._timer_ids)
        self._timers.put(timer, time.monotonic() + delay_s)
        self._callbacks[timer] = callback
        return timer

    def cancel(self, timer: int) -> None:
        self._timers.discard(timer)
        self._callbacks.pop(timer, None)

    def spread(self, steps: Iterator[object]) -> None:
        """Run a generator to its end: a few steps now, and a few in each later turn."""
        until = time.monotonic() + SLICE_S
        for _ in steps:
            if time.monotonic() > until:
                self.call_later(0, lambda: self.spread(steps))
                return

    def turn(self, wake_at: float = math.inf) -> None:
        """Sleep until there is something to do, or until ``wake_at`` at most; then do it."""
        timers, timeout = self._timers, -1
        if timers.lowest < wake_at:
            wake_at = timers.lowest
        if wake_at < self._rings_at:
            if wake_at > (now := time.monotonic()):
                self._ring_at(wake_at)
            elif self._needs_a_nap(now):
                self._ring_at(now + _NAP_S)
            else:
                timeout = 0
        if len(ready := self._epoll.poll(timeout, 64)) > 1:
            self._handle_many(ready)
        elif ready and (handler := self._handlers.get(ready[0][0])):
            handler(ready[0][1])
        if not timeout:
            self._fire_timers()

    def _handle_many(self, ready: list[tuple[int, int]]) -> None:
        handlers, look_at = self._handlers, time.monotonic() + SLICE_S
        for fd, mask in ready:
            if time.monotonic() > look_at:
                for urgent, _ in self._urgent.poll(0, 8):
                    if handler := handlers.get(urgent):
                        handler(select.EPOLLIN)
                look_at = time.monotonic() + SLICE_S
            if handler := handlers.get(fd):
                handler(mask)

    def _needs_a_nap(self, now: float) -> bool:
        """Whether work has been due in every turn for a while. The next call starts afresh."""
        if now > self._was_due_at + _STRETCH_S:
            self._due_since = now
        naps = now > self._due_since + _STRETCH_S
        self._was_due_at = 0.0 if naps else now
        return naps

    def _ring_at(self, at: float) -> None:
        self._rings_at = at
        linux.timer_set(self._clock, at)

    def _on_ring(self, _: int) -> None:
        os.read(self._clock, 8)
        self._rings_at = _NEVER

    def _fire_timers(self) -> None:
        now = time.monotonic()
        while self._timers.lowest <= now and (timer := self._timers.first()) is not None:
            self._timers.discard(timer)
            self._callbacks.pop(timer)()

    def close(self) -> None:
        self._handlers.clear()
        self._epoll.close()
        self._urgent.close()
        os.close(self._clock)
