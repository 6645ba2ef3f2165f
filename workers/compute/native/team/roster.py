"""Which helper runs on which CPU. Only a run's owner executes this, between its own tasks."""

from __future__ import annotations

import math
import mmap
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.protocol.loan_table import CHANGES, FIRST_CPU, SERIAL_BITS
from trilane.runtime.system import linux
from trilane.workers.compute.native import loader
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team import board as at
from trilane.workers.compute.native.team.helper import Helper, immortal

_NEVER, _UNREAD = 1 << 62, -1
_LONG_PHASE_CYCLES = 1_000_000
"""A phase this long is posted even while there is no helper, so that one can join it."""
_PATIENCE_S = 0.00025
"""The owner waits this long for a task before it concludes that the helper has lost its CPU."""
_REPAYING_CYCLES = 3_000_000
"""A helper that does less from one stall to the next costs about as much as it gives."""
_FIRST_REST_S, _LONGEST_REST_S = 0.001, 0.128


class _Rest(NamedTuple):
    """A CPU on which helpers keep stalling is left alone for a while."""

    seconds: float = 0
    until: float = 0


class Team:
    """A process's helpers. Threads are started when a run first has a place for them."""

    def __init__(self) -> None:
        self._board = np.frombuffer(mmap.mmap(-1, 8 * at.WORDS, mmap.MAP_PRIVATE), np.int64)
        self.address, self._words = address_of(immortal(self._board)), self._board.data
        self._code, self._assist = memoryview(b""), 0
        self._wish = self._threads = 1
        self._review_at = math.inf
        self._waiting = 0, 0.0
        """The last phase in which the owner had to wait, and since when."""
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """Have no threads and no loans, as is true of a forked child too."""
        if self._assist:
            self._board.fill(0)
        self._words[at.LEAST], self._words[at.SEATS + at.BOARD] = _NEVER, self.address
        self._idle: list[Helper] = []
        self._members: dict[tuple[int, int], Helper] = {}
        """The helpers of this run, each by its post: a borrowed CPU and its loan. Posts on the
        process's own CPUs are numbered from -1 downwards, and have the loan 0."""
        self._rests: dict[int, _Rest] = {}
        self._loans, self._loans_at, self._worker = memoryview(bytes(8)).cast("q"), 0, 0
        self._changes = _UNREAD
        self._borrowed: list[tuple[int, int]] = []
        """This worker's CPUs and loans, as of the table's count of changes ``_changes``."""
        self._on_wish: Callable[[int], object] | None = None

    def attach(
        self, table: mmap.mmap | memoryview, worker: int, on_wish: Callable[[int], object]
    ) -> None:
        """Borrow the CPUs that a loan table shows as this worker's.

        A run that would gain from helpers first calls ``on_wish`` with the most CPUs that it can
        use well, its own included. The table must stay mapped for the rest of the process's life.
        """
        words = immortal(np.frombuffer(table, np.int64))
        self._loans, self._loans_at = words.data, address_of(words)
        self._worker, self._on_wish, self._changes, self._rests = worker, on_wish, _UNREAD, {}

    def begin(self, wish: int, threads: int, assist: memoryview) -> None:
        """Start a run on up to ``wish`` CPUs, of which ``threads`` need no loan.

        ``assist`` is the code for new helpers. ``end`` must follow, even if this raises.
        """
        if self._on_wish:
            self._on_wish(wish)
        elif threads == 1:
            return
        self._wish, self._threads, self._code = wish, threads, assist
        self._words[at.LEAST] = _LONG_PHASE_CYCLES
        if threads > 1 or self._loans[CHANGES] != self._changes or self._borrowed:
            self._review()

    def end(self) -> None:
        """Send the helpers to sleep, without waiting for them. None is in a task by now."""
        self._wish, self._words[at.LEAST], self._code = 1, _NEVER, memoryview(b"")
        for post in list(self._members):
            self._release(post)

    def tend(self, reason: int) -> None:
        """Do what the walk has called back for."""
        if reason == at.WAIT:
            self._wait()
        elif self._wish > 1 and (
            reason == at.ROUSE
            or self._loans[CHANGES] != self._changes
            or (self._rests and time.monotonic() >= self._review_at)
        ):
            self._review()

    def trim(self) -> None:
        """Give back the helpers' scratch space, unless a run is under way."""
        for helper in self._idle if self._wish == 1 else ():
            helper.trim()

    def _review(self) -> None:
        """Have one helper awake at each post that is open, up to the wish."""
        self._review_at, self._words[at.DOZING] = math.inf, 0
        posts = self._open_posts()[: self._wish - 1]
        for post in list(self._members):
            if post not in posts:
                self._release(post)
        for post in posts:
            if post not in self._members or self._members[post].is_asleep:
                self._fill(*post)
        for rank, helper in enumerate(self._members.values(), 1):
            helper.set_rank(rank)
        self._words[at.MEMBERS] = len(self._members) + 1
        self._words[at.LEAST] = 0 if self._members else _LONG_PHASE_CYCLES

    def _open_posts(self) -> list[tuple[int, int]]:
        if (changes := self._loans[CHANGES]) != self._changes:
            self._changes, self._borrowed = changes, []
            for cpu, loan in enumerate(self._loans[FIRST_CPU:]):
                if loan and loan >> SERIAL_BITS == self._worker:
                    self._borrowed.append((cpu, loan))
        posts = self._borrowed
        if self._threads > 1 and len(os.sched_getaffinity(0)) > 1:
            posts = [(number, 0) for number in range(-1, -self._threads, -1)] + posts
        return [post for post in posts if not self._is_resting(post[0])] if self._rests else posts

    def _is_resting(self, cpu: int) -> bool:
        rest = self._rests.get(cpu)
        if rest is None or time.monotonic() >= rest.until:
            return False
        self._review_at = min(self._review_at, rest.until)
        return True

    def _fill(self, cpu: int, loan: int) -> None:
        """Wake a helper at a post. If the system refuses the thread or the CPU, do without."""
        post = cpu, loan
        helper = self._members.get(post) or (self._idle.pop() if self._idle else self._recruit())
        if helper is None:
            return
        self._members[post] = helper
        if loan:
            cpus, loan_at = {cpu}, self._loans_at + 8 * (FIRST_CPU + cpu)
        else:  # The owner's own seat has no loan, so its word stays 0.
            cpus = os.sched_getaffinity(0) - {linux.current_cpu()}
            loan_at = self.address + 8 * (at.SEATS + at.LOAN)
        if not helper.wake(cpus, loan_at, loan):
            self._release(post)

    def _recruit(self) -> Helper | None:
        """Start a thread, on a copy of the code that outlives the model."""
        try:
            if not self._assist:
                code = loader.executable(memoryview(bytes(self._code)))
                self._assist = address_of(immortal(code))
            self._words[at.SYSCALL] = linux.function_address("syscall")
            self._words[at.CLOCK] = linux.function_address("clock_gettime")
            self._words[at.YIELD] = linux.function_address("sched_yield")
            self._words[at.FUTEX] = linux.FUTEX
            return Helper(self._words, len(self._members) + 1, self._assist)
        except (OSError, NotSupportedError):
            return None

    def _release(self, post: tuple[int, int]) -> None:
        self._idle.append(helper := self._members.pop(post))
        helper.dismiss()

    def _wait(self) -> None:
        """Finish on the owner's CPU the task of a helper that has lost its loan, or stalls."""
        now = time.monotonic()
        if self._waiting[0] != self._words[at.SERIAL]:
            self._waiting = self._words[at.SERIAL], now
        is_late = now - self._waiting[1] > _PATIENCE_S
        for (cpu, loan), helper in list(self._members.items()):
            is_recalled = loan and self._loans[FIRST_CPU + cpu] != loan
            if helper.is_holding and (is_late or is_recalled):
                self._release((cpu, loan))
                if not is_recalled:
                    self._rest(cpu, helper.take_cycles(), now)
        for helper in self._idle:
            if helper.is_holding:
                helper.pull(_PATIENCE_S)
                self._words[at.DOZING] = 1

    def _rest(self, cpu: int, cycles: int, now: float) -> None:
        """Double a CPU's rest each time in a row that a helper stalls there having done little."""
        last = self._rests.pop(cpu, _Rest())
        if cycles < _REPAYING_CYCLES:
            seconds = min(max(2 * last.seconds, _FIRST_REST_S), _LONGEST_REST_S)
            self._rests[cpu] = _Rest(seconds, now + seconds)
