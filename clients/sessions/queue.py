"""A session's open steps: one in the daemon, and those that wait behind it.

A step's plain inputs are copied at once, but it is sent only when those before it have succeeded.
It leaves the queue before its caller can see its outcome, so that a failure reaches just the steps
that were submitted without knowing of it.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from trilane.clients.requests.pending import PendingRequest
from trilane.clients.sessions.memory import Arrangement, StateMemory
from trilane.clients.sessions.step import Step
from trilane.runtime.errors import (
    TrilaneError,
)
from trilane.runtime.protocol.client import Submit
from trilane.runtime.protocol.records import Output
from trilane.runtime.system.shm import Fd

_LONGEST_ALARM_S = 3600


class StepQueue:
    """Sends each step in its turn, and keeps the state of those that succeed."""

    def __init__(self, memory: StateMemory) -> None:
        self._memory = memory
        self._lock = threading.RLock()
        self._open: OrderedDict[Step, None] = OrderedDict()
        self._dropped: list[Step] = []
        """Steps that will never be sent, and whose callers have yet to be told."""
        self._successes = 0
        self._alarm = partial(_call, weakref.WeakMethod(self._drop_overdue))

    # How a step gets to the daemon.

    def _stage(self, step: Step, request: PendingRequest) -> None:
        """Copy a step's inputs, and send it or leave it to wait."""
        if message := request.stage():
            request.on_done(self._advance)
            with self._lock:
                step.message, request.withdraw = message, partial(self._withdraw, step)
                if step not in self._open:  # One before it has failed meanwhile.
                    self._drop(step)
                elif step is not next(iter(self._open)):
                    self._set_alarm(step)
        self._advance()

    def _add_state(self, step: Step, message: Submit) -> None:
        with self._lock:
            step.model.add_state(message, self._memory.arrange(step.connection))
            step.is_in_daemon = True

    def _advance(self, _: object = None) -> None:
        """Send the first step if it is waiting, and end those that were dropped."""
        with self._lock:
            if (first := next(iter(self._open), None)) and (message := first.message):
                first.message = None
                assert first.request is not None
                try:
                    self._add_state(first, message)
                except TrilaneError as error:
                    first.request.refuse(error)
                else:
                    first.request.send()
            dropped, self._dropped = self._dropped, []
        for step in dropped:
            step.end_unsent()

    # How it leaves the queue.

    def succeed(self, step: Step, outputs: tuple[Output, ...], spill: Fd | None) -> None:
        with self._lock:
            if step in self._open:
                step.after = self._memory.after(outputs, spill)
                if not step.is_awaited:
                    self._commit(step, step.after)

    def leave(self, step: Step) -> None:
        """Take a step out, with its state if it has succeeded, or else with those behind it."""
        with self._lock:
            if step in self._open and step.after:
                self._commit(step, step.after)
            elif step in self._open:
                self._cut_off(step)

    def _commit(self, step: Step, after: Arrangement) -> None:
        self._successes += 1
        self._memory.now, step.after = after, None
        del self._open[step]
        if step.then_resets:
            self._memory.reset()

    def _cut_off(self, failed: Step) -> None:
        if failed.is_in_daemon:
            failed.kept = self._memory.now
            self._memory.distrust()
        gone = []
        while failed in self._open:
            gone.append(self._open.popitem()[0])
        for step in reversed(gone):
            if step is not failed:
                step.error = step.error_behind(failed)
            if step.message:
                self._drop(step)
        if any(step.then_resets for step in gone):
            self._reset_after(next(reversed(self._open), None))

    def _reset_after(self, step: Step | None) -> None:
        if step is None:
            self._memory.reset()
        else:
            step.then_resets = True

    def _drop(self, step: Step) -> None:
        if not step.is_dropped:
            step.message, step.is_dropped = None, True
            self._dropped.append(step)

    def _withdraw(self, step: Step) -> None:
        with self._lock:
            if step.message:
                self.leave(step)
        self._advance()

    def _abandon(self, step: Step) -> None:
        """End a step whose caller has had an exception, at whatever point that came."""
        request = step.request
        with self._lock:
            step.after = None
            self.leave(step)
            if request and not request.was_sent and hasattr(request, "prepared"):
                self._drop(step)
        self._advance()

    def _set_alarm(self, step: Step) -> None:
        if (left_s := step.deadline - time.monotonic()) != math.inf:
            step.connection.alarms.call_later(min(left_s, _LONGEST_ALARM_S), self._alarm)

    def _drop_overdue(self) -> None:
        with self._lock:
            now = time.monotonic()
            if late := next((x for x in self._open if x.message and x.deadline <= now), None):
                late.error = late.timed_out()
                self.leave(late)
            if waiting := [step for step in self._open if step.message]:
                self._set_alarm(min(waiting, key=lambda step: step.deadline))
        self._advance()


def _call(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    if method := reference():
        method()
